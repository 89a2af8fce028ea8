//! trtllm-serve's `lora_config`, and the `lora_request` with which a client names a folder on the server.

use hilt_executor::Adapter;
use hilt_testkit::{FakeGenerator, TestServer};
use serde_json::{Value, json};

use super::{Adapters, adapter_of, last_adapter, loads, serve};
use crate::support::{CHAT, COMPLETIONS, chat, completion};

async fn requested(server: &TestServer, fake: &FakeGenerator, request: Value) -> Adapter {
    server.ok(CHAT, &chat(json!({"lora_request": request, "max_tokens": 1}))).await;
    last_adapter(fake).unwrap()
}

#[tokio::test]
async fn a_folder_in_lora_dir_is_read_again_only_when_its_files_change() {
    let adapters = Adapters::new(&["sql"]);
    let config = json!({
        "lora_dir": [adapters.path("")], "max_lora_rank": 8, "max_loras": 4, "max_cpu_loras": 8, "lora_ckpt_source": "hf",
        "lora_target_modules": ["attn_q"], "trtllm_modules_to_hf_modules": {"attn_q": "q_proj"},
    });
    let (server, fake) = serve(json!({"lora_config": config}), &[]).await;
    let request = |id: u32| json!({"lora_name": "mine", "lora_int_id": id, "lora_path": adapters.path("sql")});
    let first = requested(&server, &fake, request(0)).await;

    // As with trtllm-serve, `model` may be anything.
    server.ok(COMPLETIONS, &completion(json!({"model": "/any", "lora_request": request(1), "max_tokens": 1}))).await;
    assert_eq!(last_adapter(&fake).as_ref(), Some(&first));
    adapters.write("sql", "trained further");
    assert_ne!(requested(&server, &fake, request(1)).await, first);
    assert_eq!(loads(&fake), ["sql", "sql"]);
}

#[tokio::test]
async fn any_other_path_is_refused_alike_whether_or_not_it_exists() {
    let adapters = Adapters::new(&["allowed/sql", "allowed-not", "private"]);
    std::os::unix::fs::symlink(adapters.path("private"), adapters.path("allowed/link")).unwrap();
    let (server, fake) = serve(json!({"lora_config": {"lora_dir": [adapters.path("allowed")]}}), &[]).await;
    let names = ["private", "absent", "allowed-not", "allowed/../private", "allowed/link", "allowed/absent"];
    for path in names.map(|name| adapters.path(name)).into_iter().chain(["org/adapter".into()]) {
        let (status, refusal) = server.post(CHAT, &chat(json!({"lora_request": {"lora_path": path}}))).await;
        let expected = "lora_request.lora_path: it must be the path of an adapter that is served, or a folder in this \
            server's lora_config.lora_dir";
        assert_eq!((status, &refusal["error"]["message"]), (400, &json!(expected)), "{path}");
    }
    assert!(loads(&fake).is_empty());
}

#[tokio::test]
async fn a_served_adapter_may_be_requested_by_its_name_or_its_path() {
    let adapters = Adapters::new(&["sql", "poems"]);
    let (server, fake) = serve(json!({"lora_modules": [adapters.module("sql"), adapters.module("poems")]}), &[]).await;
    let sql = adapter_of(&server, &fake, "sql").await.unwrap();
    for request in [json!({"lora_name": "sql", "lora_path": ""}), json!({"lora_path": adapters.path("sql")})] {
        assert_eq!(requested(&server, &fake, request).await, sql);
    }
    assert_eq!(loads(&fake).len(), 2);

    for (fields, expected, param) in [
        (json!({"lora_request": {"lora_name": "absent"}}), 404, "lora_request.lora_name"),
        (json!({"lora_request": {"lora_int_id": 1}}), 400, "lora_request.lora_name"),
        (
            json!({"lora_request": {"lora_name": "sql", "lora_ckpt_source": "nemo"}}),
            400,
            "lora_request.lora_ckpt_source",
        ),
        (json!({"lora_request": {"lora_name": "sql"}, "model": "poems"}), 400, "lora_request"),
    ] {
        let (status, refusal) = server.post(CHAT, &chat(fields)).await;
        assert_eq!((status, &refusal["error"]["param"]), (expected, &json!(param)), "{refusal}");
    }
}
