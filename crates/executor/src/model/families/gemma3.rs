//! Gemma 3 from 4B up: a decoder beside a vision encoder.

use serde_json::{Map, Value};

use super::{Family, gemma3_text, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "gemma3", quant_methods: &[], spec, gguf: None };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let decoder = wrapper::decoder(&json, &[gemma3_text::FAMILY])?;
    // In this wrapper `transformers` ignores the logit soft cap while other servers apply it, so neither choice is
    // safe.
    if decoder.logit_softcap.is_some() {
        return Err("in text_config, final_logit_softcapping is not supported for the model_type `gemma3`".into());
    }
    Ok(decoder)
}
