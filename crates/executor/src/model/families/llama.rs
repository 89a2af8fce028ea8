//! Llama 2 and 3, and the many models of their shape, such as SmolLM2.

use serde_json::{Map, Value, json};

use super::{Family, GgufFamily};
use crate::gguf::Gguf;
use crate::model::hf_config::HfConfig;
use crate::model::spec::{DenseSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "llama", quant_methods: &[], spec, gguf: Some(GGUF) };
const GGUF: GgufFamily = GgufFamily { interleaves_heads: true, complete: detect_mixtral, ..GgufFamily::named("llama") };

/// Mixtral's files have this architecture too.
fn detect_mixtral(config: &mut Map<String, Value>, _: &Gguf) -> Result<(), String> {
    if config["num_local_experts"].as_u64().is_some_and(|count| count > 0) {
        config["model_type"] = "mixtral".into();
    }
    Ok(())
}

fn defaults() -> Value {
    json!({
        "vocab_size": 32_000,
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
    })
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults())?;
    let mlp = MlpSpec::Dense(DenseSpec { has_bias: config.mlp_bias(), ..config.dense_mlp()? });
    Ok(config.model(|_| LayerSpec::new(config.attention(), mlp)))
}
