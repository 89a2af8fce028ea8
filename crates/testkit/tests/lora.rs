//! LoRA adapters. This file goes up to what the executor is handed: which adapter a request gets, and how they are listed.

mod changes;
pub(crate) mod engine;
mod files;
mod requested;

use hilt_executor::Adapter;
use hilt_serve::Registry;
use hilt_testkit::{FakeGenerator, Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::batches::results;
use crate::database::{Database, poll};
use crate::several_models::{answering, listed, path_of};
use crate::support::{BATCHES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, with_yaml};

/// A folder of adapters for the fake executor. Each one's weights are its name at first.
struct Adapters(TempDir);

impl Adapters {
    fn new(names: &[&str]) -> Self {
        let adapters = Self(TempDir::new().unwrap());
        for name in names {
            adapters.write(name, name);
        }
        adapters
    }

    fn write(&self, name: &str, weights: &str) {
        std::fs::create_dir_all(self.path(name)).unwrap();
        std::fs::write(self.path(&format!("{name}/adapter_model.safetensors")), weights).unwrap();
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// A value for `--lora-modules`.
    fn module(&self, name: &str) -> String {
        format!("{name}={}", self.path(name))
    }
}

/// `file` is the YAML file, as JSON.
async fn serve(file: Value, args: &[&str]) -> (TestServer, FakeGenerator) {
    TestServer::fake_with(with_yaml(&file.to_string(), args).unwrap(), Registry::builtin()).await
}

fn last_adapter(fake: &FakeGenerator) -> Option<Adapter> {
    fake.requests().pop().unwrap().adapter
}

/// The adapter that a chat request with this `model` runs with.
async fn adapter_of(server: &TestServer, fake: &FakeGenerator, model: &str) -> Option<Adapter> {
    assert_eq!(answering(server, CHAT, model).await, model);
    last_adapter(fake)
}

/// The names of the folders that the executor has read, oldest first.
fn loads(fake: &FakeGenerator) -> Vec<String> {
    fake.adapter_loads().iter().map(|folder| folder.file_name().unwrap().to_str().unwrap().into()).collect()
}

#[tokio::test]
async fn the_model_field_picks_the_adapter_on_every_api() {
    let adapters = Adapters::new(&["sql", "poems"]);
    let as_json =
        json!({"name": "org/poems", "path": adapters.path("poems"), "base_model_name": "a label"}).to_string();
    let (server, fake) =
        TestServer::fake(&["--lora-modules", &adapters.module("sql"), "--lora-modules", &as_json]).await;
    assert_eq!(loads(&fake), ["sql", "poems"]);
    let sql = adapter_of(&server, &fake, "sql").await;
    let poems = adapter_of(&server, &fake, "org/poems").await;
    assert!(sql.is_some() && poems.is_some() && sql != poems);

    for (name, adapter) in [("sql", sql), ("llama3", None), ("org/poems", poems)] {
        for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES] {
            assert_eq!(answering(&server, path, name).await, name, "{path}");
            assert_eq!(last_adapter(&fake), adapter, "{path}");
        }
        let reply = server.ok(&format!("/v2/models/{name}/generate"), &json!({"text_input": "Hi"})).await;
        assert_eq!((&reply["model_name"], last_adapter(&fake)), (&json!(name), adapter));
        for path in ["/tokenize", "/v1/messages/count_tokens"] {
            server.ok(path, &chat(json!({"model": name}))).await;
        }
    }
    assert_eq!(loads(&fake).len(), 2);

    // A mistyped name must not get the base model.
    let (status, refusal) = server.post(CHAT, &chat(json!({"model": "sq1"}))).await;
    assert!(status == 404 && refusal.to_string().contains("`llama3`, `sql`, `org/poems`"), "{refusal}");
    assert_eq!(answering(&server, CHAT, Value::Null).await, "llama3");
}

#[tokio::test]
async fn adapters_are_listed_after_their_base_model() {
    let adapters = Adapters::new(&["sql", "poems"]);
    let second =
        json!({"model": path_of("qwen3"), "lora_modules": [{"name": "poems", "path": adapters.path("poems")}]});
    let file = json!({"lora_modules": [adapters.module("sql")], "models": [second, path_of("mistral")]});
    let (server, fake) = serve(file, &[&path_of("llama3")]).await;
    assert_eq!(listed(&server, "id").await, json!(["llama3", "sql", "qwen3", "poems", "mistral"]));
    assert_eq!(listed(&server, "parent").await, json!([null, "llama3", null, "qwen3", null]));
    assert_eq!(server.get("/v1/models/poems").await.1["parent"], "qwen3");
    let as_anthropic = server.request(Method::GET, "/v1/models").header("anthropic-version", "2023-06-01");
    assert_eq!(server.send(as_anthropic).await.1["data"][1]["id"], "sql");
    // The fake refuses an adapter that another model's executor has loaded.
    for name in ["sql", "poems"] {
        assert!(adapter_of(&server, &fake, name).await.is_some());
    }
}

#[tokio::test]
async fn background_responses_and_batches_run_with_their_adapter() {
    let adapters = Adapters::new(&["sql"]);
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &["--lora-modules", &adapters.module("sql")]).await;
    let response = json!({"model": "sql", "input": "Hi", "max_output_tokens": 16, "background": true});
    let path = format!("{RESPONSES}/{}", server.ok(RESPONSES, &response).await["id"].as_str().unwrap());
    let ended = poll(async || server.get(&path).await.1, |response| response["status"] == "incomplete").await;
    assert!(ended["model"] == "sql" && last_adapter(&fake).is_some());

    let item = |index: usize, model: &str| json!({"custom_id": format!("item-{index}"), "params": chat(json!({"model": model, "max_tokens": 1}))});
    let batch = server.ok(BATCHES, &json!({"requests": [item(0, "sql"), item(1, "gone")]})).await;
    let (_, lines) = results(&server, &batch).await;
    assert!(lines[0]["message"]["model"] == "sql" && last_adapter(&fake).is_some());
    assert_eq!(lines[1]["error"]["error"]["type"], "not_found_error");
}

