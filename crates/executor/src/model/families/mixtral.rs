//! Mixtral: Mistral with a mixture of experts in every layer. Its GGUF files are Llama's.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Family;
use crate::model::hf_config::{HfConfig, top_k_routing};
use crate::model::spec::{AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "mixtral", quant_methods: &[], spec, gguf: None };

pub(super) const RENAMES: [(&str, &str); 4] =
    [(".mlp.", ".block_sparse_moe."), (".gate_proj.", ".w1."), (".down_proj.", ".w2."), (".up_proj.", ".w3.")];

fn defaults() -> Value {
    json!({
        "vocab_size": 32_000,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": null,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "default_theta": 1_000_000,
    })
}

#[derive(Deserialize)]
struct Keys {
    num_experts_per_tok: NonZeroU32,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    config.refuse_unsupported_keys(json!({}))?;
    let keys: Keys = config.keys()?;
    let count = config.expert_count(["num_local_experts", "num_experts"])?;
    let routing = top_k_routing(keys.num_experts_per_tok, count, true)?;
    let mlp = MlpSpec::Experts(ExpertsSpec::new(count, config.dense_mlp()?, routing));
    // All layers have the same window, since `transformers` does not read `layer_types` for this family.
    let window = config.sliding_window();
    let attention = AttentionSpec { window, ..config.attention() };
    let model = config.model(|_| LayerSpec::new(attention.clone(), mlp));
    Ok(ModelSpec { renames: RENAMES.into(), ..model })
}
