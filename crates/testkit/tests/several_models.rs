//! One server with several models: which one a request gets, their settings, and what happens when one fails.

use std::path::Path;
use std::sync::{Arc, Mutex};

use hilt_executor::{Executor, Limits, PoolingEngine, Task};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{FakeGenerator, TestServer, tiny_model};
use serde_json::{Value, json};

use crate::outside_device::cpu;
use crate::support::{
    CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RERANK, RESPONSES, chat, completion, llama, series, with, with_yaml,
};
use crate::{batches, messages};

pub(crate) fn path_of(model: &str) -> String {
    tiny_model(model).to_str().unwrap().into()
}

/// A scripted executor for each model that generates, and the real engine for the others.
#[derive(Clone, Default)]
pub(crate) struct ScriptedChat(Arc<Mutex<Vec<FakeGenerator>>>);

impl ScriptedChat {
    /// `file` is the YAML file, as JSON.
    pub(crate) async fn serve(file: Value, args: &[&str]) -> (TestServer, Self) {
        let backend = Self::default();
        let settings = with_yaml(&file.to_string(), &[&["--backend", "scripted"], args].concat()).unwrap();
        (TestServer::start(&settings, &Registry::builtin().with_backend(backend.clone())).await.unwrap(), backend)
    }

    /// In the order that they were loaded in.
    pub(crate) fn fakes(&self) -> Vec<FakeGenerator> {
        self.0.lock().unwrap().clone()
    }
}

impl Backend for ScriptedChat {
    fn name(&self) -> &str {
        "scripted"
    }

    fn can_pool(&self) -> bool {
        true
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        if settings.engine.task != Some(Task::Generate) {
            return Ok(Arc::new(PoolingEngine::start(cpu(), folder, &settings.engine)?));
        }
        let fake = FakeGenerator::new(Limits { max_seq_len: 8192, vocab_size: 1000 });
        self.0.lock().unwrap().push(fake.clone());
        Ok(Arc::new(fake))
    }
}

pub(crate) async fn serve_file(file: Value, args: &[&str]) -> Result<TestServer, String> {
    let settings = with_yaml(&file.to_string(), &[&["--backend", "cpu"], args].concat())?;
    TestServer::start(&settings, &Registry::builtin()).await.map_err(|error| format!("{error:#}"))
}

/// The value of one key for each model in `/v1/models`.
pub(crate) async fn listed(server: &TestServer, key: &str) -> Value {
    server.get("/v1/models").await.1["data"].as_array().unwrap().iter().map(|model| model[key].clone()).collect()
}

/// The name of the model that answers on this route, or else the status.
pub(crate) async fn answering(server: &TestServer, path: &str, model: impl Into<Value>) -> Value {
    let body = match path {
        EMBEDDINGS => json!({"input": "a"}),
        RERANK => json!({"query": "a", "documents": ["b"]}),
        COMPLETIONS => completion(json!({"max_tokens": 1})),
        RESPONSES => json!({"input": "Hi", "max_output_tokens": 16, "store": false}),
        _ => chat(json!({"max_tokens": 1})),
    };
    match server.post(path, &with(body, json!({"model": model.into()}))).await {
        (200, mut reply) => reply["model"].take(),
        (status, _) => status.into(),
    }
}

async fn serve_five(args: &[&str]) -> TestServer {
    let models = ["pooling/bert_reranker", "pooling/bert_mean", "llama3", "qwen3", "pooling/modernbert"].map(path_of);
    serve_file(json!({}), &[&models.each_ref().map(String::as_str), args].concat()).await.unwrap()
}

