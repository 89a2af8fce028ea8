//! LFM2 with experts: a few dense layers, and then sigmoid routing.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::lfm2::Decoder;
use super::{Family, gguf};
use crate::model::hf_config::{positive, size, top_k_routing};
use crate::model::spec::{DenseSpec, ExpertsSpec, MlpSpec, ModelSpec, RouterSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "lfm2_moe", quant_methods: &[], spec, gguf: Some(gguf::lfm2::LFM2_MOE) };

fn defaults() -> Value {
    json!({
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": true,
        "norm_topk_prob": true,
        "routed_scaling_factor": 1,
    })
}

#[derive(Deserialize)]
struct Keys {
    moe_intermediate_size: NonZeroU32,
    num_dense_layers: usize,
    num_experts_per_tok: NonZeroU32,
    use_expert_bias: bool,
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(json, defaults())?;
    let keys: Keys = decoder.config.keys()?;
    let dense = decoder.config.dense_mlp()?;
    let count = decoder.config.expert_count(["num_experts", "num_local_experts"])?;
    let routing = top_k_routing(keys.num_experts_per_tok, count, keys.norm_topk_prob)?;
    let expert = DenseSpec { intermediate: size(keys.moe_intermediate_size), ..dense };
    let scale = positive("routed_scaling_factor", keys.routed_scaling_factor)?;
    let router = RouterSpec::Sigmoid { groups: 1, top_groups: 1, scale, has_bias: keys.use_expert_bias };
    let experts = ExpertsSpec { router, ..ExpertsSpec::new(count, expert, routing) };
    Ok(decoder
        .model(|index| if index < keys.num_dense_layers { MlpSpec::Dense(dense) } else { MlpSpec::Experts(experts) }))
}
