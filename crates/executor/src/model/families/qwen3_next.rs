//! Qwen3-Next: Qwen3.5 with experts, but with DeltaNet's projections packed by key head, and optionally some dense
//! layers.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::qwen3_5_text::Decoder;
use super::{Family, gguf, qwen3_5_moe_text};
use crate::model::hf_config::size;
use crate::model::spec::{MlpSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "qwen3_next", quant_methods: &[], spec, gguf: Some(gguf::qwen::QWEN3_NEXT) };

fn defaults() -> Value {
    json!({
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": true,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    })
}

#[derive(Deserialize)]
struct Keys {
    num_experts: u32,
    norm_topk_prob: bool,
    decoder_sparse_step: NonZeroU32,
    mlp_only_layers: Vec<usize>,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let mut decoder = Decoder::read(json, defaults())?;
    decoder.delta_net.is_packed = true;
    let keys: Keys = decoder.config.keys()?;
    let dense = MlpSpec::Dense(decoder.config.dense_mlp()?);
    let sparse = match keys.num_experts {
        0 => dense,
        _ => MlpSpec::Experts(qwen3_5_moe_text::experts(&decoder.config, keys.norm_topk_prob)?),
    };
    Ok(decoder.model(|index| {
        let is_on_step = (index + 1).is_multiple_of(size(keys.decoder_sparse_step));
        if is_on_step && !keys.mlp_only_layers.contains(&index) { sparse } else { dense }
    }))
}
