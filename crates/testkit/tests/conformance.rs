//! The conformance suite, on the executors that come with Hilt.

use std::num::NonZeroUsize;
use std::sync::Arc;

use hilt_executor::kernels::{Cpu, Isa};
use hilt_executor::{Engine, EngineConfig, Limits};
use hilt_testkit::{FakeGenerator, Step, conformance, tiny_model};

const LIMITS: Limits = Limits { max_seq_len: 256, vocab_size: 1000 };

#[tokio::test]
async fn fake_conforms() {
    conformance::check(Arc::new(FakeGenerator::new(LIMITS))).await.unwrap();
}

#[tokio::test]
async fn cpu_conforms_with_room_and_without() {
    for (kv_max_tokens, max_num_tokens) in [(None, 2048), (Some(256), 24)] {
        let config = EngineConfig { max_seq_len: Some(256), kv_max_tokens, max_num_tokens, ..EngineConfig::default() };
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
