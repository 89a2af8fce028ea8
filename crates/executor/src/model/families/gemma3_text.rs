//! Gemma 3: four norms in a layer, GELU, scaled embeddings, and a sliding window with a rope of its own in most layers.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::files::json;
use crate::gguf::Gguf;
use crate::model::hf_config::{HfConfig, positive, size};
use crate::model::rope::Rope;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormPlacement, QkNorm};

pub(super) const FAMILY: Family = Family { model_type: "gemma3_text", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily {
    names: &[
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "ffn_norm"),
        ("post_feedforward_layernorm", "post_ffw_norm"),
    ],
    keys: &[
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
    ],
    complete: complete_gguf,
    ..GgufFamily::named("gemma3")
};

fn complete_gguf(config: &mut Map<String, Value>, _: &Gguf) -> Result<(), String> {
    config["rope_parameters"] = json!({"full_attention": config["rope_parameters"]});
    // A pattern that is a list has become `layer_types` already. A file without a window has only full layers.
    if config["sliding_window_pattern"].is_array() || config["sliding_window"].is_null() {
        config["sliding_window_pattern"] = 1.into();
    }
    // Files lack `query_pre_attn_scalar`. It is the width of a head in every published model but the 27B, which has 62 layers.
    let number = |key: &str| config[key].as_f64();
    let of_27b = number("hidden_size").zip(number("num_attention_heads")).map(|(hidden, heads)| hidden / heads);
    let scalar = if config["num_hidden_layers"] == 62 { of_27b } else { number("head_dim") };
    config.insert("query_pre_attn_scalar".into(), json!(scalar));
    Ok(())
}

/// What Gemma 3 and Gemma 4 have in common.
pub(super) fn shared_defaults() -> Value {
    json!({
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": true,
        "attention_bias": false,
        "final_logit_softcapping": null,
    })
}

fn defaults() -> Value {
    let mut defaults = shared_defaults();
    defaults["vocab_size"] = json!(262_208);
    defaults["num_hidden_layers"] = json!(26);
    defaults["query_pre_attn_scalar"] = json!(256);
    defaults["sliding_window"] = json!(4096);
    defaults["sliding_window_pattern"] = json!(6);
    defaults
}

#[derive(Deserialize)]
struct Keys {
    query_pre_attn_scalar: f32,
    /// One layer in this many is a full one, unless `layer_types` says which are.
    sliding_window_pattern: NonZeroU32,
    final_logit_softcapping: Option<f32>,
    rope_theta: Option<f32>,
    rope_local_base_freq: Option<f32>,
}

/// `rope_parameters`, which has an entry for each type of layer.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RopesByLayerType {
    pub(super) full_attention: Option<Map<String, Value>>,
    pub(super) sliding_attention: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct RopeKeys {
    rope_parameters: Option<RopesByLayerType>,
    /// Applies only to the full-attention layers.
    rope_scaling: Option<Map<String, Value>>,
}

fn spec(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    let RopeKeys { rope_parameters, rope_scaling } = json::from_object(&json)?;
    json.retain(|key, _| key != "rope_parameters" && key != "rope_scaling");
    let config = &HfConfig::new(json, defaults())?;
    config.refuse_unsupported_keys(json!({}))?;
    let keys: Keys = config.keys()?;

    let score_scale = positive("query_pre_attn_scalar", keys.query_pre_attn_scalar)?.powf(-0.5);
    let attention =
        AttentionSpec { qk_norm: Some(QkNorm::EachHead { score_scale: Some(score_scale) }), ..config.attention() };
    let rope =
        |parameters, theta| Rope::of_layer_type(&parameters, theta, config.context(), attention.heads.dim).map(Some);
    let ropes = rope_parameters.unwrap_or_default();
    let full_parameters = ropes.full_attention.into_iter().chain(rope_scaling).flatten().collect();
    let full = AttentionSpec { rope: rope(full_parameters, keys.rope_theta.unwrap_or(1e6))?, ..attention.clone() };
    let sliding = AttentionSpec {
        rope: rope(ropes.sliding_attention.unwrap_or_default(), keys.rope_local_base_freq.unwrap_or(1e4))?,
        window: config.sliding_window(),
        ..attention.clone()
    };

    let mlp = MlpSpec::Dense(config.dense_mlp_with_activation("hidden_activation")?);
    let model = config.model(|index| {
        let is_full_by_pattern = (index + 1).is_multiple_of(size(keys.sliding_window_pattern));
        let attention = if config.is_sliding_layer(index).unwrap_or(!is_full_by_pattern) { &sliding } else { &full };
        LayerSpec {
            norms: NormPlacement::Sandwich { has_layer_scalar: false },
            ..LayerSpec::new(attention.clone(), mlp)
        }
    });
    let logit_softcap = logit_softcap(keys.final_logit_softcapping)?;
    Ok(ModelSpec { norms_add_one: true, scales_embeddings: true, logit_softcap, ..model })
}

pub(super) fn logit_softcap(cap: Option<f32>) -> Result<Option<f32>, String> {
    cap.map(|cap| positive("final_logit_softcapping", cap)).transpose()
}
