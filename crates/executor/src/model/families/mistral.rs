//! Mistral: Llama with no biases, and with an optional sliding window. Its GGUF files are Llama's.

use serde_json::{Map, Value, json};

use super::Family;
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "mistral", quant_methods: &[], spec, gguf: None };

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 32_000,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    })
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    model(&HfConfig::new(json, defaults())?)
}

pub(super) fn model(config: &HfConfig) -> Result<ModelSpec, String> {
    let mlp = MlpSpec::Dense(config.dense_mlp()?);
    Ok(config.model(|index| {
        let is_sliding = config.is_sliding_layer(index).unwrap_or(true);
        let window = if is_sliding { config.sliding_window() } else { None };
        LayerSpec::new(AttentionSpec { window, qkv_bias: false, o_bias: false, ..config.attention() }, mlp)
    }))
}
