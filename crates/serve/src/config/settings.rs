//! Combines the flags, the YAML file and the environment into the server's settings.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use hilt_executor::EngineConfig;
use hilt_executor::kernels::{Dtype, KvIntegers, Quantization, default_threads};
use hilt_executor::model::read_text;

use super::access::AccessSettings;
use super::cli::{GenerationConfig, KvCacheDtype, ReasoningParser, ServeFlags, TaskName, ToolParser};
use super::commands::{Cli, Command, spell_out};
use super::env::Environment;
use super::error::{SettingError, positive_seconds, seconds};
use super::file::ConfigPath;
use super::file::{ConfigFile, DiskCacheConfig};
use super::hardware::SharedHardware;
use super::health::HealthSettings;
use super::images::{ImageSettings, MediaDomains};
use super::limits::LimitSettings;
use super::lora::LoraSettings;
use super::model_list::ModelList;
use super::speculation::{Speculation, SpeculativeConfig};
use super::store::StoreSettings;
use super::telemetry::{Otlp, TelemetrySettings};
use super::tenants::TenantSettings;
use super::tls::TlsSettings;
use super::transceiver::TransceiverSettings;
use super::{Secret, overrides, parallel, spelling, yaml};

const FREE_GPU_MEMORY: &str = "kv_cache_config.free_gpu_memory_fraction";
const STEP_TIME: &str = "step_time_s";
const MEMORY_BUDGET: &str = "memory_budget_gib";
const QUEUE_DELAY: &str = "max_queue_delay";
/// The top-level key that NVIDIA's older recipes use for the KV cache's share of free GPU memory.
const TOP_LEVEL_FREE_GPU_MEMORY: &str = "kv_cache_free_gpu_memory_fraction";

/// All of a server's settings, with defaults filled in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// A hub id or a folder. Unset, the backend's or Hilt's default is served.
    pub model: Option<String>,
    /// Where the tokenizer and chat template come from, if not from the model.
    pub(crate) tokenizer: Option<String>,
    /// The hub branch, tag or commit.
    pub revision: Option<String>,
    /// The name that replies give the model.
    pub served_model_name: Option<String>,
    /// A Jinja template, or a file that holds one, in place of the model's chat format.
    pub(crate) chat_template: Option<String>,
    /// How a template model writes tool calls.
    pub(crate) tool_parser: ToolParser,
    /// How a template model writes its reasoning.
    pub(crate) reasoning_parser: ReasoningParser,
    /// Where the sampling settings that a request leaves out come from.
    pub(crate) generation_config: GenerationConfig,
    /// The settings for image input, if the model supports vision.
    pub(crate) images: ImageSettings,
    /// Where a request's images may be fetched from.
    pub(crate) media_domains: MediaDomains,
    /// Set if the model takes LoRA adapters.
    pub(crate) lora: Option<LoraSettings>,
    /// Whether the model is loaded only on its first request, and unloaded when it is idle and its memory is needed.
    pub(crate) on_demand: bool,
    /// The other models to serve.
    pub(super) model_list: Arc<ModelList>,
    /// Whether a request that names no served model is refused.
    pub(crate) strict_model_names: bool,
    /// The limit on the total memory of all models, in bytes, if the operator set one.
    pub(crate) memory_budget: Option<usize>,
    pub(crate) hardware: SharedHardware,
    /// The address to listen on.
    pub host: String,
    /// The port to listen on; 0 picks a free one.
    pub port: u16,
    /// Set if the server uses HTTPS.
    pub(crate) tls: Option<TlsSettings>,
    /// The YAML file, from which the tenants can be read again.
    pub(super) config_file: ConfigPath,
    /// Whether each event of a Triton stream has only the new text.
    pub(crate) triton_stream_deltas: bool,
    /// API keys, tenants and allowed origins.
    pub(crate) access: AccessSettings,
    pub(crate) limits: LimitSettings,
    /// The name of the executor.
    pub backend: String,
    /// Threads for the CPU kernels.
    pub threads: NonZeroUsize,
    /// Whether the CPU backend may pick the KV cache dtype that its kernels are fastest with, overriding `engine`.
    pub(crate) is_kv_type_automatic: bool,
    /// An instruction set to use in place of the fastest.
    pub cpu_kernels: Option<String>,
    /// The GPU kernels to use in place of the fastest: `hopper` or `ampere`.
    pub cuda_kernels: Option<String>,
    /// Whether logits on a GPU must not depend on the batch.
    pub deterministic: bool,
    /// Threads for templating, tokenizing and parsing output.
    pub postprocess_workers: NonZeroUsize,
    /// The engine's sizes, with the CPU's defaults.
    pub engine: EngineConfig,
    /// The engine's sizes, with a GPU's defaults.
    pub gpu_engine: EngineConfig,
    /// The share of the GPU memory left after loading that the KV cache takes.
    pub free_gpu_memory_fraction: Option<f64>,
    /// The most sequences in a step that replays a CUDA graph; 0 for no graphs.
    pub max_graph_batch: usize,
    /// How long a stream may be silent before it gets a keep-alive.
    pub keep_alive: Duration,
    /// How long after SIGTERM new work is still accepted, while `/health` fails.
    pub drain_delay: Duration,
    /// How long a shutdown then waits for requests in flight. Unset, it waits for all.
    pub shutdown_timeout: Option<Duration>,
    /// When an engine counts as hung.
    pub(crate) health: HealthSettings,
    /// Where responses and batches are kept.
    pub(crate) store: StoreSettings,
    /// How KV moves between workers in disaggregated serving. If it is unset, this server neither sends nor receives KV.
    pub(crate) transceiver: Option<TransceiverSettings>,
    /// Metrics and traces.
    pub telemetry: TelemetrySettings,
    /// The environment variables.
    pub environment: Environment,
}

