//! Tenants. This file has their settings, their keys and their reloading.

mod fairness;
mod isolation;
mod limits;
mod usage;

use hilt_serve::Registry;
use hilt_testkit::{FakeGenerator, TestServer};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::command_line::{launch, serve};
use crate::database::{Database, poll};
use crate::support::{CHAT, RESPONSES, chat, with, with_yaml};

/// A client of one tenant. A tenant's key is its name after `key-`.
#[derive(Clone, Copy)]
pub(crate) struct Client<'a> {
    pub(crate) server: &'a TestServer,
    pub(crate) tenant: &'a str,
}

impl<'a> Client<'a> {
    /// For a server that asks for no key.
    pub(crate) fn of(server: &'a TestServer) -> Self {
        Self { server, tenant: "default" }
    }

    pub(crate) fn request(self, method: Method, path: &str) -> RequestBuilder {
        self.server.request(method, path).bearer_auth(format!("key-{}", self.tenant))
    }

    pub(crate) async fn get(self, path: &str) -> (u16, Value) {
        self.server.send(self.request(Method::GET, path)).await
    }

    pub(crate) async fn delete(self, path: &str) -> (u16, Value) {
        self.server.send(self.request(Method::DELETE, path)).await
    }

    pub(crate) async fn post(self, path: &str, body: &Value) -> (u16, Value) {
        self.server.send(self.request(Method::POST, path).json(body)).await
    }

    pub(crate) async fn ok(self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body).await;
        assert_eq!(status, 200, "{path}: {reply}");
        reply
    }
}

fn clients<'a, const N: usize>(server: &'a TestServer, tenants: [&'a str; N]) -> [Client<'a>; N] {
    tenants.map(|tenant| Client { server, tenant })
}

fn digest(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

/// An entry of `tenants`.
pub(crate) fn tenant(name: &str, more: Value) -> Value {
    with(json!({"name": name, "api_key_sha256": digest(&format!("key-{name}"))}), more)
}

/// The tenants `a` and `b` with no limits, and these other keys of the file.
fn two_tenants(more: Value) -> Value {
    with(json!({"tenants": [tenant("a", json!({})), tenant("b", json!({}))]}), more)
}

/// `file` is the YAML file, as JSON.
async fn serve_fake(database: &Database, file: Value, args: &[&str]) -> (TestServer, FakeGenerator) {
    let settings = with_yaml(&file.to_string(), &[&["--store", &database.url], args].concat()).unwrap();
    TestServer::fake_with(settings, Registry::builtin()).await
}

fn brief() -> Value {
    chat(json!({"max_tokens": 2}))
}

#[test]
fn a_bad_list_is_refused_with_its_cause_and_shows_no_key() {
    let key = format!("api_key_sha256: {}", digest("a-secret"));
    let cases = [
        (format!("- {{name: a, {key}, requests_per_minut: 1}}"), "line 2 (requests_per_minut): unknown field"),
        (format!("- {{name: a, {key}, tokens_per_minute: 0}}"), "the tenant `a`: tokens_per_minute must be above 0"),
        (format!("- {{name: a, {key}, tokens_per_minute: -5}}"), "line 2 (tokens_per_minute): expected a whole number"),
        (format!("- {{name: a, {key}, weight: 0}}"), "weight must be from"),
        (format!("- {{name: a, {key}, max_priority: 7}}"), "max_priority must be from 0 to 1"),
        (format!("- {{name: a/b, {key}}}"), "tenant 1 of the list: its name must"),
        (format!("- {{name: a, {key}}}\n- {{name: a, {key}}}"), "two tenants are named `a`"),
        (format!("- {{name: a, {key}}}\n- {{name: b, {key}}}"), "the tenants `a` and `b` have the same key"),
        (format!("- {{name: a, api_key_sha256: {}}}", digest("the-admin-key")), "has the admin key"),
        (format!("- {{name: a, api_key_sha256: {}}}", digest("")), "that of an empty key"),
        ("- {name: a}".into(), "the tenant `a` has no key"),
        ("- {name: a, api_key_sha256: a-secret}".into(), "must be 64 hexadecimal digits"),
        ("- {name: a, api_key: a-secret}".into(), "unknown field `api_key`"),
        ("- {name: a, api_key_env: a-secret}".into(), "must be the name of an environment variable"),
        ("- {name: a, api_key_env: NO_SUCH_KEY}".into(), "the environment variable NO_SUCH_KEY is not set"),
    ];
    for (list, cause) in cases {
        let error = with_yaml(&format!("tenants:\n{list}"), &["--admin-key", "the-admin-key"]).expect_err(cause);
        assert!(error.contains(cause) && !error.contains("a-secret"), "{error}");
    }
}

#[tokio::test]
async fn any_of_a_tenants_keys_will_do_and_a_list_with_nothing_in_it_opens_nothing() {
    let database = Database::sqlite();
    let rotating = json!({"name": "a", "api_key_sha256": [digest("key-old"), digest("key-new").to_uppercase()]});
    let (server, _) = serve_fake(&database, json!({"tenants": [rotating]}), &[]).await;
    let [old, new, stranger] = clients(&server, ["old", "new", "a"]);
    let response = old.ok(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 1})).await;
    assert_eq!(new.get(&crate::stored_responses::path(&response)).await.0, 200);
    assert_eq!((stranger.post(CHAT, &brief()).await.0, server.post(CHAT, &brief()).await.0), (401, 401));

    let (server, _) = serve_fake(&database, json!({"tenants": null}), &[]).await;
    assert_eq!((server.post(CHAT, &brief()).await.0, server.get("/health").await.0), (401, 200));
}

