//! The engine's features on models with recurrent layers or latent attention.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use futures_util::future::join_all;
use hilt_executor::{DiskCache, DraftModel, Engine, EngineConfig, Executor, KvBlocks, NGram, Request, Sampling};
use hilt_serve::Registry;
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{TestServer, eventually, updated};
use serde_json::json;

use crate::disaggregation::{prefill, worker_config};
use crate::later_families::{assert_is_its_own_perfect_draft_model, model};
use crate::outside_device::cpu;
use crate::sliding_windows::scored;
use crate::support::{COMPLETIONS, prompt, series, with_yaml};

const RECURRENT: [&str; 7] =
    ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2", "lfm2_moe"];
const LATENT: [&str; 2] = ["deepseek_v3", "glm4_moe_lite"];
const CONTEXT: usize = 256;

/// How often the engine's features were used, so that a test of them cannot pass by never using them.
#[derive(Debug, Default)]
struct Coverage {
    cached_tokens: usize,
    preemptions: u64,
    accepted_drafts: usize,
    rejected_drafts: usize,
    loaded_entries: u64,
}

impl Coverage {
    fn assert_complete(&self) {
        let counts = [self.cached_tokens, self.preemptions as usize, self.accepted_drafts, self.rejected_drafts];
        assert!(counts.into_iter().all(|count| count > 0) && self.loaded_entries > 0, "{self:?}");
    }
}

/// Settings under which an engine is short of something. `round` chooses among its ways of running ahead.
fn random_config(rng: &mut Rng, path: &Path, round: usize) -> EngineConfig {
    let ngram = NGram { max_draft_len: rng.usize(1..8), max_matching_ngram_size: 2, is_use_oldest: true };
    // Rounding its weights makes the model a draft model that is often right, but not always.
    let draft = updated!(DraftModel {
        adapts_length: false,
        quantization: hilt_executor::kernels::Quantization::Int4,
        ..DraftModel::new(path, rng.usize(1..5))
    });
    updated!(EngineConfig {
        max_seq_len: Some(CONTEXT),
        max_batch_size: rng.usize(2..7),
        max_num_tokens: rng.usize(7..150),
        kv_max_tokens: Some(CONTEXT + 32 * rng.usize(0..4)),
        snapshot_interval: 32 * rng.usize(1..4),
        max_snapshots: Some(rng.usize(0..12)),
        host_cache_bytes: if round.is_multiple_of(2) { 1 << 30 } else { 0 },
        speculation: round.is_multiple_of(3).then_some(ngram),
        draft_model: (round % 3 == 1).then_some(draft),
        overlap: round % 3 == 2 || rng.bool(),
        cheap_rows: 16,
        step_time: None,
        ..EngineConfig::default()
    })
}

