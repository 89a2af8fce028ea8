//! Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that are scaled up by their position.

use std::num::NonZeroU32;

use hilt_kernels::QueryScaling;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::gguf::Gguf;
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "ministral3", quant_methods: &[], spec, gguf: Some(GGUF) };
/// llama.cpp converts the decoder of any `mistral3` model to this architecture. A Mistral Small file has neither of
/// these keys.
const GGUF: GgufFamily = GgufFamily {
    interleaves_heads: true,
    keys: &[
        ("attention.temperature_scale", "llama_4_scaling_beta"),
        ("rope.scaling.yarn_log_multiplier", "mscale_all_dim"),
    ],
    complete: gather_rope_parameters,
    ..GgufFamily::named("mistral3")
};

fn gather_rope_parameters(config: &mut Map<String, Value>, _: &Gguf) -> Result<(), String> {
    for &(_, key) in GGUF.keys {
        config["rope_parameters"][key] = config[key].take();
    }
    // The converter does not write this, and llama.cpp takes it to be 1.
    config["rope_parameters"]["mscale"] = 1.into();
    Ok(())
}

fn defaults() -> Value {
    json!({
        "vocab_size": 131_072,
        "intermediate_size": 14_336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": null,
        // This key is read from the rope parameters instead.
        "llama_4_scaling_beta": null,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    })
}

#[derive(Deserialize)]
struct RopeKeys {
    llama_4_scaling_beta: Option<f32>,
    original_max_position_embeddings: Option<NonZeroU32>,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    config.refuse_unsupported_keys(json!({}))?;
    let mlp = MlpSpec::Dense(config.dense_mlp()?);
    let query_scaling = query_scaling(config.rope_keys()?)?;
    let attention = AttentionSpec { window: config.sliding_window(), query_scaling, ..config.attention() };
    Ok(config.model(|_| LayerSpec::new(attention.clone(), mlp)))
}

fn query_scaling(keys: RopeKeys) -> Result<Option<QueryScaling>, String> {
    let Some(beta) = keys.llama_4_scaling_beta.filter(|&beta| beta != 0.0) else { return Ok(None) };
    match keys.original_max_position_embeddings {
        Some(interval) if beta.is_finite() => Ok(Some(QueryScaling { beta, interval: interval.get() })),
        _ => Err("llama_4_scaling_beta must be finite, and needs original_max_position_embeddings beside it".into()),
    }
}
