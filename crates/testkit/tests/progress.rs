//! The engine says how far it has come with its weights, and with a prompt.

use std::num::NonZeroUsize;

use hilt_executor::kernels::{Cpu, Isa};
use hilt_executor::{Engine, EngineConfig, Event, Executor, LoadProgress, Request};
use hilt_testkit::tiny_model;
use serde_json::json;

use crate::support::{COMPLETIONS, llama, prompt, series};

#[tokio::test]
async fn a_load_counts_every_tensor_and_a_prompt_every_chunk() {
    let progress = LoadProgress::default();
    let mut config = EngineConfig::default();
    config.load_progress = Some(progress.clone());
    config.max_num_tokens = 32;
    let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
    let engine = Engine::start(cpu, &tiny_model("llama3"), &config).unwrap();
    assert_eq!(progress.total_bytes(), Some(progress.done_bytes()));

    let mut request = Request::new(prompt(1, 80));
    request.max_tokens = 3;
    request.report_prompt_progress = true;
    let mut generation = engine.generate(request).await.unwrap();
    let mut reports = Vec::new();
    while let Some(event) = generation.next().await {
        if let Event::PromptProgress { tokens } = event {
            reports.push(tokens);
        }
    }
    assert_eq!(reports, [32, 64, 80]);
}

#[tokio::test]
async fn prompt_tokens_are_counted_once_and_before_the_reply_ends() {
    let server = llama(&["--max-num-tokens", "32", "--max-batch-size", "2"]).await;
    let counted = async || series(&server, "prompt_tokens_total", "").await;
    let body = json!({"prompt": prompt(1, 80), "n": 64, "max_tokens": 150, "ignore_eos": true});
    let mut stream = server.stream(COMPLETIONS, &body).await;
    while stream.next().await.unwrap()["choices"][0]["text"] == "" {}
    assert_eq!((counted().await, series(&server, "num_requests_completed_total", "").await), (80.0, 0.0));
    drop(stream);

    // Most of the first prompt now comes from the cache.
    server.ok(COMPLETIONS, &json!({"prompt": [prompt(1, 80), prompt(2, 40)], "n": 2, "max_tokens": 2})).await;
    assert_eq!(counted().await, 200.0);
}
