//! Environment variables.

use std::path::PathBuf;

/// The environment variables that Hilt heeds. The default is an empty environment.
///
/// The hub client reads `HF_ENDPOINT`, `HF_TOKEN` and the token file itself, as the Python client does.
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
}

impl Environment {
    /// Reads the process's environment.
    pub fn read() -> Self {
        // Python expands a `~` that no shell has, as in a Dockerfile or a service unit.
        let cache = hf_hub::resolve_cache_dir();
        let expanded = cache.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        Self {
            hub_cache: Some(expanded.unwrap_or(cache)),
            hub_offline: is_true("HF_HUB_OFFLINE") || is_true("TRANSFORMERS_OFFLINE"),
            allow_unused_template_kwargs: is_true("TRTLLM_ALLOW_UNUSED_CHAT_TEMPLATE_KWARGS"),
            disable_harmony: is_true("DISABLE_HARMONY_ADAPTER"),
        }
    }
}

fn is_true(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_ascii_uppercase().as_str()))
}
