//! What one tenant has stored or cached is out of every other's reach.

use std::collections::{BTreeSet, HashSet};

use hilt_testkit::{EventStream, Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Client, brief, clients, serve_fake, tenant, two_tenants};
use crate::batches::batch_of;
use crate::database::{Database, on_both, poll};
use crate::file_batches::{chat_lines, create_batch, wait_for_end};
use crate::files::upload;
use crate::support::{
    BATCHES, CHAT, COMPLETIONS, CONVERSATIONS, FILE_BATCHES, FILES, RESPONSES, llama_with_yaml, with,
};

on_both!(another_tenants_id_is_a_404_on_every_route, lists_and_chosen_ids_are_each_tenants_own);

/// One way to send a route an id. `$name` stands for the id of that object of the owner's.
struct Row {
    /// As the OpenAPI document has it.
    route: &'static str,
    path: String,
    body: Option<Value>,
}

fn rows() -> Vec<Row> {
    let in_path = |route: &'static str, id: &str| Row {
        route,
        path: route.split(' ').nth(1).unwrap().replace("{id}", id).replace("{item_id}", "$item"),
        body: None,
    };
    let with_body = |route, id, body| Row { body: Some(body), ..in_path(route, id) };
    let reference = json!([{"type": "item_reference", "id": "$output"}]);
    let mut rows = vec![
        in_path("GET /v1/responses/{id}", "$response"),
        in_path("GET /v1/responses/{id}", "$response?stream=true&starting_after=0"),
        in_path("DELETE /v1/responses/{id}", "$response"),
        in_path("POST /v1/responses/{id}/cancel", "$response"),
        in_path("GET /v1/responses/{id}/input_items", "$response"),
        with_body("POST /v1/conversations", "", json!({"items": reference})),
        in_path("GET /v1/conversations/{id}", "$conversation"),
        with_body("POST /v1/conversations/{id}", "$conversation", json!({"metadata": {"a": "b"}})),
        in_path("DELETE /v1/conversations/{id}", "$conversation"),
        in_path("GET /v1/conversations/{id}/items", "$conversation"),
        with_body("POST /v1/conversations/{id}/items", "$conversation", json!({"items": []})),
        in_path("GET /v1/conversations/{id}/items/{item_id}", "$conversation"),
        in_path("DELETE /v1/conversations/{id}/items/{item_id}", "$conversation"),
        in_path("GET /v1/files/{id}", "$file"),
        in_path("GET /v1/files/{id}/content", "$file"),
        in_path("GET /v1/files/{id}/content", "$results"),
        in_path("DELETE /v1/files/{id}", "$file"),
        with_body("POST /v1/batches", "", json!({"input_file_id": "$file", "endpoint": CHAT})),
        Row { path: "/v1/batches?after=$batch".into(), ..in_path("GET /v1/batches", "") },
        in_path("GET /v1/batches/{id}", "$batch"),
        in_path("POST /v1/batches/{id}/cancel", "$batch"),
        in_path("GET /v1/messages/batches/{id}", "$msgbatch"),
        in_path("GET /v1/messages/batches/{id}/results", "$msgbatch"),
        in_path("POST /v1/messages/batches/{id}/cancel", "$msgbatch"),
        in_path("DELETE /v1/messages/batches/{id}", "$msgbatch"),
    ];
    for route in ["POST /v1/responses", "POST /v1/responses/input_tokens"] {
        for names in [
            json!({"previous_response_id": "$response"}),
            json!({"conversation": "$conversation"}),
            json!({"input": reference}),
        ] {
            rows.push(with_body(route, "", with(json!({"input": "Hi", "max_output_tokens": 1}), names)));
        }
    }
    rows
}

