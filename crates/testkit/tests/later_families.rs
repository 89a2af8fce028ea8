//! The engine's features on Mixtral and the families after it. `quantized_checkpoints.rs` checks their arithmetic.

use std::path::PathBuf;

use hilt_executor::{DraftModel, Engine, EngineConfig, Executor, NGram, Request, Sampling};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{tiny_model, updated};

use crate::outside_device::{OutsideDevice, cpu};
use crate::sliding_windows::{assert_imports_change_nothing, assert_scheduling_changes_nothing, scored};
use crate::support::prompt;

const FAMILIES: [&str; 9] =
    ["gemma3", "gemma4_edge", "gemma4_moe", "glm4_moe", "minimax_m2", "ministral3", "mistral3", "mixtral", "phi3"];
/// The tiny Phi-3 rotates a sequence of more tokens than this by its long factors.
const SHORT_CONTEXT: usize = 64;

pub(crate) fn model(family: &str) -> PathBuf {
    tiny_model(&format!("quantized/gguf_{family}/model.gguf"))
}

fn engine(family: &str, config: &EngineConfig) -> Engine {
    Engine::start(cpu(), &model(family), config).unwrap()
}

fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let sampling = updated!(Sampling { temperature: 0.0, ..Sampling::default() });
    updated!(Request { sampling, ..scored(prompt, max_tokens) })
}

#[tokio::test]
async fn results_are_the_same_to_the_bit_when_chunked_cached_preempted_speculated_and_overlapped() {
    for family in FAMILIES {
        let one_at_a_time = |config: &EngineConfig| {
            engine(family, &updated!(EngineConfig { max_batch_size: 1, enable_block_reuse: false, ..config.clone() }))
        };
        assert_scheduling_changes_nothing(&model(family), one_at_a_time).await;
    }
}

#[tokio::test]
async fn exported_kv_continues_in_another_engine() {
    let config = updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 32, ..EngineConfig::default() });
    for family in FAMILIES {
        assert_imports_change_nothing(|| engine(family, &config)).await;
    }
}

#[tokio::test]
async fn each_is_its_own_perfect_draft_model() {
    for family in FAMILIES {
        assert_is_its_own_perfect_draft_model(family).await;
    }
}

pub(crate) async fn assert_is_its_own_perfect_draft_model(family: &str) {
    let request = greedy(prompt(1, 50), 40);
    let expected = Outcome::of(&engine(family, &EngineConfig::default()), request.clone()).await.unwrap();
    let draft = updated!(DraftModel { adapts_length: false, ..DraftModel::new(model(family), 3) });
    let config = updated!(EngineConfig { draft_model: Some(draft), step_time: None, ..EngineConfig::default() });
    let outcome = Outcome::of(&engine(family, &config), request).await.unwrap();
    assert_eq!(outcome.tokens, expected.tokens, "{family}");
    let (drafted, accepted) = outcome.metrics.drafts.totals();
    assert!(drafted > 20 && accepted == drafted, "{family}: {accepted} of {drafted}");
}

/// Generation drops the rows that no logits are needed for, and scoring a prompt keeps them all.
#[tokio::test]
async fn layers_that_read_anothers_kv_give_the_same_scores_for_one_row_as_for_all() {
    let engine =
        engine("gemma4_edge", &updated!(EngineConfig { enable_block_reuse: false, ..EngineConfig::default() }));
    let request = greedy(prompt(1, 70), 1);
    let generated = Outcome::of(&engine, request.clone()).await.unwrap().tokens.remove(0);
    let whole = [&request.prompt[..], &[generated.id]].concat();
    let scoring = updated!(Request { prompt_logprobs: Some(5), max_tokens: 1, ..Request::new(whole) });
    assert_eq!(Outcome::of(&engine, scoring).await.unwrap().prompt_logprobs.unwrap().pop(), generated.logprobs);
}

#[test]
fn layers_that_read_anothers_kv_take_no_room_in_the_cache() {
    // Keys and values for 32 tokens in 16 bits. The wider of the two layers with a cache sets the size of both blocks.
    let block_bytes = engine("gemma4_edge", &EngineConfig::default()).kv_format().unwrap().block_bytes;
    assert!((2 * 32 * 2 * (32 + 64)..3 * 2 * 32 * 2 * 64).contains(&block_bytes), "{block_bytes}");
}

#[tokio::test]
async fn with_longrope_each_token_is_what_a_fresh_request_of_that_length_gives() {
    let request = greedy(prompt(1, SHORT_CONTEXT - 6), 14);
    let fresh = engine("phi3", &updated!(EngineConfig { enable_block_reuse: false, ..EngineConfig::default() }));
    let mut tokens = request.prompt.to_vec();
    let mut expected = Vec::new();
    for _ in 0..request.max_tokens {
        let next = updated!(Request { prompt: tokens.clone().into(), max_tokens: 1, ..request.clone() });
        let token = expected.push_mut(Outcome::of(&fresh, next).await.unwrap().tokens.remove(0));
        tokens.push(token.id);
    }

    let speculation = Some(NGram { max_draft_len: 7, max_matching_ngram_size: 1, is_use_oldest: true });
    for config in [
        EngineConfig::default(),
        updated!(EngineConfig { overlap: true, ..EngineConfig::default() }),
        updated!(EngineConfig { speculation, cheap_rows: 16, ..EngineConfig::default() }),
    ] {
        let engine = engine("phi3", &config);
        // The second time, the cache has both the short and the long blocks of the same tokens.
        for cached_tokens in [0, 32] {
            let outcome = Outcome::of(&engine, request.clone()).await.unwrap();
            assert_eq!(outcome.tokens, expected, "{config:?}");
            assert!(outcome.metrics.cached_tokens >= cached_tokens);
        }
    }
}

#[tokio::test]
async fn with_longrope_kv_that_has_grown_long_is_not_exported_for_a_short_prompt() {
    let engine = engine("phi3", &EngineConfig::default());
    for (max_tokens, is_exported) in [(1, true), (20, false)] {
        let request = updated!(Request { export_kv: true, ..greedy(prompt(1, SHORT_CONTEXT), max_tokens) });
        assert_eq!(Outcome::of(&engine, request).await.unwrap().kv.is_some(), is_exported);
    }
}

#[test]
fn a_device_with_only_the_required_methods_is_refused_by_name() {
    for (family, operation) in [
        ("gemma3", "`Device::scale`"),
        ("glm4_moe", "partial rotation"),
        ("minimax_m2", "`Device::set_router`"),
        ("ministral3", "`Device::scale_queries`"),
        ("phi3", "`Device::long_rope_angles`"),
    ] {
        let started = Engine::start(OutsideDevice::new(|| {}), &model(family), &EngineConfig::default());
        let error = started.err().unwrap().to_string();
        assert!(error.contains(&format!("this model needs {operation}")), "{error}");
    }
}
