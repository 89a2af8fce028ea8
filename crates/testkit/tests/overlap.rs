//! Preparing a step while the last one runs changes no result. The CPU shows it to the bit; `cuda.rs` runs this too.

use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use hilt_executor::kernels::TokenMask;
use hilt_executor::{
    Constraint, DraftModel, Engine, EngineConfig, Event, Executor, FinishReason, Guide, NGram, Request, Sampling,
    StepTime,
};
use hilt_testkit::conformance::{self, Outcome};
use hilt_testkit::updated;
use hilt_testkit::{eventually, tiny_model};

use crate::draft_heads::{fixed, models_and_heads};
use crate::later_families;
use crate::outside_device::{OutsideDevice, cpu};

pub(crate) const NGRAM: NGram = NGram { max_draft_len: 4, max_matching_ngram_size: 2, is_use_oldest: true };
/// The sequences that run beside one which drafts.
const CROWD: u64 = 31;

/// Requests that end by a stop token or by length, at many different steps. The last two have prompt logprobs and a penalty.
pub(crate) fn requests(count: u64) -> Vec<Request> {
    let request = |seed: u64| {
        let mut rng = Rng::with_seed(seed);
        let prompt: Vec<u32> = (0..rng.usize(20..60)).map(|_| rng.u32(..200)).collect();
        let sampling = updated!(Sampling {
            seed,
            logit_bias: (0..24).map(|token| (token, 30.0)).collect(),
            frequency_penalty: if seed + 1 == count { 0.5 } else { 0.0 },
            ..Sampling::default()
        });
        updated!(Request {
            max_tokens: if seed + 2 >= count { 5 } else { rng.usize(25..45) },
            min_tokens: 3,
            stop_tokens: if seed.is_multiple_of(2) { vec![1, 2, 3] } else { Vec::new() },
            logprobs: Some(2),
            prompt_logprobs: (seed + 2 == count).then_some(0),
            sampling,
            ..Request::new(prompt)
        })
    };
    (0..count).map(request).collect()
}

/// Runs them at once, beside a copy of one that is stopped in mid-flight and a copy that is dropped.
pub(crate) async fn run_together(engine: &Engine, requests: &[Request]) -> Vec<Outcome> {
    let interrupted = async |is_dropped: bool| {
        let endless = updated!(Request {
            max_tokens: usize::MAX,
            cache_salt: Some(is_dropped.to_string()),
            ..requests[1].clone()
        });
        let (mut generation, mut tokens) = (engine.generate(endless).await.unwrap(), Vec::new());
        while let Some(event) = generation.next().await {
            match event {
                Event::Tokens(new) => tokens.extend(new),
                Event::Finished(reason, _) => assert!(matches!(reason, FinishReason::Stopped | FinishReason::Length)),
                _ => {}
            }
            if tokens.len() >= 7 {
                generation.stop();
                if is_dropped {
                    break;
                }
            }
        }
        tokens
    };
    let whole = join_all(requests.iter().map(async |request| Outcome::of(engine, request.clone()).await.unwrap()));
    let (outcomes, stopped, dropped) = tokio::join!(whole, interrupted(false), interrupted(true));
    for tokens in [stopped, dropped] {
        assert!(tokens.len() >= 7 && tokens.iter().zip(&outcomes[1].tokens).all(|(cut, whole)| cut == whole));
    }
    eventually("every block is returned", || engine.status().kv_blocks_used == 0).await;
    outcomes
}

pub(crate) fn assert_same(got: &[Outcome], expected: &[Outcome]) {
    for reason in [FinishReason::StopToken, FinishReason::Length] {
        assert!(expected.iter().any(|outcome| outcome.reason == reason));
    }
    for (got, expected) in got.iter().zip(expected) {
        assert_eq!((&got.tokens, &got.reason), (&expected.tokens, &expected.reason));
        assert_eq!(got.prompt_logprobs, expected.prompt_logprobs);
    }
}

fn engine(config: EngineConfig) -> Engine {
    engine_of(&tiny_model("llama3"), config)
}

fn engine_of(model: &Path, config: EngineConfig) -> Engine {
    Engine::start(cpu(), model, &updated!(EngineConfig { max_seq_len: Some(256), step_time: None, ..config })).unwrap()
}

fn overlapping() -> EngineConfig {
    updated!(EngineConfig { overlap: true, ..EngineConfig::default() })
}

