//! Qwen3: Llama with an RMS norm on each query head and key head, and Qwen2's windows.

use serde_json::{Map, Value, json};

use super::{Family, GgufFamily, qwen2};
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec, QkNorm};

pub(super) const FAMILY: Family =
    Family { model_type: "qwen3", quant_methods: &[], spec, gguf: Some(GgufFamily::named("qwen3")) };

pub(super) fn defaults() -> Value {
    let mut defaults = qwen2::defaults();
    defaults["head_dim"] = json!(128);
    defaults
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    spec_with_defaults(json, defaults())
}

pub(super) fn spec_with_defaults(json: Map<String, Value>, defaults: Value) -> Result<ModelSpec, String> {
    let config = &HfConfig::new(json, defaults)?;
    let windows = qwen2::windows(config)?;
    let mlp = MlpSpec::Dense(config.dense_mlp()?);
    Ok(config.model(|index| {
        let attention =
            AttentionSpec { window: windows[index], qk_norm: Some(QkNorm::EACH_HEAD), ..config.attention() };
        LayerSpec::new(attention, mlp)
    }))
}
