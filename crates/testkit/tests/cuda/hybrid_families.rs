//! Families with recurrent layers or latent attention, through the engine.
//!
//! `every_outside_family_is_within_the_bf16_tolerance` compares their prompts with `transformers`. These tests are about
//! generation, so they have the CPU score whatever tokens the GPU drew. In f32 that is within 0.002 of `transformers`.

use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use hilt_executor::kernels::Dtype;
use hilt_executor::{Engine, EngineConfig, NGram, Request, Sampling};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::updated;

use super::{OUTSIDE_FAMILY_TOLERANCE, errors_of_generated_tokens, gpu};
use crate::outside_device::cpu;
use crate::sliding_windows::scored;
use crate::support::prompt;
use crate::{cache_tiers, families, later_families};

const FAMILIES: [&str; 9] = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "nemotron_h",
    "granitemoehybrid",
    "lfm2",
    "lfm2_moe",
    "deepseek_v3",
    "glm4_moe_lite",
];

fn folders() -> Vec<PathBuf> {
    let is_wanted = |folder: &PathBuf| FAMILIES.iter().any(|family| folder.ends_with(family));
    let folders: Vec<_> = families::folders().into_iter().filter(is_wanted).collect();
    assert_eq!(folders.len(), FAMILIES.len());
    folders
}

/// The longest prompt takes two steps.
fn config() -> EngineConfig {
    updated!(EngineConfig { max_batch_size: 4, max_seq_len: Some(128), max_num_tokens: 60, ..EngineConfig::for_gpu() })
}

async fn run_together(engine: &Engine, requests: &[Request]) -> Vec<Outcome> {
    join_all(requests.iter().map(async |request| Outcome::of(engine, request.clone()).await.unwrap())).await
}

/// Checks the mean error of the generated tokens' logprobs.
///
/// Where two experts all but tie, rounding can choose the other one, and that token's error can be above 1. So the mean is
/// fair only over about a hundred tokens.
async fn assert_within_tolerance(folder: &Path, requests: &[Request], outcomes: &[Outcome]) {
    let exact = updated!(EngineConfig { kv_dtype: Dtype::F32, max_seq_len: Some(128), ..EngineConfig::default() });
    let exact = Engine::start(cpu(), folder, &exact).unwrap();
    let mut errors = Vec::new();
    for (request, outcome) in requests.iter().zip(outcomes) {
        errors.extend(errors_of_generated_tokens(&exact, request, outcome).await);
    }
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("{}: mean error {mean:.4} over {} tokens", folder.display(), errors.len());
    assert!(mean < OUTSIDE_FAMILY_TOLERANCE, "{}: {mean}", folder.display());
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn decoding_is_within_the_bf16_tolerance_with_graphs_and_overlap_on_and_off() {
    let settings = [(0, false), (usize::MAX, true), (0, true), (usize::MAX, false)];
    for folder in folders() {
        let mut expected = None;
        let mut all_requests = Vec::new();
        let mut all_outcomes = Vec::new();
        for (seed, (largest, overlap)) in (0..).zip(settings) {
            let config = updated!(EngineConfig { overlap, ..config() });
            let engine = Engine::start(gpu().with_max_graph_batch(largest), &folder, &config).unwrap();
            // Only a request that is alone has the same batches, and so the same bits, with overlap as without.
            let alone = Outcome::of(&engine, scored(prompt(1, 85), 8)).await.unwrap().tokens;
            assert_eq!(&alone, expected.get_or_insert_with(|| alone.clone()), "{}", folder.display());

            // The first goes on from the cache. Three sequences leave a row of their bucket empty.
            let requests = [(1, 85, 8), (2, 17, 12), (3, 20, 10)].map(|(text, len, max_tokens)| {
                let sampling = updated!(Sampling { seed, ..Sampling::default() });
                updated!(Request { sampling, ..scored(prompt(text, len), max_tokens) })
            });
            let outcomes = run_together(&engine, &requests).await;
            assert!(outcomes[0].metrics.cached_tokens > 0);
            // Every chunk of a prompt is too long for a graph. So the buckets are 1, 2 and 4, and none is captured twice.
            let counters = hilt_cuda_sim::counters().unwrap();
            assert!(counters.graph_captures <= 3 && (counters.graph_launches > 0) == (largest > 0), "{counters:?}");
            all_requests.extend(requests);
            all_outcomes.extend(outcomes);
        }
        assert_within_tolerance(&folder, &all_requests, &all_outcomes).await;
    }
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn rejected_drafts_leave_no_trace() {
    // The model all but tosses a coin between two tokens, so that drafts are right about half the time.
    let requests = [1, 2].map(|seed| {
        let logit_bias = [(0, 100.0), (1, 100.0)].into();
        let sampling = updated!(Sampling { seed, logit_bias, temperature: 8.0, ..Sampling::default() });
        updated!(Request { sampling, ..scored(prompt(seed, 10), 48) })
    });
    let speculation = Some(NGram { max_draft_len: 4, max_matching_ngram_size: 2, is_use_oldest: true });
    for folder in folders() {
        let engine = Engine::start(gpu(), &folder, &updated!(EngineConfig { speculation, ..config() })).unwrap();
        let outcomes = run_together(&engine, &requests).await;
        let totals = outcomes.iter().map(|outcome| outcome.metrics.drafts.totals());
        let (drafted, accepted) = totals.fold((0, 0), |sums, totals| (sums.0 + totals.0, sums.1 + totals.1));
        assert!(0 < accepted && accepted < drafted, "{}: {accepted} of {drafted}", folder.display());
        assert_within_tolerance(&folder, &requests, &outcomes).await;
    }
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn exported_kv_and_state_continue_on_another_gpu() {
    for folder in folders() {
        let engine = || Engine::start(gpu(), &folder, &config()).unwrap();
        let request = scored(prompt(1, 70), 8);
        let exporter = engine();
        let exporting = updated!(Request { export_kv: true, max_tokens: 1, ..request.clone() });
        let imported_kv = Outcome::of(&exporter, exporting).await.unwrap().kv.unwrap();
        // Both go on from the same 64 tokens, so they have the same batches.
        let expected = Outcome::of(&exporter, request.clone()).await.unwrap();
        let outcome = Outcome::of(&engine(), updated!(Request { imported_kv, ..request })).await.unwrap();
        assert_eq!([expected.metrics.cached_tokens, outcome.metrics.cached_tokens], [64; 2], "{}", folder.display());
        assert_eq!(outcome.tokens, expected.tokens, "{}", folder.display());
    }
}

#[tokio::test]
async fn evicted_blocks_and_snapshots_come_back_from_host_memory() {
    let config = updated!(EngineConfig { kv_dtype: Dtype::Bf16, overlap: true, ..cache_tiers::small() });
    let start = |config: &EngineConfig| Engine::start(gpu(), &later_families::model("qwen3_5"), config).unwrap();
    cache_tiers::assert_evicted_prefix_comes_back(start, &config).await;
}
