//! The YAML file, in trtllm-serve's format.

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::cli::{GenerationConfig, KvCacheDtype, ReasoningParser, ToolParser, WeightType};
use super::graphs::MaxGraphBatch;
use super::health::HealthConfig;
use super::limits::LimitsConfig;
use super::scheduler::SchedulerConfig;
use super::speculation::SpeculativeConfig;
use super::store::StoreConfig;
use super::telemetry::Buckets;
use super::transceiver::TransceiverConfig;
use super::{Secret, keys, yaml};

#[derive(Default, Deserialize)]
pub(super) struct ConfigFile {
    pub(super) model: Option<String>,
    pub(super) env_overrides: Option<Map<String, Value>>,
    pub(super) host: Option<String>,
    pub(super) port: Option<u16>,
    pub(super) allowed_origins: Option<Vec<String>>,
    pub(super) limits_config: Option<LimitsConfig>,
    pub(super) served_model_name: Option<String>,
    pub(super) tokenizer: Option<String>,
    pub(super) revision: Option<String>,
    pub(super) chat_template: Option<String>,
    pub(super) tool_parser: Option<ToolParser>,
    pub(super) reasoning_parser: Option<ReasoningParser>,
    pub(super) generation_config: Option<GenerationConfig>,
    pub(super) backend: Option<String>,
    pub(super) quantization: Option<WeightType>,
    pub(super) threads: Option<NonZeroU16>,
    pub(super) max_batch_size: Option<NonZeroUsize>,
    pub(super) max_num_tokens: Option<NonZeroUsize>,
    pub(super) max_seq_len: Option<NonZeroUsize>,
    pub(super) num_postprocess_workers: Option<u16>,
    pub(super) serve_graceful_shutdown_timeout_s: Option<f64>,
    pub(super) serve_drain_delay_s: Option<f64>,
    pub(super) cache_transceiver_config: Option<TransceiverConfig>,
    pub(super) internal_request_auth_key: Option<Secret>,
    pub(super) kv_cache_config: Option<KvCacheConfig>,
    pub(super) kv_cache_free_gpu_memory_fraction: Option<f64>,
    pub(super) scheduler_config: Option<SchedulerConfig>,
    pub(super) speculative_config: Option<SpeculativeConfig>,
    #[serde(default)]
    pub(super) cuda_graph_config: MaxGraphBatch,
    pub(super) disable_overlap_scheduler: Option<bool>,
    pub(super) health_config: Option<HealthConfig>,
    pub(super) store: Option<String>,
    pub(super) store_config: Option<StoreConfig>,
    pub(super) return_perf_metrics: Option<bool>,
    pub(super) perf_metrics_output_dir: Option<PathBuf>,
    pub(super) enable_iter_perf_stats: Option<bool>,
    pub(super) iter_stats_max_iterations: Option<NonZeroUsize>,
    pub(super) per_request_spec_decode_stats: Option<bool>,
    pub(super) prometheus_metrics_config: Option<Buckets>,
    pub(super) otlp_traces_endpoint: Option<String>,
}

#[derive(Default, Deserialize)]
pub(super) struct KvCacheConfig {
    pub(super) enable_block_reuse: Option<bool>,
    pub(super) max_tokens: Option<NonZeroUsize>,
    pub(super) tokens_per_block: Option<NonZeroU16>,
    pub(super) free_gpu_memory_fraction: Option<f64>,
    pub(super) dtype: Option<KvCacheDtype>,
}

impl ConfigFile {
    /// `path` is for warnings.
    pub(super) fn parse(text: &str, path: &Path) -> anyhow::Result<Self> {
        // Read twice: as a tree to judge the keys, then as types so that a bad value is known by its line.
        let Some(tree) = yaml::parse::<Map<String, Value>>(text)? else { return Ok(Self::default()) };
        let judged = SpeculativeConfig::check_method(tree.get("speculative_config")).and_then(|()| keys::judge(&tree));
        let ignored = judged.map_err(|fault| yaml::blame(text, fault))?;
        if !ignored.is_empty() {
            tracing::warn!("{}: these keys have no effect in Hilt: {}", path.display(), ignored.join(", "));
        }
        Ok(yaml::parse(text)?.unwrap_or_default())
    }
}
