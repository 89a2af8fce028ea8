//! The conformance suite, on the executors that come with Hilt.

use std::num::NonZeroUsize;
use std::sync::{Arc, Barrier};

use hilt_executor::kernels::{Cpu, Isa};
use hilt_executor::{Constraint, Engine, EngineConfig, Executor, Guide, Limits, Request, TokenMask};
use hilt_testkit::{FakeGenerator, Step, conformance, tiny_model};
use hilt_testkit::{conformance::Outcome, updated};

const LIMITS: Limits = Limits { max_seq_len: 256, vocab_size: 1000 };

#[tokio::test]
async fn fake_conforms() {
    conformance::check(Arc::new(FakeGenerator::new(LIMITS))).await.unwrap();
}

#[tokio::test]
async fn cpu_conforms_with_room_and_without() {
    for (kv_max_tokens, max_num_tokens) in [(None, 2048), (Some(256), 24)] {
        let config =
            updated!(EngineConfig { max_seq_len: Some(256), kv_max_tokens, max_num_tokens, ..EngineConfig::default() });
        let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::new(2).unwrap()).unwrap();
        conformance::check(Arc::new(Engine::start(cpu, &tiny_model("llama3"), &config).unwrap())).await.unwrap();
    }
}

#[tokio::test]
async fn the_suite_catches_an_executor_that_ignores_its_seed() {
    let fake = FakeGenerator::new(LIMITS);
    let rng = std::sync::Mutex::new(fastrand::Rng::with_seed(1));
    fake.script_with(move |request| match request.sampling.temperature > 0.0 {
        true => vec![Step::Emit(vec![rng.lock().unwrap().u32(..900)])],
        false => Vec::new(),
    });
    assert_eq!(conformance::check(Arc::new(fake)).await.unwrap_err().to_string(), "seeds");
}

/// Its second mask waits at the barrier twice, and its third panics.
struct Stalling(Arc<Barrier>);

impl Guide for Stalling {
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String> {
        assert_ne!(token, Some(8), "planted");
        token.iter().for_each(|_| _ = (self.0.wait(), self.0.wait()));
        Ok(TokenMask::from_iter([token.map_or(7, |token| token + 1)]))
    }
}

#[tokio::test]
async fn a_guide_that_stalls_or_panics_holds_up_no_other_request() {
    let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
    let engine = Engine::start(cpu, &tiny_model("llama3"), &EngineConfig::default()).unwrap();
    let barrier = Arc::new(Barrier::new(2));
    let shared = Arc::clone(&barrier);
    let constraint = Some(Constraint::new(move || Stalling(Arc::clone(&shared))));
    let stalled = engine.generate(updated!(Request { constraint, ..Request::new([1]) })).await.unwrap();

    let neighbour =
        async || Outcome::of(&engine, updated!(Request { max_tokens: 20, ..Request::new([2]) })).await.unwrap();
    barrier.wait();
    assert_eq!(neighbour().await.tokens.len(), 20);
    barrier.wait();
    let outcome = Outcome::read(stalled).await.unwrap();
    assert!(outcome.ids() == [7, 8] && format!("{:?}", outcome.reason).contains("panicked"), "{outcome:?}");
    assert_eq!(neighbour().await.tokens.len(), 20);
}

#[allow(dead_code, reason = "it has a `main` of its own")]
#[path = "../../serve/examples/custom_executor.rs"]
mod example;

#[tokio::test]
async fn the_example_executor() {
    let limits = hilt_executor::Limits { max_seq_len: 4096, vocab_size: 100 };
    hilt_testkit::conformance::check(std::sync::Arc::new(example::Echo { limits, status: Default::default() }))
        .await
        .unwrap();
}
