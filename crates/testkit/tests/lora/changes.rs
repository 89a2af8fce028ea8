//! Loading and unloading adapters while the server runs.

use hilt_testkit::{Step, TestServer};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Adapters, adapter_of, loads, serve};
use crate::several_models::{answering, listed, path_of};
use crate::support::{CHAT, chat, joined, with};

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";
const FLAGS: [&str; 3] = ["--enable-lora", "--admin-key", "root"];

async fn as_admin(server: &TestServer, path: &str, body: Value) -> (u16, Value) {
    server.send(server.request(Method::POST, path).bearer_auth("root").json(&body)).await
}

impl Adapters {
    fn load_request(&self, name: &str) -> Value {
        json!({"lora_name": name, "lora_path": self.path(name)})
    }
}

#[tokio::test]
async fn the_routes_are_off_without_an_admin_key_and_take_no_other() {
    let adapters = Adapters::new(&["sql"]);
    let (without_key, _) = TestServer::fake(&["--enable-lora"]).await;
    let (other_key, _) = TestServer::fake(&["--enable-lora", "--admin-key", "other", "--api-key", "root"]).await;
    for path in [LOAD, UNLOAD] {
        let (status, refusal) = as_admin(&without_key, path, adapters.load_request("sql")).await;
        assert!(status == 404 && refusal.to_string().contains("--admin-key"), "{refusal}");
        assert_eq!(as_admin(&other_key, path, adapters.load_request("sql")).await.0, 401);
    }

    for file in [json!({}), json!({"lora_config": {"max_loras": 2}})] {
        let (without_names, _) = serve(file, &FLAGS[1..]).await;
        let (status, refusal) = as_admin(&without_names, LOAD, adapters.load_request("sql")).await;
        assert!(status == 400 && refusal.to_string().contains("--enable-lora"), "{refusal}");
    }
}

#[tokio::test]
async fn an_adapter_comes_and_goes_and_its_requests_run_to_their_end() {
    let adapters = Adapters::new(&["sql"]);
    let (server, fake) = TestServer::fake(&FLAGS).await;
    assert_eq!(answering(&server, CHAT, "sql").await, 404);
    let loaded = as_admin(&server, LOAD, adapters.load_request("sql")).await;
    assert_eq!(loaded, (200, json!("Success: LoRA adapter 'sql' added successfully.")));
    assert_eq!(listed(&server, "id").await, json!(["llama3", "sql"]));

    fake.script([Step::Hang, Step::Eos]);
    let stream = server.stream(CHAT, &chat(json!({"model": "sql"}))).await;
    let unloaded = as_admin(&server, UNLOAD, json!({"lora_name": "sql"})).await;
    assert_eq!(unloaded, (200, json!("Success: LoRA adapter 'sql' removed successfully.")));
    assert_eq!(answering(&server, CHAT, "sql").await, 404);
    assert_eq!(as_admin(&server, UNLOAD, json!({"lora_name": "sql"})).await.0, 404);
    fake.resume();
    assert_eq!(joined(&stream.collect().await, 0, "/finish_reason"), "stop");
    assert_eq!(loads(&fake), ["sql"]);
}

#[tokio::test]
async fn a_name_that_is_loaded_again_gets_the_new_weights() {
    let adapters = Adapters::new(&["sql"]);
    let (server, fake) = TestServer::fake(&[&FLAGS[..], &["--lora-modules", &adapters.module("sql")]].concat()).await;
    let first = adapter_of(&server, &fake, "sql").await;

    adapters.write("sql", "second");
    assert_eq!(adapter_of(&server, &fake, "sql").await, first);
    let in_place = with(adapters.load_request("sql"), json!({"load_inplace": true}));
    assert_eq!(as_admin(&server, LOAD, in_place).await.0, 200);
    let second = adapter_of(&server, &fake, "sql").await;

    adapters.write("sql", "third");
    assert_eq!(as_admin(&server, UNLOAD, json!({"lora_name": "sql"})).await.0, 200);
    assert_eq!(as_admin(&server, LOAD, adapters.load_request("sql")).await.0, 200);
    let third = adapter_of(&server, &fake, "sql").await;
    assert!(first != second && second != third && first != third);
}

#[tokio::test]
async fn a_load_that_is_refused_harms_nothing() {
    let adapters = Adapters::new(&["sql", "other"]);
    let (server, fake) = TestServer::fake(&[&FLAGS[..], &["--lora-modules", &adapters.module("sql")]].concat()).await;
    let before = adapter_of(&server, &fake, "sql").await;
    let other = |fields: Value| with(adapters.load_request("other"), fields);
    let with_no_weights = json!({"lora_name": "sql", "lora_path": adapters.path(""), "load_inplace": true});
    for (body, expected, cause) in [
        (json!({"lora_name": "other"}), 400, "lora_path"),
        (other(json!({"lora_name": "sql"})), 400, "has already been loaded"),
        (other(json!({"lora_name": "llama3", "load_inplace": true})), 400, "is the name of a model"),
        (other(json!({"lora_name": "a,b"})), 400, "no comma"),
        (other(json!({"base_model_name": "qwen3"})), 404, "base_model_name"),
        (adapters.load_request("absent"), 400, "is neither a folder nor a hub id"),
        (with_no_weights, 400, "adapter_model.safetensors"),
    ] {
        let (status, refusal) = as_admin(&server, LOAD, body).await;
        assert!(status == expected && refusal.to_string().contains(cause), "{cause}: {status} {refusal}");
    }
    assert_eq!(listed(&server, "id").await, json!(["llama3", "sql"]));
    assert_eq!(adapter_of(&server, &fake, "sql").await, before);
}

#[tokio::test]
async fn adapters_come_and_go_with_their_base_model() {
    let adapters = Adapters::new(&["sql", "poems"]);
    let (server, fake) = serve(json!({}), &FLAGS).await;
    let qwen = json!({"model": path_of("qwen3"), "on_demand": true, "lora_modules": [adapters.module("sql")]});
    assert_eq!(as_admin(&server, "/admin/models/load", qwen).await.0, 200);
    assert!(loads(&fake).is_empty() && adapter_of(&server, &fake, "sql").await.is_some());

    let for_qwen = with(adapters.load_request("poems"), json!({"base_model_name": "qwen3"}));
    assert_eq!(as_admin(&server, LOAD, for_qwen).await.0, 200);
    assert_eq!(listed(&server, "parent").await, json!([null, null, "qwen3", "qwen3"]));
    let same_name = json!({"model": path_of("mistral"), "served_model_name": "poems"});
    assert_eq!(as_admin(&server, "/admin/models/load", same_name).await.0, 400);

    assert_eq!(as_admin(&server, "/admin/models/unload", json!({"model": "qwen3"})).await.0, 200);
    assert_eq!(listed(&server, "id").await, json!(["llama3"]));
    assert_eq!(answering(&server, CHAT, "poems").await, 404);
}
