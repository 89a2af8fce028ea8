//! What a decoder computes, layer by layer.
//!
//! A spec is plain data, with no weights and no device. A family writes it, and the layers and the engine read it, so
//! neither of those knows any family by name. It is private, so it can grow whenever a family needs more.

use hilt_kernels::{Activation, Heads, QueryScaling, Routing};

use super::rope::Rope;

/// A decoder-only transformer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ModelSpec {
    /// The width of the residual stream.
    pub(crate) hidden: usize,
    /// The MLP width that the config states for the whole model. It is only reported: each layer has its own.
    pub(crate) nominal_intermediate: usize,
    /// The number of logits, which may be more than the tokenizer has tokens.
    pub(crate) vocab: usize,
    /// The longest sequence that the model was made for.
    pub(crate) context: usize,
    /// The epsilon of every RMS norm.
    pub(crate) norm_eps: f32,
    /// Whether every norm multiplies by one more than its stored weights.
    pub(crate) norms_add_one: bool,
    /// Whether the output head may be the embedding table.
    pub(crate) tied_embeddings: bool,
    /// Whether embeddings are multiplied by the square root of `hidden`.
    pub(crate) scales_embeddings: bool,
    /// If set, each token also has an embedding for each layer, which that layer mixes in at its end.
    pub(crate) per_layer_embeddings: Option<PerLayerEmbeddingsSpec>,
    /// If set, each logit becomes `cap * tanh(logit / cap)`.
    pub(crate) logit_softcap: Option<f32>,
    /// There is at least one.
    pub(crate) layers: Vec<LayerSpec>,
    /// How many layers a checkpoint may have after those, for multi-token prediction. They are not read.
    pub(crate) draft_layers: usize,
    /// Whether checkpoints have one `qkv_proj` and one `gate_up_proj`, in place of the projections that make them up.
    pub(crate) has_fused_projections: bool,
    /// The layers ask for tensors by the names that most models in `transformers` use. Each pair here is a part of such
    /// a name, and what this family's checkpoints have in its place.
    pub(crate) renames: Vec<(&'static str, &'static str)>,
}

/// Gemma 4's per-layer embeddings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PerLayerEmbeddingsSpec {
    /// The rows of their table. There are at least as many as there are logits.
    pub(crate) vocab: usize,
    /// The width of one layer's embedding.
    pub(crate) width: usize,
    /// What a layer gates its embedding with.
    pub(crate) activation: Activation,
}

/// One layer: `x += mixer(norm(x))`, and then `x += mlp(norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    pub(crate) mixer: MixerSpec,
    pub(crate) mlp: MlpSpec,
    pub(crate) norms: NormPlacement,
}

/// Where a layer has its norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NormPlacement {
    /// On the input of each branch.
    Pre,
    /// On its output as well. With a `layer_scalar`, the residual stream is then scaled at the end of the layer.
    Sandwich { has_layer_scalar: bool },
}

/// The part of a layer that mixes information between tokens, and so needs a cache.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
}

/// Causal grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttentionSpec {
    pub(crate) heads: Heads,
    /// `None` for a layer with no position embedding (NoPE).
    pub(crate) rope: Option<Rope>,
    /// How many positions a token sees, its own included. `None` is full attention.
    pub(crate) window: Option<usize>,
    /// Whether the query, key and value projections have a bias.
    pub(crate) qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub(crate) o_bias: bool,
    /// The RMS norm that queries and keys go through before they are rotated.
    pub(crate) qk_norm: Option<QkNorm>,
    /// Whether each value head goes through an RMS norm that has no weights.
    pub(crate) v_norm: bool,
    /// If set, queries are scaled by their position.
    pub(crate) query_scaling: Option<QueryScaling>,
    pub(crate) kv_source: KvSource,
    /// Whether each head has a learned attention sink.
    pub(crate) sinks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkNorm {
    /// Each head by itself. If `score_scale` is set, scores are multiplied by it in place of `1 / sqrt(head_dim)`. It is
    /// here because it becomes part of the queries' weights.
    EachHead { score_scale: Option<f32> },
    /// All the query heads as one vector, and all the key heads as another.
    AcrossHeads,
}

impl QkNorm {
    /// The usual kind.
    pub(crate) const EACH_HEAD: Self = Self::EachHead { score_scale: None };
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KvSource {
    /// `k_proj` and `v_proj`.
    Projections,
    /// Both come from `k_proj`. They still differ once they have been through their norms and the rope.
    KeyProjection,
    /// The cache of this earlier layer, which has the same heads and window. The layer has no cache of its own.
    Layer(usize),
}

/// The part of a layer that works on each token alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MlpSpec {
    Dense(DenseSpec),
    Experts(ExpertsSpec),
    /// Both side by side, as in Gemma 4. Each has norms of its own before and after it, and so does the router.
    DenseAndExperts(DenseSpec, ExpertsSpec),
}

