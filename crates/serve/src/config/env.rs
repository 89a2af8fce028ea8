//! Environment variables.

use std::ffi::OsString;
use std::path::PathBuf;

use super::spelling::means_true;
use super::{HubEnvironment, Secret};

/// The environment variables that Hilt heeds. The default is an empty environment.
///
/// The hub client reads `HF_ENDPOINT`, `HF_TOKEN` and the token file from the process when it downloads. So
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
    /// `TRTLLM_KVCACHE_TIME_OUTPUT_PATH`, unless empty: every request is measured, and KV transfers are logged there.
    pub kv_cache_time_output_path: Option<PathBuf>,
    /// `TRTLLM_RESPONSES_API_DISABLE_STORE`, unless empty: no response is kept.
    pub disable_response_store: bool,
    /// `XDG_DATA_HOME`, or its default under `HOME`.
    pub data_home: Option<PathBuf>,
    /// `XDG_CACHE_HOME`, or its default under `HOME`.
    pub cache_home: Option<PathBuf>,
    /// `TRTLLM_ENABLE_PDL=0`: disables programmatic dependent launch on Hopper, so no kernel starts before the previous
    /// one ends.
    pub disable_early_launch: bool,
    /// The folder whose `sys` and `dev` show whether the machine has a GPU. Unset, it is `/`.
    pub system_root: Option<PathBuf>,
    /// `HILT_API_KEY`. An empty value is kept and later rejected, so that a secret that failed to expand cannot disable
    /// authentication.
    pub(crate) api_key: Option<Secret>,
    /// `HILT_ADMIN_KEY`. An empty one is refused too.
    pub(crate) admin_key: Option<Secret>,
    /// `HILT_INTERNAL_REQUEST_AUTH_KEY`, which overrides the key in the config file.
    pub(crate) internal_request_auth_key: Option<Secret>,
    pub(crate) otel: OtelEnvironment,
    /// Whether this was read from the real process environment. Only then are variables named in the config file looked
    /// up.
    is_of_process: bool,
}

/// The `OTEL_*` variables that say whether spans are sent, and where.
#[derive(Clone, Debug, Default)]
pub(crate) struct OtelEnvironment {
    pub(super) is_disabled: bool,
    pub(crate) ignores_parents: bool,
    pub(crate) service_name: Option<String>,
    /// The OTLP endpoint for all signal types, not just traces.
    pub(super) endpoint: Option<String>,
    pub(super) traces_endpoint: Option<String>,
    pub(super) protocol: Option<String>,
    pub(super) is_insecure: bool,
}

impl Environment {
    /// Reads the process's environment.
    pub fn read() -> Self {
        let hub_cache = Some(HubEnvironment::read().cache);
        Self { hub_cache, is_of_process: true, ..Self::from_variables(|name| std::env::var_os(name)) }
    }

    /// Reads a key from an environment variable that the config file names.
    pub(super) fn secret(&self, name: &str) -> Option<Secret> {
        std::env::var_os(name).filter(|_| self.is_of_process).map(to_secret)
    }

    /// Reads an environment that has no hub cache.
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let set = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| set(name).map(|value| value.to_string_lossy().trim().to_owned());
        let is_true = |name: &str| text(name).is_some_and(|value| means_true(&value));
        let word = |name: &str| text(name).map(|value| value.to_ascii_lowercase());
        let lacks =
            |name: &str, entry: &str| word(name).is_some_and(|list| !list.split(',').any(|each| each.trim() == entry));
        let exporter = |option: &str| {
            word(&format!("OTEL_EXPORTER_OTLP_TRACES_{option}")).or(word(&format!("OTEL_EXPORTER_OTLP_{option}")))
        };
        let key = |name: &str| variable(name).map(to_secret);
        let xdg_folder = |name: &str, under_home: &str| {
            let given = set(name).map(PathBuf::from).filter(|path| path.is_absolute());
            given.or(set("HOME").map(|home| PathBuf::from(home).join(under_home)))
        };
        Self {
            hub_cache: None,
            is_of_process: false,
            hub_offline: is_true("HF_HUB_OFFLINE") || is_true("TRANSFORMERS_OFFLINE"),
            allow_unused_template_kwargs: is_true("TRTLLM_ALLOW_UNUSED_CHAT_TEMPLATE_KWARGS"),
            disable_harmony: is_true("DISABLE_HARMONY_ADAPTER"),
            kv_cache_time_output_path: set("TRTLLM_KVCACHE_TIME_OUTPUT_PATH").map(PathBuf::from),
            disable_response_store: set("TRTLLM_RESPONSES_API_DISABLE_STORE").is_some(),
            data_home: xdg_folder("XDG_DATA_HOME", ".local/share"),
            cache_home: xdg_folder("XDG_CACHE_HOME", ".cache"),
            disable_early_launch: set("TRTLLM_ENABLE_PDL").is_some() && !is_true("TRTLLM_ENABLE_PDL"),
            system_root: None,
            api_key: key("HILT_API_KEY"),
            admin_key: key("HILT_ADMIN_KEY"),
            internal_request_auth_key: text("HILT_INTERNAL_REQUEST_AUTH_KEY").map(Secret),
            otel: OtelEnvironment {
                is_disabled: is_true("OTEL_SDK_DISABLED") || lacks("OTEL_TRACES_EXPORTER", "otlp"),
                ignores_parents: lacks("OTEL_PROPAGATORS", "tracecontext"),
                service_name: text("OTEL_SERVICE_NAME"),
                endpoint: text("OTEL_EXPORTER_OTLP_ENDPOINT"),
                traces_endpoint: text("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
                protocol: exporter("PROTOCOL"),
                is_insecure: exporter("INSECURE").is_some_and(|value| value == "true"),
            },
        }
    }
}

/// Trims the value, since a key that was read from a file often ends with a line break.
fn to_secret(value: OsString) -> Secret {
    Secret(value.to_string_lossy().trim().into())
}
