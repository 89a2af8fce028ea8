//! Loading and unloading models while the server runs.

use futures_util::future::join_all;
use hilt_testkit::{Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::database::Database;
use crate::several_models::{ScriptedChat, answering, listed, path_of, serve_file};
use crate::support::{
    BATCHES, CHAT, COMPLETIONS, EMBEDDINGS, Folder, MESSAGES, RESPONSES, chat, completion, series, with,
};

const ADMIN: [&str; 2] = ["--admin-key", "root"];

/// `action` is `load` or `unload`.
async fn change(server: &TestServer, action: &str, body: Value) -> (u16, Value) {
    server.send(server.request(Method::POST, &format!("/admin/models/{action}")).bearer_auth("root").json(&body)).await
}

/// A model on demand whose KV pool makes it need a little over 100 MiB. The pool takes no memory until it is used.
fn on_demand(name: &str) -> Value {
    let kv_cache_config = json!({"max_tokens": TOKENS_IN_100_MIB});
    json!({"model": path_of("llama3"), "served_model_name": name, "on_demand": true, "kv_cache_config": kv_cache_config})
}

const TOKENS_IN_100_MIB: usize = (100 << 20) / KV_BYTES_PER_TOKEN;
/// Three layers, each with two keys and two values of 64 elements of two bytes.
const KV_BYTES_PER_TOKEN: usize = 1536;
/// Two such models fit in it, and three do not.
const BUDGET: [&str; 2] = ["--memory-budget-gib", "0.27"];

#[tokio::test]
async fn the_routes_are_off_without_an_admin_key_and_take_no_other() {
    let (server, _) = TestServer::fake(&[]).await;
    let (status, refusal) = change(&server, "unload", json!({"model": "llama3"})).await;
    assert!(status == 404 && refusal.to_string().contains("--admin-key"), "{refusal}");

    let (server, _) = TestServer::fake(&["--admin-key", "other", "--api-key", "root"]).await;
    for action in ["load", "unload"] {
        assert_eq!(change(&server, action, json!({"model": "llama3"})).await.0, 401);
    }
    assert_eq!(server.send(server.request(Method::GET, "/v1/models").bearer_auth("other")).await.0, 401);
}

#[tokio::test]
async fn a_model_comes_and_goes_and_so_can_the_first() {
    let server = serve_file(json!({"model": path_of("llama3")}), &ADMIN).await.unwrap();
    assert_eq!(answering(&server, EMBEDDINGS, "e").await, 404);
    let embedder = json!({"model": path_of("pooling/bert_mean"), "served_model_name": "e", "max_seq_len": 20});
    assert_eq!(change(&server, "load", embedder).await, (200, json!({"id": "e", "status": "loaded"})));
    assert_eq!(answering(&server, EMBEDDINGS, "e").await, "e");
    assert_eq!(server.get("/v1/models/e").await.1["max_model_len"], 20);

    assert_eq!(change(&server, "unload", json!({"model": "llama3"})).await.0, 200);
    assert_eq!(answering(&server, CHAT, "llama3").await, 404);
    assert_eq!(change(&server, "unload", json!({"model": "e"})).await.0, 200);
    assert_eq!(change(&server, "unload", json!({"model": "e"})).await.0, 404);
    assert_eq!(listed(&server, "id").await, json!([]));
    for path in ["/health", "/health_generate", "/metrics", "/prometheus/metrics", "/v2/health/ready"] {
        assert_eq!(server.get(path).await.0, 200, "{path}");
    }

    assert_eq!(change(&server, "load", json!({"model": path_of("qwen3")})).await.0, 200);
    assert_eq!(answering(&server, CHAT, "llama3").await, "qwen3");
}

#[tokio::test]
async fn a_load_that_is_refused_harms_nothing() {
    let server = serve_file(json!({"models": [on_demand("a")]}), &[ADMIN, BUDGET].concat()).await.unwrap();
    assert_eq!(answering(&server, CHAT, "a").await, "a");
    let damaged = Folder::of("pooling/bert_mean");
    damaged.write("1_Pooling/config.json", "{");
    let huge = json!({"model": path_of("llama3"), "kv_cache_config": {"max_tokens": 3 * TOKENS_IN_100_MIB}});
    for (body, cause) in [
        (json!({}), "model"),
        (json!({"model": "/no/such/folder"}), "/no/such/folder"),
        (json!({"model": damaged.arg()}), "1_Pooling/config.json"),
        (json!({"model": path_of("qwen3"), "served_model_name": "a"}), "`a` is served already"),
        (json!({"model": path_of("qwen3"), "host": "x"}), "`host` is not a key of one model"),
        (huge, "of the memory budget of 277 MiB"),
    ] {
        let (status, refusal) = change(&server, "load", body).await;
        assert!(status == 400 && refusal.to_string().contains(cause), "no `{cause}` in: {status} {refusal}");
        assert_eq!((listed(&server, "id").await, listed(&server, "status").await), (json!(["a"]), json!([null])));
    }
    assert_eq!(series(&server, "request_success_total", "").await, 1.0);
}

#[tokio::test]
async fn unloading_waits_for_the_streams_of_every_route() {
    for (path, body) in [
        (CHAT, chat(json!({}))),
        (COMPLETIONS, completion(json!({}))),
        (RESPONSES, json!({"input": "Hi", "store": false})),
        (MESSAGES, crate::messages::asking(json!({}))),
        ("/v2/models/llama3/generate_stream", json!({"text_input": "Hi"})),
    ] {
        let (server, backend) = ScriptedChat::serve(json!({"model": path_of("llama3")}), &ADMIN).await;
        let fake = backend.fakes().remove(0);
        fake.script([
            Step::Emit(server.encode("Start").await),
            Step::Hang,
            Step::Emit(server.encode("Z").await),
            Step::Eos,
        ]);
        let stream = server.stream(path, &body).await;

        let mut unloading = Box::pin(change(&server, "unload", json!({"model": "llama3"})));
        tokio::select! {
            early = &mut unloading => panic!("{path}: {early:?}"),
            () = async { while listed(&server, "id").await != json!([]) {} } => {}
        }
        assert_eq!(answering(&server, CHAT, "llama3").await, 404);
        fake.resume();
        let (events, (status, _)) = tokio::join!(stream.collect(), unloading);
        let text = Value::from(events).to_string();
        assert!(status == 200 && text.contains("Z\"") && !text.contains("\"error\":{"), "{path}: {text}");
    }
}

#[tokio::test]
async fn a_model_on_demand_loads_once_and_the_least_recently_used_makes_room() {
    let server = serve_file(json!({"models": (["a", "b", "c"].map(on_demand))}), &BUDGET).await.unwrap();
    assert_eq!(server.get("/health_generate").await.0, 200);
    assert_eq!(listed(&server, "status").await, json!(["unloaded", "unloaded", "unloaded"]));
    assert_eq!(join_all((0..8).map(|_| answering(&server, CHAT, "a"))).await, ["a"; 8]);
    // A model's counts begin when it is loaded.
    assert_eq!(series(&server, "request_success_total", "model_name=\"a\"").await, 8.0);
    for (name, statuses) in [
        ("b", json!([null, null, "unloaded"])),
        ("a", json!([null, null, "unloaded"])),
        ("c", json!([null, "unloaded", null])),
        ("b", json!(["unloaded", null, null])),
    ] {
        assert_eq!(answering(&server, CHAT, name).await, name);
        assert_eq!(listed(&server, "status").await, statuses, "after {name}");
    }
    assert_eq!(series(&server, "model_loaded", "model_name=\"a\"").await, 0.0);
}

#[tokio::test]
async fn a_model_that_is_at_work_never_makes_room() {
    let server = serve_file(json!({"models": (["a", "b", "c"].map(on_demand))}), &BUDGET).await.unwrap();
    let held = [server.state().for_model(Some("a")).await.unwrap(), server.state().for_model(Some("b")).await.unwrap()];
    assert_eq!(answering(&server, CHAT, "c").await, 429);
    assert_eq!(listed(&server, "status").await, json!([null, null, "unloaded"]));
    let [_of_a, of_b] = held;
    drop(of_b);
    assert_eq!(answering(&server, CHAT, "c").await, "c");
    assert_eq!(listed(&server, "status").await, json!([null, "unloaded", null]));
}

#[tokio::test]
async fn a_model_that_has_failed_can_be_loaded_again() {
    let models = json!([path_of("llama3"), path_of("pooling/bert_mean")]);
    let (server, backend) = ScriptedChat::serve(json!({"models": models}), &ADMIN).await;
    backend.fakes()[0].die("out of luck");
    eventually("it has failed", || server.status().failure.is_some()).await;
    assert_eq!(answering(&server, EMBEDDINGS, "x").await, "bert_mean");
    assert_eq!(change(&server, "unload", json!({"model": "llama3"})).await.0, 200);
    assert_eq!(change(&server, "load", json!({"model": path_of("llama3")})).await.0, 200);
    assert_eq!(answering(&server, CHAT, "x").await, "llama3");
    assert_eq!(listed(&server, "id").await, json!(["llama3", "bert_mean"]));
    assert_eq!(server.get("/health").await, (200, json!("")));
}

#[tokio::test]
async fn a_load_leaves_room_for_the_largest_model_on_demand() {
    let server = serve_file(json!({"models": [on_demand("a")]}), &[ADMIN, BUDGET].concat()).await.unwrap();
    let resident = |name| with(on_demand(name), json!({"on_demand": false}));
    assert_eq!(change(&server, "load", resident("b")).await.0, 200);
    assert_eq!(change(&server, "load", resident("c")).await.0, 400);
    assert_eq!(answering(&server, CHAT, "a").await, "a");
}

#[tokio::test]
async fn a_batch_goes_on_when_another_model_than_its_own_is_unloaded() {
    let database = Database::sqlite();
    let file = json!({"models": [path_of("llama3"), {"model": path_of("llama3"), "served_model_name": "b"}], "max_batch_size": 1});
    let (server, backend) = ScriptedChat::serve(file, &[&ADMIN[..], &["--store", &database.url]].concat()).await;
    let fake = backend.fakes().remove(1);
    fake.script([Step::Hang]);
    let item = |id| json!({"custom_id": id, "params": crate::messages::asking(json!({"model": "b", "max_tokens": 1}))});
    let batch = server.ok(BATCHES, &json!({"requests": [item("item-0"), item("item-1")]})).await;
    eventually("the first item runs", || fake.requests().len() == 1).await;
    assert_eq!(change(&server, "unload", json!({"model": "llama3"})).await.0, 200);
    fake.script([]);
    fake.resume();
    crate::batches::results(&server, &batch).await;
    assert_eq!(fake.requests().len(), 2);
}
