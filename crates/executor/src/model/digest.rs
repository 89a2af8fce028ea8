//! A short name for a model, by which two workers know that one's KV is good for the other.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::checkpoint::Checkpoint;
use super::spec::{AttentionSpec, MixerSpec, ModelSpec};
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
    let MixerSpec::Attention(first) = &model.layers[0].mixer;
    let (heads, frequencies, scale) = describe(first);
    let windows: Vec<_> = model.layers.iter().map(|layer| layer.cache().window).collect();
    let routing = model.first_experts().map(|experts| (experts.routing.top_k, experts.routing.normalize));
    let shape = json!((windows, heads, model.norm_eps, frequencies, scale, routing));

    let mut digest = Sha256::new_with_prefix(shape.to_string());
    for (index, layer) in model.layers.iter().enumerate() {
        let MixerSpec::Attention(attention) = &layer.mixer;
        if attention.heads != first.heads || attention.rope != first.rope {
            digest.update(json!((index, describe(attention))).to_string());
        }
    }
    digest.update(checkpoint.samples()?);
    Ok(digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}