#[tokio::test]
async fn the_least_recently_used_weights_leave_memory_and_are_read_again() {
    let adapters = Adapters::new(&["a", "b", "c"]);
    let modules = ["a", "b", "c"].map(|name| adapters.module(name));
    let (server, fake) = serve(json!({"lora_modules": modules}), &["--max-cpu-loras", "2"]).await;
    for name in ["b", "a", "b", "c"] {
        assert!(adapter_of(&server, &fake, name).await.is_some());
    }
    assert_eq!(loads(&fake), ["a", "b", "c", "a", "c"]);

    // A name never gets other weights than it was loaded with.
    adapters.write("a", "trained further");
    assert_eq!(answering(&server, CHAT, "a").await, 503);
    std::fs::remove_dir_all(adapters.path("a")).unwrap();
    for fields in [json!({"model": "a"}), json!({"lora_request": {"lora_name": "a"}})] {
        let (status, refusal) = server.post(CHAT, &chat(fields)).await;
        assert!(status == 503 && !refusal.to_string().contains(&adapters.path("a")), "{refusal}");
    }
}

/// The labels of the latest `vllm:lora_requests_info` that names an adapter, as a router reads them.
async fn routers_view(server: &TestServer) -> Value {
    let text = server.get("/metrics").await.1;
    let samples = text.as_str().unwrap().lines().filter_map(|line| line.strip_prefix("vllm:lora_requests_info{"));
    let samples = samples.map(|sample| sample.split_once("} ").unwrap());
    let named = samples.filter(|(labels, _)| labels.matches("adapters=\"\"").count() < 2);
    let latest = named.max_by_key(|(_, time)| (time.parse::<f64>().unwrap() * 1e6) as u64);
    latest.map(|(labels, _)| &labels[labels.find("max_lora").unwrap()..]).into()
}

