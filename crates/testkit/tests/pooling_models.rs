//! Embedding models and rerankers, against what sentence-transformers gives for the tiny checkpoints in `models/pooling`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use hilt_executor::kernels::{Cpu, Device, Dtype, Isa};
use hilt_executor::{EngineConfig, Executor, PoolingEngine, PoolingInput, PoolingRequest, Refusal, Request};
use hilt_testkit::{TestServer, tiny_model};
use serde_json::{Value, json};

use crate::outside_device::{OutsideDevice, cpu};
use crate::support::{EMBEDDINGS, SCORE, largest, numbers, read_json};

pub(crate) const EMBEDDERS: [&str; 6] =
    ["bert_mean", "bert_dense", "bert_prompts", "xlm_roberta", "modernbert", "qwen3_embedding"];
pub(crate) const RERANKERS: [&str; 5] =
    ["bert_reranker", "xlm_roberta_reranker", "modernbert_reranker", "qwen3_reranker", "qwen3_classifier"];
/// With this the CPU multiplies in f32.
pub(crate) const EXACT: [&str; 2] = ["--kv-cache-dtype", "f32"];

pub(crate) fn pooling_model(name: &str) -> PathBuf {
    tiny_model(&format!("pooling/{name}"))
}

pub(crate) async fn serve_pooling(name: &str, args: &[&str]) -> TestServer {
    TestServer::cpu(&pooling_model(name), args).await.unwrap()
}

/// The `texts` or the `pairs` of a checkpoint, with their expected outputs.
pub(crate) fn cases(folder: &Path, kind: &str) -> Vec<Value> {
    read_json(&folder.join("expected.json"))[kind].as_array().unwrap().clone()
}

/// The vectors in a reply of `/v1/embeddings`.
pub(crate) fn vectors(reply: &Value) -> Vec<Vec<f64>> {
    reply["data"].as_array().unwrap().iter().map(|item| numbers(&item["embedding"])).collect()
}

