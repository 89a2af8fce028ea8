//! Gemma 4 12B, which embeds images and sound without encoders. Its decoder is Gemma 4's, with other defaults.

use serde_json::{Map, Value, json};

use super::{Family, gemma4_text, wrapper};
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "gemma4_unified", quant_methods: &[], spec, gguf: None };
const DECODER: Family = Family { model_type: "gemma4_unified_text", spec: decoder, ..FAMILY };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::decoder(&json, &[DECODER])
}

fn decoder(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let mut defaults = gemma4_text::defaults();
    defaults["max_position_embeddings"] = json!(262_144);
    defaults["sliding_window"] = json!(1024);
    defaults["hidden_size_per_layer_input"] = json!(0);
    gemma4_text::spec_with_defaults(json, defaults)
}
