//! What a decoder computes, layer by layer.
//!
//! A spec is plain data, with no weights and no device. A family writes it, and the layers and the engine read it, so
//! neither of those knows any family by name. It is private, so it can grow whenever a family needs more.

mod mixer;
mod mlp;

use hilt_kernels::Activation;

pub(crate) use self::mixer::{
    AttentionSpec, CacheSpec, DeltaNetSpec, KvSource, LatentAttentionSpec, Mamba2Spec, MixerSpec, QkNorm, ShortConvSpec,
};
pub(crate) use self::mlp::{
    DenseSpec, ExpertStorage, ExpertsSpec, LatentExpertsSpec, MlpActivation, MlpSpec, RouterSpec,
};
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
    /// An additional factor that embeddings are multiplied by.
    pub(crate) embedding_multiplier: f32,
    /// What the logits are multiplied by.
    pub(crate) logit_multiplier: f32,
    /// If set, each token also has an embedding for each layer, which that layer mixes in at its end.
    pub(crate) per_layer_embeddings: Option<PerLayerEmbeddingsSpec>,
    /// If set, each logit becomes `cap * tanh(logit / cap)`.
    pub(crate) logit_softcap: Option<f32>,
    /// If set, a step may give each token a time, a row and a column in place of its position (M-RoPE). The three
    /// numbers are how many of a head's rotary pairs follow each axis. The axes are interleaved from the first pair on,
    /// and any remaining pairs follow time.
    pub(crate) mrope_sections: Option<[usize; 3]>,
    /// The layers. At least one has a KV cache.
    pub(crate) layers: Vec<LayerSpec>,
    /// How many layers a checkpoint may have after those, for multi-token prediction. Only a draft head reads one.
    pub(crate) draft_layers: usize,
    /// Whether checkpoints have one `qkv_proj`, in place of the projections that make it up.
    pub(crate) has_fused_qkv: bool,
    /// Whether checkpoints store a dense MLP's `gate_proj` and `up_proj` as one `gate_up_proj`.
    pub(crate) has_fused_gate_up: bool,
    /// The layers ask for tensors by the names that most models in `transformers` use. Each pair here is a part of such
    /// a name, and what this family's checkpoints have in its place.
    pub(crate) renames: Vec<(&'static str, &'static str)>,
    /// Like `renames`, for the family's class in `transformers`, whose names LoRA adapters use. A checkpoint need not
    /// follow all of these.
    pub(crate) class_renames: Vec<(&'static str, &'static str)>,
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
    /// On both the input and the output of each branch. With a `layer_scalar`, the residual stream is also scaled at
    /// the end of the layer.
    Sandwich { has_layer_scalar: bool },
}

impl ModelSpec {
    /// The combined factor that embeddings are multiplied by, or `None` if it is 1.
    pub(crate) fn embedding_scale(&self) -> Option<f32> {
        let by_width = if self.scales_embeddings { (self.hidden as f32).sqrt() } else { 1.0 };
        Some(by_width * self.embedding_multiplier).filter(|&scale| scale != 1.0)
    }

    /// The shape of its first layer of experts, if it has one.
    pub(crate) fn first_experts(&self) -> Option<ExpertsSpec> {
        self.layers.iter().find_map(|layer| layer.mlp.experts())
    }

    /// The index of each layer that has a KV cache of its own, and that cache.
    pub(crate) fn kv_caches(&self) -> impl Iterator<Item = (usize, CacheSpec)> {
        let owners = self.layers.iter().enumerate().filter(|(_, layer)| layer.shared_cache().is_none());
        owners.filter_map(|(index, layer)| Some((index, layer.mixer.cache()?)))
    }

    /// The first of those caches.
    pub(crate) fn first_cache(&self) -> CacheSpec {
        self.kv_caches().next().expect("a model has a layer with a KV cache").1
    }

    /// Its layers of grouped-query attention.
    pub(crate) fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> + Clone {
        self.layers.iter().filter_map(LayerSpec::attention)
    }

    /// The index of the last layer that writes KV or a recurrent state. The work after that write only produces logits,
    /// so it is needed only for the rows that have picks.
    pub(crate) fn last_layer_with_cache(&self) -> usize {
        let writes = |layer: &LayerSpec| layer.mixer != MixerSpec::None && layer.shared_cache().is_none();
        self.layers.iter().rposition(writes).expect("a model has a layer with a KV cache")
    }

    /// Set for LongRoPE: a sequence with more tokens than this has different keys at every position than a shorter one.
    pub(crate) fn short_context(&self) -> Option<usize> {
        self.layers.iter().find_map(|layer| Some(layer.rope()?.long.as_ref()?.short_context))
    }
}

impl LayerSpec {
    /// A layer with Llama's two norms.
    pub(crate) fn new(attention: AttentionSpec, mlp: MlpSpec) -> Self {
        Self::with_mixer(MixerSpec::Attention(attention), mlp)
    }

    /// A layer with Llama's two norms and any mixer.
    pub(crate) fn with_mixer(mixer: MixerSpec, mlp: MlpSpec) -> Self {
        Self { mixer, mlp, norms: NormPlacement::Pre }
    }

    /// Its mixer, if that is grouped-query attention.
    pub(crate) fn attention(&self) -> Option<&AttentionSpec> {
        if let MixerSpec::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    pub(crate) fn attention_mut(&mut self) -> Option<&mut AttentionSpec> {
        if let MixerSpec::Attention(attention) = &mut self.mixer { Some(attention) } else { None }
    }

    pub(crate) fn window(&self) -> Option<usize> {
        self.attention()?.window
    }

    pub(crate) fn rope(&self) -> Option<&Rope> {
        match &self.mixer {
            MixerSpec::LatentAttention(attention) => Some(&attention.rope),
            _ => self.attention()?.rope.as_ref(),
        }
    }

    /// The earlier layer whose cache it reads, if it has none of its own.
    pub(crate) fn shared_cache(&self) -> Option<usize> {
        match self.attention()?.kv_source {
            KvSource::Layer(source) => Some(source),
            KvSource::Projections | KvSource::KeyProjection => None,
        }
    }
}
