//! GLM-4.5 to GLM-4.7: half rotary, a few dense layers, and then experts with sigmoid routing beside a shared expert.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily, sigmoid_experts};
use crate::gguf::Gguf;
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec, QkNorm};

pub(super) const FAMILY: Family = Family { model_type: "glm4_moe", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily {
    names: &[("post_attention_layernorm", "post_attention_norm")],
    keys: &[
        ("expert_gating_func", "expert_gating_func"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
        ("expert_shared_count", "n_shared_experts"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("leading_dense_block_count", "first_k_dense_replace"),
        ("rope.dimension_count", "rotary_dim"),
    ],
    complete: complete_gguf,
    ..GgufFamily::named("glm4moe")
};

fn complete_gguf(config: &mut Map<String, Value>, file: &Gguf) -> Result<(), String> {
    config.insert("use_qk_norm".into(), file.tensors.contains_key("blk.0.attn_q_norm.weight").into());
    Ok(())
}

fn defaults() -> Value {
    json!({
        "vocab_size": 151_552,
        "intermediate_size": 10_944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "attention_bias": false,
        "use_qk_norm": false,
        "default_partial_rotary_factor": 0.5,
        "rotary_dim": null,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": true,
        "routed_scaling_factor": 1,
        "num_nextn_predict_layers": 1,
    })
}

#[derive(Deserialize)]
struct Keys {
    use_qk_norm: bool,
    /// The number of dense layers, which come first.
    first_k_dense_replace: usize,
    num_nextn_predict_layers: u8,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    config.refuse_unsupported_keys(sigmoid_experts::fixed_keys())?;
    let keys: Keys = config.keys()?;
    let dense = config.dense_mlp()?;
    let experts = sigmoid_experts::read(config, dense)?;
    let qk_norm = keys.use_qk_norm.then_some(QkNorm::EACH_HEAD);
    let attention = AttentionSpec { qk_norm, o_bias: false, ..config.attention() };
    let model = config.model(|index| {
        let mlp = if index < keys.first_k_dense_replace { MlpSpec::Dense(dense) } else { MlpSpec::Experts(experts) };
        LayerSpec::new(attention.clone(), mlp)
    });
    Ok(ModelSpec { draft_layers: keys.num_nextn_predict_layers.into(), ..model })
}
