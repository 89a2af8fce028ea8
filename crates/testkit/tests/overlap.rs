//! Preparing a step while the last one runs changes no result. The CPU shows it to the bit; `cuda.rs` runs this too.

use std::num::NonZeroUsize;
use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::join_all;
use hilt_executor::kernels::{Cpu, Isa};
use hilt_executor::{Engine, EngineConfig, Event, Executor, FinishReason, Request, Sampling};
use hilt_testkit::conformance::{self, Outcome};
use hilt_testkit::updated;
use hilt_testkit::{eventually, tiny_model};

/// Requests that end by a stop token or by length, at many different steps. The last two cannot run ahead.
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
    let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
    Engine::start(
        cpu,
        &tiny_model("llama3"),
        &updated!(EngineConfig { max_seq_len: Some(256), step_time: None, ..config }),
    )
    .unwrap()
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
