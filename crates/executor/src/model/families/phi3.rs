//! Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama with fused projections, and optionally partial rotary and LongRoPE.

use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::gguf::Gguf;
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "phi3", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily {
    names: &[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")],
    keys: &[
        ("rope.dimension_count", "rotary_dim"),
        ("rope.scaling.original_context_length", "original_max_position_embeddings"),
        ("rope.scaling.attn_factor", "attention_factor"),
    ],
    complete: complete_gguf,
    ..GgufFamily::named("phi3")
};

fn complete_gguf(config: &mut Map<String, Value>, _: &Gguf) -> Result<(), String> {
    config["rope_parameters"]["attention_factor"] = config["attention_factor"].take();
    // The converter writes 0 for a model without a window.
    if config["sliding_window"] == 0 {
        config["sliding_window"] = Value::Null;
    }
    Ok(())
}

fn defaults() -> Value {
    json!({
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": null,
        "default_partial_rotary_factor": 1,
        "rotary_dim": null,
    })
}

fn spec(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    rename_yarn(&mut json);
    let config = &HfConfig::new(json, defaults())?;
    config.refuse_unsupported_keys(json!({"full_attn_mod": [1], "interpolate_factor": [1]}))?;
    let mlp = MlpSpec::Dense(config.dense_mlp()?);
    let attention = AttentionSpec { window: config.sliding_window(), ..config.attention() };
    let model = config.model(|_| LayerSpec::new(attention.clone(), mlp));
    Ok(ModelSpec { has_fused_qkv: true, has_fused_gate_up: true, ..model })
}

/// Early configs of this family say `yarn` for LongRoPE.
fn rename_yarn(json: &mut Map<String, Value>) {
    for name in ["rope_scaling", "rope_parameters"] {
        let Some(Value::Object(parameters)) = json.get_mut(name) else { continue };
        if parameters.get("rope_type").or(parameters.get("type")).is_some_and(|kind| kind == "yarn") {
            parameters.insert("rope_type".into(), "longrope".into());
        }
    }
}
