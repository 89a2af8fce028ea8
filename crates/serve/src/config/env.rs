//! Environment variables.

use std::ffi::OsString;
use std::path::PathBuf;

/// The environment variables that Hilt heeds. The default is an empty environment.
///
/// The hub client reads `HF_ENDPOINT`, `HF_TOKEN` and the token file itself, as the Python client does. So
/// does OpenTelemetry's SDK with its other `OTEL_*` variables.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Environment {
    /// The hub cache, from `HF_HUB_CACHE`, `HF_HOME` or `XDG_CACHE_HOME`.
    pub hub_cache: Option<PathBuf>,
    /// `HF_HUB_OFFLINE`: use the cache and never the network.
    pub hub_offline: bool,
    /// `TRTLLM_ALLOW_UNUSED_CHAT_TEMPLATE_KWARGS`: accept variables that the template never reads.
    pub allow_unused_template_kwargs: bool,
    /// `DISABLE_HARMONY_ADAPTER`: serve gpt-oss through its Jinja template.
    pub disable_harmony: bool,
    /// `TRTLLM_KVCACHE_TIME_OUTPUT_PATH`, unless empty: every request is measured.
    pub kv_cache_time_output_path: Option<PathBuf>,
    pub(super) otel: OtelEnvironment,
}

/// The `OTEL_*` variables that say whether spans are sent, and where.
#[derive(Clone, Debug, Default)]
pub(super) struct OtelEnvironment {
    pub(super) is_disabled: bool,
    /// For all signals.
    pub(super) endpoint: Option<String>,
    pub(super) traces_endpoint: Option<String>,
    pub(super) protocol: Option<String>,
    pub(super) is_insecure: bool,
}

impl Environment {
    /// Reads the process's environment.
    pub fn read() -> Self {
        // Python expands a `~` that no shell has, as in a Dockerfile or a service unit.
        let cache = hf_hub::resolve_cache_dir();
        let expanded = cache.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        Self { hub_cache: Some(expanded.unwrap_or(cache)), ..Self::from_variables(|name| std::env::var_os(name)) }
    }

    /// Reads an environment that has no hub cache.
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let set = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| set(name).map(|value| value.to_string_lossy().trim().to_owned());
        let is_true = |name: &str| {
            text(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_ascii_uppercase()))
        };
        Self {
            hub_cache: None,
            hub_offline: is_true("HF_HUB_OFFLINE") || is_true("TRANSFORMERS_OFFLINE"),
            allow_unused_template_kwargs: is_true("TRTLLM_ALLOW_UNUSED_CHAT_TEMPLATE_KWARGS"),
            disable_harmony: is_true("DISABLE_HARMONY_ADAPTER"),
            kv_cache_time_output_path: set("TRTLLM_KVCACHE_TIME_OUTPUT_PATH").map(PathBuf::from),
            otel: OtelEnvironment {
                is_disabled: is_true("OTEL_SDK_DISABLED") || text("OTEL_TRACES_EXPORTER").as_deref() == Some("none"),
                endpoint: text("OTEL_EXPORTER_OTLP_ENDPOINT"),
                traces_endpoint: text("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
                protocol: text("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL").or(text("OTEL_EXPORTER_OTLP_PROTOCOL")),
                is_insecure: is_true("OTEL_EXPORTER_OTLP_TRACES_INSECURE") || is_true("OTEL_EXPORTER_OTLP_INSECURE"),
            },
        }
    }
}