#[tokio::test]
async fn routers_are_told_which_adapters_run() {
    let adapters = Adapters::new(&["a", "b"]);
    let modules = ["a", "b"].map(|name| adapters.module(name));
    let (server, fake) = serve(json!({"lora_modules": modules, "max_loras": 3}), &[]).await;
    assert_eq!(routers_view(&server).await, Value::Null);
    let running = |names: &str| format!(r#"max_lora="3",running_lora_adapters="{names}",waiting_lora_adapters="""#);

    fake.script([Step::Hang]);
    let mut streams = Vec::new();
    for name in ["b", "a", "llama3", "b"] {
        streams.push(server.stream(CHAT, &chat(json!({"model": name}))).await);
    }
    poll(async || routers_view(&server).await, |labels| *labels == running("a,b")).await;
    streams.truncate(1);
    poll(async || routers_view(&server).await, |labels| *labels == running("b")).await;
    // An idle server still names the adapter that it ran last.
    streams.clear();
    eventually("the requests have ended", || server.status().running == 0).await;
    assert_eq!(routers_view(&server).await, running("b"));
}

#[tokio::test]
async fn the_limits_reach_the_engine_and_a_flag_beats_lora_config() {
    for (file, args, expected) in [
        (json!({"max_loras": 2}), &[][..], None),
        (json!({"enable_lora": true, "max_loras": 100, "max_lora_rank": 8}), &[], Some((100, 8))),
        (json!({}), &["--enable-lora", "--max-cpu-loras", "2"], Some((2, 64))),
        (json!({"lora_config": {"max_loras": 4, "max_lora_rank": 32}}), &["--max-loras", "5"], Some((5, 32))),
    ] {
        let (server, _) = serve(file, args).await;
        let state = server.state().for_model(None).await.unwrap();
        assert_eq!(state.settings.engine.lora.map(|lora| (lora.max_loras, lora.max_rank)), expected);
    }
}

#[tokio::test]
async fn adapters_that_cannot_be_served_stop_start_up() {
    let adapters = Adapters::new(&["a", "llama3"]);
    let module = adapters.module("a");
    let for_qwen = json!({"name": "a", "path": adapters.path("a"), "base_model_name": "qwen3"});
    for (file, cause) in [
        (json!({"lora_modules": [adapters.path("a")]}), "expected NAME=PATH"),
        (json!({"lora_modules": [{"name": "a"}]}), "missing field `path`"),
        (json!({"lora_modules": ["a,b=c"]}), "no comma"),
        (json!({"lora_modules": [adapters.module("absent")]}), "is neither a folder nor a hub id"),
        (json!({"lora_modules": [format!("empty={}", adapters.path(""))]}), "the adapter empty"),
        (json!({"lora_modules": [module, module]}), "two adapters are named `a`"),
        (json!({"lora_modules": [adapters.module("llama3")]}), "`llama3` is the name of an adapter"),
        (json!({"lora_modules": [for_qwen], "models": [path_of("qwen3")]}), "put it in that model's lora_modules"),
        (json!({"enable_lora": true, "max_loras": 4, "max_cpu_loras": 2}), "must be at least max_loras"),
        (json!({"lora_config": {"lora_dir": [adapters.path("absent")]}}), "lora_config.lora_dir"),
        (json!({"lora_config": {"lora_ckpt_source": "nemo"}}), "lora_config.lora_ckpt_source"),
    ] {
        let start = async {
            let settings = with_yaml(&file.to_string(), &[&path_of("llama3"), "--backend", "fake"])?;
            let registry = Registry::builtin().with_backend(hilt_testkit::FakeBackend);
            TestServer::start(&settings, &registry).await.map_err(|error| format!("{error:#}"))
        };
        let error = start.await.err().expect(cause);
        assert!(error.contains(cause), "{error}");
    }
}
