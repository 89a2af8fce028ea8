//! `--deterministic`, under which a request's logits are the same to the bit in any company.

use futures_util::future::join_all;
use hilt_executor::kernels::{
    Batch, Cuda, CudaOptions, Device, Heads, Input, Pick, Quantization, Select, Sequence, StepLimits, TimedWeights,
};
use hilt_executor::model::{ModelConfig, Preset};
use hilt_executor::{Engine, EngineConfig, NGram, Request};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{tiny_model, updated};

use crate::support::with_yaml;

fn gpu(deterministic: bool) -> Cuda {
    hilt_cuda_sim::install().unwrap();
    Cuda::with_options(0.01, updated!(CudaOptions { deterministic, ..CudaOptions::default() })).unwrap()
}

/// Whether requests get the same tokens and logprobs one by one as together, with other chunks, prefix hits and drafts.
async fn is_invariant(config: EngineConfig, start: impl Fn(&EngineConfig) -> Engine) -> bool {
    let request = |len: usize| {
        let prompt: Vec<u32> = (0..len as u32).map(|position| position * position % 7).collect();
        updated!(Request { max_tokens: 4, logprobs: Some(2), ..Request::new(prompt) })
    };
    let requests = [150, 1, 70, 9, 33].map(request);
    let config = updated!(EngineConfig { kv_max_tokens: Some(1024), max_seq_len: Some(256), ..config });
    let alone = start(&updated!(EngineConfig {
        max_batch_size: 1,
        max_num_tokens: 200,
        enable_block_reuse: false,
        ..config.clone()
    }));
    let speculation = Some(NGram { max_draft_len: 2, max_matching_ngram_size: 1, is_use_oldest: true });
    let together = start(&updated!(EngineConfig { max_num_tokens: 45, speculation, ..config }));

    let mut results = Vec::new();
    for engine in [alone, together] {
        let outcomes = join_all(requests.iter().map(|request| Outcome::of(&engine, request.clone()))).await;
        results.push(Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.unwrap().tokens)));
    }
    results[0] == results[1]
}

#[tokio::test]
async fn layers_that_are_wide_enough_to_be_split_do_not_depend_on_the_batch() {
    let model = Preset::Llama8b.scaled_down(1, 8);
    let model = updated!(ModelConfig { vocab: 64, intermediate: 768, ..model });
    let start = |deterministic| {
        let model = &model;
        move |config: &EngineConfig| Engine::with_random_weights(gpu(deterministic), model, config).unwrap()
    };
    for (quantization, kv_fp8) in [(Quantization::None, false), (Quantization::Fp8, true), (Quantization::Int4, false)]
    {
        let config = updated!(EngineConfig { quantization, kv_fp8, ..EngineConfig::for_gpu() });
        assert!(is_invariant(config, start(true)).await, "{quantization:?}");
    }
}

#[tokio::test]
async fn nor_do_experts_windows_latents_or_recurrences_which_all_may_without_it() {
    for model in ["gpt_oss", "draft_heads/deepseek_v3", "draft_heads/qwen3_next"] {
        let start = |config: &EngineConfig| Engine::start(gpu(true), &tiny_model(model), config).unwrap();
        assert!(is_invariant(EngineConfig::for_gpu(), start).await, "{model}");
    }
    let start = |config: &EngineConfig| Engine::start(gpu(false), &tiny_model("gpt_oss"), config).unwrap();
    assert!(!is_invariant(EngineConfig::for_gpu(), start).await);
}

/// Beside a prompt the head reads gathered rows, and in a step of decoding it reads those that the norm has just written.
#[test]
fn nor_does_an_output_head_in_fp8() {
    const HIDDEN: usize = 256;
    let gpu = &mut gpu(true);
    let table = TimedWeights::BF16.load_random(gpu, (HIDDEN, 64, None)).unwrap();
    let head = TimedWeights::Rounded(Quantization::Fp8).load_random(gpu, (HIDDEN, 64, None)).unwrap();
    // Beside this outlier, the other inputs round differently if they share its scale.
    let norm = gpu.load_vector(&[vec![30.0], vec![0.01; HIDDEN - 1]].concat()).unwrap();
    let heads = Heads { query: 1, kv: 1, dim: 2 };
    gpu.reserve(StepLimits { rows: 32, sequences: 2, context: 32, heads, hidden: HIDDEN, vocab: 64 }).unwrap();
    let [mut x, mut normed] = [(); 2].map(|()| gpu.alloc_buffer(32, HIDDEN).unwrap());
    let [alone, beside_a_prompt] = [&[1][..], &[1, 20]].map(|lens| {
        gpu.begin(Batch {
            tokens: vec![Input::Token(3); lens.iter().sum()],
            sequences: lens.iter().map(|&len| Sequence { start: 0, len, blocks: Vec::new() }).collect(),
            picks: vec![Pick { row: 0, select: Select::Given(0), logprobs: Some(0) }],
        });
        gpu.embed(&table, &mut x);
        gpu.rms_norm(&x, &norm, 1e-5, &mut normed);
        gpu.submit(&normed, &head);
        gpu.wait().unwrap()
    });
    assert_eq!(alone, beside_a_prompt);
}

#[test]
fn it_is_a_flag_and_a_key_that_reach_the_gpu() {
    let is_set = |yaml, args| with_yaml(yaml, args).unwrap().deterministic;
    assert!(
        !is_set("", &[]) && is_set("deterministic: true", &[]) && is_set("deterministic: false", &["--deterministic"])
    );
    let log = super::simulated("", &["--deterministic"]).unwrap().log();
    assert!(log.contains("kernels, deterministic)"), "{log}");
}
