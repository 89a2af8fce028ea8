//! The YAML file, in trtllm-serve's format.
//!
//! A key is declared by its field alone: in [`ServeFlags`] if it has a flag of the same name, and otherwise in
//! [`ConfigFile`] or one of its sections. The check for unknown keys takes its list from those types.

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};

use hilt_executor::DiskCache;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::cli::{KvCacheDtype, ServeFlags};
use super::error::SettingError;
use super::fields::field_paths;
use super::graphs::MaxGraphBatch;
use super::health::HealthConfig;
use super::keys::KnownKeys;
use super::limits::LimitsConfig;
use super::lora::LoraSection;
use super::scheduler::SchedulerConfig;
use super::speculation::SpeculativeConfig;
use super::store::StoreConfig;
use super::telemetry::Buckets;
use super::tenants::TenantConfig;
use super::transceiver::TransceiverConfig;
use super::{Secret, yaml};

#[derive(Default, Deserialize)]
pub(super) struct ConfigFile {
    /// The keys that are flags too. They are parsed separately, since errors inside a `serde(flatten)` lose their line.
    #[serde(skip)]
    pub(super) flags: ServeFlags,
    /// The whole file, untyped. The entries of `models` take their defaults from it.
    #[serde(skip)]
    pub(super) tree: Map<String, Value>,
    /// Each entry is either a model name or a map of that model's settings.
    pub(super) models: Option<Vec<Value>>,
    pub(super) tenants: Option<Vec<TenantConfig>>,
    pub(super) env_overrides: Option<Map<String, Value>>,
    pub(super) limits_config: Option<LimitsConfig>,
    pub(super) serve_graceful_shutdown_timeout_s: Option<f64>,
    pub(super) serve_drain_delay_s: Option<f64>,
    pub(super) cache_transceiver_config: Option<TransceiverConfig>,
    pub(super) internal_request_auth_key: Option<Secret>,
    pub(super) kv_cache_config: Option<KvCacheConfig>,
    pub(super) kv_cache_free_gpu_memory_fraction: Option<f64>,
    pub(super) scheduler_config: Option<SchedulerConfig>,
    pub(super) speculative_config: Option<SpeculativeConfig>,
    pub(super) lora_config: Option<LoraSection>,
    #[serde(default)]
    pub(super) cuda_graph_config: MaxGraphBatch,
    pub(super) disable_overlap_scheduler: Option<bool>,
    pub(super) health_config: Option<HealthConfig>,
    pub(super) store_config: Option<StoreConfig>,
    pub(super) return_perf_metrics: Option<bool>,
    pub(super) perf_metrics_output_dir: Option<PathBuf>,
    pub(super) enable_iter_perf_stats: Option<bool>,
    pub(super) iter_stats_max_iterations: Option<NonZeroUsize>,
    pub(super) per_request_spec_decode_stats: Option<bool>,
    pub(super) prometheus_metrics_config: Option<Buckets>,
}

#[derive(Default, Deserialize)]
pub(super) struct KvCacheConfig {
    pub(super) enable_block_reuse: Option<bool>,
    pub(super) max_tokens: Option<NonZeroUsize>,
    pub(super) tokens_per_block: Option<NonZeroU16>,
    pub(super) free_gpu_memory_fraction: Option<f64>,
    pub(super) dtype: Option<KvCacheDtype>,
    pub(super) mamba_state_cache_interval: Option<NonZeroUsize>,
    pub(super) max_state_snapshots: Option<usize>,
    /// In bytes.
    pub(super) host_cache_size: Option<u64>,
    pub(super) disk_cache: Option<DiskCacheConfig>,
}

#[derive(Default, Deserialize)]
pub(super) struct DiskCacheConfig {
    path: Option<String>,
    max_size_gib: Option<f64>,
}

impl DiskCacheConfig {
    const DEFAULT_SIZE_GIB: f64 = 16.0;

    pub(super) fn resolve(&self) -> Result<DiskCache, SettingError> {
        let Some(path) = self.path.as_ref().filter(|path| !path.trim().is_empty()) else {
            return Err(SettingError::new("kv_cache_config.disk_cache", "disk_cache needs a path"));
        };
        let gib = self.max_size_gib.unwrap_or(Self::DEFAULT_SIZE_GIB);
        if !(gib > 0.0 && gib.is_finite()) {
            return Err(SettingError::new("kv_cache_config.disk_cache.max_size_gib", "max_size_gib must be above 0"));
        }
        Ok(DiskCache::new(super::hub::expand(path), (gib * f64::from(1 << 30)) as u64))
    }
}

impl ConfigFile {
    pub(super) fn known_keys() -> KnownKeys {
        KnownKeys::new([field_paths::<ServeFlags>(), field_paths::<Self>()].concat())
    }

    /// `path` is for warnings.
    pub(super) fn parse(text: &str, path: &Path) -> anyhow::Result<Self> {
        // The keys are checked on an untyped tree first. The values are then parsed from the text, so errors have
        // lines.
        let Some(tree) = yaml::parse::<Map<String, Value>>(text)? else { return Ok(Self::default()) };
        let with_line = |error| yaml::with_line(text, error);
        SpeculativeConfig::check_method(tree.get("speculative_config")).map_err(with_line)?;
        let ignored = Self::known_keys().check(&tree).map_err(with_line)?;
        if !ignored.is_empty() {
            tracing::warn!("{}: these keys have no effect in Hilt: {}", path.display(), ignored.join(", "));
        }
        let flags = yaml::parse(text)?.unwrap_or_default();
        let mut file: Self = yaml::parse(text)?.unwrap_or_default();
        // A failed template expansion can leave `tenants:` with no value. Treat that as an empty list, so that
        // authentication stays on.
        if tree.contains_key("tenants") {
            file.tenants.get_or_insert_default();
        }
        Ok(Self { flags, tree, ..file })
    }
}

/// The path of the config file, if any. It is left out of `Debug` output, so that equal settings print identically
/// wherever they came from.
#[derive(Clone)]
pub(super) struct ConfigPath(pub(super) Option<std::path::PathBuf>);

impl std::fmt::Debug for ConfigPath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("ConfigPath")
    }
}
