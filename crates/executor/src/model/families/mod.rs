//! The families of models that Hilt loads. Each file turns one `model_type`'s config into a [`ModelSpec`].
//!
//! To add a family, write a file like `llama.rs` and add its name to the list below. `cargo fmt` does not see modules
//! that a macro declares, so format the new file with `rustfmt --edition 2024 FILE`.

mod gguf;
mod hybrid;
mod sigmoid_experts;
mod wrapper;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::checkpoint::{QUANT_METHODS, QuantizationKeys, quant_method};
use super::spec::ModelSpec;
use crate::files::json;
use crate::gguf::Gguf;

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
    mixtral,
    mistral3,
    ministral3,
    phi3,
    gemma3_text,
    gemma3,
    gemma4_text,
    gemma4,
    gemma4_unified,
    glm4_moe,
    minimax_m2,
    qwen3_5,
    qwen3_5_text,
    qwen3_5_moe,
    qwen3_5_moe_text,
    qwen3_next,
    nemotron_h,
    granitemoehybrid,
    lfm2,
    lfm2_moe,
    deepseek_v3,
    kimi_k2,
    kimi_k25,
    glm4_moe_lite,
    idefics3,
    smolvlm,
    qwen3_vl,
    qwen3_vl_moe,
}

struct Family {
    /// The `model_type` in `config.json`.
    model_type: &'static str,
    /// The values of `quantization_config.quant_method` that `spec` understands, beside those that suit every family.
    quant_methods: &'static [&'static str],
    /// Turns `config.json` into the model that it describes. Most families begin by making an `HfConfig` of it.
    spec: fn(Map<String, Value>) -> Result<ModelSpec, String>,
    /// `None` if llama.cpp converts it to another family's architecture, or not at all.
    gguf: Option<GgufFamily>,
}

/// What is particular to a family's GGUF files. `gguf_config.rs` restates their settings as a `config.json`.
pub(super) struct GgufFamily {
    /// The value of `general.architecture`.
    architecture: &'static str,
    /// Other values that the converter gives some models of this family.
    aliases: &'static [&'static str],
    /// Whether the converter interleaves the two halves of each query head and key head.
    pub(super) interleaves_heads: bool,
    /// Whether the converter reorders DeltaNet's value heads, so that adjacent value heads belong to different key
    /// heads.
    pub(super) tiles_value_heads: bool,
    /// The modules whose names in GGUF are not the usual ones, each with its name in `transformers` first.
    pub(super) names: &'static [(&'static str, &'static str)],
    /// The family's extra GGUF keys, each with the name that it gets in the config. An absent key becomes null.
    pub(super) keys: &'static [(&'static str, &'static str)],
    /// Like `keys`, but a file must have these.
    pub(super) required_keys: &'static [(&'static str, &'static str)],
    /// Whether `rope_freqs.weight` applies to the layers with a sliding window too.
    pub(super) divides_windowed_ropes: bool,
    /// Adds the settings that llama.cpp assumes for this architecture to the config. It may also change the
    /// `model_type`.
    pub(super) complete: fn(&mut Map<String, Value>, &Gguf) -> Result<(), String>,
}

impl GgufFamily {
    /// A family with this architecture name and no other special handling.
    const fn named(architecture: &'static str) -> Self {
        Self {
            architecture,
            aliases: &[],
            interleaves_heads: false,
            tiles_value_heads: false,
            names: &[],
            keys: &[],
            required_keys: &[],
            divides_windowed_ropes: true,
            complete: |_, _| Ok(()),
        }
    }

    fn architectures(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.architecture).chain(self.aliases.iter().copied())
    }
}

/// The `model_type` of a GGUF architecture, and what is particular to its files.
pub(super) fn of_architecture(architecture: &str) -> Result<(&'static str, &'static GgufFamily), String> {
    let known = ALL.iter().filter_map(|family| Some((family.model_type, family.gguf.as_ref()?)));
    known.clone().find(|(_, gguf)| gguf.architectures().any(|name| name == architecture)).ok_or_else(|| {
        let supported: Vec<_> = known.flat_map(|(_, gguf)| gguf.architectures()).collect();
        format!("the architecture `{architecture}` is not supported; supported: {}", supported.join(", "))
    })
}

/// This key is read first, so that a foreign model is refused by name rather than for a key that it lacks.
#[derive(Deserialize)]
struct Identity {
    model_type: String,
}

/// Finds the family of a `config.json`, and gives the model that it describes.
pub(super) fn read(keys: Map<String, Value>) -> Result<ModelSpec, String> {
    let Identity { model_type } = json::from_object(&keys)?;
    let family = find(ALL, &model_type)?;
    if let Some(quantization) = json::from_object::<QuantizationKeys>(&keys)?.quantization_config() {
        check_quant_method(family, quant_method(quantization).as_deref().unwrap_or("unnamed"))?;
    }
    let spec = (family.spec)(keys)?;
    if spec.layers.iter().any(|layer| layer.window() == Some(0)) {
        return Err("sliding_window must not be 0".into());
    }
    if spec.kv_caches().next().is_none() {
        return Err("none of its layers has attention, which is not supported".into());
    }
    Ok(ModelSpec { class_renames: spec.renames.clone(), ..spec })
}

fn find<'a>(families: &'a [Family], model_type: &str) -> Result<&'a Family, String> {
    families.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
        let supported: Vec<_> = families.iter().map(|family| family.model_type).collect();
        format!("the model_type `{model_type}` is not supported; supported: {}", supported.join(", "))
    })
}

fn check_quant_method(family: &Family, method: &str) -> Result<(), String> {
    if QUANT_METHODS.contains(&method) || family.quant_methods.contains(&method) {
        return Ok(());
    }
    let mut message = format!("the quantization `{method}` is not supported; supported: none (bf16, f16 or f32), ");
    message += &QUANT_METHODS.join(", ");
    for family in ALL {
        for known in family.quant_methods {
            message += &format!(", and {known} for {}", family.model_type);
        }
    }
    Err(message)
}
