//! GLM-4.7-Flash: DeepSeek-V3's layers, at a size for one GPU.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Family;
use super::deepseek_v3::Decoder;
use crate::model::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_type: "glm4_moe_lite", quant_methods: &[], spec, gguf: None };

fn defaults() -> Value {
    json!({
        "vocab_size": 154_880,
        "hidden_size": 2048,
        "intermediate_size": 10_240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    })
}

#[derive(Deserialize)]
struct Keys {
    mlp_layer_types: Option<Vec<MlpType>>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum MlpType {
    Dense,
    Sparse,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(json, defaults())?;
    let Keys { mlp_layer_types } = decoder.config.keys()?;
    let layers = decoder.config.layer_count();
    match mlp_layer_types {
        Some(types) if types.len() != layers => {
            Err(format!("mlp_layer_types must have one entry for each of the {layers} layers"))
        }
        Some(types) => decoder.model(|index| types[index] == MlpType::Dense),
        None => decoder.model(|index| index < decoder.first_k_dense_replace),
    }
}
