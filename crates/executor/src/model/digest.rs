//! A short name for a model, by which two workers know that one's KV is good for the other.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::checkpoint::Checkpoint;
use super::spec::{AttentionSpec, LayerSpec, ModelSpec, QkNorm, RouterSpec};
use crate::files::LoadError;

/// Tells models apart, fine-tunes included, by their shape and by samples of their tensors.
///
/// Workers of different versions compare this during a rolling upgrade, so it should not change for a given model.
pub(crate) fn digest(model: &ModelSpec, checkpoint: &Checkpoint) -> Result<String, LoadError> {
    let describe = |attention: &AttentionSpec| {
        let heads = [attention.heads.query, attention.heads.kv, attention.heads.dim];
        let frequencies = attention.rope.as_ref().map(|rope| rope.frequencies.to_vec());
        let scale = attention.rope.as_ref().map(|rope| rope.scale);
        (heads, frequencies, scale)
    };
    let first = model.layers[0].attention();
    let (heads, frequencies, scale) = describe(first);
    let windows: Vec<_> = model.layers.iter().map(|layer| layer.cache().window).collect();
    let routing = model.first_experts().map(|experts| (experts.routing.top_k, experts.routing.normalize));
    let shape = json!((windows, heads, model.norm_eps, frequencies, scale, routing));

    let mut digest = Sha256::new_with_prefix(shape.to_string());
    for (index, layer) in model.layers.iter().enumerate() {
        let attention = layer.attention();
        if attention.heads != first.heads || attention.rope != first.rope {
            digest.update(json!((index, describe(attention))).to_string());
        }
        for setting in rarer_settings(layer) {
            digest.update(json!((index, setting)).to_string());
        }
    }
    digest.update(checkpoint.samples()?);
    Ok(digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The settings that change a layer's results and that its tensors do not show. Most layers have none.
fn rarer_settings(layer: &LayerSpec) -> impl Iterator<Item = Value> {
    let attention = layer.attention();
    let long_rope = attention.rope.as_ref().and_then(|rope| rope.long.as_ref());
    let score_scale = match attention.qk_norm {
        Some(QkNorm::EachHead { score_scale }) => score_scale,
        _ => None,
    };
    let sigmoid_router = match layer.mlp.experts().map(|experts| experts.router) {
        Some(RouterSpec::Sigmoid { groups, top_groups, scale }) => Some((groups, top_groups, scale)),
        _ => None,
    };
    let settings = [
        long_rope.map(|long| json!({"long_rope": (long.short_context, long.frequencies.to_vec())})),
        score_scale.map(|scale| json!({"score_scale": scale})),
        attention.query_scaling.map(|scaling| json!({"query_scaling": (scaling.beta, scaling.interval)})),
        layer.shared_cache().map(|source| json!({"shared_cache": source})),
        sigmoid_router.map(|router| json!({"sigmoid_router": router})),
    ];
    settings.into_iter().flatten()
}
