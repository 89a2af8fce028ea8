//! `--enable-lora`, `--lora-modules` and their limits, and trtllm-serve's `lora_config`.

use std::num::NonZeroUsize;
use std::str::FromStr;

use hilt_executor::LoraConfig;
use serde::Deserialize;
use serde_json::Value;

use super::error::SettingError;

const DEFAULT_MAX_CPU_LORAS: usize = 64;
const MAX_NAME_BYTES: usize = 256;

/// One model's LoRA settings.
#[derive(Clone, Debug)]
pub(crate) struct LoraSettings {
    pub(crate) limits: LoraConfig,
    /// The most adapters whose weights are kept in memory. The others are read again when they are asked for.
    pub(crate) max_cpu_loras: usize,
    /// The adapters that are served from the start.
    pub(crate) modules: Vec<LoraModule>,
    /// The folders that a request's `lora_path` may lie in.
    pub(crate) allowed_folders: Vec<String>,
    /// Whether clients are expected to select an adapter with the `model` field, as in vLLM. Clients of trtllm-serve
    /// send arbitrary values in that field.
    pub(crate) expects_names: bool,
}

/// One value of `--lora-modules`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct LoraModule {
    pub(crate) name: String,
    /// A folder or a hub id.
    pub(crate) path: String,
    pub(crate) base_model_name: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ModuleKeys {
    name: String,
    path: String,
    base_model_name: Option<String>,
}

impl FromStr for LoraModule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let keys = if text.trim_start().starts_with('{') {
            serde_json::from_str(text).map_err(|cause| cause.to_string())?
        } else {
            let (name, path) = text.split_once('=').ok_or(r#"expected NAME=PATH, or {"name": NAME, "path": PATH}"#)?;
            ModuleKeys { name: name.into(), path: path.into(), base_model_name: None }
        };
        check_adapter_name(&keys.name)?;
        Ok(Self { name: keys.name, path: keys.path, base_model_name: keys.base_model_name })
    }
}

impl TryFrom<Value> for LoraModule {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

/// Checks that an adapter's name is safe in a metric label, from which routers read a comma-separated list of adapters.
pub(crate) fn check_adapter_name(name: &str) -> Result<(), String> {
    let is_forbidden = |character: char| character.is_control() || ",\"\\".contains(character);
    if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains(is_forbidden) {
        return Err(format!(
            "an adapter's name must have 1 to {MAX_NAME_BYTES} bytes, and no comma, quote, backslash or control character"
        ));
    }
    Ok(())
}

/// The section `lora_config`.
#[derive(Default, Deserialize, PartialEq)]
pub(super) struct LoraSection {
    lora_dir: Option<Vec<String>>,
    max_loras: Option<NonZeroUsize>,
    max_lora_rank: Option<NonZeroUsize>,
    max_cpu_loras: Option<NonZeroUsize>,
    /// trtllm-serve uses this to choose the layers that reserve adapter memory. In Hilt an adapter may target any
    /// layer.
    lora_target_modules: Option<Vec<String>>,
}

/// The flags about adapters.
pub(super) struct LoraFlags {
    pub(super) enable_lora: Option<bool>,
    pub(super) lora_modules: Option<Vec<LoraModule>>,
    pub(super) max_loras: Option<NonZeroUsize>,
    pub(super) max_lora_rank: Option<NonZeroUsize>,
    pub(super) max_cpu_loras: Option<NonZeroUsize>,
}

impl LoraSettings {
    /// `None` if the model takes no adapters. Naming one, or having a `lora_config`, is enough to turn them on.
    pub(super) fn resolve(flags: LoraFlags, section: LoraSection) -> Result<Option<Self>, SettingError> {
        let modules = flags.lora_modules.unwrap_or_default();
        let expects_names = flags.enable_lora == Some(true) || !modules.is_empty();
        if !expects_names && section == LoraSection::default() {
            return Ok(None);
        }
        let max_loras = flags.max_loras.or(section.max_loras).map(usize::from);
        let max_cpu_loras = flags.max_cpu_loras.or(section.max_cpu_loras).map(usize::from);

        // Each count's default adapts to the other count, so that either can be set alone.
        let max_cpu_loras = max_cpu_loras.unwrap_or(DEFAULT_MAX_CPU_LORAS.max(max_loras.unwrap_or(0)));
        let mut limits = LoraConfig::default();
        limits.max_loras = max_loras.unwrap_or(limits.max_loras.min(max_cpu_loras));
        limits.max_rank = flags.max_lora_rank.or(section.max_lora_rank).map_or(limits.max_rank, usize::from);
        SettingError::ensure(max_cpu_loras >= limits.max_loras, "max_cpu_loras", "must be at least max_loras")?;

        let allowed_folders = section.lora_dir.unwrap_or_default();
        Ok(Some(Self { limits, max_cpu_loras, modules, allowed_folders, expects_names }))
    }

    /// Whether the operator has named any adapter, or a folder of them.
    pub(crate) fn lists_adapters(&self) -> bool {
        !self.modules.is_empty() || !self.allowed_folders.is_empty()
    }
}