impl Settings {
    /// The settings of `hilt serve ARGS`.
    pub fn from_args(
        args: impl IntoIterator<Item = impl Into<OsString>>,
        environment: Environment,
    ) -> anyhow::Result<Self> {
        let args = ["hilt".into(), "serve".into()].into_iter().chain(args.into_iter().map(Into::<OsString>::into));
        let Command::Serve(flags) = Cli::try_parse_from(args.map(spell_out))?.command else {
            unreachable!("the command is `serve`")
        };
        Self::resolve(*flags, environment)
    }

    /// Flags override the config file, which overrides the defaults.
    pub(crate) fn resolve(flags: ServeFlags, environment: Environment) -> anyhow::Result<Self> {
        flags.upstream.check()?;
        let Some(path) = flags.config.clone() else {
            return Ok(Self::combine(flags, ConfigFile::default(), environment)?);
        };
        let text = read_text(&path)?;
        let file = ConfigFile::parse(&text, &path).map_err(|error| error.context(path.display().to_string()))?;
        // An error about one of these keys has no line in the file if its value came from elsewhere.
        let overridden = [
            ("allowed_origins", flags.allowed_origins.is_some()),
            ("internal_request_auth_key", environment.internal_request_auth_key.is_some()),
            (FREE_GPU_MEMORY, flags.free_gpu_memory_fraction.is_some()),
            (TOP_LEVEL_FREE_GPU_MEMORY, flags.free_gpu_memory_fraction.is_some()),
            ("otlp_traces_endpoint", flags.otlp_traces_endpoint.is_some()),
            (STEP_TIME, flags.step_time_s.is_some()),
            ("limit_mm_per_prompt", flags.limit_mm_per_prompt.is_some()),
            ("allowed_media_domains", flags.allowed_media_domains.is_some()),
            ("mm_processor_cache_gb", flags.mm_processor_cache_gb.is_some()),
            ("mm_encoder_cache_gb", flags.mm_encoder_cache_gb.is_some()),
            ("max_cpu_loras", flags.max_cpu_loras.is_some()),
            ("moe_expert_parallel_size", flags.moe_expert_parallel_size.is_some()),
            ("moe_tensor_parallel_size", flags.moe_tensor_parallel_size.is_some()),
            ("store", flags.store.is_some()),
            ("ssl_cert_reqs", flags.ssl_cert_reqs.is_some()),
            (MEMORY_BUDGET, flags.memory_budget_gib.is_some()),
            (QUEUE_DELAY, flags.max_queue_delay.is_some()),
        ];
        let settings = Self::combine(flags, file, environment).map_err(|error| {
            let is_overridden = overridden.contains(&(&error.key, true));
            match yaml::line_of(&text, &error.key) {
                Some(line) if !is_overridden => anyhow::anyhow!("{}: line {line}: {error}", path.display()),
                _ => error.into(),
            }
        })?;
        settings.of_each_model().map_err(|error| error.context(path.display().to_string()))?;
        Ok(settings)
    }