/// These take no id of a stored object. Where the path has an id, it is a model's, or that of KV which only a signed request gets.
const WITHOUT_IDS: &str = "GET /health, GET /health_generate, GET /metrics, GET /prometheus/metrics, GET /openapi.json, \
    GET /version, GET /v1/models, GET /v1/models/{id}, GET /tokenizer_info, POST /tokenize, POST /detokenize, \
    POST /v1/chat/completions, POST /v1/completions, POST /v1/messages, POST /v1/messages/count_tokens, \
    POST /v1/messages/batches, POST /v1/files, POST /v1/embeddings, POST /embed, POST /v1/rerank, POST /v1/score, GET /v2, \
    GET /v2/health/live, GET /v2/health/ready, GET /v2/models/{name}, GET /v2/models/{name}/config, \
    GET /v2/models/{name}/ready, POST /admin/models/load, POST /admin/models/unload, POST /v1/load_lora_adapter, \
    POST /v1/unload_lora_adapter, POST /_internal/kv/{id}";
/// These show what a tenant has without an id, or take an id that is not stored. Each has a test of its own.
const TESTED_APART: &str = "GET /v1/files, GET /v1/messages/batches, GET /v1/usage, GET /admin/usage, \
    POST /v2/models/{name}/generate, POST /v2/models/{name}/generate_stream";

/// One of everything, by the names that the rows use.
async fn store_everything(owner: Client<'_>) -> Vec<(&'static str, String)> {
    let background = json!({"input": "Hi", "max_output_tokens": 2, "background": true, "stream": true});
    let stream = owner.request(Method::POST, RESPONSES).json(&background).send().await.unwrap();
    let response = EventStream::from(stream).collect().await.pop().unwrap()["response"].take();
    let conversation =
        owner.ok(CONVERSATIONS, &json!({"items": [{"id": "mine", "role": "user", "content": "Hi"}]})).await;
    let file = upload(owner, chat_lines(1).as_bytes()).await.1;
    let batch = wait_for_end(owner, &create_batch(owner, &file, CHAT).await).await;
    let message_batch = owner.ok(BATCHES, &batch_of(1)).await;
    let path = crate::batches::path(&message_batch);
    poll(async || owner.get(&path).await.1, |batch| batch["processing_status"] == "ended").await;
    let ids = [
        ("$response", &response["id"]),
        ("$output", &response["output"][0]["id"]),
        ("$conversation", &conversation["id"]),
        ("$item", &json!("mine")),
        ("$file", &file["id"]),
        ("$results", &batch["output_file_id"]),
        ("$batch", &batch["id"]),
        ("$msgbatch", &message_batch["id"]),
    ];
    ids.map(|(name, id)| (name, id.as_str().unwrap().to_owned())).into()
}

impl Row {
    async fn send(&self, client: Client<'_>, ids: &[(&str, String)]) -> (u16, Value) {
        let fill = |text: String| ids.iter().fold(text, |text, (name, id)| text.replace(name, id));
        let method = self.route.split(' ').next().unwrap().parse().unwrap();
        let body = self.body.as_ref().map(|body| fill(body.to_string())).unwrap_or_default();
        client.server.send(client.request(method, &fill(self.path.clone())).body(body)).await
    }
}

#[tokio::test]
async fn every_route_has_a_row() {
    let (server, _) = TestServer::fake(&[]).await;
    let document = server.get("/openapi.json").await.1;
    let mut served = BTreeSet::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        served.extend(item.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())));
    }
    let others = WITHOUT_IDS.split(", ").chain(TESTED_APART.split(", "));
    let listed: BTreeSet<String> = rows().iter().map(|row| row.route).chain(others).map(String::from).collect();
    assert_eq!(served, listed);
}

