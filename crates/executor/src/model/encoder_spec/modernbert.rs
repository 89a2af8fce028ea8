//! ModernBERT: norms before each branch, rotary embeddings, a gated MLP, and a window in two layers of three.

use std::num::NonZeroU32;

use hilt_kernels::BidirectionalAttention;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{ClassifierSpec, EncoderLayerSpec, EncoderSpec, ModuleNames, full_attention, require_value};
use crate::files::json;
use crate::model::rope::Rope;

const NAMES: ModuleNames = ModuleNames {
    backbone: "model",
    token_embeddings: "embeddings.tok_embeddings",
    embeddings_norm: "embeddings.norm",
    layers: "layers",
    qkv: &["attn.Wqkv"],
    attention_output: "attn.Wo",
    attention_norm: "attn_norm",
    mlp_input: "mlp.Wi",
    mlp_output: "mlp.Wo",
    mlp_norm: "mlp_norm",
};

/// The config's keys. The optional ones have the defaults of `ModernBertConfig` in `transformers`.
#[derive(Deserialize)]
struct Keys {
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    vocab_size: NonZeroU32,
    max_position_embeddings: Option<NonZeroU32>,
    norm_eps: Option<f32>,
    hidden_activation: Option<String>,
    /// The width of a window, which reaches half as far on each side.
    local_attention: Option<u32>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    norm_bias: Option<bool>,
    classifier_bias: Option<bool>,
    classifier_activation: Option<String>,
    classifier_pooling: Option<ClassifierPooling>,
    // `transformers` 5 writes these two.
    layer_types: Option<Vec<LayerType>>,
    rope_parameters: Option<RopeParameters>,
    // Earlier versions write these three instead.
    global_attn_every_n_layers: Option<NonZeroU32>,
    global_rope_theta: Option<f32>,
    local_rope_theta: Option<f32>,
    rope_scaling: Option<Value>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ClassifierPooling {
    Cls,
    Mean,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RopeParameters {
    full_attention: Option<Map<String, Value>>,
    sliding_attention: Option<Map<String, Value>>,
}

pub(super) fn spec(config: &Map<String, Value>) -> Result<EncoderSpec, String> {
    let keys: Keys = json::from_object(config)?;
    require_value("hidden_activation", keys.hidden_activation.as_deref(), "gelu")?;
    require_value("classifier_activation", keys.classifier_activation.as_deref(), "gelu")?;
    if keys.rope_scaling.is_some() {
        return Err("rope_scaling is not supported here; give it in rope_parameters, for each type of layer".into());
    }
    let size = |count: NonZeroU32| count.get() as usize;
    let layer_count = size(keys.num_hidden_layers);
    let attention = full_attention(size(keys.hidden_size), size(keys.num_attention_heads), layer_count)?;
    let context = keys.max_position_embeddings.map_or(8192, size);

    let ropes = keys.rope_parameters.unwrap_or_default();
    let rope = |parameters: Option<Map<String, Value>>, theta: f32| {
        Rope::of_layer_type(&parameters.unwrap_or_default(), theta, context, attention.dim).map(Some)
    };
    let global_theta = keys.global_rope_theta.unwrap_or(160_000.0);
    // A null says that windowed layers have the same theta as the others.
    let default_local_theta =
        if config.get("local_rope_theta") == Some(&Value::Null) { global_theta } else { 10_000.0 };
    let full = EncoderLayerSpec { attention, rope: rope(ropes.full_attention, global_theta)? };
    let windowed = EncoderLayerSpec {
        attention: BidirectionalAttention {
            radius: Some(keys.local_attention.unwrap_or(128) as usize / 2),
            ..attention
        },
        rope: rope(ropes.sliding_attention, keys.local_rope_theta.unwrap_or(default_local_theta))?,
    };

    if keys.layer_types.as_ref().is_some_and(|types| types.len() != layer_count) {
        return Err(format!("layer_types must have one entry for each of the {layer_count} layers"));
    }
    let is_full = |index: usize| match &keys.layer_types {
        Some(types) => types[index] == LayerType::FullAttention,
        None => index.is_multiple_of(keys.global_attn_every_n_layers.map_or(3, size)),
    };
    Ok(EncoderSpec {
        hidden: size(keys.hidden_size),
        intermediate: size(keys.intermediate_size),
        vocab: size(keys.vocab_size),
        context,
        layers: (0..layer_count).map(|index| if is_full(index) { full.clone() } else { windowed.clone() }).collect(),
        positions: None,
        token_types: 0,
        norm_eps: keys.norm_eps.unwrap_or(1e-5),
        is_pre_norm: true,
        is_gated: true,
        has_attention_bias: keys.attention_bias.unwrap_or(false),
        has_mlp_bias: keys.mlp_bias.unwrap_or(false),
        has_norm_bias: keys.norm_bias.unwrap_or(false),
        keeps_f32: false,
        names: &NAMES,
        classifier: ClassifierSpec {
            takes_mean: keys.classifier_pooling == Some(ClassifierPooling::Mean),
            dense: "head.dense",
            has_dense_bias: keys.classifier_bias.unwrap_or(false),
            has_gelu: true,
            norm: Some("head.norm"),
            output: "classifier",
        },
    })
}
