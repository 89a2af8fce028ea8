//! Overlap and graphs beside penalties, grammars and drafts, and copies of KV that wait only once.

use fastrand::Rng;
use hilt_cuda_sim::Counters;
use hilt_executor::kernels::check::Trial;
use hilt_executor::kernels::{Device, Dtype, Heads, KvEntry, KvLayout};
use hilt_executor::{Engine, EngineConfig, Executor, Request};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{tiny_model, updated};

use super::gpu;
use crate::draft_heads::{fixed, models_and_heads, random_request};
use crate::overlap::{self, NGRAM, choosy, guided, overlapped_steps, penalized, repetitive, steps};
use crate::support::prompt;
use crate::{cache_tiers, later_families};

fn config() -> EngineConfig {
    updated!(EngineConfig {
        max_seq_len: Some(256),
        kv_max_tokens: Some(512),
        max_batch_size: 4,
        max_num_tokens: 220,
        ..EngineConfig::for_gpu()
    })
}

/// What has been counted since `before`.
fn since(before: Counters) -> Counters {
    let now = hilt_cuda_sim::counters().unwrap();
    Counters {
        graph_launches: now.graph_launches - before.graph_launches,
        graph_captures: now.graph_captures - before.graph_captures,
        round_trips: now.round_trips - before.round_trips,
        drains: now.drains - before.drains,
        ..Counters::default()
    }
}

/// Runs a request on the engine whose device this thread made last.
async fn counted(engine: &Engine, request: Request) -> (Outcome, Counters) {
    let before = hilt_cuda_sim::counters().unwrap();
    let outcome = Outcome::of(engine, request).await.unwrap();
    (outcome, since(before))
}

#[tokio::test]
async fn steps_with_penalties_or_a_grammar_overlap_and_replay_graphs() {
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5")] {
        for request in [penalized(1), guided(2, |_| {})] {
            let request = updated!(Request { max_tokens: 16, ..request });
            let run = async |overlap| {
                let engine = Engine::start(gpu(), &model, &updated!(EngineConfig { overlap, ..config() })).unwrap();
                counted(&engine, request.clone()).await
            };
            let (expected, _) = run(false).await;
            let (outcome, counters) = run(true).await;
            assert_eq!(outcome.tokens, expected.tokens, "{model:?}");
            let overlapped = overlapped_steps(&outcome).len() as u64;
            // The graphs are the forward pass, the picks, and for a mask that came late, the whole step.
            assert!(overlapped > 0 && counters.graph_captures <= 3, "{overlapped} {counters:?}");
            assert!(counters.graph_launches >= 15 + overlapped, "{overlapped} {counters:?}");
            if request.constraint.is_none() {
                assert_eq!((overlapped, counters.graph_launches, counters.round_trips), (15, 30, 16));
            }
        }
    }
}

#[tokio::test]
async fn a_late_mask_holds_up_no_other_sequence() {
    let model = later_families::model("qwen3_5");
    let start = |overlap| Engine::start(gpu(), &model, &updated!(EngineConfig { overlap, ..config() })).unwrap();
    overlap::assert_late_mask_changes_nothing(start).await;
}

#[test]
fn steps_of_a_few_rows_for_each_sequence_match_the_reference() {
    let small = Trial::small(Dtype::Bf16);
    // A token's query rows fill a quarter of a task, straddle two tasks, or are too many for the kernel that decodes.
    for (query, window) in [(4, None), (6, Some(5)), (20, None)] {
        let steps = vec![vec![300, 2, 30], vec![3, 5, 1], vec![16, 1, 2], vec![1, 1, 1], vec![2, 0, 1]];
        let trial = Trial { heads: Heads { query, kv: 1, dim: 64 }, window, steps, ..small.clone() };
        trial.check(&mut gpu()).unwrap_or_else(|error| panic!("{error} in {trial:?}"));
    }
}

#[tokio::test]
async fn steps_with_drafts_replay_graphs_which_change_no_result() {
    let ngram = updated!(EngineConfig { speculation: Some(NGRAM), ..config() });
    let mut cases = Vec::new();
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5"), later_families::model("deepseek_v3")] {
        cases.push((model, ngram.clone()));
    }
    let (model, head) = models_and_heads(3).remove(0);
    cases.push((model, updated!(EngineConfig { draft_head: fixed(head), ..config() })));

    for (model, config) in cases {
        let run = async |largest| {
            let engine = Engine::start(gpu().with_max_graph_batch(largest), &model, &config).unwrap();
            counted(&engine, repetitive(40)).await
        };
        let (expected, _) = run(0).await;
        let (outcome, counters) = run(1).await;
        assert_eq!(outcome.tokens, expected.tokens, "{model:?}");
        let (drafted, accepted) = outcome.metrics.drafts.totals();
        assert!(accepted > 20 && 2 * counters.graph_captures < counters.graph_launches, "{accepted} {counters:?}");

        // A head has a step for each guess, and one that only writes its KV at the end. After an n-gram the GPU is idle, so it is
        // sent the step in two parts.
        let decoding = steps(&outcome).len() - 1;
        let graphs = if config.draft_head.is_some() { decoding + drafted + 1 } else { 2 * decoding };
        assert_eq!(counters.graph_launches, graphs as u64, "{model:?}");
    }
}

#[tokio::test]
async fn steps_overlap_while_one_sequence_among_many_drafts() {
    let config = updated!(EngineConfig { max_num_tokens: 200, ..overlap::for_crowd(EngineConfig::for_gpu()) });
    let engine = Engine::start(gpu(), &tiny_model("llama3"), &config).unwrap();
    let (drafter, crowd) = overlap::run_in_crowd(&engine, repetitive(30), overlap::erratic).await;
    overlap::assert_drafts_overlapped(&drafter, &crowd);
}

