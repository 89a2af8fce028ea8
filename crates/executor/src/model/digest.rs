//! A short fingerprint of a model, by which two workers check that their KV is interchangeable.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::checkpoint::Checkpoint;
use super::spec::{LayerSpec, MixerSpec, ModelSpec, QkNorm, RouterSpec};
use crate::files::LoadError;

/// Tells models apart, fine-tunes included, by their shape and by samples of their tensors.
///
/// Workers of different versions compare this during a rolling upgrade, so it should not change for a given model.
pub(crate) fn digest(model: &ModelSpec, checkpoint: &Checkpoint) -> Result<String, LoadError> {
    let first = describe_attention(model.layers.iter().find(|layer| layer.mixer.cache().is_some()));
    let (heads, frequencies, scale) = &first;
    let windows: Vec<_> = model.layers.iter().map(LayerSpec::window).collect();
    let routing = model.first_experts().map(|experts| (experts.routing.top_k, experts.routing.normalize));
    let shape = json!((windows, heads, model.norm_eps, frequencies, scale, routing));

    let mut digest = Sha256::new_with_prefix(shape.to_string());
    for (index, layer) in model.layers.iter().enumerate() {
        let attention = describe_attention(Some(layer));
        if attention != first {
            digest.update(json!((index, attention)).to_string());
        }
        for setting in rarer_settings(layer) {
            digest.update(json!((index, setting)).to_string());
        }
    }
    if model.embedding_multiplier != 1.0 {
        digest.update(json!({"embedding_multiplier": model.embedding_multiplier}).to_string());
    }
    digest.update(checkpoint.samples()?);
    Ok(digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A layer's heads, and the frequencies and the scale of its rope.
fn describe_attention(layer: Option<&LayerSpec>) -> (Option<[usize; 3]>, Option<Vec<f32>>, Option<f32>) {
    let heads = layer.and_then(|layer| layer.mixer.cache()).map(|cache| cache.heads);
    let rope = layer.and_then(LayerSpec::rope);
    let frequencies = rope.map(|rope| rope.frequencies.to_vec());
    (heads.map(|heads| [heads.query, heads.kv, heads.dim]), frequencies, rope.map(|rope| rope.scale))
}

/// The settings that change a layer's results and that its tensors do not show. Most layers have none.
fn rarer_settings(layer: &LayerSpec) -> impl Iterator<Item = Value> {
    let attention = layer.attention();
    let long_rope = layer.rope().and_then(|rope| rope.long.as_ref());
    let score_scale = match attention.and_then(|attention| attention.qk_norm) {
        Some(QkNorm::EachHead { score_scale }) => score_scale,
        _ => None,
    };
    let sigmoid_router = match layer.mlp.experts().map(|experts| experts.router) {
        Some(RouterSpec::Sigmoid { groups, top_groups, scale, .. }) => Some((groups, top_groups, scale)),
        _ => None,
    };
    let mixer = match &layer.mixer {
        MixerSpec::LatentAttention(spec) => {
            Some(json!({"latent_attention": (spec.score_scale, spec.interleaves_rope)}))
        }
        MixerSpec::DeltaNet(spec) => Some(json!({"delta_net": (spec.heads.key, spec.heads.is_tiled)})),
        MixerSpec::Mamba2(spec) => Some(json!({"mamba2": (spec.heads.key, spec.time_step_limit, spec.norm_eps)})),
        MixerSpec::None | MixerSpec::Attention(_) | MixerSpec::ShortConv(_) => None,
    };
    let query_scaling = attention.and_then(|attention| attention.query_scaling);
    let settings = [
        long_rope.map(|long| json!({"long_rope": (long.short_context, long.frequencies.to_vec())})),
        score_scale.map(|scale| json!({"score_scale": scale})),
        query_scaling.map(|scaling| json!({"query_scaling": (scaling.beta, scaling.interval)})),
        layer.shared_cache().map(|source| json!({"shared_cache": source})),
        sigmoid_router.map(|router| json!({"sigmoid_router": router})),
        mixer,
    ];
    settings.into_iter().flatten()
}
