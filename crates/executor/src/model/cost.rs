//! The least that a piece of a model's work can cost, in bf16.

use std::iter::Sum;
use std::ops::Add;

use hilt_kernels::{Dtype, Format, Heads};

use super::ModelConfig;
use super::spec::{ExpertStorage, ExpertsSpec, KvSource, LayerSpec, ModelSpec};

/// The bytes and the arithmetic that no implementation can avoid.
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
        let attention = Self::all_attention(model, shape);
        let model = model.spec();
        let layer_cost = |(layer, [sequences, new, _]): (&LayerSpec, [usize; 3])| {
            let rows = sequences * new;
            let experts = layer.mlp.experts().map(|experts| Self::experts(experts, rows, model.hidden));
            Self::linear(rows, model.dense_weights(layer)) + experts.unwrap_or_default()
        };
        let per_layer_width = model.per_layer_embeddings.map_or(0, |embeddings| embeddings.width);
        let per_layer_projection = Self::linear(sequences * new, model.layers.len() * per_layer_width * model.hidden);
        let output_head = Self::linear(sequences, model.vocab * model.hidden);
        model.layers_with_shapes(shape).map(layer_cost).sum::<Self>() + attention + per_layer_projection + output_head
    }

    /// The part of that which is attention.
    pub(crate) fn all_attention(model: &ModelConfig, shape: [usize; 3]) -> Self {
        let layer_cost = |(layer, shape): (&LayerSpec, _)| {
            let attention = layer.attention();
            Self::attention(attention.heads, shape, attention.window)
        };
        model.spec().layers_with_shapes(shape).map(layer_cost).sum()
    }

    /// Rows are taken to choose their experts evenly, as they do with random weights.
    fn experts(ExpertsSpec { count, expert, routing, storage, .. }: ExpertsSpec, rows: usize, hidden: usize) -> Self {
        let weights = 3 * hidden * expert.intermediate;
        let format = match storage {
            ExpertStorage::InterleavedMxfp4 => Format::Mxfp4,
            ExpertStorage::Modules | ExpertStorage::Interleaved => Format::Float(Dtype::Bf16),
        };
        let chance_of_no_row = (1.0 - routing.top_k as f64 / count as f64).powf(rows as f64);
        let experts_used = count as f64 * (1.0 - chance_of_no_row);
        let bytes = experts_used * format.row_bytes(weights) as f64;
        let router = Self::linear(rows, count * hidden);
        router + Self { bytes, ..Self::linear(rows * routing.top_k, weights) }
    }
}

impl ModelSpec {
    /// The work of attending to one position, as a share of the work of a token's linear layers.
    pub(crate) fn attention_cost(&self) -> f64 {
        /// The work of a window up to this long is small, and hardly grows with the context.
        const SHORT_WINDOW: usize = 1024;
        let mut per_position = 0.0;
        let mut per_token = 0.0;
        for layer in &self.layers {
            let attention = layer.attention();
            if attention.window.is_none_or(|window| window > SHORT_WINDOW) {
                per_position += (2 * attention.heads.query_width()) as f64;
            }
            let routed_width =
                layer.mlp.experts().map_or(0, |experts| experts.routing.top_k * experts.expert.intermediate);
            per_token += (self.dense_weights(layer) + 3 * self.hidden * routed_width) as f64;
        }
        per_position / per_token
    }

    /// The share of a step's tokens that go through any one expert, on average. `None` for a dense model.
    pub(crate) fn expert_usage(&self) -> Option<f64> {
        let experts = self.first_experts()?;
        Some(experts.routing.top_k as f64 / experts.count as f64)
    }

    /// Each layer, with the part of a step that it must compute. After the last cache, that is each sequence's last row.
    fn layers_with_shapes(
        &self,
        shape @ [sequences, _, context]: [usize; 3],
    ) -> impl Iterator<Item = (&LayerSpec, [usize; 3])> {
        let last_with_cache = self.last_layer_with_cache();
        let shapes = (0..).map(move |index| if index <= last_with_cache { shape } else { [sequences, 1, context] });
        self.layers.iter().zip(shapes)
    }

    /// The weights of a layer that every token goes through, but for a router's.
    fn dense_weights(&self, layer: &LayerSpec) -> usize {
        let attention = layer.attention();
        let kv_projections = match attention.kv_source {
            KvSource::Projections => 2,
            KvSource::KeyProjection => 1,
            KvSource::Layer(_) => 0,
        };
        let attention_width = (2 * attention.heads.query + kv_projections * attention.heads.kv) * attention.heads.dim;
        let shared_expert = layer.mlp.experts().and_then(|experts| experts.shared_expert);
        let mlp_width: usize = layer.mlp.dense().into_iter().chain(shared_expert).map(|mlp| mlp.intermediate).sum();
        let per_layer_width = self.per_layer_embeddings.map_or(0, |embeddings| embeddings.width);
        self.hidden * (attention_width + 3 * mlp_width + 2 * per_layer_width)
    }
}
