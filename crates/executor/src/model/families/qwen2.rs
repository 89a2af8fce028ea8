//! Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values, and an optional window in the later layers.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "qwen2", quant_methods: &[], spec, gguf: Some(GgufFamily::named("qwen2")) };

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    })
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    let windows = windows(config)?;
    let mlp = MlpSpec::Dense(config.dense_mlp()?);
    Ok(config.model(|index| {
        let attention = AttentionSpec { window: windows[index], qkv_bias: true, o_bias: false, ..config.attention() };
        LayerSpec::new(attention, mlp)
    }))
}

#[derive(Deserialize)]
struct Keys {
    /// Despite its name, this is the number of layers that come before the first window.
    max_window_layers: usize,
}

/// The window of each layer. Qwen's configs name a `sliding_window` even where `use_sliding_window` turns it off.
pub(super) fn windows(config: &HfConfig) -> Result<Vec<Option<usize>>, String> {
    let keys: Keys = config.keys()?;
    let sliding_window = if config.use_sliding_window() { config.sliding_window() } else { None };
    let window = |index| {
        let is_sliding = config.is_sliding_layer(index).unwrap_or(index >= keys.max_window_layers);
        if is_sliding { sliding_window } else { None }
    };
    Ok((0..config.layer_count()).map(window).collect())
}
