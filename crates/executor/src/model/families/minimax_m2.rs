//! MiniMax-M2: Mixtral with sigmoid routing, half rotary, and one norm across all the query heads and one across the keys.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::sigmoid_experts::SIGMOID_GATING;
use super::{Family, GgufFamily, mixtral};
use crate::model::hf_config::{HfConfig, top_k_routing};
use crate::model::spec::{AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, QkNorm, RouterSpec};

pub(super) const FAMILY: Family = Family { model_type: "minimax_m2", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily {
    keys: &[("expert_gating_func", "expert_gating_func"), ("rope.dimension_count", "rotary_dim")],
    ..GgufFamily::named("minimax-m2")
};

fn defaults() -> Value {
    json!({
        "vocab_size": 200_064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196_608,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "default_theta": 5_000_000,
        "default_partial_rotary_factor": 1,
        "rotary_dim": null,
    })
}

#[derive(Deserialize)]
struct Keys {
    num_experts_per_tok: NonZeroU32,
    /// In the models before M2, a 0 here is a layer of lightning attention.
    attn_type_list: Option<Vec<u32>>,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    config.refuse_unsupported_keys(json!({
        "scoring_func": ["sigmoid"],
        "expert_gating_func": [SIGMOID_GATING],
        "use_routing_bias": [true],
        "use_qk_norm": [true],
        "qk_norm_type": ["per_layer"],
        "postnorm": [false],
        "layernorm_full_attention_alpha": [1],
        "layernorm_full_attention_beta": [1],
        "layernorm_mlp_alpha": [1],
        "layernorm_mlp_beta": [1],
    }))?;
    let keys: Keys = config.keys()?;
    if keys.attn_type_list.iter().flatten().any(|&kind| kind != 1) {
        return Err("attn_type_list has a layer that is not 1, full attention, which is not supported".into());
    }
    let count = config.expert_count(["num_local_experts", "num_experts"])?;
    let routing = top_k_routing(keys.num_experts_per_tok, count, true)?;
    let mlp = MlpSpec::Experts(ExpertsSpec {
        router: RouterSpec::Sigmoid { groups: 1, top_groups: 1, scale: 1.0, has_bias: true },
        ..ExpertsSpec::new(count, config.dense_mlp()?, routing)
    });
    let attention = AttentionSpec { qk_norm: Some(QkNorm::AcrossHeads), ..config.attention() };
    let model = config.model(|_| LayerSpec::new(attention.clone(), mlp));

    let mut renames = vec![(".gate.e_score_correction_bias.", ".e_score_correction_bias.")];
    renames.extend(mixtral::RENAMES);
    Ok(ModelSpec { renames, ..model })
}
