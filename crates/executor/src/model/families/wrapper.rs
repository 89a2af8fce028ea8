//! What the multimodal families share: a decoder, which `text_config` describes, beside encoders. `vision_spec` reads those of images.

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

/// The decoder of a wrapper's config, which is of one of these families. It is of the first unless it says otherwise.
pub(super) fn decoder(json: &Map<String, Value>, families: &[Family]) -> Result<ModelSpec, String> {
    let keys: Keys = json::from_object(json)?;
    let text_config = keys.text_config.unwrap_or_default();
    let decoder = read(text_config.clone(), families).map_err(|cause| format!("in text_config, {cause}"))?;
    refuse_misplaced_keys(json, &text_config)?;
    Ok(ModelSpec { tied_embeddings: keys.tie_word_embeddings.unwrap_or(true), ..decoder })
}

/// The same for a wrapper whose embeddings are not tied unless it says so.
pub(super) fn untied_decoder(mut json: Map<String, Value>, families: &[Family]) -> Result<ModelSpec, String> {
    json.entry("tie_word_embeddings").or_insert(false.into());
    decoder(&json, families)
}

/// A decoder's key has no effect outside `text_config`. Some tools write a copy of it there, which does no harm.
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
