//! Qwen3: Llama with an RMS norm on each query head and key head, and Qwen2's windows.

use serde_json::{Value, json};

use super::{Family, qwen2};
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, LayerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { model_type: "qwen3", quant_methods: &[], defaults, spec };

fn defaults() -> Value {
    let mut defaults = (qwen2::FAMILY.defaults)();
    defaults["head_dim"] = json!(128);
    defaults
}

fn spec(config: &HfConfig) -> Result<ModelSpec, String> {
    let windows = qwen2::windows(config)?;
    let mlp = MlpSpec::Dense(config.dense_mlp()?);
    Ok(config.model(|index| {
        let attention = AttentionSpec { window: windows[index], qk_norm: true, ..config.attention() };
        LayerSpec::new(attention, mlp)
    }))
}
