//! Embedding models and rerankers.

use hilt_executor::kernels::{BidirectionalAttention, check};
use serde_json::json;

use super::{GPU_FLAGS, gpu};
use crate::pooling_models::{cases, check_all, distance, pooling_model, serve_pooling, vectors};
use crate::several_models::{answering, path_of, serve_file};
use crate::support::{CHAT, EMBEDDINGS, RERANK, numbers};

#[test]
fn the_encoders_operations_match_the_reference() {
    // The longest sequences take several blocks of queries and of keys, and the windows begin and end inside those.
    for (heads, dim, radius) in [(2, 32, None), (1, 64, Some(64)), (3, 8, Some(0)), (1, 96, Some(17)), (1, 128, None)] {
        let shape = BidirectionalAttention { heads, dim, radius };
        let findings = check::encoder(&mut gpu(), shape, &[1, 211, 64, 65, 2]).unwrap();
        assert_eq!(findings.len(), 6);
        for finding in findings {
            finding.check().unwrap_or_else(|error| panic!("{shape:?}: {error}"));
        }
    }
}

#[tokio::test]
async fn each_checkpoint_is_as_close_to_sentence_transformers_as_bf16_allows() {
    hilt_cuda_sim::install().unwrap();
    check_all(&GPU_FLAGS, 0.1).await;
}

#[tokio::test]
async fn a_ragged_step_in_int8_gives_each_input_its_own_vector() {
    hilt_cuda_sim::install().unwrap();
    for model in ["bert_mean", "modernbert", "qwen3_embedding"] {
        let server = serve_pooling(model, &[&GPU_FLAGS[..], &["--quantization", "int8"]].concat()).await;
        let cases = cases(&pooling_model(model), "texts");
        let inputs = Vec::from_iter(cases.iter().map(|case| &case["tokens"]));
        for (got, case) in vectors(&server.ok(EMBEDDINGS, &json!({"input": inputs})).await).iter().zip(&cases) {
            let error = distance(got, &numbers(&case["embedding"]));
            assert!(error < 0.1, "{model}: {error}");
        }
    }
}

#[tokio::test]
async fn three_models_share_one_gpu() {
    hilt_cuda_sim::install().unwrap();
    let models = ["llama3", "pooling/bert_mean", "pooling/bert_reranker"].map(path_of);
    let server = serve_file(json!({"models": models}), &GPU_FLAGS).await.unwrap();
    let answers = [CHAT, EMBEDDINGS, RERANK].map(|path| answering(&server, path, "any"));
    assert_eq!(futures_util::future::join_all(answers).await, ["llama3", "bert_mean", "bert_reranker"]);
    assert_eq!(server.get("/health").await, (200, json!("")));
}
