//! The optional operations that a device must have to run a model.

use hilt_kernels::{Activation, Operation};

use super::spec::{
    AttentionSpec, KvSource, LayerSpec, MixerSpec, MlpActivation, ModelSpec, NormPlacement, QkNorm, RouterSpec,
};

/// An operation, and what about the model needs it.
type Requirement = (Operation, &'static str);

impl ModelSpec {
    /// The same operation may be listed several times.
    pub(crate) fn required_operations(&self) -> Vec<Requirement> {
        let first_heads = self.first_cache().heads;
        let heads_differ = self.kv_caches().any(|(_, cache)| cache.heads != first_heads);
        let has_per_layer_embeddings = self.per_layer_embeddings.is_some();
        let of_model = those_that_apply([
            (heads_differ, Operation::KvGroups, "its layers have attention heads of different shapes"),
            (self.embedding_scale().is_some(), Operation::Elementwise, "it scales its embeddings"),
            (has_per_layer_embeddings, Operation::Elementwise, "it has per-layer embeddings"),
            (has_per_layer_embeddings, Operation::SegmentNorms, "it has per-layer embeddings"),
            (self.logit_softcap.is_some(), Operation::Softcap, "it caps its logits"),
            (self.short_context().is_some(), Operation::LongRope, "it uses LongRoPE"),
        ]);
        of_model.chain(self.layers.iter().flat_map(required_by_layer)).collect()
    }
}

fn required_by_layer(layer: &LayerSpec) -> impl Iterator<Item = Requirement> {
    let experts = layer.mlp.experts();
    let has_activation = |wanted: MlpActivation| {
        layer.mlp.dense().into_iter().chain(experts.map(|experts| experts.expert)).any(|mlp| mlp.activation == wanted)
    };
    let has_router = experts.is_some_and(|experts| experts.router != RouterSpec::Softmax);
    let gates_shared_expert = experts.is_some_and(|experts| experts.gates_shared_expert);
    let has_latent_experts = experts.is_some_and(|experts| experts.latent.is_some());
    let is_sandwich = layer.norms != NormPlacement::Pre;
    let of_mlp = those_that_apply([
        (has_activation(MlpActivation::Gated(Activation::GeGlu)), Operation::GeGlu, "its activation is GELU"),
        (has_activation(MlpActivation::ReluSquared), Operation::ReluSquared, "its activation is ReLU²"),
        (has_router, Operation::Router, "its experts are not weighed by a plain softmax"),
        (gates_shared_expert, Operation::SigmoidGate, "its shared expert has a gate"),
        (has_latent_experts, Operation::Elementwise, "its experts work on a latent"),
        (is_sandwich, Operation::SegmentNorms, "it normalizes the output of each branch"),
        (is_sandwich && experts.is_some(), Operation::Elementwise, "it normalizes the output of its experts"),
    ]);
    of_mlp.chain(required_by_mixer(&layer.mixer))
}

fn required_by_mixer(mixer: &MixerSpec) -> Vec<Requirement> {
    let all = |operations: &[Operation], reason| operations.iter().map(|&operation| (operation, reason)).collect();
    match mixer {
        MixerSpec::None => Vec::new(),
        MixerSpec::Attention(attention) => required_by_attention(attention).collect(),
        MixerSpec::LatentAttention(_) => {
            all(&[Operation::LatentAttention, Operation::SegmentNorms, Operation::SharedKv], "it has latent attention")
        }
        MixerSpec::DeltaNet(_) | MixerSpec::Mamba2(_) => {
            all(&[Operation::RecurrentState, Operation::Recurrence], "it has recurrent layers")
        }
        MixerSpec::ShortConv(_) => all(&[Operation::RecurrentState], "it has layers of convolutions"),
    }
}

fn required_by_attention(attention: &AttentionSpec) -> impl Iterator<Item = Requirement> {
    let is_partial = attention.rope.as_ref().is_some_and(|rope| rope.width() < attention.heads.dim);
    let shares_cache = matches!(attention.kv_source, KvSource::Layer(_));
    let norms_some_heads = attention.v_norm || shares_cache || attention.qk_norm == Some(QkNorm::AcrossHeads);
    those_that_apply([
        (norms_some_heads, Operation::SegmentNorms, "it has other norms on its heads than the usual two"),
        (is_partial, Operation::PartialRotary, "it rotates only a part of each head"),
        (attention.query_scaling.is_some(), Operation::QueryScaling, "it scales queries by their position"),
        (attention.output_gate, Operation::SigmoidGate, "its attention has an output gate"),
        (shares_cache, Operation::SharedKv, "some layers read the KV of others"),
    ])
}

fn those_that_apply<const N: usize>(all: [(bool, Operation, &'static str); N]) -> impl Iterator<Item = Requirement> {
    all.into_iter().filter(|&(applies, ..)| applies).map(|(_, operation, reason)| (operation, reason))
}