async fn another_tenants_id_is_a_404_on_every_route(database: Database) {
    let (server, _) = serve_fake(&database, two_tenants(json!({})), &["--api-key", "key-default"]).await;
    // The default tenant's objects are stored otherwise than the others', so it is tried on both sides.
    let [a, b, default] = clients(&server, ["a", "b", "default"]);
    for (owner, others) in [(a, [b, default]), (default, [a, b])] {
        let mut ids = store_everything(owner).await;
        for row in rows() {
            for other in others {
                let (status, reply) = row.send(other, &ids).await;
                assert_eq!(status, 404, "{} {} by {}: {reply}", row.route, row.path, other.tenant);
            }
            // The owner can, so the row is right, and the others have changed nothing.
            let (status, reply) = row.send(owner, &ids).await;
            assert_eq!(status, 200, "{} {} by its owner: {reply}", row.route, row.path);
            if row.route.starts_with("DELETE") {
                ids = store_everything(owner).await;
            }
        }
    }
}

async fn lists_and_chosen_ids_are_each_tenants_own(database: Database) {
    let (server, _) = serve_fake(&database, two_tenants(json!({})), &["--api-key", "key-default"]).await;
    let [a, b, default] = clients(&server, ["a", "b", "default"]);
    let ids = store_everything(a).await;
    for (path, count) in [(FILES, 2), (FILE_BATCHES, 1), (BATCHES, 1)] {
        for (client, count) in [(a, count), (b, 0), (default, 0)] {
            assert_eq!(client.get(path).await.1["data"].as_array().unwrap().len(), count, "{path}");
        }
    }
    // As a cursor, another's batch is as unknown as one that never was.
    let message_batch = &ids.last().unwrap().1;
    let (status, reply) = b.get(&format!("{BATCHES}?after_id={message_batch}")).await;
    assert!(status == 400 && reply.to_string().contains("is stored"), "{reply}");

    for client in [a, b, default] {
        let body = json!({"input": "Hi", "max_output_tokens": 1, "request_id": "resp_same", "metadata": {"of": client.tenant}});
        client.ok(RESPONSES, &body).await;
    }
    for client in [a, b, default] {
        assert_eq!(client.get("/v1/responses/resp_same").await.1["metadata"]["of"], client.tenant);
    }
    assert_eq!(default.get("/v1/responses/a%2Fresp_same").await.0, 404);
}

#[tokio::test]
async fn the_work_of_a_dead_server_is_finished_for_its_own_tenant() {
    let database = Database::sqlite();
    let file = two_tenants(json!({"store_config": {"lease_s": 0.5}}));
    let (doomed, fake) = serve_fake(&database, file.clone(), &[]).await;
    fake.script([Step::Hang]);
    let [b] = clients(&doomed, ["b"]);
    let response = b.ok(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 2, "background": true})).await;
    let batch = create_batch(b, &upload(b, chat_lines(2).as_bytes()).await.1, CHAT).await;
    drop(doomed);

    // A server that does not know the tenant leaves its work alone.
    let (_stranger, strangers_fake) = database.serve("lease_s: 0.5", &[]).await;
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let (server, fake) = serve_fake(&database, file, &[]).await;
    let [b] = clients(&server, ["b"]);
    assert_eq!(wait_for_end(b, &batch).await["request_counts"]["completed"], 2);
    let path = crate::stored_responses::path(&response);
    poll(async || b.get(&path).await.1, |response| response["status"] == "incomplete").await;
    assert!(fake.requests().iter().all(|request| &*request.tenant.name == "b" && request.cache_salt.is_some()));
    assert!(strangers_fake.requests().is_empty());
}

#[tokio::test]
async fn only_its_own_tenant_cancels_a_triton_request() {
    const GENERATE: &str = "/v2/models/tensorrt_llm/generate";
    let database = Database::sqlite();
    let (server, fake) = serve_fake(&database, two_tenants(json!({})), &[]).await;
    let [a, b] = clients(&server, ["a", "b"]);
    let ask = json!({"id": "1", "text_input": "Hi", "max_tokens": 2, "return_finish_reason": true});
    fake.script([Step::Hang]);
    for (canceller, reason) in [(b, "length"), (a, "cancelled")] {
        let cancel = async {
            eventually("it runs", || server.status().running == 1).await;
            canceller.ok(GENERATE, &json!({"id": "1", "stop": true})).await;
            if canceller.tenant == "b" {
                fake.resume();
            }
        };
        let (reply, ()) = tokio::join!(a.ok(GENERATE, &ask), cancel);
        assert_eq!(reply["finish_reason"], reason);
        eventually("it has ended", || server.status().running == 0).await;
    }
}

