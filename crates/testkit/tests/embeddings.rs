//! `/v1/embeddings` and `/embed`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hilt_executor::kernels::Dtype;
use hilt_testkit::{TestServer, eventually};
use serde_json::{Value, json};

use crate::pooling_models::{cases, distance, length, pooling_model, serve_pooling, vectors};
use crate::support::{CHAT, EMBEDDINGS, chat, numbers, series, snapshot, with};

/// Each word is one token of the tiny checkpoints'.
pub(crate) fn rivers(count: usize) -> String {
    vec!["river"; count].join(" ")
}

async fn embedded(server: &TestServer, body: Value) -> Vec<Vec<f64>> {
    vectors(&server.ok(EMBEDDINGS, &body).await)
}

#[tokio::test]
async fn texts_and_their_ids_give_the_same_vectors_in_order() {
    let server = serve_pooling("bert_mean", &[]).await;
    let mut cases = cases(&pooling_model("bert_mean"), "texts");
    cases.retain(|case| case["is_truncated"] == false);
    let [texts, ids] = ["text", "tokens"].map(|key| Vec::from_iter(cases.iter().map(|case| &case[key])));

    let mut reply =
        server.ok(EMBEDDINGS, &json!({"input": texts, "model": "text-embedding-3-small", "user": "u"})).await;
    let expected = vectors(&reply);
    assert_eq!(embedded(&server, json!({"input": ids})).await, expected);
    assert_eq!(embedded(&server, json!({"input": texts[3]})).await, expected[3..4]);
    assert_eq!(embedded(&server, json!({"input": ids[3]})).await, expected[3..4]);

    let tokens: usize = ids.iter().map(|ids| numbers(ids).len()).sum();
    let item = |(index, vector)| json!({"object": "embedding", "index": index, "embedding": vector});
    assert_eq!(reply["data"].take(), Value::from_iter(expected.iter().enumerate().map(item)));
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    assert_eq!(reply, json!({"object": "list", "model": "bert_mean", "data": null, "usage": usage}));
}

#[tokio::test]
async fn base64_has_the_same_floats() {
    let server = serve_pooling("bert_mean", &[]).await;
    let reply = server.ok(EMBEDDINGS, &json!({"input": "the river", "encoding_format": "base64"})).await;
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let floats = embedded(&server, json!({"input": "the river"})).await.remove(0);
    assert_eq!(Dtype::F32.decode(&bytes), Vec::from_iter(floats.into_iter().map(|x| x as f32)));
}

#[tokio::test]
async fn fewer_dimensions_are_normalized_again_only_if_the_vector_was() {
    let server = serve_pooling("bert_mean", &[]).await;
    let body = json!({"input": "the river"});
    let raw = embedded(&server, with(body.clone(), json!({"normalize": false}))).await.remove(0);
    assert!(length(&raw) > 2.0);
    let short = embedded(&server, with(body.clone(), json!({"dimensions": 8}))).await.remove(0);
    assert!(distance(&short, &Vec::from_iter(raw[..8].iter().map(|x| x / length(&raw[..8])))) < 1e-6);
    assert_eq!(embedded(&server, with(body, json!({"dimensions": 8, "normalize": false}))).await[0], raw[..8]);
}

#[tokio::test]
async fn teis_route_gives_bare_vectors_of_length_one_and_its_own_errors() {
    // This model does not normalize.
    let server = serve_pooling("bert_prompts", &[]).await;
    let raw = embedded(&server, json!({"input": ["the river", "a sea"], "input_type": "query"})).await;
    let body = json!({"inputs": ["the river", "a sea"], "prompt_name": "query"});
    assert_eq!(server.ok("/embed", &with(body.clone(), json!({"normalize": false}))).await, json!(raw));
    let unit = numbers(&server.ok("/embed", &body).await[1]);
    assert!(distance(&unit, &Vec::from_iter(raw[1].iter().map(|x| x / length(&raw[1])))) < 1e-6);

    let (status, error) = server.post("/embed", &json!({"inputs": rivers(99)})).await;
    assert!(status == 400 && error["error_type"] == "Validation", "{error}");
    assert!(error["error"].as_str().unwrap().contains("is 64 tokens"), "{error}");
    server.ok("/embed", &json!({"inputs": rivers(99), "truncate": true, "truncation_direction": "Left"})).await;
}

