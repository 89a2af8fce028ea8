//! The families of models that Hilt loads. Each file turns one `model_type`'s config into a [`ModelSpec`].
//!
//! To add a family, write a file like `llama.rs` and add its name to the list below. `cargo fmt` does not see modules
//! that a macro declares, so format the new file with `rustfmt --edition 2024 FILE`.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::spec::ModelSpec;
use crate::files::json;

/// Declares each family's module, and lists its `FAMILY` in `ALL`.
macro_rules! families {
    ($($module:ident,)*) => {
        $(mod $module;)*
        const ALL: &[Family] = &[$($module::FAMILY),*];
    };
}

families! {
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_moe,
    gpt_oss,
    smollm3,
}

struct Family {
    /// The `model_type` in `config.json`.
    model_type: &'static str,
    /// The values of `quantization_config.quant_method` that `spec` understands.
    quant_methods: &'static [&'static str],
    /// Turns `config.json` into the model that it describes. Most families begin by making an `HfConfig` of it.
    spec: fn(Map<String, Value>) -> Result<ModelSpec, String>,
}

/// These keys are read first, so that a foreign model is refused by name rather than for a key that it lacks.
#[derive(Deserialize)]
struct Identity {
    model_type: String,
    quantization_config: Option<QuantizationConfig>,
}

#[derive(Deserialize)]
struct QuantizationConfig {
    quant_method: Option<String>,
}

/// Finds the family of a `config.json`, and gives the model that it describes.
pub(super) fn read(keys: Map<String, Value>) -> Result<ModelSpec, String> {
    let Identity { model_type, quantization_config } = json::from_object(&keys)?;
    let Some(family) = ALL.iter().find(|family| family.model_type == model_type) else {
        let supported: Vec<_> = ALL.iter().map(|family| family.model_type).collect();
        return Err(format!("the model_type `{model_type}` is not supported; supported: {}", supported.join(", ")));
    };
    if let Some(quantization) = quantization_config {
        check_quant_method(family, quantization.quant_method.as_deref().unwrap_or("unnamed"))?;
    }
    let spec = (family.spec)(keys)?;
    if spec.layers.iter().any(|layer| layer.cache().window == Some(0)) {
        return Err("sliding_window must not be 0".into());
    }
    Ok(spec)
}

fn check_quant_method(family: &Family, method: &str) -> Result<(), String> {
    if family.quant_methods.iter().any(|known| known.eq_ignore_ascii_case(method)) {
        return Ok(());
    }
    let mut message = format!("the quantization `{method}` is not supported; supported: none (bf16, f16 or f32)");
    for family in ALL {
        for known in family.quant_methods {
            message += &format!(", and {known} for {}", family.model_type);
        }
    }
    Err(message)
}
