//! Measures the GPU launches and memory traffic of a decoding step, using the simulator's counters.

use anyhow::ensure;
use hilt_executor::kernels::{
    AttentionOptions, Batch, Cuda, Device, Dtype, Gate, Heads, Input, KvGroups, KvLayout, Quantization, Sequence,
    StepLimits, TimedWeights, Write,
};
use hilt_executor::model::{Cost, ModelConfig};
use hilt_executor::{Engine, EngineConfig, Request};

use crate::{conformance::Outcome, updated};

/// The mean of a few decoding steps.
#[derive(Clone, Copy, Debug)]
pub struct StepCounts {
    /// Kernel launches.
    pub launches: f64,
    /// Launches of the CUDA graphs that contained those kernels.
    pub graph_launches: f64,
    /// Times that the host waited for the device.
    pub round_trips: f64,
    /// Bytes of global memory that the kernels read or wrote, every access counted as if there were no cache.
    pub bytes: f64,
    /// The minimum bytes of weights and KV that the step must access.
    pub least_bytes: f64,
}

/// Counts the steps of one sequence after `context` tokens, a multiple of 32, through the engine with a GPU's defaults.
pub async fn count_decoding(model: &ModelConfig, context: usize) -> anyhow::Result<StepCounts> {
    count_decoding_with(model, context, &EngineConfig::for_gpu()).await
}

/// Like `count_decoding`, with these engine settings. `least_bytes` is still computed for bf16.
pub async fn count_decoding_with(
    model: &ModelConfig,
    context: usize,
    config: &EngineConfig,
) -> anyhow::Result<StepCounts> {
    const STEPS: usize = 3;
    hilt_cuda_sim::install().map_err(anyhow::Error::msg)?;
    let config = updated!(EngineConfig { kv_max_tokens: Some(2 * context), max_num_tokens: context, ..config.clone() });
    let engine = Engine::with_random_weights(Cuda::new(0.9)?, model, &config)?;
    let prompt: Vec<u32> = (0..=context).map(|at| (7 * at % model.vocab) as u32).collect();
    // With the context cached, every step of the second request is a decoding step.
    Outcome::of(&engine, updated!(Request { max_tokens: 0, ..Request::new(&prompt[..context]) })).await?;
    let before = hilt_cuda_sim::counters().map_err(anyhow::Error::msg)?;
    let outcome = Outcome::of(&engine, updated!(Request { max_tokens: STEPS, ..Request::new(prompt) })).await?;
    let after = hilt_cuda_sim::counters().map_err(anyhow::Error::msg)?;
    ensure!(outcome.tokens.len() == STEPS && outcome.metrics.cached_tokens == context, "it gave {outcome:?}");

    let mean = |count: fn(&hilt_cuda_sim::Counters) -> u64| (count(&after) - count(&before)) as f64 / STEPS as f64;
    Ok(StepCounts {
        launches: mean(|counters| counters.launches),
        graph_launches: mean(|counters| counters.graph_launches),
        round_trips: mean(|counters| counters.round_trips),
        bytes: mean(|counters| counters.bytes),
        least_bytes: Cost::step(model, [1, 1, context + STEPS.div_ceil(2)]).bytes,
    })
}

/// Each format of weights that Hopper has a kernel for, and whether it goes with a KV cache in FP8.
pub const FORMATS: [(&str, TimedWeights, bool); 20] = [
    ("bf16", TimedWeights::BF16, false),
    ("FP8 by row", TimedWeights::Rounded(Quantization::Fp8), true),
    ("FP8 in blocks", TimedWeights::Named("FP8 in blocks"), true),
    ("int8", TimedWeights::Rounded(Quantization::Int8), false),
    ("int8 by row", TimedWeights::Named("W8A8"), false),
    ("int4", TimedWeights::Rounded(Quantization::Int4), false),
    ("AWQ or GPTQ in groups of 128", TimedWeights::Named("GPTQ"), false),
    ("AWQ or GPTQ in groups of 64", TimedWeights::Named("AWQ"), false),
    ("NVFP4", TimedWeights::Named("NVFP4"), false),
    ("MXFP4", TimedWeights::Mxfp4, false),
    ("Q4_0", TimedWeights::Named("Q4_0"), false),
    ("Q4_1", TimedWeights::Named("Q4_1"), false),
    ("Q4_K", TimedWeights::Named("Q4_K"), false),
    ("IQ4_NL", TimedWeights::Named("IQ4_NL"), false),
    ("IQ4_XS", TimedWeights::Named("IQ4_XS"), false),
    ("Q2_K", TimedWeights::Named("Q2_K"), false),
    ("Q3_K", TimedWeights::Named("Q3_K"), false),
    ("Q5_0", TimedWeights::Named("Q5_0"), false),
    ("Q5_K", TimedWeights::Named("Q5_K"), false),
    ("Q6_K", TimedWeights::Named("Q6_K"), false),
];

