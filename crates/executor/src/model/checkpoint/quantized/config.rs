//! Finds a checkpoint's quantization config, which tools have kept in several places.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::scheme::Scheme;
use super::settings::{self, Keys};
use crate::files::{LoadError, read_optional_json};

/// The values of `quant_method` that are not particular to a family.
pub(crate) const QUANT_METHODS: [&str; 5] = ["fp8", "modelopt", "compressed-tensors", "awq", "gptq"];

/// Older tools leave `config.json` as it was, and describe their quantization in one of these.
pub const QUANTIZATION_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];
/// The method that each of those files is for.
const METHODS_OF_FILES: [&str; QUANTIZATION_FILES.len()] = ["modelopt", "gptq", "awq"];

/// The keys of `config.json` that may describe a quantization.
#[derive(Default, Deserialize)]
pub(crate) struct QuantizationKeys {
    quantization_config: Option<Keys>,
    /// The name that compressed-tensors gave it at first.
    compression_config: Option<Value>,
    /// The settings of a multimodal model's decoder.
    text_config: Option<Box<Self>>,
}

impl QuantizationKeys {
    /// The quantization config of the whole model, or else that of its decoder.
    pub(crate) fn quantization_config(&self) -> Option<&Keys> {
        self.quantization_config.as_ref().or_else(|| self.text_config.as_ref()?.quantization_config.as_ref())
    }
}

/// Reads the quantization scheme of the model in `folder`. Returns `None` if the model is not quantized, or uses only a
/// method specific to its family.
pub(crate) fn read_scheme(folder: &Path) -> Result<Option<Scheme>, LoadError> {
    read_from(folder, &QUANTIZATION_FILES)
}

/// Refuses a quantization that Hilt cannot compute, without looking at the weights.
///
/// The separate config files of GPTQ and AWQ are not checked until the weights prove to be quantized, since a merged
/// model often keeps a stale one.
pub(crate) fn check_scheme(folder: &Path) -> Result<(), LoadError> {
    read_from(folder, &QUANTIZATION_FILES[..1]).map(drop)
}

/// The method that a `quantization_config` names, in lower case. ModelOpt has several names, and has not always given one.
pub(crate) fn quant_method(keys: &Keys) -> Option<String> {
    let named = keys.get("quant_method").and_then(Value::as_str).map(str::to_ascii_lowercase);
    let is_modelopt = match &named {
        Some(name) => name.starts_with("modelopt"),
        None => {
            keys.contains_key("quant_algo")
                || keys.get("quantization").is_some_and(|nested| nested.get("quant_algo").is_some())
        }
    };
    if is_modelopt { Some("modelopt".into()) } else { named }
}

fn read_from(folder: &Path, side_files: &[&str]) -> Result<Option<Scheme>, LoadError> {
    let file = folder.join("config.json");
    let config: QuantizationKeys = read_optional_json(&file)?;
    if let Some(keys) = config.quantization_config().or(config.compression_config.as_ref().and_then(Value::as_object)) {
        let scheme = quant_method(keys).and_then(|method| parse(&method, keys));
        return scheme.transpose().map_err(|cause| LoadError::new(&file, cause));
    }
    for (name, usual_method) in side_files.iter().zip(METHODS_OF_FILES) {
        let file = folder.join(name);
        if let Some(keys) = read_optional_json::<Option<Keys>>(&file)? {
            let method = quant_method(&keys).unwrap_or_else(|| usual_method.into());
            let unknown = || {
                Err(format!("the quantization `{method}` is not supported; supported: {}", QUANT_METHODS.join(", ")))
            };
            return parse(&method, &keys)
                .unwrap_or_else(unknown)
                .map(Some)
                .map_err(|cause| LoadError::new(&file, cause));
        }
    }
    Ok(None)
}

/// `None` for a method that is not among [`QUANT_METHODS`].
fn parse(method: &str, keys: &Keys) -> Option<Result<Scheme, String>> {
    let scheme = match method {
        "fp8" => settings::fp8(keys),
        "modelopt" => settings::modelopt(keys),
        "compressed-tensors" => settings::compressed_tensors(keys),
        "awq" => settings::awq(keys),
        "gptq" => settings::gptq(keys),
        _ => return None,
    };
    Some(scheme.map_err(|cause| format!("the quantization `{method}` {cause}")))
}
