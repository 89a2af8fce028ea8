//! What a plugin or another caller of the Rust API can get wrong, which no route's validation stands in front of.

use std::num::NonZeroUsize;
use std::time::Duration;

use hilt_executor::kernels::{Cpu, Isa};
use hilt_executor::{
    Constraint, Engine, EngineConfig, Executor, FinishReason, Guide, KvBlocks, NGram, Refusal, Request, Sampling,
    StartError, TokenMask,
};
use hilt_serve::pipeline::{Job, Prompt};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{TestServer, tiny_model, updated};

use crate::support::{llama, prompt};

type Change<T> = fn(&mut T);

const OUT_OF_RANGE: [(&str, Change<Sampling>); 17] = [
    ("min_p", |sampling| sampling.min_p = 1.5),
    ("min_p", |sampling| sampling.min_p = -0.1),
    ("min_p", |sampling| sampling.min_p = f32::NAN),
    ("top_p", |sampling| sampling.top_p = 1.5),
    ("top_p", |sampling| sampling.top_p = -1.0),
    ("top_p", |sampling| sampling.top_p = f32::NAN),
    ("temperature", |sampling| sampling.temperature = -1.0),
    ("temperature", |sampling| sampling.temperature = f32::NAN),
    ("temperature", |sampling| sampling.temperature = f32::INFINITY),
    ("repetition_penalty", |sampling| sampling.repetition_penalty = 0.0),
    ("repetition_penalty", |sampling| sampling.repetition_penalty = f32::NAN),
    ("repetition_penalty", |sampling| sampling.repetition_penalty = f32::INFINITY),
    ("presence_penalty", |sampling| sampling.presence_penalty = f32::NAN),
    ("frequency_penalty", |sampling| sampling.frequency_penalty = f32::NEG_INFINITY),
    ("logit_bias", |sampling| sampling.logit_bias = vec![(1, f32::NAN)]),
    ("logit_bias", |sampling| sampling.logit_bias = vec![(1, f32::INFINITY)]),
    ("logit_bias", |sampling| sampling.logit_bias = vec![(u32::MAX, 1.0)]),
];

fn start(config: &EngineConfig) -> Result<Engine, StartError> {
    Engine::start(Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap(), &tiny_model("llama3"), config)
}

fn engine() -> Engine {
    start(&EngineConfig::default()).unwrap()
}

fn request() -> Request {
    updated!(Request { max_tokens: 6, ..Request::new([1, 2, 3]) })
}

fn job() -> Job {
    updated!(Job { max_tokens: Some(2), ..Job::new(vec![Prompt::Tokens(vec![1, 2, 3])]) })
}

async fn assert_serves(engine: &Engine) {
    assert_eq!(Outcome::of(engine, request()).await.unwrap().tokens.len(), 6);
}

#[tokio::test]
async fn a_number_out_of_range_is_a_400_that_names_it_on_any_executor() {
    let (faked, fake) = TestServer::fake(&[]).await;
    for server in [&faked, &llama(&[]).await] {
        let mut jobs = vec![
            ("priority", updated!(Job { priority: f32::NAN, ..job() })),
            ("priority", updated!(Job { priority: 2.0, ..job() })),
            ("priority", updated!(Job { priority: -1.0, ..job() })),
            ("logprobs", updated!(Job { logprobs: Some(21), ..job() })),
            ("logprobs", updated!(Job { logprobs: Some(usize::MAX), ..job() })),
            ("prompt", updated!(Job { truncate_prompt: Some(0), ..job() })),
            ("n", updated!(Job { choices: usize::MAX, ..job() })),
        ];
        for (field, change) in OUT_OF_RANGE {
            let mut job = job();
            change(&mut job.sampling);
            jobs.push((field, job));
        }
        let pipeline = &server.state().pipeline;
        for (field, job) in jobs {
            let error = pipeline.submit(job).await.err().expect(field);
            assert_eq!((error.kind.status(), error.param.as_deref()), (400, Some(field)), "{error:?}");
        }
        pipeline.submit(job()).await.unwrap().collect().await.unwrap();
    }
    assert_eq!(fake.requests().len(), 1);
}

#[tokio::test]
async fn the_engine_refuses_the_same_and_lives_on() {
    let engine = engine();
    let mut requests = vec![("prompt_logprobs", updated!(Request { prompt_logprobs: Some(21), ..request() }))];
    for (field, change) in OUT_OF_RANGE {
        let mut request = request();
        change(&mut request.sampling);
        requests.push((field, request));
    }
    for (field, request) in requests {
        let refusal = engine.generate(request).await.unwrap_err();
        let (Refusal::OutOfRange { field: named, .. } | Refusal::UnknownToken { field: named, .. }) = refusal else {
            panic!("{refusal}");
        };
        assert_eq!(named, field);
    }

    let block_bytes = engine.kv_format().unwrap().block_bytes;
    for blocks in [vec![vec![0; block_bytes - 1]], vec![vec![0; block_bytes + 1]], vec![vec![0; block_bytes]; 2]] {
        let request = updated!(Request { imported_kv: KvBlocks(blocks.into()), ..Request::new(prompt(1, 40)) });
        assert_eq!(engine.generate(request).await.unwrap_err(), Refusal::UnfitKv);
    }
    assert_serves(&engine).await;
}