#[tokio::test]
async fn results_are_the_same_through_stops_cancellations_and_preemptions() {
    let requests = requests(20);
    let expected = run_together(&engine(EngineConfig::default()), &requests).await;
    assert_same(&run_together(&engine(overlapping()), &requests).await, &expected);

    let tight = engine(updated!(EngineConfig { kv_max_tokens: Some(288), max_num_tokens: 29, ..overlapping() }));
    assert_same(&run_together(&tight, &requests).await, &expected);
    assert!(tight.status().preemptions > 0);
}

#[tokio::test]
async fn a_block_that_an_awaited_token_completes_is_cached_under_that_token() {
    // The last token is never computed, so with 13 the second block is exactly full.
    for (max_tokens, cached) in [(12, 32), (13, 64), (20, 64)] {
        let (engine, first) =
            (engine(overlapping()), updated!(Request { max_tokens, ..Request::new(Vec::from_iter(10..62)) }));
        let output = Outcome::of(&engine, first.clone()).await.unwrap().ids();
        let cached_after = async |output: &[u32]| {
            let next =
                updated!(Request { max_tokens: 1, ..Request::new([&first.prompt[..], output, &[9; 5]].concat()) });
            Outcome::of(&engine, next).await.unwrap().metrics.cached_tokens
        };
        // This has the placeholder's value where the awaited token was.
        assert_eq!(cached_after(&[&output[..11], &[0]].concat()).await, 32);
        assert_eq!(cached_after(&output).await, cached, "{max_tokens}");
    }
}

#[tokio::test]
async fn it_conforms() {
    conformance::check(Arc::new(engine(overlapping()))).await.unwrap();
}

/// A sampled request that reports its steps. Its tokens are in the vocabulary of every tiny model.
fn reporting(seed: u64, sampling: Sampling) -> Request {
    let mut rng = Rng::with_seed(seed);
    let prompt: Vec<u32> = (0..rng.usize(20..30)).map(|_| rng.u32(..90)).collect();
    let sampling = updated!(Sampling { seed, ..sampling });
    updated!(Request { max_tokens: 40, logprobs: Some(1), return_perf_metrics: true, sampling, ..Request::new(prompt) })
}

/// It favours so few tokens that any guess is often right.
pub(crate) fn choosy(seed: u64) -> Request {
    reporting(
        seed,
        updated!(Sampling { logit_bias: (0..3).map(|token| (token, 60.0)).collect(), ..Sampling::default() }),
    )
}

/// It favours so few tokens that the penalty of the last one often decides the next.
pub(crate) fn penalized(seed: u64) -> Request {
    let sampling = updated!(Sampling {
        logit_bias: (0..4).map(|token| (token, 60.0)).collect(),
        repetition_penalty: 1.2,
        presence_penalty: 1.0,
        frequency_penalty: 2.0,
        ..Sampling::default()
    });
    reporting(seed, sampling)
}

/// Allows a third of the tokens, and which third depends on the last token.
struct Thirds {
    masks: usize,
    before_mask: Arc<dyn Fn(usize) + Send + Sync>,
}

impl Guide for Thirds {
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String> {
        (self.before_mask)(self.masks);
        self.masks += 1;
        Ok((0..90).filter(|next| next % 3 == (token.unwrap_or(0) + 1) % 3).collect())
    }
}

/// `before_mask` is given how many masks there have been.
pub(crate) fn guided(seed: u64, before_mask: impl Fn(usize) + Send + Sync + 'static) -> Request {
    let before_mask: Arc<dyn Fn(usize) + Send + Sync> = Arc::new(before_mask);
    let constraint = Some(Constraint::new(move || Thirds { masks: 0, before_mask: before_mask.clone() }));
    updated!(Request { constraint, ..reporting(seed, Sampling::default()) })
}

/// It gives one token over and over, so every draft is right.
pub(crate) fn repetitive(max_tokens: usize) -> Request {
    let sampling = updated!(Sampling { logit_bias: vec![(10, 100.0)], ..Sampling::default() });
    updated!(Request { max_tokens, ..reporting(0, sampling) })
}

/// It hardly ever repeats itself.
pub(crate) fn erratic(seed: u64) -> Request {
    reporting(seed, updated!(Sampling { temperature: 100.0, ..Sampling::default() }))
}

pub(crate) fn steps(outcome: &Outcome) -> &[StepTime] {
    &outcome.metrics.perf.as_ref().unwrap().steps
}

/// The numbers of a request's steps that its next step overlapped. Such a step starts at the very instant that the last ends.
pub(crate) fn overlapped_steps(outcome: &Outcome) -> Vec<u64> {
    let pairs = steps(outcome).windows(2).filter(|pair| pair[0].span.end == pair[1].span.start);
    pairs.map(|pair| pair[0].iteration).collect()
}

