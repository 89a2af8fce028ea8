//! The decoder of Qwen3.5 with experts. A token weighs the shared expert by a sigmoid.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::qwen3_5_text::Decoder;
use super::{Family, gguf};
use crate::model::hf_config::{HfConfig, size, top_k_routing};
use crate::model::spec::{DenseSpec, ExpertsSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "qwen3_5_moe_text", quant_methods: &[], spec, gguf: Some(gguf::qwen::QWEN35_MOE) };

fn defaults() -> Value {
    json!({
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })
}

#[derive(Deserialize)]
struct Keys {
    num_experts_per_tok: NonZeroU32,
    moe_intermediate_size: NonZeroU32,
    shared_expert_intermediate_size: NonZeroU32,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(json, defaults())?;
    let mlp = MlpSpec::Experts(experts(&decoder.config, true)?);
    Ok(decoder.model(|_| mlp))
}

/// If `normalize` is set, the weights of a token's routed experts add up to 1.
pub(super) fn experts(config: &HfConfig, normalize: bool) -> Result<ExpertsSpec, String> {
    let keys: Keys = config.keys()?;
    let count = config.expert_count(["num_experts", "num_local_experts"])?;
    let routing = top_k_routing(keys.num_experts_per_tok, count, normalize)?;
    let dense = config.dense_mlp()?;
    let expert = DenseSpec { intermediate: size(keys.moe_intermediate_size), ..dense };
    Ok(ExpertsSpec {
        shared_expert: Some(DenseSpec { intermediate: size(keys.shared_expert_intermediate_size), ..dense }),
        gates_shared_expert: true,
        ..ExpertsSpec::new(count, expert, routing)
    })
}
