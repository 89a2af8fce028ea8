//! Kimi K2.5: Kimi K2 beside an encoder of images. Only the decoder is served.

use serde_json::{Map, Value};

use super::{Family, deepseek_v3, kimi_k2, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "kimi_k25", quant_methods: &[], spec, gguf: None };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::decoder(&json, &[deepseek_v3::FAMILY, kimi_k2::FAMILY])
}
