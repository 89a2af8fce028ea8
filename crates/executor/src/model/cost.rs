//! The least that a piece of a model's work can cost, in bf16.

use std::iter::Sum;
use std::ops::Add;

use hilt_kernels::{Dtype, Format, Heads};

use super::{ExpertsConfig, ModelConfig};

/// What no implementation can avoid.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Weights and KV, each read once.
    pub bytes: f64,
    /// Multiplications and additions.
    pub flops: f64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, flops: self.flops + other.flops }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

impl Cost {
    /// Only the weights' bytes count: where the rows' would matter, arithmetic is the limit.
    pub(crate) fn linear(rows: usize, weights: usize) -> Self {
        Self { bytes: 2.0 * weights as f64, flops: 2.0 * rows as f64 * weights as f64 }
    }

    /// For `new` tokens at the end of each of `sequences`, which have `context` in all.
    pub(crate) fn attention(heads: Heads, [sequences, new, context]: [usize; 3], window: Option<usize>) -> Self {
        let window = window.unwrap_or(context);
        let pairs: usize = (context - new..context).map(|position| window.min(position + 1)).sum();
        Self {
            bytes: (sequences * context.min(window + new - 1) * 4 * heads.kv * heads.dim) as f64,
            flops: (sequences * pairs * 4 * heads.query * heads.dim) as f64,
        }
    }

    /// The same through a whole model, with one pick for each sequence.
    pub fn step(model: &ModelConfig, shape @ [sequences, new, _]: [usize; 3]) -> Self {
        let (ModelConfig { hidden, heads, .. }, rows) = (model, sequences * new);
        let layers = model.layers.iter().map(|layer| {
            let mlp = match model.experts.filter(|_| layer.has_experts) {
                Some(experts) => Self::linear(rows, experts.count * hidden) + Self::experts(experts, rows, *hidden),
                None => Self::linear(rows, 3 * hidden * model.intermediate),
            };
            let projections = Self::linear(rows, hidden * (heads.qkv_width() + heads.query * heads.dim));
            projections + Self::attention(*heads, shape, layer.window) + mlp
        });
        layers.sum::<Self>() + Self::linear(sequences, model.vocab * hidden)
    }

    /// Rows are taken to choose evenly, as they do with random weights.
    fn experts(
        ExpertsConfig { count, intermediate, routing, mxfp4 }: ExpertsConfig,
        rows: usize,
        hidden: usize,
    ) -> Self {
        let (weights, format) =
            (3 * hidden * intermediate, if mxfp4 { Format::Mxfp4 } else { Format::Float(Dtype::Bf16) });
        let used = count as f64 * (1.0 - (1.0 - routing.top_k as f64 / count as f64).powf(rows as f64));
        Self { bytes: used * format.row_bytes(weights) as f64, ..Self::linear(rows * routing.top_k, weights) }
    }
}