#[tokio::test]
async fn penalties_grammars_and_prompt_logprobs_run_ahead() {
    let engine = engine(updated!(EngineConfig { max_num_tokens: 8, max_batch_size: 2, ..overlapping() }));
    for request in [updated!(Request { prompt_logprobs: Some(1), ..erratic(1) }), penalized(2)] {
        let outcome = Outcome::of(&engine, request).await.unwrap();
        assert_eq!(overlapped_steps(&outcome).len(), steps(&outcome).len() - 1);
    }
    // On a busy machine any one mask may be late.
    let engine = self::engine(overlapping());
    let outcome = Outcome::of(&engine, updated!(Request { max_tokens: 200, ..guided(3, |_| {}) })).await.unwrap();
    assert!(!overlapped_steps(&outcome).is_empty());
}

#[tokio::test]
async fn a_device_that_cannot_defer_picks_waits_for_the_steps_that_would_need_that() {
    let outside = Engine::start(OutsideDevice::new(|| {}), &tiny_model("llama3"), &overlapping()).unwrap();
    let plain = engine(EngineConfig::default());
    for (request, can_overlap) in [(penalized(1), false), (guided(2, |_| {}), false), (erratic(3), true)] {
        let outcome = Outcome::of(&outside, request.clone()).await.unwrap();
        assert_eq!(outcome.tokens, Outcome::of(&plain, request).await.unwrap().tokens);
        assert_eq!(!overlapped_steps(&outcome).is_empty(), can_overlap);
    }
}

/// Holds back one mask until another request has run from its start to its end. `start` is told whether to overlap.
pub(crate) async fn assert_late_mask_changes_nothing(start: impl Fn(bool) -> Engine) {
    let short = |request| updated!(Request { max_tokens: 14, ..request });
    let expected = Outcome::of(&start(false), short(guided(1, |_| {}))).await.unwrap();

    let (release, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    let (arrive, mut arrival) = tokio::sync::mpsc::unbounded_channel();
    let stall = move |masks| {
        if masks == 5 {
            arrive.send(()).unwrap();
            let _ = gate.lock().unwrap().recv();
        }
    };
    let engine = start(true);
    let stalled = engine.generate(short(guided(1, stall))).await.unwrap();
    arrival.recv().await;
    assert_eq!(Outcome::of(&engine, short(penalized(2))).await.unwrap().tokens.len(), 14);
    drop(release);
    assert_eq!(Outcome::read(stalled).await.unwrap().tokens, expected.tokens);
}

#[tokio::test]
async fn a_late_mask_holds_up_no_other_sequence_and_changes_no_result() {
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5")] {
        let start = |overlap| engine_of(&model, updated!(EngineConfig { overlap, ..EngineConfig::default() }));
        assert_late_mask_changes_nothing(start).await;
    }
}

#[tokio::test]
async fn penalties_grammars_and_drafts_give_the_same_bits_in_a_tight_pool() {
    let sometimes_late = |masks| std::thread::sleep(Duration::from_millis(if masks % 4 == 1 { 10 } else { 0 }));
    let request = |seed: u64| match seed % 4 {
        0 => penalized(seed),
        1 => guided(seed, sometimes_late),
        2 => updated!(Request { prompt_logprobs: Some(1), stop_tokens: vec![3], min_tokens: 9, ..penalized(seed) }),
        _ => updated!(Request { stop_tokens: vec![7, 8, 9], ..guided(seed, |_| {}) }),
    };
    let requests = Vec::from_iter((0..12).map(request).chain([repetitive(60)]));
    let tight =
        updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 19, max_batch_size: 8, ..overlapping() });
    let mut cases = Vec::new();
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5")] {
        let draft_model = Some(updated!(DraftModel { adapts_length: false, ..DraftModel::new(&model, 2) }));
        cases.push((model.clone(), tight.clone()));
        cases.push((model.clone(), updated!(EngineConfig { speculation: Some(NGRAM), ..tight.clone() })));
        cases.push((model, updated!(EngineConfig { draft_model, ..tight.clone() })));
    }
    let (model, head) = models_and_heads(2).remove(0);
    cases.push((model, updated!(EngineConfig { draft_head: fixed(head), ..tight })));

    for (model, config) in cases {
        let run = async |engine: &Engine| {
            join_all(requests.iter().map(async |request| Outcome::of(engine, request.clone()).await.unwrap())).await
        };
        let engine = engine_of(&model, config.clone());
        let outcomes = run(&engine).await;
        assert_same(&outcomes, &run(&engine_of(&model, EngineConfig::default())).await);
        assert!(outcomes.iter().any(|outcome| !overlapped_steps(outcome).is_empty()), "{model:?} with {config:?}");
        assert!(engine.status().preemptions > 0, "{model:?} with {config:?}");
        eventually("every block is returned", || {
            engine.status().kv_blocks_used + engine.status().state_slots_used == 0
        })
        .await;
    }
}