/// A gated feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DenseSpec {
    /// The width between its two projections.
    pub(crate) intermediate: usize,
    pub(crate) activation: Activation,
    pub(crate) has_bias: bool,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertsSpec {
    pub(crate) count: usize,
    /// The shape of each expert.
    pub(crate) expert: DenseSpec,
    pub(crate) routing: Routing,
    pub(crate) router: RouterSpec,
    /// Whether the router's linear layer has a bias.
    pub(crate) router_bias: bool,
    /// An MLP that every token goes through as well, with a weight of 1.
    pub(crate) shared_expert: Option<DenseSpec>,
    pub(crate) storage: ExpertStorage,
}

/// How a router's scores become the experts' weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RouterSpec {
    Softmax,
    /// A softmax, and then a learned scale for each expert.
    ScaledSoftmax,
    /// Sigmoids, which are multiplied by `scale` at the end. Experts are chosen with a learned bias, from the best
    /// `top_groups` of their `groups`.
    Sigmoid {
        groups: usize,
        top_groups: usize,
        scale: f32,
    },
}

/// How a checkpoint lays out the experts of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExpertStorage {
    /// Each expert is a module of its own. A checkpoint also presents tensors of `[expert][row][input]` that way.
    Modules,
    /// Tensors of `[expert][input][row]`, in which the rows of the gate alternate with those that they scale.
    Interleaved,
    /// The same order of rows, but as `[expert][row][input]` in MXFP4.
    InterleavedMxfp4,
}

/// What a layer reads of earlier tokens. Layers of equal kinds can share a block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheSpec {
    pub(crate) heads: Heads,
    /// If set, only this many of the latest positions are ever read again.
    pub(crate) window: Option<usize>,
}

impl ModelSpec {
    /// The shape of its first layer of experts, if it has one.
    pub(crate) fn first_experts(&self) -> Option<ExpertsSpec> {
        self.layers.iter().find_map(|layer| layer.mlp.experts())
    }

    /// The layers that have a cache of their own, with their indices.
    pub(crate) fn layers_with_cache(&self) -> impl Iterator<Item = (usize, &LayerSpec)> {
        self.layers.iter().enumerate().filter(|(_, layer)| layer.shared_cache().is_none())
    }

    /// The index of the last layer that writes to the cache. What comes after that write leads only to logits, so it is
    /// needed only for the rows that are picked from.
    pub(crate) fn last_layer_with_cache(&self) -> usize {
        self.layers_with_cache().last().expect("the first layer has a cache").0
    }

    /// If set, a sequence of more tokens than this has other keys at all its positions than a shorter one has. That is how
    /// LongRoPE works.
    pub(crate) fn short_context(&self) -> Option<usize> {
        self.layers.iter().find_map(|layer| Some(layer.attention().rope.as_ref()?.long.as_ref()?.short_context))
    }
}

impl LayerSpec {
    /// A layer with Llama's two norms.
    pub(crate) fn new(attention: AttentionSpec, mlp: MlpSpec) -> Self {
        Self { mixer: MixerSpec::Attention(attention), mlp, norms: NormPlacement::Pre }
    }

    pub(crate) fn attention(&self) -> &AttentionSpec {
        let MixerSpec::Attention(attention) = &self.mixer;
        attention
    }

    pub(crate) fn cache(&self) -> CacheSpec {
        let attention = self.attention();
        CacheSpec { heads: attention.heads, window: attention.window }
    }

    /// The earlier layer whose cache it reads, if it has none of its own.
    pub(crate) fn shared_cache(&self) -> Option<usize> {
        match self.attention().kv_source {
            KvSource::Layer(source) => Some(source),
            KvSource::Projections | KvSource::KeyProjection => None,
        }
    }
}

impl MlpSpec {
    /// Its dense MLP, if it has one that is not a shared expert.
    pub(crate) fn dense(self) -> Option<DenseSpec> {
        match self {
            Self::Dense(dense) | Self::DenseAndExperts(dense, _) => Some(dense),
            Self::Experts(_) => None,
        }
    }

    pub(crate) fn experts(self) -> Option<ExpertsSpec> {
        match self {
            Self::Experts(experts) | Self::DenseAndExperts(_, experts) => Some(experts),
            Self::Dense(_) => None,
        }
    }
}

impl ExpertsSpec {
    /// Experts with a softmax router and nothing else.
    pub(crate) fn new(count: usize, expert: DenseSpec, routing: Routing) -> Self {
        Self {
            count,
            expert,
            routing,
            router: RouterSpec::Softmax,
            router_bias: false,
            shared_expert: None,
            storage: ExpertStorage::Modules,
        }
    }
}