/// The bytes that one token moves in a layer like Llama-3.1-8B's after `context` tokens, and the minimum possible. The
/// layer's widths are `eighths` / 8 of the real ones. This bypasses the engine, since its random weights do not come in
/// all the checkpoint formats.
pub fn count_layer(weights: TimedWeights, is_fp8_kv: bool, eighths: usize, context: usize) -> anyhow::Result<[f64; 2]> {
    hilt_cuda_sim::install().map_err(anyhow::Error::msg)?;
    let gpu = &mut Cuda::new(0.0)?;
    let hidden = 4096 / 8 * eighths;
    let intermediate = 14336 / 8 * eighths;
    let heads = Heads { query: 4 * eighths, kv: eighths, dim: 128 };
    let mut least = context * 2 * heads.kv * heads.dim * if is_fp8_kv { 1 } else { 2 };
    let mut load = |[rows, inputs]: [usize; 2], gate| {
        least += rows * weights.storage().packed_row_bytes(inputs);
        weights.load_random(gpu, (inputs, rows, gate))
    };
    let qkv_proj = load([heads.qkv_width(), hidden], None)?;
    let o_proj = load([hidden, hidden], None)?;
    let gate_up = load([2 * intermediate, hidden], Some(Gate::SwiGlu))?;
    let down = load([hidden, intermediate], None)?;
    let norm = gpu.load_vector(&vec![1.0; hidden])?;

    let blocks = context.div_ceil(KvLayout::TOKEN_GRANULE);
    let layout = KvLayout { layers: 1, heads, blocks, tokens_per_block: KvLayout::TOKEN_GRANULE, dtype: Dtype::Bf16 };
    let kv = &mut gpu.alloc_kv_groups(&KvGroups::new(vec![layout])?.with_fp8(is_fp8_kv)?)?;
    gpu.reserve(StepLimits { rows: 1, sequences: 1, context, heads, hidden, vocab: 1 })?;
    let widths = [hidden, hidden, heads.qkv_width(), heads.dim, hidden, intermediate];
    let mut buffers = widths.into_iter().map(|width| gpu.alloc_buffer(1, width)).collect::<Result<Vec<_>, _>>()?;
    let [x, normed, qkv, angles, attended, gated] = &mut buffers[..] else { unreachable!("there are six widths") };

    let sequences = vec![Sequence { start: context - 1, len: 1, blocks: (0..blocks as u32).collect() }];
    gpu.begin(Batch { tokens: vec![Input::Token(0)], sequences, picks: Vec::new() });
    gpu.rms_norm(x, &norm, 1e-5, normed);
    gpu.linear(normed, &qkv_proj, Write::Replace, qkv);
    gpu.rope_and_store(qkv, angles, kv, 0);
    gpu.attention(qkv, kv, 0, &AttentionOptions::PLAIN, attended);
    gpu.linear(attended, &o_proj, Write::Add, x);
    gpu.rms_norm(x, &norm, 1e-5, normed);
    gpu.linear(normed, &gate_up, Write::Replace, gated);
    gpu.linear(gated, &down, Write::Add, x);
    gpu.read(x)?;
    Ok([hilt_cuda_sim::counters().map_err(anyhow::Error::msg)?.bytes as f64, least as f64])
}
