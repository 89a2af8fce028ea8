//! The attention of each of Gemma 4's layers: its window, its heads, its rope, and where its KV comes from.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use hilt_kernels::Heads;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::files::json;
use crate::model::families::gemma3_text::RopesByLayerType;
use crate::model::hf_config::{HfConfig, checked_heads, object, size};
use crate::model::rope::Rope;
use crate::model::spec::{AttentionSpec, KvSource, QkNorm};

/// The keys that differ between layers, which `HfConfig` would refuse.
#[derive(Deserialize)]
pub(super) struct PerLayerKeys {
    rope_parameters: Option<RopesByLayerType>,
    /// Per-layer settings, by layer index. `transformers` saves this in place of the keys about global heads.
    per_layer_config: Option<BTreeMap<String, OwnHeads>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct OwnHeads {
    head_dim: Option<NonZeroU32>,
    num_key_value_heads: Option<NonZeroU32>,
}

impl PerLayerKeys {
    pub(super) fn take_from(json: &mut Map<String, Value>) -> Result<Self, String> {
        let keys = json::from_object(json)?;
        json.retain(|key, _| key != "rope_parameters" && key != "per_layer_config");
        Ok(keys)
    }
}

#[derive(Deserialize)]
struct Keys {
    global_head_dim: NonZeroU32,
    num_global_key_value_heads: Option<NonZeroU32>,
    /// Whether full layers have no `v_proj`.
    attention_k_eq_v: bool,
    num_kv_shared_layers: usize,
}

pub(super) fn of_each_layer(config: &HfConfig, per_layer: PerLayerKeys) -> Result<Vec<AttentionSpec>, String> {
    let keys: Keys = config.keys()?;
    let layers = config.layer_count();
    // `transformers` makes the last layer a full one, whatever the config says.
    let is_sliding = |index: usize| index + 1 < layers && config.is_sliding_layer(index).unwrap_or(index % 6 != 5);
    let own_heads = per_layer.per_layer_config.map(by_index).transpose()?;
    let global_heads = OwnHeads {
        head_dim: Some(keys.global_head_dim),
        num_key_value_heads: keys.num_global_key_value_heads.filter(|_| keys.attention_k_eq_v),
    };
    let ropes = per_layer.rope_parameters.unwrap_or_else(default_ropes);
    let first_shared = layers.saturating_sub(keys.num_kv_shared_layers);

    let mut attentions: Vec<AttentionSpec> = Vec::new();
    for index in 0..layers {
        let usual = config.attention();
        let own = match &own_heads {
            Some(own_heads) => own_heads.get(&index).copied().unwrap_or_default(),
            None if is_sliding(index) => OwnHeads::default(),
            None => global_heads,
        };
        let heads = checked_heads(Heads {
            query: usual.heads.query,
            kv: own.num_key_value_heads.map_or(usual.heads.kv, size),
            dim: own.head_dim.map_or(usual.heads.dim, size),
        })?;
        let kv_source = if index >= first_shared {
            let source = (0..first_shared).rfind(|&earlier| is_sliding(earlier) == is_sliding(index));
            let source = source.filter(|&source| attentions[source].heads == heads);
            KvSource::Layer(source.ok_or_else(|| {
                format!("num_kv_shared_layers leaves layer {index} no earlier layer of its kind to read the KV of")
            })?)
        } else if keys.attention_k_eq_v && !is_sliding(index) {
            KvSource::KeyProjection
        } else {
            KvSource::Projections
        };
        let (layer_type, parameters, theta) = match is_sliding(index) {
            true => ("sliding_attention", &ropes.sliding_attention, 1e4),
            false => ("full_attention", &ropes.full_attention, 1e6),
        };
        let parameters = parameters.as_ref().ok_or_else(|| format!("rope_parameters has no entry for {layer_type}"))?;
        attentions.push(AttentionSpec {
            heads,
            rope: Some(Rope::of_layer_type(parameters, theta, config.context(), heads.dim)?),
            window: config.sliding_window().filter(|_| is_sliding(index)),
            qk_norm: Some(QkNorm::EachHead { score_scale: Some(1.0) }),
            v_norm: true,
            kv_source,
            ..usual
        });
    }
    Ok(attentions)
}

fn default_ropes() -> RopesByLayerType {
    RopesByLayerType {
        full_attention: Some(object(json!({"rope_type": "proportional", "partial_rotary_factor": 0.25}))),
        sliding_attention: Some(Map::new()),
    }
}

fn by_index(per_layer_config: BTreeMap<String, OwnHeads>) -> Result<BTreeMap<usize, OwnHeads>, String> {
    let parse = |(key, heads): (String, OwnHeads)| match key.parse() {
        Ok(index) => Ok((index, heads)),
        Err(_) => Err(format!("per_layer_config has the key `{key}`, which is not the index of a layer")),
    };
    per_layer_config.into_iter().map(parse).collect()
}
