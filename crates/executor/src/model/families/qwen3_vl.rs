//! Qwen3-VL: Qwen3, with other defaults, beside a vision encoder.

use serde_json::{Map, Value, json};

use super::{Family, qwen3, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "qwen3_vl", quant_methods: &[], spec, gguf: None };
const DECODER: Family = Family { model_type: "qwen3_vl_text", spec: decoder, ..FAMILY };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::untied_decoder(json, &[DECODER])
}

fn decoder(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let mut defaults = qwen3::defaults();
    defaults["max_position_embeddings"] = json!(128_000);
    defaults["default_theta"] = json!(500_000);
    qwen3::spec_with_defaults(json, defaults)
}