pub(crate) fn length(vector: &[f64]) -> f64 {
    vector.iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// The length of the difference, as a share of the expected length. Unlike a cosine, it also sees a wrong scale.
pub(crate) fn distance(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let difference: Vec<_> = got.iter().zip(expected).map(|(got, expected)| got - expected).collect();
    length(&difference) / length(expected)
}

/// The largest distance of an embedding, or the largest error of a logit, over a checkpoint's cases. Each must have the expected
/// number of tokens.
pub(crate) async fn worst_error(server: &TestServer, folder: &Path) -> f64 {
    let mut errors = Vec::new();
    for case in cases(folder, "texts") {
        let body = json!({"input": case["text"], "prompt_name": case["prompt_name"], "truncate": case["is_truncated"]});
        let reply = server.ok(EMBEDDINGS, &body).await;
        assert_eq!(reply["usage"]["prompt_tokens"], numbers(&case["tokens"]).len(), "{folder:?}: {body}");
        errors.push(distance(&vectors(&reply)[0], &numbers(&case["embedding"])));
    }
    for case in cases(folder, "pairs") {
        let body = json!({
            "text_1": case["query"], "text_2": case["document"], "truncate": case["is_truncated"], "use_activation": false,
        });
        let reply = server.ok(SCORE, &body).await;
        assert_eq!(reply["usage"]["prompt_tokens"], numbers(&case["tokens"]).len(), "{folder:?}: {body}");
        errors.push((reply["data"][0]["score"].as_f64().unwrap() - case["logits"][0].as_f64().unwrap()).abs());
    }
    largest(&errors)
}

/// Every checkpoint must be within the tolerance, when it is served with these flags.
pub(crate) async fn check_all(args: &[&str], tolerance: f64) {
    let mut errors = Vec::new();
    for model in EMBEDDERS.into_iter().chain(RERANKERS) {
        errors.push((model, worst_error(&serve_pooling(model, args).await, &pooling_model(model)).await));
    }
    println!("{args:?}: {errors:?}");
    assert!(errors.iter().all(|&(_, error)| error < tolerance), "{errors:?}");
}

#[tokio::test]
async fn in_f32_each_gives_what_sentence_transformers_gives() {
    check_all(&EXACT, 1e-4).await;
}

#[tokio::test]
async fn in_16_bits_each_is_close_to_that() {
    // These are the default kernels, and the next best, which multiply integers if the first multiply bf16.
    for isa in Isa::all().into_iter().take(2) {
        // bf16 keeps half as many bits of an input as 16-bit integers do. Its bound is the one that it has on CUDA.
        let is_bf16 = Cpu::new(isa, NonZeroUsize::MIN).unwrap().precision() == Dtype::Bf16;
        check_all(&["--cpu-kernels", isa.name()], if is_bf16 { 0.1 } else { 0.01 }).await;
    }
}

#[tokio::test]
async fn in_int8_each_is_near_that() {
    check_all(&["--quantization", "int8"], 0.15).await;
}

#[tokio::test]
async fn a_classifier_gives_the_logits_of_its_labels_and_does_not_rerank() {
    let folder = pooling_model("bert_classifier");
    let engine = PoolingEngine::start(cpu(), &folder, &EngineConfig::default()).unwrap();
    for case in cases(&folder, "pairs") {
        let ids = |key: &str| Vec::from_iter(numbers(&case[key]).into_iter().map(|id| id as u32));
        let mut input = PoolingInput::new(ids("tokens"));
        input.token_types = ids("token_types");
        let pooled = engine.pool(PoolingRequest::new(vec![input])).await.unwrap();
        let logits = Vec::from_iter(pooled.vectors[0].iter().map(|&logit| f64::from(logit)));
        assert!(distance(&logits, &numbers(&case["logits"])) < 0.01, "{logits:?} for {case}");
    }
    assert!(matches!(engine.generate(Request::new(vec![1])).await, Err(Refusal::WrongTask(_))));

    let server = serve_pooling("bert_classifier", &[]).await;
    assert_eq!(vectors(&server.ok(EMBEDDINGS, &json!({"input": "the river"})).await)[0].len(), 3);
    let (status, refusal) = server.post(SCORE, &json!({"text_1": "a", "text_2": "b"})).await;
    assert!(status == 400 && refusal.to_string().contains("it has 3 labels"), "{refusal}");
}

#[tokio::test]
async fn on_the_cpu_a_vector_does_not_depend_on_its_company() {
    let mut rng = fastrand::Rng::with_seed(24);
    for model in EMBEDDERS.into_iter().chain(RERANKERS) {
        // Half of the inputs begin alike, since a decoder computes what they share only once.
        let shared = Vec::from_iter((0..40).map(|_| rng.u32(5..200)));
        let mut input = |index: usize| -> Vec<u32> {
            let start = &shared[..index % 2 * rng.usize(30..=40)];
            start.iter().copied().chain((0..rng.usize(1..=48 - start.len())).map(|_| rng.u32(5..200))).collect()
        };
        let inputs = Vec::from_iter((0..24).map(&mut input));
        for precision in [&[][..], &EXACT, &["--quantization", "int8"]] {
            let server = serve_pooling(model, &[precision, &["--threads", "1"]].concat()).await;
            let mut alone = Vec::new();
            for input in &inputs {
                alone.extend(vectors(&server.ok(EMBEDDINGS, &json!({"input": input})).await));
            }
            let server = serve_pooling(model, &[precision, &["--threads", "3"]].concat()).await;
            let together = vectors(&server.ok(EMBEDDINGS, &json!({"input": inputs})).await);
            assert!(together == alone, "{model} {precision:?}");
        }
    }
}

#[tokio::test]
async fn one_step_serves_several_requests() {
    let server = serve_pooling("bert_mean", &["--max-batch-size", "4", "--max-queue-delay", "100"]).await;
    let bodies = [1, 40, 3, 9].map(|len| json!({"input": vec![7; len]}));
    // The delay would outlast the client's patience, so only a full step can end it.
    join_all(bodies.iter().map(|body| server.ok(EMBEDDINGS, body))).await;
    assert_eq!(server.status().steps, 1);
}

#[test]
fn a_device_without_the_operations_is_refused_by_name() {
    for model in ["bert_mean", "qwen3_embedding"] {
        let started = PoolingEngine::start(OutsideDevice::new(|| {}), &pooling_model(model), &EngineConfig::default());
        let error = started.err().unwrap().to_string();
        assert!(error.contains("this model needs `Device::"), "{error}");
    }
}
