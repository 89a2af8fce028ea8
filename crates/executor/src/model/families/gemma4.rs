//! Gemma 4: a decoder with image and audio encoders. The audio encoder is not supported.

use serde_json::{Map, Value};

use super::{Family, gemma4_text, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "gemma4", quant_methods: &[], spec, gguf: None };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::decoder(&json, &[gemma4_text::FAMILY])
}
