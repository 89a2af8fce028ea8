//! Gemma 4: a decoder beside encoders of images and of sound. That of sound is not served.

use serde_json::{Map, Value};

use super::{Family, gemma4_text, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "gemma4", quant_methods: &[], spec, gguf: None };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::decoder(&json, &[gemma4_text::FAMILY])
}
