//! Prompts are read in shorter steps while another request is generating.

use std::time::Duration;

use hilt_executor::{Engine, EngineConfig, Event, Executor, Request};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{tiny_model, updated};

use crate::outside_device::cpu;
use crate::support::prompt;

/// The most prompt tokens in any step, when a long prompt comes while a reply of this length is being generated.
async fn largest_chunk_beside_a_reply_of(max_tokens: usize) -> usize {
    // No step can be this short, so each gets only the few rows that have been seen to be nearly free.
    let streaming_step_time = Some(Duration::from_nanos(1));
    let config = updated!(EngineConfig {
        step_time: None,
        streaming_step_time,
        max_iterations: 10_000,
        ..EngineConfig::default()
    });
    let engine = Engine::start(cpu(), &tiny_model("llama3"), &config).unwrap();
    let mut reply = engine.generate(updated!(Request { max_tokens, ..Request::new(prompt(1, 5)) })).await.unwrap();
    while !matches!(reply.next().await.unwrap(), Event::Tokens(_)) {}
    Outcome::of(&engine, updated!(Request { max_tokens: 2, ..Request::new(prompt(2, 900)) })).await.unwrap();
    engine.take_iterations().iter().map(|step| step.status.last_step.prefill_tokens).max().unwrap()
}

#[tokio::test]
async fn a_prompt_is_cut_up_only_beside_a_stream() {
    assert_eq!(largest_chunk_beside_a_reply_of(1).await, 900);
    assert!(largest_chunk_beside_a_reply_of(100_000).await < 450);
}