#[tokio::test]
async fn the_gpu_has_work_queued_at_every_wait_while_a_draft_head_guesses() {
    let mut rejected = 0;
    for (index, (model, _)) in models_and_heads(1).into_iter().enumerate() {
        let (_, head) = models_and_heads(1 + index % 3).remove(index);
        let run = async |overlap, request: &Request| {
            let config = updated!(EngineConfig { overlap, draft_head: fixed(head.clone()), ..config() });
            counted(&Engine::start(gpu(), &model, &config).unwrap(), request.clone()).await
        };
        let request = updated!(Request { max_tokens: 14, ..random_request(&mut Rng::with_seed(index as u64)) });
        let (expected, waiting) = run(false, &request).await;
        let (outcome, counters) = run(true, &request).await;
        assert_eq!(outcome.ids(), expected.ids(), "{head:?}");
        let (drafted, accepted) = outcome.metrics.drafts.totals();
        rejected += drafted - accepted;
        // Only the end of the reply leaves it nothing to do.
        assert!(counters.drains <= 2 && waiting.drains > drafted as u64, "{head:?}: {counters:?}, {waiting:?}");
    }
    assert!(rejected > 10, "{rejected}");
}

#[tokio::test]
async fn a_draft_head_follows_steps_that_overlap() {
    let (model, head) = models_and_heads(3).remove(0);
    let run = async |overlap| {
        let config = updated!(EngineConfig { overlap, draft_head: fixed(head.clone()), ..config() });
        let engine = Engine::start(gpu(), &model, &config).unwrap();
        // A guided request has no drafts. The next one drafts from what the head has written for it.
        let first = updated!(Request { max_tokens: 30, ..guided(1, |_| {}) });
        let reply = Outcome::of(&engine, first.clone()).await.unwrap();
        assert_eq!(overlapped_steps(&reply).is_empty(), !overlap);
        let prompt = [&first.prompt[..], &reply.ids()].concat().into();
        let next = Outcome::of(&engine, updated!(Request { prompt, max_tokens: 12, ..choosy(1) })).await.unwrap();
        assert!(next.metrics.cached_tokens > first.prompt.len());
        (next.tokens, next.metrics.drafts)
    };
    assert_eq!(run(true).await, run(false).await);
}

#[test]
fn many_blocks_come_in_with_no_wait_and_go_out_with_one_for_each_batch() {
    let mut gpu = gpu();
    // A block has 2 MiB, so 64 of them fill a batch.
    let heads = Heads { query: 8, kv: 8, dim: 128 };
    let layout = KvLayout { layers: 16, heads, blocks: 66, tokens_per_block: 32, dtype: Dtype::Bf16 };
    let mut kv = gpu.alloc_kv(layout).unwrap();
    let contents = Vec::from_iter((0..66).map(|block| vec![block; gpu.block_bytes(layout)]));
    let entries = Vec::from_iter((0..66).rev().map(KvEntry::Block));

    let before = hilt_cuda_sim::counters().unwrap();
    let imports = Vec::from_iter(entries.iter().copied().zip(contents.iter().map(Vec::as_slice)));
    gpu.import_entries(&mut kv, &imports).unwrap();
    assert_eq!(since(before).round_trips, 0);
    assert!(gpu.export_block(&kv, 0).unwrap() == contents[65]);
    // The first of these lets the pinned buffers grow.
    assert!(gpu.export_entries(&kv, &entries).unwrap() == contents);
    for (count, waits) in [(2, 1), (66, 2)] {
        let before = hilt_cuda_sim::counters().unwrap();
        assert!(gpu.export_entries(&kv, &entries[..count]).unwrap() == contents[..count]);
        assert_eq!(since(before).round_trips, waits);
    }
}

#[tokio::test]
async fn a_hand_off_is_one_more_round_trip_for_the_exporter_and_none_for_the_importer() {
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5")] {
        let engine = || Engine::start(gpu(), &model, &config()).unwrap();
        let request = updated!(Request { max_tokens: 1, ..Request::new(Vec::from_iter(0..200)) });
        let (exported, counters) = counted(&engine(), updated!(Request { export_kv: true, ..request.clone() })).await;
        assert_eq!(counters.round_trips, 2, "{model:?}");
        let imported_kv = exported.kv.unwrap();
        let (imported, counters) = counted(&engine(), updated!(Request { imported_kv, ..request })).await;
        assert_eq!((imported.metrics.cached_tokens, counters.round_trips), (192, 1), "{model:?}");
    }
}

#[tokio::test]
async fn blocks_go_to_host_memory_and_come_back_with_one_wait() {
    let config = updated!(EngineConfig {
        kv_dtype: Dtype::Bf16,
        overlap: true,
        step_time: None,
        max_num_tokens: 220,
        host_cache_bytes: 1 << 30,
        ..cache_tiers::small()
    });
    let engine = Engine::start(gpu(), &tiny_model("llama3"), &config).unwrap();
    let request = |seed| updated!(Request { max_tokens: 1, ..Request::new(prompt(seed, 200)) });
    counted(&engine, request(1)).await;
    // One round trip is the step's, and the other copies out the six blocks that it evicts.
    assert_eq!(counted(&engine, request(2)).await.1.round_trips, 2);
    // Loading evicts five blocks, and the step one more.
    let (outcome, counters) = counted(&engine, request(1)).await;
    assert_eq!((outcome.metrics.cached_tokens, engine.status().lower_tiers.loaded), (192, 6));
    assert_eq!(counters.round_trips, 3);
}
