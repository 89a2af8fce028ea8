//! What a decoding step asks of a GPU, by the simulator's counters.

use anyhow::ensure;
use hilt_executor::kernels::Cuda;
use hilt_executor::model::{Cost, ModelConfig};
use hilt_executor::{Engine, EngineConfig, Request};

use crate::{conformance::Outcome, updated};

/// The mean of a few decoding steps.
#[derive(Clone, Copy, Debug)]
pub struct StepCounts {
    /// Kernels.
    pub launches: f64,
    /// Graphs that those came in.
    pub graph_launches: f64,
    /// Times that the host waited for the device.
    pub round_trips: f64,
    /// Bytes of global memory that the kernels read or wrote, every access counted as if there were no cache.
    pub bytes: f64,
    /// The weights and KV that the step cannot do without.
    pub least_bytes: f64,
}

/// Counts the steps of one sequence after `context` tokens, a multiple of 32, through the engine with a GPU's defaults.
pub async fn count_decoding(model: &ModelConfig, context: usize) -> anyhow::Result<StepCounts> {
    const STEPS: usize = 3;
    hilt_cuda_sim::install().map_err(anyhow::Error::msg)?;
    let config =
        updated!(EngineConfig { kv_max_tokens: Some(2 * context), max_num_tokens: context, ..EngineConfig::for_gpu() });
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
