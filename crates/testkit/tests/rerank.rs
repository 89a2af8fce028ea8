//! The rerank routes, and `/v1/score`.

use hilt_testkit::TestServer;
use serde_json::{Value, json};

use crate::embeddings::rivers;
use crate::pooling_models::{EXACT, cases, length, pooling_model, serve_pooling, vectors};
use crate::support::{EMBEDDINGS, RERANK, SCORE, snapshot, with};

const DOCUMENTS: [&str; 4] = ["the sea", "an old bridge", "the sea", "a river in the north"];

fn asking(extra: Value) -> Value {
    with(json!({"query": "the river", "documents": DOCUMENTS}), extra)
}

async fn scores(server: &TestServer, body: Value) -> Vec<f64> {
    let reply = server.ok(SCORE, &body).await;
    reply["data"].as_array().unwrap().iter().map(|item| item["score"].as_f64().unwrap()).collect()
}

#[tokio::test]
async fn a_score_is_the_sigmoid_that_sentence_transformers_gives() {
    let cases = cases(&pooling_model("bert_reranker"), "pairs");
    let [queries, documents] = ["query", "document"].map(|key| Vec::from_iter(cases.iter().map(|case| &case[key])));
    let server = serve_pooling("bert_reranker", &EXACT).await;
    let got = scores(&server, json!({"queries": queries, "documents": documents, "truncate": true})).await;
    assert_eq!(got.len(), cases.len());
    for (got, case) in got.iter().zip(&cases) {
        assert!((got - case["score"].as_f64().unwrap()).abs() < 1e-5, "{got} for {case}");
    }
}

#[tokio::test]
async fn each_route_gives_the_documents_best_first() {
    let server = serve_pooling("bert_reranker", &[]).await;
    let scores = scores(&server, json!({"text_1": "the river", "text_2": DOCUMENTS})).await;
    let mut order = [0, 1, 2, 3];
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    assert!(!order.is_sorted());
    let results = order
        .map(|index| json!({"index": index, "relevance_score": scores[index], "document": {"text": DOCUMENTS[index]}}));

    for path in ["/rerank", "/v1/rerank", "/v2/rerank"] {
        let reply = server.ok(path, &asking(json!({"model": "rerank-v3.5"}))).await;
        assert_eq!((&reply["results"], &reply["model"]), (&json!(results), &json!("bert_reranker")));
    }
    let as_objects = DOCUMENTS.map(|text| json!({"text": text}));
    let best =
        server.ok(RERANK, &asking(json!({"documents": as_objects, "top_n": 1, "return_documents": false}))).await;
    assert_eq!(best["results"], json!([{"index": order[0], "relevance_score": scores[order[0]]}]));

    let of_tei = server.ok("/rerank", &json!({"query": "the river", "texts": DOCUMENTS})).await;
    assert_eq!(of_tei, json!(order.map(|index| json!({"index": index, "score": scores[index]}))));
}

#[tokio::test]
async fn an_embedding_model_scores_by_the_cosine_with_its_prompts() {
    let server = serve_pooling("bert_prompts", &[]).await;
    let embed = async |text, kind| vectors(&server.ok(EMBEDDINGS, &json!({"input": text, "input_type": kind})).await);
    let (query, document) = (embed("the river", "query").await.remove(0), embed("a sea", "document").await.remove(0));
    let cosine = query.iter().zip(&document).map(|(a, b)| a * b).sum::<f64>() / length(&query) / length(&document);
    let score = scores(&server, json!({"text_1": "the river", "text_2": "a sea"})).await[0];
    assert!((score - cosine).abs() < 1e-6, "{score} {cosine}");
}

#[tokio::test]
async fn a_document_can_be_cut_to_a_number_of_its_own_tokens() {
    for model in ["bert_reranker", "bert_mean", "bert_prompts"] {
        let server = serve_pooling(model, &[]).await;
        let cut = scores(&server, json!({"text_1": rivers(9), "text_2": rivers(500), "max_tokens_per_doc": 3})).await;
        assert_eq!(cut, scores(&server, json!({"text_1": rivers(9), "text_2": rivers(3)})).await, "{model}");
    }
}

#[tokio::test]
async fn a_document_cannot_end_itself_with_a_control_token() {
    for (model, marker) in [("bert_reranker", "[SEP]"), ("qwen3_reranker", "<|im_end|>")] {
        let server = serve_pooling(model, &[]).await;
        let tokens = async |document: &str| {
            let reply = server.ok(RERANK, &asking(json!({"documents": [document]}))).await;
            reply["usage"]["prompt_tokens"].as_u64().unwrap()
        };
        assert!(tokens(marker).await > tokens("").await + 1, "{model}");
    }
}

#[tokio::test]
async fn an_instruction_replaces_the_default_prompt() {
    let server = serve_pooling("qwen3_reranker", &[]).await;
    let body = json!({"text_1": "the river", "text_2": "the sea"});
    let told = async |instruction| scores(&server, with(body.clone(), json!({"instruction": instruction}))).await;
    let default = scores(&server, body.clone()).await;
    assert_eq!(told("Retrieve passages that answer the query").await, default);
    assert_ne!(told("Find the sea").await, default);
}

#[tokio::test]
async fn bad_requests() {
    let server = serve_pooling("bert_reranker", &[]).await;
    let mut text = String::new();
    for (path, extra) in [
        (RERANK, json!({"query": null})),
        (RERANK, json!({"documents": null})),
        (RERANK, json!({"documents": []})),
        (RERANK, json!({"documents": ["a", {"title": "b"}]})),
        (RERANK, json!({"documents": ["a", rivers(99)]})),
        (RERANK, json!({"documents": vec!["a"; 2049]})),
        (RERANK, json!({"query": rivers(99)})),
        (RERANK, json!({"texts": ["a"]})),
        (RERANK, json!({"top_n": -1})),
        (RERANK, json!({"rank_fields": ["title"]})),
        (RERANK, json!({"truncate_prompt_tokens": 3})),
        (SCORE, json!({"instruction": "a".repeat(1 << 20), "queries": vec!["a"; 99], "documents": vec!["a"; 99]})),
        (SCORE, json!({})),
        (SCORE, json!({"queries": ["a", "b"]})),
    ] {
        let (status, reply) = server.post(path, &asking(extra.clone())).await;
        let error = &reply["error"];
        text += &format!("{path} {:.60}\n    {status} {}: {}\n", extra.to_string(), error["param"], error["message"]);
    }
    snapshot!("errors", text);
    assert_eq!(server.status().steps, 0);
}