#[tokio::test]
async fn a_cached_prefix_serves_only_its_own_tenant() {
    let server = llama_with_yaml(&two_tenants(json!({})).to_string(), &["--api-key", "key-default"]).await;
    let [a, b, default] = clients(&server, ["a", "b", "default"]);
    let body = json!({"prompt": crate::support::prompt(1, 70), "max_tokens": 1});
    let mut cached = Vec::new();
    for client in [a, b, default, a, b, default] {
        cached.push(client.ok(COMPLETIONS, &body).await["usage"]["prompt_tokens_details"]["cached_tokens"].take());
    }
    assert_eq!(cached, [0, 0, 0, 64, 64, 64]);
}

#[tokio::test]
async fn no_salt_that_a_client_chooses_is_another_tenants() {
    let database = Database::sqlite();
    let (server, fake) = serve_fake(&database, two_tenants(json!({})), &["--api-key", "key-default"]).await;
    let last_salt = || fake.requests().pop().unwrap().cache_salt;
    let mut salts = HashSet::new();
    let mut to_try = vec![None, Some("s".to_owned())];
    for client in clients(&server, ["a", "default", "b"]) {
        for given in to_try.clone() {
            client.ok(CHAT, &with(brief(), json!({"cache_salt": given}))).await;
            assert!(salts.insert(last_salt()), "{} with {given:?}", client.tenant);
            to_try.extend((!to_try.contains(&last_salt())).then(last_salt));
        }
    }
}

#[tokio::test]
async fn a_tenant_sees_and_uses_only_its_own_models_and_adapters() {
    let adapters = tempfile::tempdir().unwrap();
    std::fs::write(adapters.path().join("adapter_model.safetensors"), "weights").unwrap();
    let model = crate::several_models::path_of("llama3");
    let file = json!({
        "models": [
            {"model": model, "served_model_name": "large", "lora_modules": [format!("tuned={}", adapters.path().display())]},
            {"model": model, "served_model_name": "small"},
        ],
        "tenants": [
            tenant("a", json!({"models": ["small"]})),
            tenant("b", json!({"models": "tuned"})),
            tenant("c", json!({"models": ["large"]})),
        ],
    });
    let database = Database::sqlite();
    let (server, _) = serve_fake(&database, file, &[]).await;
    let [a, b, c] = clients(&server, ["a", "b", "c"]);
    for (client, own) in [(a, "small"), (b, "tuned"), (c, "large")] {
        let listed = client.get("/v1/models").await.1["data"].take();
        assert_eq!(Vec::from_iter(listed.as_array().unwrap().iter().map(|model| &model["id"])), [own]);
        for name in ["small", "large", "tuned"] {
            let expected = if name == own { 200 } else { 404 };
            let (status, reply) = client.post(CHAT, &with(brief(), json!({"model": name}))).await;
            assert_eq!(status, expected, "{reply}");
            let lists_only_own = |message: &str| message.ends_with(&format!("this server has `{own}`"));
            assert!(reply["error"]["message"].as_str().is_none_or(lists_only_own), "{reply}");
            for path in
                [format!("/v1/models/{name}"), format!("/v2/models/{name}"), format!("/tokenizer_info?model={name}")]
            {
                assert_eq!(client.get(&path).await.0, expected, "{path} by {}", client.tenant);
            }
        }
    }
    assert_eq!(a.ok(CHAT, &brief()).await["model"], "small");
    assert_eq!(c.post(CHAT, &with(brief(), json!({"lora_request": {"lora_name": "tuned"}}))).await.0, 404);
}
