//! Lower bounds on the memory traffic and the arithmetic of a model's operations, in bf16.

use std::iter::Sum;
use std::ops::Add;

use hilt_kernels::{Dtype, Format, Heads, RecurrentHeads};

use super::ModelConfig;
use super::spec::{ExpertStorage, ExpertsSpec, KvSource, LatentAttentionSpec, LayerSpec, MixerSpec, ModelSpec};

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
    /// The cost of a linear layer. Only the weights' bytes are counted: with enough rows for the activations' bytes to
    /// matter, arithmetic is the limit.
    pub(crate) fn linear(rows: usize, weights: usize) -> Self {
        Self { bytes: 2.0 * weights as f64, flops: 2.0 * rows as f64 * weights as f64 }
    }

    /// The cost of attention for `new` tokens at the end of each of `sequences` sequences. Each is `context` tokens
    /// long, including the new ones.
    pub(crate) fn attention(heads: Heads, [sequences, new, context]: [usize; 3], window: Option<usize>) -> Self {
        let window = window.unwrap_or(context);
        let pairs: usize = (context - new..context).map(|position| window.min(position + 1)).sum();
        Self {
            bytes: (sequences * context.min(window + new - 1) * 4 * heads.kv * heads.dim) as f64,
            flops: (sequences * pairs * 4 * heads.query * heads.dim) as f64,
        }
    }

    /// The cost of any mixer, without its projections.
    fn mixer(mixer: &MixerSpec, shape @ [sequences, new, _]: [usize; 3]) -> Self {
        match mixer {
            MixerSpec::Attention(attention) => Self::attention(attention.heads, shape, attention.window),
            // The cache has a key and no value. A prompt could be computed with keys and values of their own widths.
            MixerSpec::LatentAttention(attention) => {
                let bytes = Self::attention(attention.cached_heads(), shape, None).bytes / 2.0;
                let dim = (attention.nope_dim + attention.rope.width() + attention.value_dim) / 2;
                Self { bytes, ..Self::attention(Heads { dim, ..attention.cached_heads() }, shape, None) }
            }
            MixerSpec::DeltaNet(spec) => Self::recurrence(spec.heads, sequences, 3 * new),
            MixerSpec::Mamba2(spec) => Self::recurrence(spec.heads, sequences, 2 * new),
            MixerSpec::None | MixerSpec::ShortConv(_) => Self::default(),
        }
    }

    /// The cost of a recurrence. The `f32` state is read once, and each of its elements takes part in `products`
    /// multiplications.
    fn recurrence(heads: RecurrentHeads, sequences: usize, products: usize) -> Self {
        let numbers = sequences * heads.value_width() * heads.key_dim;
        Self { bytes: (numbers * size_of::<f32>()) as f64, flops: (2 * numbers * products) as f64 }
    }

    /// The cost of a step through the whole model, with logits for one token per sequence.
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

    /// The part of a step's cost that is attention or recurrence.
    pub(crate) fn all_attention(model: &ModelConfig, shape: [usize; 3]) -> Self {
        model.spec().layers_with_shapes(shape).map(|(layer, shape)| Self::mixer(&layer.mixer, shape)).sum()
    }

    /// Rows are taken to choose their experts evenly, as they do with random weights.
    pub(crate) fn experts(experts: ExpertsSpec, rows: usize, hidden: usize) -> Self {
        let ExpertsSpec { count, expert, routing, storage, .. } = experts;
        let weights = expert.weights(experts.width(hidden));
        let format = match storage {
            ExpertStorage::InterleavedMxfp4 => Format::Mxfp4,
            ExpertStorage::Modules | ExpertStorage::Interleaved | ExpertStorage::MaybeTransposed => {
                Format::Float(Dtype::Bf16)
            }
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
            if let Some(cache) = layer.mixer.cache()
                && cache.window.is_none_or(|window| window > SHORT_WINDOW)
            {
                per_position += (2 * cache.heads.query_width()) as f64;
            }
            let routed =
                |experts: ExpertsSpec| experts.routing.top_k * experts.expert.weights(experts.width(self.hidden));
            per_token += (self.dense_weights(layer) + layer.mlp.experts().map_or(0, routed)) as f64;
        }
        per_position / per_token
    }

    /// The share of a step's tokens that go through any one expert, on average. `None` for a dense model.
    pub(crate) fn expert_usage(&self) -> Option<f64> {
        let experts = self.first_experts()?;
        Some(experts.routing.top_k as f64 / experts.count as f64)
    }

    /// Each layer, with the shape of the part of a step that it must compute. After the last layer with a cache, that
    /// is only each sequence's last row.
    fn layers_with_shapes(
        &self,
        shape @ [sequences, _, context]: [usize; 3],
    ) -> impl Iterator<Item = (&LayerSpec, [usize; 3])> {
        let last_with_cache = self.last_layer_with_cache();
        let shapes = (0..).map(move |index| if index <= last_with_cache { shape } else { [sequences, 1, context] });
        self.layers.iter().zip(shapes)
    }

    /// How many weights of a layer every token goes through, excluding any router.
    pub(super) fn dense_weights(&self, layer: &LayerSpec) -> usize {
        let hidden = self.hidden;
        let experts = layer.mlp.experts();
        let shared_expert = experts.and_then(|experts| experts.shared_expert);
        let mlps: usize = layer.mlp.dense().into_iter().chain(shared_expert).map(|mlp| mlp.weights(hidden)).sum();
        let experts_latent = experts.and_then(|experts| experts.latent).map_or(0, |latent| latent.width);
        let per_layer_width = self.per_layer_embeddings.map_or(0, |embeddings| embeddings.width);
        mixer_weights(&layer.mixer, hidden) + mlps + 2 * hidden * (experts_latent + per_layer_width)
    }
}

/// The weights of a mixer's projections.
fn mixer_weights(mixer: &MixerSpec, hidden: usize) -> usize {
    match mixer {
        MixerSpec::None => 0,
        MixerSpec::Attention(attention) => {
            let kv_projections = match attention.kv_source {
                KvSource::Projections => 2,
                KvSource::KeyProjection => 1,
                KvSource::Layer(_) => 0,
            };
            let query_projections = 2 + usize::from(attention.output_gate);
            let Heads { query, kv, dim } = attention.heads;
            hidden * (query_projections * query + kv_projections * kv) * dim
        }
        MixerSpec::LatentAttention(attention) => {
            let LatentAttentionSpec { heads, query_latent, latent, nope_dim, value_dim, .. } = *attention;
            let rope_dim = attention.rope.width();
            let query_width = heads * (nope_dim + rope_dim);
            let queries = query_latent.map_or(hidden * query_width, |width| width * (hidden + query_width));
            queries + hidden * (latent + rope_dim) + heads * (latent * (nope_dim + value_dim) + value_dim * hidden)
        }
        MixerSpec::DeltaNet(spec) => {
            hidden * (spec.heads.qkv_width() + 2 * spec.heads.value_width() + 2 * spec.heads.value)
        }
        MixerSpec::Mamba2(spec) => hidden * (spec.heads.qkv_width() + 2 * spec.heads.value_width() + spec.heads.value),
        MixerSpec::ShortConv(_) => 4 * hidden * hidden,
    }
}
