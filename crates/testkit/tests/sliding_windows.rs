//! Layers with a sliding window give their old blocks back, and no result changes.
//!
//! The expected results come from a device that lacks `Operation::KvGroups`, on which every layer keeps every token.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::join_all;
use hilt_executor::model::Preset;
use hilt_executor::{Engine, EngineConfig, Executor, KvBlocks, NGram, Request, Sampling};
use hilt_testkit::conformance::{self, Outcome};
use hilt_testkit::{TestServer, eventually, tiny_model, updated};
use serde_json::json;

use crate::disaggregation::{assert_handoff_changes_nothing, worker_config};
use crate::outside_device::{OutsideDevice, cpu};
use crate::support::{Folder, prompt, with_yaml};

/// Every layer has a window; two of three do; and the last of two does.
fn windowed_models() -> [Folder; 3] {
    let qwen2 = Folder::of("qwen2");
    qwen2.set("config.json", json!({"use_sliding_window": true, "max_window_layers": 1, "sliding_window": 70}));
    [Folder::of("mistral"), Folder::of("gpt_oss"), qwen2]
}

/// The tokens are brought within the smallest vocabulary that a test model has.
pub(crate) fn scored(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let prompt: Vec<u32> = prompt.into_iter().map(|token| token % 250).collect();
    updated!(Request { max_tokens, logprobs: Some(5), ..Request::new(prompt) })
}

#[tokio::test]
async fn on_gpt_oss_8000_tokens_hold_little_over_half_the_bytes_and_give_the_same_logits() {
    // The KV heads and the window are the real ones. The rest is small, so that the test is quick.
    let mut model = Preset::GptOss20b.scaled_down(2, 64);
    model.heads.kv = 8;
    let config = updated!(EngineConfig { max_seq_len: Some(8192), max_iterations: 1000, ..EngineConfig::default() });
    let run = async |engine: Engine| {
        let outcome = Outcome::of(&engine, scored(prompt(1, 7990), 10)).await.unwrap();
        let last_step = engine.take_iterations().pop().unwrap().status;
        (outcome.tokens, last_step.kv_blocks_used * engine.kv_format().unwrap().block_bytes)
    };
    let (tokens, bytes) = run(Engine::with_random_weights(cpu(), &model, &config).unwrap()).await;
    let (expected, all_bytes) =
        run(Engine::with_random_weights(OutsideDevice::new(|| {}), &model, &config).unwrap()).await;
    assert_eq!(tokens, expected);
    assert!((0.5..=0.55).contains(&(bytes as f64 / all_bytes as f64)), "{bytes} of {all_bytes}");
}

#[tokio::test]
async fn results_are_the_same_to_the_bit_when_chunked_cached_preempted_speculated_and_overlapped() {
    for model in windowed_models() {
        let plain = |config: &EngineConfig| Engine::start(OutsideDevice::new(|| {}), model.path(), config).unwrap();
        assert_scheduling_changes_nothing(model.path(), plain).await;
    }
}

/// The expected results come from the engine that `plain` starts, with room for every request.
pub(crate) async fn assert_scheduling_changes_nothing(model: &Path, plain: impl Fn(&EngineConfig) -> Engine) {
    assert_scheduling_changes_nothing_for(model, &EngineConfig::default(), plain, |_, requests| requests).await;
}