#[tokio::test]
async fn a_name_picks_its_model_and_any_other_the_first_that_can_serve_the_route() {
    let server = serve_five(&["--served-model-name", "judge"]).await;
    assert_eq!(listed(&server, "id").await, json!(["judge", "bert_mean", "llama3", "qwen3", "modernbert"]));
    assert_eq!(listed(&server, "task").await, json!(["rerank", "embed", null, null, "embed"]));
    assert_eq!(server.get("/v1/models/modernbert").await.1["max_model_len"], 96);
    for (path, first, other) in [
        (CHAT, "llama3", "qwen3"),
        (COMPLETIONS, "llama3", "qwen3"),
        (RESPONSES, "llama3", "qwen3"),
        (EMBEDDINGS, "bert_mean", "modernbert"),
        (RERANK, "judge", "modernbert"),
    ] {
        assert_eq!(answering(&server, path, Value::Null).await, first);
        assert_eq!(answering(&server, path, "gpt-4o").await, first);
        assert_eq!(answering(&server, path, other).await, other);
    }
    assert_eq!(answering(&server, MESSAGES, "claude-opus").await, "llama3");
    assert_eq!(answering(&server, MESSAGES, "qwen3").await, "qwen3");
    assert_eq!(answering(&server, CHAT, "bert_mean").await, 400);
    assert_eq!(answering(&server, EMBEDDINGS, "llama3").await, 400);
}

#[tokio::test]
async fn with_strict_names_any_other_is_a_404_that_lists_them() {
    let server = serve_five(&["--strict-model-names"]).await;
    for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, RERANK] {
        assert_eq!(answering(&server, path, "gpt-4o").await, 404, "{path}");
    }
    let refusal = server.post(CHAT, &chat(json!({"model": "gpt-4o"}))).await.1;
    assert!(refusal["error"]["message"].as_str().unwrap().contains("`llama3`, `qwen3`"), "{refusal}");
    assert_eq!(answering(&server, CHAT, "qwen3").await, "qwen3");
    assert_eq!(answering(&server, CHAT, Value::Null).await, "llama3");
}

#[tokio::test]
async fn each_model_answers_as_it_would_alone_while_the_others_work() {
    let server = serve_five(&[]).await;
    let body = |model| completion(json!({"model": model, "max_tokens": 40, "temperature": 0, "logprobs": 1}));
    let (of_llama, of_qwen, passages) = (body("llama3"), body("qwen3"), json!({"input": vec!["the old river"; 300]}));
    let (llamas, qwens, vectors) = tokio::join!(
        server.ok(COMPLETIONS, &of_llama),
        server.ok(COMPLETIONS, &of_qwen),
        server.ok(EMBEDDINGS, &passages)
    );
    assert_eq!(llamas["choices"], llama(&[]).await.ok(COMPLETIONS, &of_llama).await["choices"]);
    let qwen = TestServer::cpu(&tiny_model("qwen3"), &[]).await.unwrap();
    assert_eq!(qwens["choices"], qwen.ok(COMPLETIONS, &of_qwen).await["choices"]);
    assert_eq!(vectors, crate::pooling_models::serve_pooling("bert_mean", &[]).await.ok(EMBEDDINGS, &passages).await);

    for (model, tokens) in [("llama3", 40.0), ("qwen3", 40.0), ("bert_mean", 0.0)] {
        let label = format!("model_name=\"{model}\"");
        assert_eq!(series(&server, "request_success_total", &label).await, 1.0);
        assert_eq!(series(&server, "generation_tokens_total", &label).await, tokens);
    }
    // Prometheus refuses a scrape in which a family is declared twice.
    let text = server.get("/prometheus/metrics").await.1;
    assert_eq!(text.as_str().unwrap().matches("# TYPE trtllm_request_success").count(), 1);
}

#[tokio::test]
async fn the_tokenizer_tritons_routes_and_batches_go_by_the_name_too() {
    let database = crate::database::Database::sqlite();
    let models = json!([path_of("llama3"), {"model": path_of("llama3"), "served_model_name": "b"}, path_of("pooling/bert_mean")]);
    let (server, backend) = ScriptedChat::serve(json!({"models": models}), &["--store", &database.url]).await;
    let counts = || Vec::from_iter(backend.fakes().iter().map(|fake| fake.requests().len()));

    let tokens = server.ok("/tokenize", &json!({"model": "bert_mean", "prompt": "the river"})).await["tokens"].take();
    assert_eq!(tokens, crate::pooling_models::cases(&tiny_model("pooling/bert_mean"), "texts")[0]["tokens"]);

    server.ok("/v2/models/b/generate", &json!({"text_input": "Hi"})).await;
    assert_eq!(counts(), [0, 1]);
    server.ok("/v2/models/tensorrt_llm/generate", &json!({"text_input": "Hi"})).await;
    assert_eq!(counts(), [1, 1]);

    let item =
        |(id, model)| json!({"custom_id": id, "params": messages::asking(json!({"model": model, "max_tokens": 1}))});
    let items = [("item-0", "b"), ("item-1", "claude"), ("item-2", "b")].map(item);
    batches::results(&server, &server.ok(crate::support::BATCHES, &json!({"requests": items})).await).await;
    assert_eq!(counts(), [2, 3]);
}

