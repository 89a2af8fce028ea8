//! Helpers that these families share for translating GGUF metadata into `config.json` keys.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::gguf::Gguf;
use crate::model::families::sigmoid_experts::SIGMOID_GATING;

pub(super) type Config = Map<String, Value>;

/// The value of a key that must be a whole number above 0.
pub(super) fn size(config: &Config, key: &str) -> Result<u64, String> {
    let value = config.get(key).unwrap_or(&Value::Null);
    let size = value.as_u64().filter(|&size| size > 0);
    size.ok_or_else(|| format!("{key} must be a whole number above 0, but is {:.80}", value.to_string()))
}

/// One key's value divided by another's, which must leave no remainder.
pub(super) fn quotient(config: &Config, dividend: &str, divisor: &str) -> Result<u64, String> {
    let whole = size(config, dividend)?;
    let parts = size(config, divisor)?;
    if !whole.is_multiple_of(parts) {
        return Err(format!("{dividend} ({whole}) is not a multiple of {divisor} ({parts})"));
    }
    Ok(whole / parts)
}

/// The width of an attention head.
pub(super) fn head_dim(config: &Config) -> Result<u64, String> {
    if config["head_dim"].is_null() {
        quotient(config, "hidden_size", "num_attention_heads")
    } else {
        size(config, "head_dim")
    }
}

/// Gives a key the value that llama.cpp assumes, if the file has none.
pub(super) fn assume(config: &mut Config, key: &str, value: impl Into<Value>) {
    if config.get(key).is_none_or(Value::is_null) {
        config.insert(key.into(), value.into());
    }
}

/// Replaces a list that has an entry for each layer with the value that the layers share. An entry of 0 stands for a layer that
/// has no such part.
pub(super) fn merge_layers(config: &mut Config, key: &str) -> Result<(), String> {
    let Some(entries) = config[key].as_array() else { return Ok(()) };
    let mut sizes = entries.iter().filter(|&entry| *entry != 0);
    let first = sizes.next().cloned().unwrap_or_default();
    if let Some(other) = sizes.find(|&size| *size != first) {
        return Err(format!("{key} is {first} in one layer and {other} in another, which is not supported"));
    }
    config[key] = first;
    Ok(())
}

/// The indices of the model's layers.
pub(super) fn layers(config: &Config) -> Range<u64> {
    0..config["num_hidden_layers"].as_u64().unwrap_or(0)
}

pub(super) fn layer_has(file: &Gguf, layer: u64, tensor: &str) -> bool {
    file.tensors.contains_key(&format!("blk.{layer}.{tensor}"))
}

pub(super) fn any_layer_has(config: &Config, file: &Gguf, tensor: &str) -> bool {
    layers(config).any(|layer| layer_has(file, layer, tensor))
}

/// Lists the `layer_types`, in which a layer is recurrent if it has this tensor.
///
/// The architectures have several keys for this, and some files have none of them. The tensors always show it.
pub(super) fn list_layer_types(config: &mut Config, file: &Gguf, recurrent_tensor: &str) -> Result<(), String> {
    let layer_type =
        |layer| if layer_has(file, layer, recurrent_tensor) { "linear_attention" } else { "full_attention" };
    config.insert("layer_types".into(), layers(config).map(layer_type).collect());
    merge_layers(config, "num_key_value_heads")
}

/// Refuses experts that are not chosen by sigmoids.
pub(super) fn require_sigmoid_gating(config: &Config) -> Result<(), String> {
    let gating = match &config["expert_gating_func"] {
        value if *value == SIGMOID_GATING => return Ok(()),
        Value::Null => "missing, which means softmax".into(),
        value => value.to_string(),
    };
    Err(format!("expert_gating_func is {gating:.80}; only {SIGMOID_GATING}, which means sigmoid, is supported"))
}