/// The same for engines with these `settings`. `complete` may change the requests for each engine, within a context of 288 tokens.
pub(crate) async fn assert_scheduling_changes_nothing_for(
    model: &Path,
    settings: &EngineConfig,
    plain: impl Fn(&EngineConfig) -> Engine,
    complete: impl Fn(&Engine, Vec<Request>) -> Vec<Request>,
) {
    let mut rng = Rng::with_seed(9);
    let request = |seed: u64| {
        // A few favoured tokens make a random model repeat itself, so that drafts are often right.
        let logit_bias = (0..rng.u32(2..4)).map(|token| (token, 30.0)).collect();
        let sampling = updated!(Sampling { seed, logit_bias, ..Sampling::default() });
        let prompt = [prompt(seed % 2, rng.usize(0..180)), prompt(100 + seed, 9)].concat();
        updated!(Request { sampling, ..scored(prompt, rng.usize(40..90)) })
    };
    let requests: Vec<Request> = (0..10).map(request).collect();
    let run = async |engine: &Engine| {
        let requests = complete(engine, requests.clone());
        join_all(requests.into_iter().map(async |request| Outcome::of(engine, request).await.unwrap())).await
    };
    let roomy = updated!(EngineConfig { max_seq_len: Some(288), step_time: None, ..settings.clone() });
    let tight = updated!(EngineConfig { kv_max_tokens: Some(288), max_num_tokens: 29, ..roomy.clone() });
    let ngram = Some(NGram { max_draft_len: 7, max_matching_ngram_size: 2, is_use_oldest: true });
    let configs = [
        roomy.clone(),
        tight.clone(),
        updated!(EngineConfig { enable_block_reuse: false, ..tight.clone() }),
        updated!(EngineConfig { speculation: ngram, cheap_rows: 16, ..tight.clone() }),
        updated!(EngineConfig { overlap: true, ..tight }),
    ];

    let expected = run(&plain(&roomy)).await;
    for config in &configs {
        let engine = Engine::start(cpu(), model, config).unwrap();
        // Whether a round preempts depends on how close together its requests arrive, so it may take several.
        for round in 1.. {
            let outcomes = run(&engine).await;
            for (outcome, expected) in outcomes.iter().zip(&expected) {
                assert_eq!(outcome.tokens, expected.tokens, "{model:?} with {config:?}");
            }
            let any_draft_was_right = outcomes.iter().any(|outcome| outcome.metrics.drafts.totals().1 > 0);
            assert_eq!(any_draft_was_right, config.speculation.is_some());
            eventually("every block is returned", || engine.status().kv_blocks_used == 0).await;
            if config.kv_max_tokens.is_none() || engine.status().preemptions > 0 {
                break;
            }
            assert!(round < 20, "nothing was preempted with {config:?}");
        }
    }
}

#[tokio::test]
async fn a_prefix_is_reused_up_to_any_block() {
    for model in windowed_models() {
        let engine = Engine::start(cpu(), model.path(), &EngineConfig::default()).unwrap();
        let first = prompt(1, 500);
        for (shared, cached) in [(500, 0), (500, 480), (100, 96), (33, 32), (31, 0)] {
            let outcome = Outcome::of(&engine, scored([&first[..shared], &[1, 2]].concat(), 1)).await.unwrap();
            assert_eq!(outcome.metrics.cached_tokens, cached);
        }
    }
}

/// Any leading part of an export can be imported. `cuda.rs` runs this too.
pub(crate) async fn assert_imports_change_nothing(engine: impl Fn() -> Engine) {
    let request = scored(prompt(1, 170), 30);
    let exporter = engine();
    // This leaves the prompt in the cache, and its first blocks outside the window.
    let expected = Outcome::of(&exporter, request.clone()).await.unwrap();
    let exported = Outcome::of(&exporter, updated!(Request { export_kv: true, ..request.clone() })).await.unwrap();
    assert_eq!(exported.tokens, expected.tokens);
    let blocks = exported.kv.unwrap().0;
    assert_eq!(blocks.len(), 5);
    for count in [5, 2] {
        let imported_kv = KvBlocks(blocks[..count].to_vec().into());
        let outcome = Outcome::of(&engine(), updated!(Request { imported_kv, ..request.clone() })).await.unwrap();
        assert_eq!(outcome.metrics.cached_tokens, 32 * count);
        assert_eq!(outcome.tokens, expected.tokens);
    }
}

#[tokio::test]
async fn exported_kv_continues_in_another_engine() {
    let config = updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 32, ..EngineConfig::default() });
    for model in windowed_models() {
        assert_imports_change_nothing(|| Engine::start(cpu(), model.path(), &config).unwrap()).await;
    }
}

#[tokio::test]
async fn workers_hand_off_over_http() {
    let model = tiny_model("gpt_oss");
    let settings = with_yaml(&worker_config(), &[model.to_str().unwrap(), "--backend", "cpu"]).unwrap();
    let server = async || TestServer::start(&settings, &hilt_serve::Registry::builtin()).await.unwrap();
    assert_handoff_changes_nothing(&server().await, &server().await, &server().await).await;
}

#[tokio::test]
async fn it_conforms() {
    let config = updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 24, ..EngineConfig::default() });
    conformance::check(Arc::new(Engine::start(cpu(), &tiny_model("gpt_oss"), &config).unwrap())).await.unwrap();
}