#[tokio::test]
async fn truncation_keeps_the_special_tokens_and_the_side_that_was_asked_for() {
    let server = serve_pooling("bert_mean", &[]).await;
    let text = format!("north water {} town bridge", rivers(100_000));
    for (options, kept) in [
        (json!({"truncate_prompt_tokens": 5}), "north water river".into()),
        (json!({"truncate_prompt_tokens": 5, "truncation_side": "left"}), "river town bridge".into()),
        (json!({"truncate_prompt_tokens": -1}), format!("north water {}", rivers(44))),
        (json!({"truncate_prompt_tokens": 512}), format!("north water {}", rivers(44))),
    ] {
        let cut = embedded(&server, with(json!({"input": text}), options.clone())).await;
        assert_eq!(cut, embedded(&server, json!({"input": kept})).await, "{options}");
    }
}

#[tokio::test]
async fn bad_requests() {
    let server = serve_pooling("bert_mean", &[]).await;
    let mut text = String::new();
    for extra in [
        json!({"input": null}),
        json!({"input": []}),
        json!({"input": [[7], []]}),
        json!({"input": 7}),
        json!({"input": ["a", 7]}),
        json!({"input": [7, 99_999]}),
        json!({"input": [-1]}),
        json!({"input": vec!["a"; 2049]}),
        json!({"input": ["a", rivers(47)]}),
        json!({"input": rivers(100_000)}),
        json!({"input": vec![7; 49]}),
        json!({"input": "", "add_special_tokens": false}),
        json!({"input": [7], "prompt_name": "query"}),
        json!({"prompt_name": "summary"}),
        json!({"prompt_name": "query", "input_type": "query"}),
        json!({"dimensions": 0}),
        json!({"dimensions": 9999}),
        json!({"encoding_format": "hex"}),
        json!({"embed_dtype": "float16"}),
        json!({"truncate_prompt_tokens": 0}),
        json!({"truncate_prompt_tokens": 2}),
        json!({"priority": 2}),
    ] {
        let (status, reply) = server.post(EMBEDDINGS, &with(json!({"input": "a"}), extra.clone())).await;
        text += &format!(
            "{:.60}\n    {status} {}: {}\n",
            extra.to_string(),
            reply["error"]["param"],
            reply["error"]["message"]
        );
    }
    for body in [chat(json!({})), chat(json!({"model": "bert_mean"}))] {
        let (status, reply) = server.post(CHAT, &body).await;
        text += &format!("{body}\n    {status} {}\n", reply["error"]["message"]);
    }
    snapshot!("errors", text);
    assert_eq!(server.status().steps, 0);
}

#[tokio::test]
async fn bulk_work_fills_the_queue_only_for_other_bulk_work_and_until_its_client_leaves() {
    let server = serve_pooling("bert_mean", &["--max-queue-size", "0", "--max-batch-size", "1"]).await;
    let many = json!({"input": vec![vec![7; 48]; 2048], "priority": 0});
    let refused = async {
        eventually("the first request is at work", || server.status().steps > 0).await;
        server.ok(EMBEDDINGS, &json!({"input": "a"})).await;
        server.post(EMBEDDINGS, &json!({"input": "a", "priority": 0.2})).await
    };
    tokio::select! {
        biased;
        (status, reply) = refused => assert_eq!(status, 429, "{reply}"),
        _ = async { loop { server.ok(EMBEDDINGS, &many).await; } } => {}
    }
    eventually("nothing is left", || server.status().running + server.status().waiting == 0).await;
    server.ok(EMBEDDINGS, &json!({"input": "a", "priority": 0.2})).await;
}

#[tokio::test]
async fn requests_are_counted_and_probes_are_not() {
    for model in ["bert_mean", "bert_reranker", "qwen3_reranker"] {
        let server = serve_pooling(model, &[]).await;
        server.ok(EMBEDDINGS, &json!({"input": [[7, 8, 9], [7]]})).await;
        server.post(EMBEDDINGS, &json!({"input": []})).await;
        assert_eq!(server.get("/health_generate").await, (200, json!("Generation health check OK")));
        assert_eq!(server.status().steps, 2);
        for (name, expected) in [
            ("request_success_total", 1.0),
            ("request_error_total", 1.0),
            ("prompt_tokens_total", 4.0),
            ("generation_tokens_total", 0.0),
            ("e2e_request_latency_seconds_count", 1.0),
            ("request_queue_time_seconds_count", 1.0),
        ] {
            assert_eq!(series(&server, name, model).await, expected, "{name}");
        }
    }
}

#[tokio::test]
async fn the_example_that_swagger_ui_offers_for_each_body_is_served() {
    let server = serve_pooling("bert_mean", &[]).await;
    let document = server.get("/openapi.json").await.1;
    for path in [EMBEDDINGS, "/embed", "/v1/rerank", "/v1/score"] {
        server
            .ok(path, &document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"])
            .await;
    }
}
