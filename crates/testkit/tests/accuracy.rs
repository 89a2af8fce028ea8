//! The tiny checkpoints against what `transformers` computes in float32.

use hilt_executor::kernels::Isa;
use hilt_testkit::{TestServer, tiny_model};
use serde_json::json;

use crate::support::{COMPLETIONS, errors, largest, numbers, read_json};

const MODELS: [&str; 1] = ["llama3"];

#[tokio::test]
async fn every_token_matches_with_f32_kv_on_every_instruction_set() {
    for model in MODELS {
        for isa in Isa::available() {
            let args = ["--kv-cache-dtype", "f32", "--cpu-kernels", isa.name()];
            let error = largest(&errors(&TestServer::cpu(&tiny_model(model), &args).await.unwrap(), model).await);
            println!("{model} on {}: largest error {error:.6}", isa.name());
            assert!(error < 0.001, "{model} on {}: {error}", isa.name());
        }
    }
}

#[tokio::test]
async fn the_mean_error_is_small_with_the_default_kv() {
    for model in MODELS {
        let errors = errors(&TestServer::cpu(&tiny_model(model), &[]).await.unwrap(), model).await;
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        println!("{model}: mean error {mean:.6}");
        assert!(mean < 0.005, "{model}: {mean}");
    }
}

#[tokio::test]
async fn greedy_decoding_matches() {
    for model in MODELS {
        let server = TestServer::cpu(&tiny_model(model), &["--kv-cache-dtype", "f32"]).await.unwrap();
        for prompt in read_json(&tiny_model(model).join("expected.json"))["prompts"].as_array().unwrap() {
            let body = json!({
                "prompt": prompt["ids"], "temperature": 0, "max_tokens": 8, "ignore_eos": true,
                "detokenize": false, "logprobs": 0,
            });
            let choice = &server.ok(COMPLETIONS, &body).await["choices"][0];
            assert_eq!(choice["token_ids"], prompt["greedy_ids"], "{model}");
            let scores = numbers(&choice["logprobs"]["token_logprobs"]);
            for (got, expected) in scores.iter().zip(numbers(&prompt["greedy_logprobs"])) {
                assert!((got - expected).abs() < 0.001, "{model}: {got} for {expected}");
            }
        }
    }
}