#[tokio::test]
async fn a_single_stream_has_the_same_drafts_with_overlap_as_without() {
    let llama = tiny_model("llama3");
    let draft_model = Some(updated!(DraftModel { adapts_length: false, ..DraftModel::new(&llama, 3) }));
    let (with_head, head) = models_and_heads(3).remove(0);
    let chunked = updated!(EngineConfig { max_num_tokens: 8, max_batch_size: 2, ..EngineConfig::default() });
    for (model, request, config) in [
        (&llama, penalized(1), updated!(EngineConfig { speculation: Some(NGRAM), ..chunked.clone() })),
        (&llama, penalized(1), updated!(EngineConfig { draft_model, ..chunked.clone() })),
        // Under overlap a head's guess has no penalty for the token just before it.
        (&with_head, choosy(1), updated!(EngineConfig { draft_head: fixed(head), ..chunked.clone() })),
    ] {
        let run = async |overlap| {
            let config = updated!(EngineConfig { overlap, streaming_step_time: None, ..config.clone() });
            let outcome = Outcome::of(&engine_of(model, config), request.clone()).await.unwrap();
            (steps(&outcome).len(), outcome.metrics.drafts, outcome.tokens)
        };
        let expected = run(false).await;
        assert!(expected.1.totals().1 > 0);
        assert_eq!(run(true).await, expected);
    }
}

/// Settings with n-gram drafts, and room for a crowd.
pub(crate) fn for_crowd(config: EngineConfig) -> EngineConfig {
    updated!(EngineConfig {
        overlap: true,
        speculation: Some(NGRAM),
        max_seq_len: Some(256),
        kv_max_tokens: Some(32 * 256),
        max_batch_size: 40,
        cheap_rows: 40,
        streaming_step_time: None,
        ..config
    })
}

/// Runs a request beside a crowd of others, which are stopped when it has ended.
pub(crate) async fn run_in_crowd(
    engine: &Engine,
    request: Request,
    other: fn(u64) -> Request,
) -> (Outcome, Vec<Outcome>) {
    let mut crowd = Vec::new();
    for seed in 1..=CROWD {
        crowd.push(engine.generate(updated!(Request { max_tokens: 200, ..other(seed) })).await.unwrap());
    }
    let outcome = Outcome::of(engine, request).await.unwrap();
    crowd.iter_mut().for_each(|generation| generation.stop());
    let crowd = join_all(crowd.into_iter().map(async |generation| Outcome::read(generation).await.unwrap())).await;
    (outcome, crowd)
}

/// The drafter has been in so few steps that most had drafts, and the crowd has run ahead of most of them.
pub(crate) fn assert_drafts_overlapped(drafter: &Outcome, crowd: &[Outcome]) {
    let overlapped: Vec<u64> = crowd.iter().flat_map(overlapped_steps).collect();
    let own = steps(drafter);
    let own_overlapped = own.iter().filter(|step| overlapped.contains(&step.iteration)).count();
    assert!(
        2 * own.len() < drafter.tokens.len() && 2 * own_overlapped > own.len(),
        "{own_overlapped} of {}",
        own.len()
    );
}

#[tokio::test]
async fn steps_overlap_while_one_sequence_among_many_drafts() {
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5")] {
        let plain = engine_of(&model, EngineConfig::default());
        let engine = engine_of(&model, for_crowd(EngineConfig::default()));
        // Its rare other tokens make some drafts wrong.
        let mut request = repetitive(150);
        request.sampling.logit_bias.push((11, 94.0));
        request.sampling.temperature = 2.0;
        let (drafter, crowd) = run_in_crowd(&engine, request.clone(), erratic).await;
        assert_drafts_overlapped(&drafter, &crowd);
        let (drafted, accepted) = drafter.metrics.drafts.totals();
        assert!(accepted < drafted, "{model:?}");
        assert_eq!(drafter.tokens, Outcome::of(&plain, request).await.unwrap().tokens, "{model:?}");
        let max_tokens = crowd[0].tokens.len();
        let alone = Outcome::of(&plain, updated!(Request { max_tokens, ..erratic(1) })).await.unwrap();
        assert_eq!(crowd[0].tokens, alone.tokens, "{model:?}");
    }
}