/// Runs waves of requests that branch off each other's prompts and replies, and compares every token and logprob with those of
/// the same request run alone.
async fn assert_company_changes_nothing(path: &Path, seed: u64, rounds: usize, coverage: &mut Coverage) {
    let rng = &mut Rng::with_seed(seed);
    let plain =
        updated!(EngineConfig { max_seq_len: Some(CONTEXT), enable_block_reuse: false, ..EngineConfig::default() });
    let alone = Engine::start(cpu(), path, &plain).unwrap();
    let mut waves = Vec::new();
    let mut histories = vec![prompt(seed, 120)];
    for _ in 0..3 {
        let mut wave = Vec::new();
        for _ in 0..4 {
            let earlier = rng.choice(&histories).unwrap();
            let shared = if rng.bool() { earlier.len() } else { rng.usize(..earlier.len()) }.min(170);
            let tokens = [&earlier[..shared], &prompt(rng.u64(..), rng.usize(1..20))].concat();
            // A few favoured tokens make a random model repeat itself, so that drafts are often right.
            let logit_bias = (0..rng.u32(2..4)).map(|token| (token, 30.0)).collect();
            let sampling = updated!(Sampling { seed: rng.u64(..), logit_bias, ..Sampling::default() });
            let request = updated!(Request { sampling, ..scored(tokens, rng.usize(20..60)) });
            let expected = Outcome::of(&alone, request.clone()).await.unwrap().tokens;
            histories.push(request.prompt.iter().copied().chain(expected.iter().map(|token| token.id)).collect());
            wave.push((request, expected));
        }
        waves.push(wave);
    }

    let folder = tempfile::TempDir::new().unwrap();
    for round in 0..rounds {
        // A round with a disk finds there what the last such round left.
        let disk_cache = (!round.is_multiple_of(4)).then(|| DiskCache::new(folder.path(), 1 << 30));
        let config = updated!(EngineConfig { disk_cache, ..random_config(rng, path, round) });
        let engine = Engine::start(cpu(), path, &config).unwrap();
        for wave in &waves {
            // A twin of one request is abandoned after its first few events.
            let mut abandoned = engine.generate(rng.choice(wave).unwrap().0.clone()).await.unwrap();
            for _ in 0..rng.usize(0..4) {
                abandoned.next().await;
            }
            drop(abandoned);
            let outcomes = join_all(wave.iter().map(|(request, _)| Outcome::of(&engine, request.clone()))).await;
            for (outcome, (_, expected)) in outcomes.into_iter().map(Result::unwrap).zip(wave) {
                assert_eq!(&outcome.tokens, expected, "{path:?} with {config:?}");
                let (drafted, accepted) = outcome.metrics.drafts.totals();
                coverage.cached_tokens += outcome.metrics.cached_tokens;
                coverage.accepted_drafts += accepted;
                coverage.rejected_drafts += drafted - accepted;
            }
        }
        eventually("every slot is returned", || engine.status().state_slots_used + engine.status().kv_blocks_used == 0)
            .await;
        coverage.preemptions += engine.status().preemptions;
        coverage.loaded_entries += engine.status().lower_tiers.loaded;
        engine.shut_down();
    }
}

#[tokio::test]
async fn random_batches_chunks_hits_preemptions_and_drafts_give_the_bits_of_running_alone() {
    let mut coverage = Coverage::default();
    for (seed, family) in (0..).zip(RECURRENT.into_iter().chain(LATENT)) {
        assert_company_changes_nothing(&model(family), seed, 3, &mut coverage).await;
    }
    coverage.assert_complete();
}

async fn assert_state_is_handed_off(engine: impl Fn() -> Engine) {
    let request = scored(prompt(1, 170), 40);
    let exporter = engine();
    let expected = Outcome::of(&engine(), request.clone()).await.unwrap();
    // The second time, the exporter takes the state from its cache.
    for _ in 0..2 {
        let exported = Outcome::of(&exporter, updated!(Request { export_kv: true, ..request.clone() })).await.unwrap();
        let blocks = exported.kv.unwrap().0;
        assert_eq!(blocks.len(), 5 + exporter.state_blocks());
        // Blocks are of no use without the state that follows them.
        for (count, cached_tokens) in [(blocks.len(), 160), (5, 0)] {
            let imported_kv = KvBlocks(blocks[..count].to_vec().into());
            let outcome = Outcome::of(&engine(), updated!(Request { imported_kv, ..request.clone() })).await.unwrap();
            assert_eq!(outcome.metrics.cached_tokens, cached_tokens);
            assert_eq!(outcome.tokens, expected.tokens);
        }
    }
}

#[tokio::test]
async fn exported_state_continues_in_another_engine() {
    for (family, enable_block_reuse) in RECURRENT.into_iter().zip([true, false].into_iter().cycle()) {
        let config = updated!(EngineConfig {
            max_seq_len: Some(CONTEXT),
            max_num_tokens: 50,
            enable_block_reuse,
            ..EngineConfig::default()
        });
        assert_state_is_handed_off(|| Engine::start(cpu(), &model(family), &config).unwrap()).await;
    }
}

