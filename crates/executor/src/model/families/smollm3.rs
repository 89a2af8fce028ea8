//! SmolLM3: Llama with no position embedding (NoPE) in every fourth layer.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::model::hf_config::{HfConfig, size};
use crate::model::spec::{DenseSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "smollm3", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily { interleaves_heads: true, ..GgufFamily::named("smollm3") };

fn defaults() -> Value {
    json!({
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": true,
        "no_rope_layer_interval": 4,
        "default_theta": 2_000_000,
    })
}

#[derive(Deserialize)]
struct Keys {
    /// Despite its name, 1 means that the layer has rope.
    no_rope_layers: Option<Vec<bool>>,
    no_rope_layer_interval: NonZeroU32,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    let keys: Keys = config.keys()?;
    let layers = config.layer_count();
    let interval = size(keys.no_rope_layer_interval);
    let has_rope = keys.no_rope_layers.unwrap_or_else(|| (1..=layers).map(|nth| nth % interval != 0).collect());
    if has_rope.len() < layers {
        return Err(format!("no_rope_layers must have an entry for each of the {layers} layers"));
    }
    let mlp = MlpSpec::Dense(DenseSpec { has_bias: config.mlp_bias(), ..config.dense_mlp()? });
    Ok(config.model(|index| {
        let mut attention = config.attention();
        if !has_rope[index] {
            attention.rope = None;
        }
        if config.is_sliding_layer(index).unwrap_or(config.use_sliding_window() && !has_rope[index]) {
            attention.window = config.sliding_window();
        }
        LayerSpec::new(attention, mlp)
    }))
}
