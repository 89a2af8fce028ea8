//! What the multimodal families share: a decoder, described by `text_config`, plus encoders. `vision_spec` reads the
//! image encoders.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Family;
use crate::files::json;
use crate::model::inert_keys;
use crate::model::spec::ModelSpec;

#[derive(Deserialize)]
struct Keys {
    text_config: Option<Map<String, Value>>,
    /// The wrapper owns the output head, so the same key in `text_config` has no effect.
    tie_word_embeddings: Option<bool>,
}

#[derive(Deserialize)]
struct Identity {
    model_type: Option<String>,
}

/// Reads the decoder from a wrapper's config. It must belong to one of `families`, and defaults to the first.
pub(super) fn decoder(json: &Map<String, Value>, families: &[Family]) -> Result<ModelSpec, String> {
    let keys: Keys = json::from_object(json)?;
    let text_config = keys.text_config.unwrap_or_default();
    let decoder = read(text_config.clone(), families).map_err(|cause| format!("in text_config, {cause}"))?;
    refuse_misplaced_keys(json, &text_config)?;
    Ok(ModelSpec { tied_embeddings: keys.tie_word_embeddings.unwrap_or(true), ..decoder })
}

/// Like `decoder`, for a wrapper whose embeddings are untied by default.
pub(super) fn untied_decoder(mut json: Map<String, Value>, families: &[Family]) -> Result<ModelSpec, String> {
    json.entry("tie_word_embeddings").or_insert(false.into());
    decoder(&json, families)
}

/// Refuses decoder keys outside `text_config`, where they have no effect. A plain copy, which some tools write, is
/// allowed.
fn refuse_misplaced_keys(json: &Map<String, Value>, text_config: &Map<String, Value>) -> Result<(), String> {
    let mut decoder_keys = inert_keys::departures_from_llama();
    for key in ["rope_parameters", "rope_scaling", "rope_theta"] {
        decoder_keys.insert(key.into(), Value::Array(Vec::new()));
    }
    for (key, harmless) in &decoder_keys {
        let is_copy = json.get(key) == text_config.get(key);
        if !is_copy && inert_keys::check(json, key, harmless).is_err() {
            return Err(format!("{key} has no effect at the top of the config; move it into text_config"));
        }
    }
    Ok(())
}

fn read(text_config: Map<String, Value>, families: &[Family]) -> Result<ModelSpec, String> {
    let Identity { model_type } = json::from_object(&text_config)?;
    let family = super::find(families, model_type.as_deref().unwrap_or(families[0].model_type))?;
    (family.spec)(text_config)
}