    /// Reads the tenants from the file again. `None` if the server has no file.
    pub(crate) fn reread_tenants(&self) -> anyhow::Result<Option<Vec<TenantSettings>>> {
        let Some(path) = &self.config_file.0 else { return Ok(None) };
        let text = read_text(path)?;
        let read = || {
            // Require the key, so that reading a half-written file cannot lock every client out or let every client in.
            let advice = "it has no `tenants`; to remove them all, write `tenants: []`";
            let listed = ConfigFile::parse(&text, path)?.tenants.context(advice)?;
            self.access.resolve_tenants(Some(listed), &self.environment)
        };
        read().with_context(|| path.display().to_string())
    }

    /// Changes the engine's settings for both kinds of device.
    pub(crate) fn change_engine(&mut self, change: impl Fn(&mut EngineConfig)) {
        change(&mut self.engine);
        change(&mut self.gpu_engine);
    }

    pub(super) fn combine(
        flags: ServeFlags,
        file: ConfigFile,
        mut environment: Environment,
    ) -> Result<Self, SettingError> {
        let of_command_line = flags.more_models.iter().map(|model| model.as_str().into());
        let entries = of_command_line.chain(file.models.unwrap_or_default()).collect();
        let model_list = Arc::new(ModelList { entries, flags: flags.clone(), file: file.tree });
        let flags = flags.or(file.flags);
        overrides::apply(&file.env_overrides.unwrap_or_default(), &mut environment)?;
        let kv = file.kv_cache_config.unwrap_or_default();
        let kv_dtype = flags.kv_cache_dtype.or(kv.dtype);
        if let Some(KvCacheDtype::SixteenBits) = kv_dtype {
            tracing::warn!(
                "a KV cache of 16-bit floats is f16 on the CPU and bf16 on CUDA, whichever of the two is named"
            );
        }
        let queue_policy = file.scheduler_config.unwrap_or_default().policy()?;
        let speculation = file.speculative_config.map_or(Ok(Speculation::default()), SpeculativeConfig::speculation)?;
        let step_time = flags.step_time_s.map(|given| positive_seconds(STEP_TIME, given)).transpose()?;
        let lora = LoraSettings::resolve(flags.lora(), file.lora_config.unwrap_or_default())?;
        let (tp_size, ep_size) = parallel::sizes(&flags)?;
        let tls = TlsSettings::resolve(&flags)?;
        let health = file.health_config.unwrap_or_default().settings()?;
        let telemetry = TelemetrySettings {
            return_perf_metrics: file.return_perf_metrics.unwrap_or(false),
            perf_metrics_output_dir: file.perf_metrics_output_dir.filter(|folder| !folder.as_os_str().is_empty()),
            enable_iter_perf_stats: file.enable_iter_perf_stats.unwrap_or(false),
            per_request_spec_decode_stats: file.per_request_spec_decode_stats.unwrap_or(false),
            otlp: Otlp::resolve(flags.otlp_traces_endpoint, &environment.otel)?,
            buckets: file.prometheus_metrics_config.unwrap_or_default(),
        };
        let max_iterations = file.iter_stats_max_iterations.map_or(1000, usize::from);
        let disk_cache = kv.disk_cache.as_ref().map(DiskCacheConfig::resolve).transpose()?;
        let max_queue_delay = seconds(QUEUE_DELAY, flags.max_queue_delay.unwrap_or(0.0))?;
        let configure = |mut engine: EngineConfig| {
            engine.max_batch_size = flags.max_batch_size.map_or(engine.max_batch_size, usize::from);
            engine.max_num_tokens = flags.max_num_tokens.map_or(engine.max_num_tokens, usize::from);
            engine.max_seq_len = flags.max_seq_len.map(usize::from);
            engine.quantization = flags.quantization.map_or(Quantization::None, Quantization::from);
            match kv_dtype {
                Some(KvCacheDtype::F32) => engine.kv_dtype = Dtype::F32,
                Some(KvCacheDtype::Int16) => engine.kv_integers = Some(KvIntegers::Int16),
                Some(KvCacheDtype::Int8) => engine.kv_integers = Some(KvIntegers::Int8),
                Some(KvCacheDtype::Fp8) => engine.kv_fp8 = true,
                Some(KvCacheDtype::Auto | KvCacheDtype::SixteenBits) | None => {}
            }
            engine.kv_max_tokens = kv.max_tokens.map(usize::from);
            engine.tokens_per_block = kv.tokens_per_block.map_or(engine.tokens_per_block, |tokens| tokens.get().into());
            engine.enable_block_reuse = kv.enable_block_reuse.unwrap_or(engine.enable_block_reuse);
            engine.snapshot_interval =
                kv.mamba_state_cache_interval.map_or(engine.snapshot_interval, NonZeroUsize::get);
            engine.max_snapshots = kv.max_state_snapshots.or(engine.max_snapshots);
            engine.host_cache_bytes = kv.host_cache_size.unwrap_or(0);
            engine.disk_cache.clone_from(&disk_cache);
            engine.queue_policy = queue_policy;
            engine.tp_size = tp_size;
            engine.ep_size = ep_size;
            engine.rank_timeout = health.stall_timeout;
            engine.task = flags.task.and_then(TaskName::task);
            engine.max_queue_delay = max_queue_delay;
            engine.speculation = speculation.ngram;
            engine.draft_model.clone_from(&speculation.draft_model);
            engine.draft_head.clone_from(&speculation.draft_head);
            if let Some(step_time) = step_time {
                engine.streaming_step_time = Some(step_time);
                engine.step_time = engine.step_time.map(|idle| idle.max(step_time));
            }
            engine.overlap &= file.disable_overlap_scheduler != Some(true);
            engine.max_iterations = if telemetry.enable_iter_perf_stats { max_iterations } else { 0 };
            engine
        };
        let mut engine = configure(EngineConfig::default());
        // On the CPU a draft model is memory-bound. Int8 weights halve its step time and barely change its drafts.
        if let Some(draft) = &mut engine.draft_model {
            draft.quantization = Quantization::Int8;
        }
        let gpu_engine = configure(EngineConfig::for_gpu());
        let free_gpu_memory_fraction =
            flags.free_gpu_memory_fraction.or(kv.free_gpu_memory_fraction).or(file.kv_cache_free_gpu_memory_fraction);
        if free_gpu_memory_fraction.is_some_and(|share| !(share > 0.0 && share < 1.0)) {
            let key = if kv.free_gpu_memory_fraction.is_some() { FREE_GPU_MEMORY } else { TOP_LEVEL_FREE_GPU_MEMORY };
            return Err(SettingError::new(key, "free_gpu_memory_fraction must be between 0 and 1"));
        }

        // This respects affinity masks and cgroup quotas.
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        // At least two, so that one long prompt does not hold up every other.
        let automatic_workers = NonZeroUsize::new((cores.get() / 4).clamp(2, 16)).expect("clamped above zero");
        let workers = flags.num_postprocess_workers.unwrap_or(0);
        let shutdown_timeout =
            file.serve_graceful_shutdown_timeout_s.map(|given| seconds("serve_graceful_shutdown_timeout_s", given));
        let transfer_key = environment.internal_request_auth_key.clone().or(file.internal_request_auth_key);
        let api_key = flags.api_key.map(Secret).or(environment.api_key.clone());
        let origins = flags.allowed_origins.unwrap_or_default();
        let admin_key = flags.admin_key.map(Secret).or(environment.admin_key.clone());
        let mut access = AccessSettings::resolve(api_key, admin_key, &origins)?;
        let tenants = access.resolve_tenants(file.tenants, &environment);
        access.tenants = tenants.map_err(|cause| SettingError::new("tenants", format_args!("{cause:#}")))?;
        let mut limits = file.limits_config.unwrap_or_default().settings()?;
        limits.max_queue_length = flags.max_queue_size.map_or(limits.max_queue_length, |size| size as usize);
        let is_budget_valid = flags.memory_budget_gib.is_none_or(|gib| gib > 0.0 && gib.is_finite());
        SettingError::ensure(is_budget_valid, MEMORY_BUDGET, "must be above 0")?;
        Ok(Self {
            on_demand: false,
            model_list,
            strict_model_names: flags.strict_model_names.unwrap_or(false),
            memory_budget: flags.memory_budget_gib.map(|gib| (gib * f64::from(1 << 30)) as usize),
            hardware: SharedHardware::default(),
            model: flags.model,
            tokenizer: flags.tokenizer,
            revision: flags.revision,
            served_model_name: flags.served_model_name,
            chat_template: flags.chat_template,
            tool_parser: flags.tool_parser.unwrap_or_default(),
            reasoning_parser: flags.reasoning_parser.unwrap_or_default(),
            generation_config: flags.generation_config.unwrap_or_default(),
            images: ImageSettings::resolve(
                flags.limit_mm_per_prompt,
                flags.mm_processor_kwargs,
                flags.mm_processor_cache_gb,
                flags.mm_encoder_cache_gb,
            )?,
            media_domains: MediaDomains::resolve(&flags.allowed_media_domains.unwrap_or_default())?,
            lora,
            host: flags.host.unwrap_or_else(|| "127.0.0.1".into()),
            port: flags.port.unwrap_or(8000),
            tls,
            config_file: ConfigPath(flags.config),
            triton_stream_deltas: flags.triton_stream_deltas.unwrap_or(false),
            access,
            limits,
            backend: flags.backend.map_or_else(|| "auto".into(), spelling::backend_name),
            threads: flags.threads.map_or_else(default_threads, NonZeroUsize::from),
            is_kv_type_automatic: matches!(kv_dtype, Some(KvCacheDtype::Auto) | None),
            cpu_kernels: flags.cpu_kernels.map(|name| name.to_ascii_lowercase().replace('_', "-")),
            deterministic: flags.deterministic.unwrap_or(false),
            cuda_kernels: flags.cuda_kernels.map(|name| name.to_ascii_lowercase()),
            postprocess_workers: NonZeroUsize::new(workers.into()).unwrap_or(automatic_workers),
            engine,
            gpu_engine,
            free_gpu_memory_fraction,
            max_graph_batch: file.cuda_graph_config.0,
            keep_alive: Duration::from_secs(15),
            drain_delay: seconds("serve_drain_delay_s", file.serve_drain_delay_s.unwrap_or(0.0))?,
            transceiver: file.cache_transceiver_config.map(|config| config.settings(transfer_key)).transpose()?,
            shutdown_timeout: shutdown_timeout.transpose()?,
            health,
            store: file.store_config.unwrap_or_default().settings(flags.store, &environment)?,
            telemetry,
            environment,
        })
    }
}
