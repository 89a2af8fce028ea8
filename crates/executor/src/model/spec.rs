//! What a decoder computes, layer by layer.
//!
//! A spec is plain data, with no weights and no device. A family writes it, and the layers and the engine read it, so
//! neither of those knows any family by name. It is private, so it can grow whenever a family needs more.

use hilt_kernels::{Gate, Heads, Operation, Routing};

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
    /// Whether the output head may be the embedding table.
    pub(crate) tied_embeddings: bool,
    /// There is at least one.
    pub(crate) layers: Vec<LayerSpec>,
    /// The layers ask for tensors by the names that most models in `transformers` use. Each pair here is a part of such
    /// a name, and what this family's checkpoints have in its place.
    pub(crate) renames: Vec<(&'static str, &'static str)>,
}

/// One layer: `x += mixer(norm(x))`, and then `x += mlp(norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    pub(crate) mixer: MixerSpec,
    pub(crate) mlp: MlpSpec,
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
    /// Whether each query head and key head goes through an RMS norm before it is rotated.
    pub(crate) qk_norm: bool,
    /// Whether each head has a learned attention sink.
    pub(crate) sinks: bool,
}

/// The part of a layer that works on each token alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MlpSpec {
    Dense(DenseSpec),
    Experts(ExpertsSpec),
}

/// A gated feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DenseSpec {
    /// The width between its two projections.
    pub(crate) intermediate: usize,
    pub(crate) gate: Gate,
    pub(crate) has_bias: bool,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertsSpec {
    pub(crate) count: usize,
    /// The shape of each expert.
    pub(crate) expert: DenseSpec,
    pub(crate) routing: Routing,
    pub(crate) router_bias: bool,
    pub(crate) storage: ExpertStorage,
}

/// How a checkpoint lays out the experts of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExpertStorage {
    /// Each expert is a module of its own, or `transformers` 5 has fused them to tensors of `[expert][row][input]`.
    Modules,
    /// Tensors of `[expert][input][row]`, in which the rows of the gate alternate with those that they scale.
    Interleaved,
    /// The same order of rows, but as `[expert][row][input]` in MXFP4.
    InterleavedMxfp4,
}

/// What a layer keeps of earlier tokens. Layers of equal kinds can share a block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheSpec {
    pub(crate) heads: Heads,
    /// If set, only this many of the latest positions are ever read again.
    pub(crate) window: Option<usize>,
}

impl ModelSpec {
    /// The optional operations that a device must have to run it, each with the reason.
    pub(crate) fn required_operations(&self) -> Vec<(Operation, &'static str)> {
        let mut required = Vec::new();
        let first_heads = self.layers[0].cache().heads;
        if self.layers.iter().any(|layer| layer.cache().heads != first_heads) {
            required.push((Operation::KvGroups, "its layers have attention heads of different shapes"));
        }
        required
    }

    /// The shape of its first layer of experts, if it has one.
    pub(crate) fn first_experts(&self) -> Option<ExpertsSpec> {
        self.layers.iter().find_map(|layer| match layer.mlp {
            MlpSpec::Experts(experts) => Some(experts),
            MlpSpec::Dense(_) => None,
        })
    }
}

impl LayerSpec {
    pub(crate) fn new(attention: AttentionSpec, mlp: MlpSpec) -> Self {
        Self { mixer: MixerSpec::Attention(attention), mlp }
    }

    pub(crate) fn cache(&self) -> CacheSpec {
        let MixerSpec::Attention(attention) = &self.mixer;
        CacheSpec { heads: attention.heads, window: attention.window }
    }
}
