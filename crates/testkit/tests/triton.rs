//! Triton's generate API.

use hilt_testkit::{Step, TestServer, eventually};
use serde_json::{Value, json};

use crate::support::{llama, llama_with_yaml, raw_stream, saying, snapshot};

const GENERATE: &str = "/v2/models/tensorrt_llm/generate";
const STREAM: &str = "/v2/models/tensorrt_llm/generate_stream";

#[tokio::test]
async fn the_twelve_metrics_come_as_strings() {
    let server = llama(&[]).await;
    let prompt = "What is a paged KV cache? ".repeat(4);
    let body = json!({"text_input": prompt, "max_tokens": 10, "sampling_param_return_perf_metrics": true});
    let (first, second) = (server.ok(GENERATE, &body).await, server.ok(GENERATE, &body).await);
    let fields = first.as_object().unwrap();
    assert!(fields.len() == 3 + 12 && fields.values().all(Value::is_string), "{first}");
    assert!(
        first["text_output"].as_str().unwrap().starts_with(&prompt) && first["text_output"] == second["text_output"]
    );

    let number = |reply: &Value, name: &str| reply[name].as_str().unwrap().parse::<f64>().unwrap();
    let times = ["arrival", "first_scheduled", "first_token", "last_token"];
    assert!(times.map(|name| number(&first, &format!("{name}_time_ns"))).is_sorted_by(|a, b| a < b), "{first}");
    let blocks = server.encode(&prompt).await.len().div_ceil(32) as f64;
    assert_eq!((&first["kv_cache_hit_rate"], number(&first, "kv_cache_missed_block")), (&json!("0.0"), blocks));
    assert_eq!(number(&second, "kv_cache_hit_rate"), (blocks - 1.0) / blocks);
}

#[tokio::test]
async fn drafts_are_among_them() {
    let server = llama_with_yaml("speculative_config: {decoding_type: NGram, max_draft_len: 2}", &[]).await;
    let body = json!({"text_input": "a", "logit_bias": {"5": 100}, "max_tokens": 9, "return_perf_metrics": true});
    let reply = server.ok(GENERATE, &body).await;
    let drafts = ["total_draft_tokens", "total_accepted_draft_tokens", "acceptance_rate"].map(|name| &reply[name]);
    assert_eq!(drafts, ["4", "4", "1.0"]);
}

#[tokio::test]
async fn replies_streams_and_errors() {
    let (server, fake) = saying("It is so. And more").await;
    let asks = json!({"return_finish_reason": true, "return_stop_reason": true, "return_cumulative_logprob": true});
    let mut text = String::new();
    for (path, body) in [
        (GENERATE, json!({"text_input": "Well? "})),
        (GENERATE, json!({"id": "7", "text_input": ["Well? "], "sampling_param_stop": ["."], "parameters": asks})),
        (GENERATE, json!({"text_input": "Well? ", "max_tokens": 2, "sampling_param_exclude_input_from_output": true})),
        ("/v2/models/llama3/versions/1/generate", json!({"text_input": "Well? ", "stop": false})),
        ("/v2/models/llama3/versions/2/generate", json!({"text_input": "Well? "})),
        ("/v2/models/llama/generate", json!({"text_input": "Well? "})),
        ("/v2/models/llama3/ready", json!({})),
        (GENERATE, json!({"prompt": "Well? "})),
        (GENERATE, json!({"text_input": ["a", "b"]})),
        (GENERATE, json!({"text_input": "a", "streaming": true})),
        (GENERATE, json!({"text_input": "a", "parameters": 1})),
        (GENERATE, json!({"text_input": "a", "sampling_param_best_of": 2})),
        (GENERATE, json!({"text_input": "a", "sampling_param_temperature": -1})),
        (GENERATE, json!({"text_input": "a", "priority": 2})),
        (GENERATE, json!({"stop": true})),
    ] {
        let (status, reply) = server.post(path, &body).await;
        text += &format!("POST {path} {body}\n{status} {reply}\n\n");
    }
    text += &raw_stream(&server, STREAM, &json!({"text_input": "? ", "max_tokens": 3, "parameters": asks})).await;
    text += &raw_stream(&server, STREAM, &json!({"text_input": "? ", "streaming": false})).await;
    fake.script([Step::Emit(server.encode("It").await), Step::Fail("planted".into())]);
    text += &raw_stream(&server, STREAM, &json!({"text_input": "? "})).await;
    snapshot!("generate", text);
}

