//! Mistral Small 3.1 and 3.2: a Mistral decoder beside a vision encoder. Only the decoder is served.
//!
//! Its GGUF files hold the decoder alone, so they are listed with Mistral.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, mistral};
use crate::files::json;
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "mistral3", quant_methods: &[], spec, gguf: None };

#[derive(Deserialize)]
struct Keys {
    text_config: Option<Map<String, Value>>,
    /// The wrapper owns the output head, so the same key in `text_config` has no effect.
    tie_word_embeddings: Option<bool>,
}

/// The decoder of a config that has no `text_config` at all. One that has it takes Mistral's defaults instead.
fn default_text_config() -> Map<String, Value> {
    let keys = [
        ("hidden_size", json!(5120)),
        ("intermediate_size", json!(32_768)),
        ("num_hidden_layers", json!(40)),
        ("head_dim", json!(128)),
        ("vocab_size", json!(131_072)),
        ("rms_norm_eps", json!(1e-5)),
        ("rope_theta", json!(1e9)),
        ("sliding_window", Value::Null),
    ];
    keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let keys: Keys = json::from_object(&json)?;
    let text_config = keys.text_config.unwrap_or_else(default_text_config);
    let decoder = decoder(text_config).map_err(|cause| format!("in text_config, {cause}"))?;
    Ok(ModelSpec { tied_embeddings: keys.tie_word_embeddings.unwrap_or(true), ..decoder })
}

fn decoder(mut text_config: Map<String, Value>) -> Result<ModelSpec, String> {
    #[derive(Deserialize)]
    struct Identity {
        model_type: Option<String>,
    }
    // `transformers` reads a Mistral's `layer_types` only at the top of a config.
    text_config.remove("layer_types");
    match json::from_object::<Identity>(&text_config)?.model_type.as_deref() {
        None | Some("mistral") => (mistral::FAMILY.spec)(text_config),
        Some(other) => Err(format!("the model_type `{other}` is not supported; supported: mistral")),
    }
}