#[tokio::test]
async fn every_mixture_of_extreme_values_in_range_generates() {
    let engine = engine();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut one_of = |options: &[f32]| options[rng.usize(..options.len())];
        let signed = [0.0, f32::MIN, f32::MAX, 1e-45];
        let sampling = updated!(Sampling {
            temperature: one_of(&[0.0, -0.0, 1e-45, 1.0, f32::MAX]),
            top_p: one_of(&[0.0, 1e-45, 1.0]),
            top_k: one_of(&[0.0, 1.0, f32::MAX]) as usize,
            min_p: one_of(&[0.0, 1e-45, 1.0]),
            repetition_penalty: one_of(&[1e-45, 1.0, f32::MAX]),
            presence_penalty: one_of(&signed),
            frequency_penalty: one_of(&signed),
            logit_bias: vec![(1, one_of(&signed)), (1, one_of(&signed)), (2, f32::MAX), (2, f32::NEG_INFINITY)],
            ..Sampling::default()
        });
        let request = updated!(Request { sampling, logprobs: Some(20), min_tokens: usize::MAX, ..request() });
        let outcome = Outcome::of(&engine, request.clone()).await.unwrap();
        assert!(outcome.tokens.len() == 6 && !outcome.ids().contains(&2), "{request:?} gave {outcome:?}");
    }
}

/// Gives the same mask for ever.
struct Fixed(TokenMask);

impl Guide for Fixed {
    fn next_mask(&mut self, _: Option<u32>) -> Result<TokenMask, String> {
        Ok(self.0.clone())
    }
}

struct PanicsWhenDropped;

impl Guide for PanicsWhenDropped {
    fn next_mask(&mut self, _: Option<u32>) -> Result<TokenMask, String> {
        Ok(TokenMask::from_iter([5]))
    }
}

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("planted");
    }
}

#[tokio::test]
async fn a_bad_guide_ends_its_own_request_alone() {
    let engine = engine();
    let vocab = engine.limits().vocab_size as u32;
    let fixed = |mask: TokenMask| Some(Constraint::new(move || Fixed(mask.clone())));
    for (constraint, cause) in [
        (fixed(TokenMask([].into())), "allows no token"),
        (fixed(TokenMask([0; 100].into())), "allows no token"),
        (fixed(TokenMask::from_iter([vocab, 100 * vocab])), "allows no token"),
        (Some(Constraint::new(|| -> Fixed { panic!("planted") })), "panicked"),
    ] {
        let outcome = Outcome::of(&engine, updated!(Request { constraint, ..request() })).await.unwrap();
        assert!(matches!(&outcome.reason, FinishReason::Unguidable(why) if why.contains(cause)), "{outcome:?}");
    }

    // A token that the model lacks is no way to go on, so the stop token is allowed in spite of `min_tokens`.
    let constraint = fixed(TokenMask::from_iter([5, vocab]));
    let stopping = updated!(Request { constraint, stop_tokens: vec![5], min_tokens: 3, ..request() });
    assert_eq!(Outcome::of(&engine, stopping).await.unwrap().ids(), [5]);

    // With no token to generate, the guide is back with the engine when the request ends.
    let constraint = Some(Constraint::new(|| PanicsWhenDropped));
    let outcome = Outcome::of(&engine, updated!(Request { constraint, max_tokens: 0, ..request() })).await.unwrap();
    assert_eq!(outcome.reason, FinishReason::Length);
    assert_serves(&engine).await;
}

#[tokio::test]
async fn an_engine_config_is_refused_by_name_or_works() {
    let refused: [(&str, Change<EngineConfig>); 8] = [
        ("max_batch_size", |config| config.max_batch_size = 0),
        ("max_num_tokens", |config| config.max_num_tokens = 0),
        ("max_seq_len", |config| config.max_seq_len = Some(0)),
        ("kv_max_tokens", |config| config.kv_max_tokens = Some(0)),
        ("tokens_per_block", |config| config.tokens_per_block = 0),
        ("tokens_per_block", |config| config.tokens_per_block = usize::MAX),
        ("cheap_rows", |config| config.cheap_rows = 0),
        ("kv_cache_config.max_tokens", |config| config.kv_max_tokens = Some(usize::MAX)),
    ];
    for (field, change) in refused {
        let mut config = EngineConfig::default();
        change(&mut config);
        let error = start(&config).err().expect(field).to_string();
        assert!(error.starts_with(field), "{error}");
    }

    for size in [0, usize::MAX] {
        let config = updated!(EngineConfig {
            max_batch_size: size.max(1),
            max_num_tokens: size.max(1),
            max_seq_len: Some(size.max(16)),
            cheap_rows: size.max(1),
            max_iterations: size,
            step_time: Some(if size == 0 { Duration::ZERO } else { Duration::MAX }),
            speculation: Some(NGram { max_draft_len: size, max_matching_ngram_size: size, is_use_oldest: true }),
            ..EngineConfig::default()
        });
        assert_serves(&start(&config).unwrap()).await;
    }
}
