//! Idefics3, which the first SmolVLM models are too: Llama beside a vision encoder.

use serde_json::{Map, Value};

use super::{Family, llama, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "idefics3", quant_methods: &[], spec, gguf: None };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::untied_decoder(json, &[llama::FAMILY])
}