#[tokio::test]
async fn a_models_own_keys_beat_the_flags_and_the_top_of_the_file() {
    let models = json!([
        {"model": path_of("llama3"), "max_seq_len": 100},
        {"model": path_of("llama3"), "served_model_name": "second"},
        {"model": path_of("llama3"), "served_model_name": "third", "task": "embed", "max_seq_len": 30},
    ]);
    let file = json!({"max_seq_len": 50, "served_model_name": "first", "models": models});
    let server = serve_file(file.clone(), &[]).await.unwrap();
    assert_eq!(listed(&server, "id").await, json!(["first", "second", "third"]));
    assert_eq!(listed(&server, "max_model_len").await, json!([100, 50, 30]));
    assert_eq!(answering(&server, EMBEDDINGS, "x").await, "third");
    let server = serve_file(file, &["--max-seq-len", "70"]).await.unwrap();
    assert_eq!(listed(&server, "max_model_len").await, json!([100, 70, 30]));
}

#[tokio::test]
async fn a_bad_list_is_refused_with_the_model_that_is_at_fault() {
    let llama = path_of("llama3");
    for (second, cause) in [
        (json!(llama), "two models are named `llama3`"),
        (json!(7), "each entry of `models` must be"),
        (json!({"quantization": "int8"}), "model 2 of the list: it needs the key `model`"),
        (json!({"model": llama, "port": 1}), "`port` is not a key of one model"),
        (json!({"model": llama, "max_batch_size": "many"}), "model 2 of the list: max_batch_size"),
        (json!({"model": "/no/such/folder"}), "the model /no/such/folder"),
    ] {
        let error = serve_file(json!({"models": [llama, second]}), &[]).await.err().unwrap();
        assert!(error.contains(cause), "no `{cause}` in: {error}");
    }
    let error = serve_file(json!({"models": [llama, path_of("qwen3")]}), &["--memory-budget-gib", "0.001"]).await;
    assert!(error.as_ref().err().unwrap().contains("the memory budget is 2 MiB"), "{:?}", error.err());
}

#[tokio::test]
async fn a_model_that_fails_leaves_the_others_serving_until_all_have_failed() {
    let models = json!([path_of("llama3"), path_of("qwen3")]);
    let file = json!({"models": models, "health_config": {"exit_grace_s": 0.001}});
    let (mut server, backend) = ScriptedChat::serve(file, &[]).await;
    backend.fakes()[0].die("out of luck");

    assert_eq!(answering(&server, CHAT, "llama3").await, 500);
    assert_eq!(answering(&server, CHAT, "qwen3").await, "qwen3");
    assert_eq!(server.get("/health").await, (200, json!("Degraded: the model llama3 has failed: out of luck")));
    for (path, status) in [
        ("/health?model=llama3", 503),
        ("/health?model=qwen3", 200),
        ("/health?model=other", 404),
        ("/health_generate", 200),
        ("/health_generate?model=llama3", 500),
        ("/v2/health/live", 200),
        ("/v2/models/llama3/ready", 400),
        ("/v2/models/qwen3/ready", 200),
    ] {
        assert_eq!(server.get(path).await.0, status, "{path}");
    }
    assert_eq!(listed(&server, "status").await, json!(["failed", null]));
    assert_eq!(series(&server, "model_failed", "llama3").await, 1.0);
    assert_eq!(series(&server, "model_failed", "qwen3").await, 0.0);

    backend.fakes()[1].die("the same");
    assert!(server.exit().await.unwrap_err().to_string().contains("out of luck"));
}
