//! The half of a layer that mixes information between tokens.

use hilt_kernels::{Heads, QueryScaling, RecurrentHeads, convolution_state_len};

use crate::model::rope::Rope;

/// The part of a layer that mixes information between tokens, and so needs a cache.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MixerSpec {
    /// The layer is only its MLP.
    None,
    Attention(AttentionSpec),
    LatentAttention(LatentAttentionSpec),
    DeltaNet(DeltaNetSpec),
    Mamba2(Mamba2Spec),
    ShortConv(ShortConvSpec),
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
    /// Whether `q_proj` has a gate after each query head, whose sigmoid multiplies that head's output.
    pub(crate) output_gate: bool,
    /// Whether a token of an image also sees the later tokens of that image.
    pub(crate) sees_whole_images: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkNorm {
    /// Normalizes each head separately. If `score_scale` is set, scores are multiplied by it in place of
    /// `1 / sqrt(head_dim)`. The scale belongs here because it is folded into the query norm's weights.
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

/// DeepSeek's multi-head latent attention (MLA). Every head's keys and values are projections of one latent, so the cache holds
/// only that, and one rope key that all heads share.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LatentAttentionSpec {
    pub(crate) heads: usize,
    /// If set, queries are projected through a latent of their own, of this width.
    pub(crate) query_latent: Option<usize>,
    /// The width of the latent of keys and values.
    pub(crate) latent: usize,
    /// The elements of a query or a key that are not rotated.
    pub(crate) nope_dim: usize,
    /// The rope, whose width is that of the rotated part of a query or a key.
    pub(crate) rope: Rope,
    /// Whether the rope pairs adjacent elements, instead of pairing the first half with the second.
    pub(crate) interleaves_rope: bool,
    pub(crate) value_dim: usize,
    /// What scores are multiplied by.
    pub(crate) score_scale: f32,
    /// Whether the projections from the residual stream and to it have a bias.
    pub(crate) has_bias: bool,
}

/// Gated DeltaNet: a convolution, the gated delta rule, and a gated norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNetSpec {
    pub(crate) heads: RecurrentHeads,
    /// The width of the convolution's kernel, in positions.
    pub(crate) taps: usize,
    /// Whether checkpoints have `in_proj_qkvz` and `in_proj_ba`, with their rows grouped by key head, in place of four matrices.
    pub(crate) is_packed: bool,
}

/// Mamba-2: a convolution, a selective state space, and a gated norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mamba2Spec {
    pub(crate) heads: RecurrentHeads,
    /// The width of the convolution's kernel, in positions.
    pub(crate) taps: usize,
    pub(crate) conv_bias: bool,
    /// Whether `in_proj` and `out_proj` have a bias.
    pub(crate) proj_bias: bool,
    /// The least and the most that a time step may be.
    pub(crate) time_step_limit: [f32; 2],
    /// The epsilon of the gated norm.
    pub(crate) norm_eps: f32,
}

/// LFM2's short convolution, which has a gate before it and one after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ShortConvSpec {
    /// As many as the residual stream has columns.
    pub(crate) channels: usize,
    /// The width of the convolution's kernel, in positions.
    pub(crate) taps: usize,
    /// Whether it and its two projections have a bias.
    pub(crate) has_bias: bool,
}

/// What a layer reads of earlier tokens. Layers of equal kinds can share a block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheSpec {
    pub(crate) heads: Heads,
    /// If set, only this many of the latest positions are ever read again.
    pub(crate) window: Option<usize>,
    /// For latent attention, how many of the key's elements are the latent.
    pub(crate) latent: Option<usize>,
}

impl MixerSpec {
    /// What the mixer caches for each token, if anything.
    pub(crate) fn cache(&self) -> Option<CacheSpec> {
        match self {
            Self::Attention(attention) => {
                Some(CacheSpec { heads: attention.heads, window: attention.window, latent: None })
            }
            Self::LatentAttention(attention) => {
                Some(CacheSpec { heads: attention.cached_heads(), window: None, latent: Some(attention.latent) })
            }
            Self::None | Self::DeltaNet(_) | Self::Mamba2(_) | Self::ShortConv(_) => None,
        }
    }

    /// The number of elements in the mixer's recurrent state. `None` if it is not recurrent.
    pub(crate) fn state_len(&self) -> Option<usize> {
        match *self {
            Self::DeltaNet(DeltaNetSpec { heads, taps, .. }) | Self::Mamba2(Mamba2Spec { heads, taps, .. }) => {
                Some(convolution_state_len(heads.qkv_width(), taps) + heads.state_len())
            }
            Self::ShortConv(ShortConvSpec { channels, taps, .. }) => Some(convolution_state_len(channels, taps)),
            Self::None | Self::Attention(_) | Self::LatentAttention(_) => None,
        }
    }
}

impl LatentAttentionSpec {
    /// Its heads as the cache sees them: all queries share one key, which is the latent and then the rope key.
    pub(crate) fn cached_heads(&self) -> Heads {
        Heads { query: self.heads, kv: 1, dim: self.latent + self.rope.width() }
    }
}