#[tokio::test]
async fn inputs_reach_the_executor_wherever_they_are() {
    let (server, fake) = TestServer::fake(&[]).await;
    for (inputs, expected) in [
        (json!({}), (32, 0.0, 0, false)),
        (json!({"max_tokens": 3, "top_k": 4}), (3, 1.0, 4, false)),
        (json!({"sampling_param_max_tokens": [2], "max_tokens": 3, "sampling_param_top_k": null}), (2, 0.0, 0, false)),
        (json!({"parameters": {"temperature": 0.5, "sampling_param_return_perf_metrics": true}}), (32, 0.5, 0, true)),
    ] {
        server.ok(GENERATE, &crate::support::with(json!({"text_input": "a"}), inputs)).await;
        let got = fake.requests().pop().unwrap();
        assert_eq!((got.max_tokens, got.sampling.temperature, got.sampling.top_k, got.return_perf_metrics), expected);
    }
}

#[tokio::test]
async fn stop_cancels_the_request_with_that_id_alone() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Hang]);
    let body = |id: &str| json!({"id": id, "text_input": "a", "return_finish_reason": true});
    let (first, _second) = (server.stream(STREAM, &body("1")).await, server.stream(STREAM, &body("2")).await);
    server.ok(GENERATE, &json!({"id": "1", "stop": true})).await;
    assert_eq!(first.collect().await[0]["finish_reason"], "cancelled");
    eventually("only the other runs", || server.status().running == 1).await;
}

#[tokio::test]
async fn metadata_under_a_name_with_a_slash() {
    let (server, _) = TestServer::fake(&["--served-model-name", "org/my model"]).await;
    for name in ["org/my%20model", "org%2Fmy%20model", "org/my%20model/versions/1"] {
        assert_eq!(server.get(&format!("/v2/models/{name}/ready")).await, (200, json!("")));
        let model = server.get(&format!("/v2/models/{name}")).await.1;
        assert_eq!((&model["name"], &model["versions"]), (&json!("org/my model"), &json!(["1"])));
        assert_eq!(model["inputs"][0], json!({"name": "text_input", "datatype": "BYTES", "shape": [1]}));
    }
    assert_eq!(server.get("/v2/models/%FF").await.0, 400);
    let wrong = server.request(reqwest::Method::GET, GENERATE).send().await.unwrap();
    assert_eq!((wrong.status().as_u16(), wrong.headers()["allow"].as_bytes()), (405, &b"POST"[..]));

    // The outputs that it declares are those that it can give.
    let asks =
        ["perf_metrics", "finish_reason", "stop_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens"];
    let asks: serde_json::Map<_, _> = asks.map(|name| (format!("return_{name}"), true.into())).into_iter().collect();
    let reply = server.ok(GENERATE, &json!({"text_input": "a", "parameters": asks})).await;
    let outputs = server.get("/v2/models/tensorrt_llm/config").await.1["output"].take();
    assert!(outputs.as_array().unwrap().iter().all(|output| reply[output["name"].as_str().unwrap()].is_string()));
    assert_eq!(outputs.as_array().unwrap().len() + 2, reply.as_object().unwrap().len());
}

#[tokio::test]
async fn with_the_setting_a_stream_has_only_the_new_text() {
    let (server, fake) = TestServer::fake(&["--triton-stream-deltas"]).await;
    fake.script([Step::Emit(server.encode("One, two.").await), Step::Eos]);
    for (extra, text) in [(json!({}), "One, two."), (json!({"exclude_input_from_output": false}), "Count: One, two.")] {
        let body = crate::support::with(json!({"text_input": "Count: "}), extra);
        let events = server.stream("/v2/models/tensorrt_llm/generate_stream", &body).await.collect().await;
        assert_eq!(events.iter().map(|event| event["text_output"].as_str().unwrap()).collect::<String>(), text);
    }
    let whole = server.ok("/v2/models/tensorrt_llm/generate", &json!({"text_input": "Count: "})).await;
    assert_eq!(whole["text_output"], "Count: One, two.");
}
