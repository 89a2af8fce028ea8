//! Qwen3-VL with experts: Qwen3-MoE, with other defaults, beside a vision encoder.

use serde_json::{Map, Value, json};

use super::{Family, qwen3_moe, wrapper};
use crate::model::spec::{ExpertStorage, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "qwen3_vl_moe", quant_methods: &[], spec, gguf: None };
const DECODER: Family = Family { model_type: "qwen3_vl_moe_text", spec: decoder, ..FAMILY };

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    wrapper::untied_decoder(json, &[DECODER])
}

fn defaults() -> Value {
    let mut defaults = qwen3_moe::defaults();
    for (key, value) in [
        ("intermediate_size", 5632),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 16),
        ("max_position_embeddings", 128_000),
        ("default_theta", 500_000),
        ("num_experts", 60),
        ("num_experts_per_tok", 4),
        ("moe_intermediate_size", 1408),
    ] {
        defaults[key] = json!(value);
    }
    defaults
}

fn decoder(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    // Its router always normalizes, whatever the config says.
    json.insert("norm_topk_prob".into(), true.into());
    let mut model = qwen3_moe::spec_with_defaults(json, defaults())?;
    for layer in &mut model.layers {
        if let MlpSpec::Experts(experts) = &mut layer.mlp {
            experts.storage = ExpertStorage::MaybeTransposed;
        }
    }
    Ok(model)
}