#[tokio::test]
async fn workers_hand_off_over_http() {
    for family in ["qwen3_5", "nemotron_h", "lfm2", "deepseek_v3"] {
        let path = model(family);
        let settings = with_yaml(&worker_config(), &[path.to_str().unwrap(), "--backend", "cpu"]).unwrap();
        let server = async || TestServer::start(&settings, &Registry::builtin()).await.unwrap();
        let (context, generation, alone) = tokio::join!(server(), server(), server());
        let tokens: Vec<u32> = scored(prompt(1, 150), 1).prompt.to_vec();
        let body = json!({"prompt": tokens, "max_tokens": 20, "seed": 1, "logprobs": 2, "ignore_eos": true});
        let reply = generation.ok(COMPLETIONS, &prefill(&context, COMPLETIONS, &body).await).await;
        assert_eq!(reply["choices"], alone.ok(COMPLETIONS, &body).await["choices"], "{family}");
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 128, "{family}");
    }
}

#[tokio::test]
async fn each_is_its_own_perfect_draft_model() {
    for family in RECURRENT.into_iter().chain(LATENT) {
        assert_is_its_own_perfect_draft_model(family).await;
    }
}

#[test]
fn the_cache_of_latent_attention_holds_only_the_latent_and_the_rope_key() {
    let path = model("deepseek_v3");
    let config = hilt_executor::model::ModelConfig::read(&path).unwrap();
    let block_bytes = Engine::start(cpu(), &path, &EngineConfig::default()).unwrap().kv_format().unwrap().block_bytes;
    // Both parts are padded to 32 elements, and a block has an odd number of layers' pages.
    let most = (config.layers.len() | 1) * 32 * 2 * (config.heads.dim + 2 * 31);
    assert!(config.heads.kv == 1 && block_bytes <= most, "{block_bytes} is above {most}");
}

/// CI runs these where it has the reference checkpoints.
mod reference_families {
    use super::*;

    fn reference_checkpoint(family: &str) -> PathBuf {
        PathBuf::from(std::env::var_os("HILT_MODEL_FAMILIES").expect("HILT_MODEL_FAMILIES is not set")).join(family)
    }

    #[tokio::test]
    #[ignore = "needs HILT_MODEL_FAMILIES"]
    async fn company_changes_no_bit() {
        for (seed, family) in (100..).zip(RECURRENT.into_iter().chain(LATENT)) {
            let mut coverage = Coverage::default();
            assert_company_changes_nothing(&reference_checkpoint(family), seed, 6, &mut coverage).await;
            coverage.assert_complete();
        }
    }

    /// Gives the reply's tokens, and how many of the prompt's were cached.
    async fn complete(server: &TestServer, tokens: &[u32], max_tokens: usize) -> (Vec<u32>, usize) {
        let body =
            json!({"prompt": tokens, "max_tokens": max_tokens, "ignore_eos": true, "detokenize": false, "seed": 1});
        let reply = server.ok(COMPLETIONS, &body).await;
        let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (serde_json::from_value(reply["choices"][0]["token_ids"].clone()).unwrap(), cached as usize)
    }

    #[tokio::test]
    #[ignore = "needs HILT_MODEL_FAMILIES"]
    async fn each_of_ten_turns_computes_its_new_tokens_and_at_most_one_block_more() {
        let server = TestServer::cpu(&reference_checkpoint("qwen3_5"), &[]).await.unwrap();
        let mut history = Vec::new();
        for turn in 0..10 {
            let earlier = history.len();
            history.extend(prompt(turn, 23 + 7 * turn as usize));
            let (reply, cached) = complete(&server, &history, 41 + 3 * turn as usize).await;
            println!("turn {turn}: {} new tokens, {} computed", history.len() - earlier, history.len() - cached);
            assert!(earlier - cached <= 32, "turn {turn} found {cached} of {earlier} tokens");
            history.extend(reply);
        }
        assert!(series(&server, "state_cache_snapshots", "").await >= 10.0);
    }

    #[tokio::test]
    #[ignore = "needs HILT_MODEL_FAMILIES"]
    async fn a_prompt_that_shares_700_tokens_reuses_most_of_them() {
        let server = TestServer::cpu(&reference_checkpoint("qwen3_5"), &[]).await.unwrap();
        let first = prompt(1, 1500);
        complete(&server, &first, 1).await;
        // The first request that branches off leaves a snapshot there for the next.
        for (seed, expected) in [(2, 512), (3, 672)] {
            assert_eq!(complete(&server, &[&first[..700], &prompt(seed, 50)].concat(), 1).await.1, expected);
        }
    }
}
