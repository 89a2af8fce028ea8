//! What the multimodal families share: a decoder, which `text_config` describes, beside encoders that are not served.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Family;
use crate::files::json;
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
    let decoder =
        read(keys.text_config.unwrap_or_default(), families).map_err(|cause| format!("in text_config, {cause}"))?;
    Ok(ModelSpec { tied_embeddings: keys.tie_word_embeddings.unwrap_or(true), ..decoder })
}

fn read(text_config: Map<String, Value>, families: &[Family]) -> Result<ModelSpec, String> {
    let Identity { model_type } = json::from_object(&text_config)?;
    let family = super::find(families, model_type.as_deref().unwrap_or(families[0].model_type))?;
    (family.spec)(text_config)
}