#[tokio::test]
async fn the_api_key_is_the_tenant_that_owns_what_was_stored_before() {
    let database = Database::sqlite();
    let (before, _) = database.serve("", &[]).await;
    let path =
        crate::stored_responses::path(&before.ok(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 1})).await);

    let file = json!({"tenants": [tenant("a", json!({})), {"name": "default", "requests_per_minute": 1}]});
    let (server, _) = serve_fake(&database, file, &["--api-key", "key-operator"]).await;
    let [operator, other] = clients(&server, ["operator", "a"]);
    assert_eq!((operator.get(&path).await.0, other.get(&path).await.0), (200, 404));
    assert_eq!((operator.post(CHAT, &brief()).await.0, operator.post(CHAT, &brief()).await.0), (200, 429));
}

#[tokio::test]
async fn sighup_reloads_the_tenants() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("hilt.yaml");
    let limited = "- name: search\n  api_key_env: SEARCH_KEY\n  requests_per_minute: 1\n";
    std::fs::write(&config, format!("tenants:\n{limited}- {}", tenant("a", json!({})))).unwrap();
    let mut command = serve(&["--backend", "fake", "--config", config.to_str().unwrap()]);
    let server = launch(command.env("SEARCH_KEY", "key-search\n")).unwrap();
    let status = async |name: &str| {
        json!(server.post(CHAT, &brief()).bearer_auth(format!("key-{name}")).send().await.unwrap().status().as_u16())
    };
    assert_eq!([status("search").await, status("a").await, status("b").await], [200, 200, 401]);

    std::fs::write(&config, format!("tenants:\n{limited}- {}", tenant("b", json!({})))).unwrap();
    server.signal("HUP");
    poll(async || status("b").await, |status| status == 200).await;
    // The reload has not given the first tenant its request back.
    assert_eq!([status("search").await, status("a").await], [429, 401]);

    let log = server.log();
    assert!(log.contains("tenant=search") && log.contains("reloaded the tenants: search, b"), "{log}");
    assert!(!log.contains("key-"), "{log}");
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_tenants_in_force() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("hilt.yaml");
    std::fs::write(&config, two_tenants(json!({})).to_string()).unwrap();
    let settings = hilt_testkit::settings(&["--config", config.to_str().unwrap()]).unwrap();
    let (server, _) = TestServer::fake_with(settings, Registry::builtin()).await;
    for (text, cause) in [("", "it has no `tenants`"), ("tenants: [{name: a}]", "has no key"), ("tenants: [", "line 1")]
    {
        std::fs::write(&config, text).unwrap();
        let error = format!("{:#}", server.state().reload_tenants().unwrap_err());
        assert!(error.contains(cause), "{error}");
        let [a, stranger] = clients(&server, ["a", "c"]);
        assert_eq!((a.post(CHAT, &brief()).await.0, stranger.post(CHAT, &brief()).await.0), (200, 401));
    }
}
