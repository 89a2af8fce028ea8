//! `env_overrides`: environment variables that trtllm-serve's files set. Most tune TensorRT-LLM or NCCL.

use std::ffi::OsString;

use serde_json::{Map, Value};

use super::{Environment, SettingError};

/// Variables that control where a model comes from, where it runs or who may use it. They are read from the real
/// process environment, some by libraries, so silently ignoring an override could do harm.
const REFUSED_PREFIXES: [&str; 16] = [
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_TOKEN",
    "HUGGINGFACE_HUB_CACHE",
    "HUGGING_FACE_HUB_TOKEN",
    "HILT_",
    "OTEL_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "XDG_",
];

/// Applies the variables that Hilt shares with trtllm-serve, and warns about the rest. Values are never logged.
pub(super) fn apply(overrides: &Map<String, Value>, environment: &mut Environment) -> Result<(), SettingError> {
    let given = Environment::from_variables(|name| match overrides.get(name)? {
        Value::Null => None,
        Value::String(text) => Some(OsString::from(text)),
        other => Some(other.to_string().into()),
    });
    let mut ignored = Vec::new();
    for name in overrides.keys() {
        match name.as_str() {
            "HF_HUB_OFFLINE" => environment.hub_offline = given.hub_offline,
            // An override cannot turn off the process's own `HF_HUB_OFFLINE`.
            "TRANSFORMERS_OFFLINE" => environment.hub_offline |= given.hub_offline,
            "DISABLE_HARMONY_ADAPTER" => environment.disable_harmony = given.disable_harmony,
            "TRTLLM_ALLOW_UNUSED_CHAT_TEMPLATE_KWARGS" => {
                environment.allow_unused_template_kwargs = given.allow_unused_template_kwargs;
            }
            "TRTLLM_ENABLE_PDL" => environment.disable_early_launch = given.disable_early_launch,
            "TRTLLM_KVCACHE_TIME_OUTPUT_PATH" => {
                environment.kv_cache_time_output_path.clone_from(&given.kv_cache_time_output_path);
            }
            "TRTLLM_RESPONSES_API_DISABLE_STORE" => environment.disable_response_store = given.disable_response_store,
            _ if REFUSED_PREFIXES.iter().any(|prefix| name.to_ascii_uppercase().starts_with(prefix)) => {
                let cause = format!("env_overrides cannot set {name}; set it in the environment that starts Hilt");
                return Err(SettingError::new(&format!("env_overrides.{name}"), cause));
            }
            _ => ignored.push(name.as_str()),
        }
    }
    if !ignored.is_empty() {
        tracing::warn!("these env_overrides have no effect in Hilt: {}", ignored.join(", "));
    }
    Ok(())
}
