//! Qwen3-MoE: Qwen3 with a mixture of experts in some or all of its layers.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::gguf::Gguf;
use crate::model::hf_config::{HfConfig, size, top_k_routing};
use crate::model::spec::{AttentionSpec, DenseSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, QkNorm};

pub(super) const FAMILY: Family = Family { model_type: "qwen3_moe", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily { complete: normalize_by_default, ..GgufFamily::named("qwen3moe") };

/// The converter does not write `norm_topk_prob`, since every published model has it set.
fn normalize_by_default(config: &mut Map<String, Value>, _: &Gguf) -> Result<(), String> {
    if config["norm_topk_prob"].is_null() {
        config["norm_topk_prob"] = true.into();
    }
    Ok(())
}

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": false,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    })
}

#[derive(Deserialize)]
struct Keys {
    num_experts_per_tok: NonZeroU32,
    moe_intermediate_size: NonZeroU32,
    norm_topk_prob: bool,
    decoder_sparse_step: NonZeroU32,
    mlp_only_layers: Vec<usize>,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    spec_with_defaults(json, defaults())
}

pub(super) fn spec_with_defaults(json: Map<String, Value>, defaults: Value) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults)?;
    let keys: Keys = config.keys()?;
    let dense = config.dense_mlp()?;
    let sparse = match config.expert_count(["num_experts", "num_local_experts"])? {
        0 => MlpSpec::Dense(dense),
        count => {
            let expert = DenseSpec { intermediate: size(keys.moe_intermediate_size), ..dense };
            let routing = top_k_routing(keys.num_experts_per_tok, count, keys.norm_topk_prob)?;
            MlpSpec::Experts(ExpertsSpec::new(count, expert, routing))
        }
    };
    // All layers have the same window, since `transformers` does not read `layer_types` for this family.
    let window = if config.use_sliding_window() { config.sliding_window() } else { None };
    Ok(config.model(|index| {
        let is_on_step = (index + 1).is_multiple_of(size(keys.decoder_sparse_step));
        let is_sparse = is_on_step && !keys.mlp_only_layers.contains(&index);
        let mlp = if is_sparse { sparse } else { MlpSpec::Dense(dense) };
        LayerSpec::new(AttentionSpec { window, qk_norm: Some(QkNorm::EACH_HEAD), ..config.attention() }, mlp)
    }))
}
