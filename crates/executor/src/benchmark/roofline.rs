//! The least time that a workload could take, from the processor's ceilings and the model's sizes.

use hilt_kernels::{Ceilings, Dtype, KvIntegers};

use super::workload::{Counted, Workload};
use crate::model::{Cost, ModelConfig, WeightTotals};
use crate::{Engine, EngineConfig};

/// What bounds a model's speed on a processor.
#[derive(Clone, Debug)]
pub struct Roofline {
    pub(super) ceilings: Ceilings,
    model: ModelConfig,
    weights: WeightTotals,
    /// Operations a second in the linear layers.
    linear_rate: f64,
    attention_rate: f64,
    /// The size of the KV cache relative to 16-bit storage.
    kv_size: f64,
}

impl Roofline {
    /// `engine` runs `model` with `config`, on kernels of this `precision`.
    pub fn new(
        ceilings: Ceilings,
        precision: Dtype,
        model: ModelConfig,
        engine: &Engine,
        config: &EngineConfig,
    ) -> Self {
        let weights = engine.weight_totals();
        let f16_rate = if precision == Dtype::F32 { ceilings.f32 } else { ceilings.int16 };
        let counts_and_rates = [
            (weights.bf16, ceilings.bf16.unwrap_or(f16_rate)),
            (weights.f16, f16_rate),
            (weights.other_floats, ceilings.f32),
            (weights.integers, ceilings.int8),
        ];
        let total: f64 = counts_and_rates.iter().map(|(count, _)| count).sum();
        let seconds: f64 = counts_and_rates.iter().map(|(count, rate)| count / rate).sum();
        let linear_rate = total / seconds;
        let (attention_rate, kv_size) = match config.kv_integers {
            Some(KvIntegers::Int8) => (ceilings.int16, 0.5),
            Some(_) => (ceilings.int16, 1.0),
            None => (ceilings.f32, config.kv_dtype.size() as f64 / 2.0),
        };
        Self { ceilings, model, weights, linear_rate, attention_rate, kv_size }
    }

    /// The least possible duration of the workload's timed part, in seconds.
    pub(super) fn seconds(&self, workload: &Workload) -> f64 {
        let &Workload { clients, requests, shared, own, output, counts, .. } = workload;
        let prompt = shared + own;
        let shared_prefill = if shared > 0 { self.arithmetic([1, shared, shared]) } else { 0.0 };
        let prefill = shared_prefill + self.arithmetic([requests, own, prompt]);

        let halfway = [1, 1, prompt + output / 2];
        let decoded = (requests * (output - 1)) as f64;
        let arithmetic = decoded * self.arithmetic(halfway);
        // The least that a step reads is one token's weights and one sequence's KV.
        let step_bytes = self.weights.bytes + self.kv_size * Cost::all_attention(&self.model, halfway).bytes;
        let reading = decoded / clients as f64 * step_bytes / self.ceilings.memory;
        match (counts, clients) {
            (Counted::Decoded, _) => arithmetic.max(reading),
            (_, 1) => prefill + arithmetic.max(reading),
            // Some clients' prompts can be read while others decode.
            _ => (prefill + arithmetic).max(reading),
        }
    }

    /// The seconds of arithmetic in a step of this shape.
    fn arithmetic(&self, shape: [usize; 3]) -> f64 {
        let attention = Cost::all_attention(&self.model, shape).flops;
        let linear = Cost::step(&self.model, shape).flops - attention;
        linear / self.linear_rate + attention / self.attention_rate
    }
}
