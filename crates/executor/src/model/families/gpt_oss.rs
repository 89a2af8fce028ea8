//! gpt-oss: experts in every layer, attention sinks, and a sliding window in every other layer.

use std::num::NonZeroU32;

use hilt_kernels::{Activation, Gate, MXFP4_BLOCK};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::gguf::Gguf;
use crate::model::checkpoint::quant_method;
use crate::model::hf_config::{HfConfig, top_k_routing};
use crate::model::spec::{
    AttentionSpec, DenseSpec, ExpertStorage, ExpertsSpec, LayerSpec, MlpActivation, MlpSpec, ModelSpec,
};

pub(super) const FAMILY: Family = Family { model_type: "gpt_oss", quant_methods: &["mxfp4"], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily {
    names: &[("post_attention_layernorm", "post_attention_norm")],
    complete: keep_yarn_untruncated,
    ..GgufFamily::named("gpt-oss")
};

/// Older files do not say that gpt-oss was trained without rounding the ends of YaRN's ramp.
fn keep_yarn_untruncated(config: &mut Map<String, Value>, _: &Gguf) -> Result<(), String> {
    let truncate = &mut config["rope_parameters"]["truncate"];
    if truncate.is_null() {
        *truncate = false.into();
    }
    Ok(())
}

fn defaults() -> Value {
    json!({
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": true,
        "max_position_embeddings": 131_072,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7,
        "swiglu_alpha": Gate::GELU_SLOPE,
        "default_theta": 150_000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false},
    })
}

#[derive(Deserialize)]
struct Keys {
    num_experts_per_tok: NonZeroU32,
    swiglu_limit: f32,
    swiglu_alpha: f32,
    quantization_config: Option<Map<String, Value>>,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    let mlp = MlpSpec::Experts(experts(config)?);
    let model = config.model(|index| {
        let is_sliding = config.is_sliding_layer(index).unwrap_or(index.is_multiple_of(2));
        let window = if is_sliding { config.sliding_window() } else { None };
        LayerSpec::new(AttentionSpec { window, sinks: true, ..config.attention() }, mlp)
    });
    Ok(ModelSpec { renames: vec![(".mlp.gate.", ".mlp.router.")], ..model })
}

fn experts(config: &HfConfig) -> Result<ExpertsSpec, String> {
    let keys: Keys = config.keys()?;
    // The activation is gpt-oss's own, whatever `hidden_act` says.
    let gate = match (keys.swiglu_limit, keys.swiglu_alpha) {
        (limit @ 0.0.., Gate::GELU_SLOPE) => Gate::ClampedSwiGlu { limit: limit.min(f32::MAX) },
        _ => return Err(format!("swiglu_limit must be 0 or more, and swiglu_alpha {}", Gate::GELU_SLOPE)),
    };
    let is_mxfp4 = match keys.quantization_config.as_ref().and_then(quant_method).as_deref() {
        None => false,
        Some("mxfp4") => true,
        // Other tools stack its experts in layouts of their own.
        Some(other) => {
            return Err(format!("the quantization `{other}` is not supported for gpt_oss; supported: mxfp4"));
        }
    };
    let widths = [config.hidden_size(), config.intermediate_size()];
    if is_mxfp4 && !widths.iter().all(|width| width.is_multiple_of(MXFP4_BLOCK)) {
        return Err(format!("mxfp4 needs hidden_size and intermediate_size to be multiples of {MXFP4_BLOCK}"));
    }
    let count = config.expert_count(["num_local_experts", "num_experts"])?;
    let expert = DenseSpec {
        intermediate: config.intermediate_size(),
        activation: MlpActivation::Gated(Activation::Gate(gate)),
        has_bias: true,
    };
    Ok(ExpertsSpec {
        router_bias: true,
        storage: if is_mxfp4 { ExpertStorage::InterleavedMxfp4 } else { ExpertStorage::Interleaved },
        ..ExpertsSpec::new(count, expert, top_k_routing(keys.num_experts_per_tok, count, true)?)
    })
}
