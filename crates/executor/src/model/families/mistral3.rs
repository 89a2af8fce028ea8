//! Mistral Small 3.1 and 3.2, and Ministral 3: a decoder beside a vision encoder. Only the decoder is served.
//!
//! Its GGUF files hold the decoder alone, so they are listed with `ministral3`.

use serde_json::{Map, Value, json};

use super::{Family, ministral3, mistral, wrapper};
use crate::model::hf_config::HfConfig;
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "mistral3", quant_methods: &[], spec, gguf: None };

/// The default decoder config, used when there is no `text_config` at all. A `text_config` that is present takes its
/// own family's defaults instead.
fn default_text_config() -> Value {
    json!({
        "hidden_size": 5120,
        "intermediate_size": 32_768,
        "num_hidden_layers": 40,
        "head_dim": 128,
        "vocab_size": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e9,
        "sliding_window": null,
    })
}

fn spec(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    match json.entry("text_config").or_insert(Value::Null) {
        absent @ Value::Null => *absent = default_text_config(),
        // `transformers` reads a Mistral's `layer_types` only at the top of a config.
        Value::Object(text_config) => drop(text_config.remove("layer_types")),
        _ => {}
    }
    wrapper::decoder(&json, &[Family { spec: checked_mistral, ..mistral::FAMILY }, ministral3::FAMILY])
}

/// Reads a Mistral decoder strictly. A standalone Mistral ignores the keys that `transformers` ignores, but here they
/// are refused, since the decoder may be a Ministral 3 under the wrong name.
fn checked_mistral(text_config: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = HfConfig::new(text_config, mistral::defaults())?;
    config.refuse_unsupported_keys(json!({}))?;
    mistral::model(&config)
}
