//! Qwen3.5: a decoder beside an encoder of images.

use serde_json::{Map, Value};

use super::{Family, qwen3_5_text, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "qwen3_5", quant_methods: &[], spec, gguf: None };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::untied_decoder(json, &[qwen3_5_text::FAMILY])
}
