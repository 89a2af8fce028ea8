//! The flags of `hilt serve`. They are kebab-case, and trtllm-serve's underscore spellings are aliases.

use std::num::{NonZeroU8, NonZeroU16, NonZeroUsize};
use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use hilt_executor::Task;
use hilt_executor::kernels::Quantization;
use serde::Deserialize;
use serde_json::{Map, Value};
use tracing::level_filters::LevelFilter;

use super::images::{ModalityLimits, json_object};
use super::lora::{LoraFlags, LoraModule};
use super::spelling::{named_like_its_flag, whole_number};

/// The flags of `hilt serve`. One that is not given leaves its setting to the file or the default.
//
// Each field is also a top-level key of the YAML file, unless it is marked `serde(skip)`.
#[derive(Clone, Debug, Default, Args, Deserialize)]
#[command(args_override_self = true)]
pub(crate) struct ServeFlags {
    /// A Hugging Face hub id, a folder, a GGUF file, or ORG/REPO:Q4_K_M for a GGUF file on the hub [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    pub(super) model: Option<String>,
    /// Further models to serve beside it, such as an embedding model and a reranker
    #[arg(value_name = "MORE")]
    #[serde(skip)]
    pub(super) more_models: Vec<String>,
    /// A YAML file in trtllm-serve's format. Flags beat it
    #[arg(long, value_name = "FILE", aliases = ["extra_llm_api_options", "extra-llm-api-options"])]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    pub(super) host: Option<String>,
    /// The port to listen on; 0 picks a free one [default: 8000]
    #[arg(long, value_parser = whole_number::<u16>)]
    pub(super) port: Option<u16>,
    /// The key that clients must send. HILT_API_KEY sets it too, and keeps it out of the list of processes
    #[arg(long, value_name = "KEY", alias = "api_key")]
    #[serde(skip)]
    pub(super) api_key: Option<String>,
    /// A web origin whose pages may call this server, or * for all. It can be given several times
    #[arg(long = "allowed-origin", value_name = "ORIGIN")]
    pub(super) allowed_origins: Option<Vec<String>>,
    /// The name that requests and replies give the first model [default: the hub id, or the folder's or file's name]
    #[arg(long, value_name = "NAME", alias = "served_model_name")]
    pub(super) served_model_name: Option<String>,
    /// The hub branch, tag or commit [default: main]
    #[arg(long, aliases = ["hf_revision", "hf-revision"])]
    pub(super) revision: Option<String>,
    /// A hub id, a folder or a GGUF file to take the tokenizer and chat template from [default: the model]
    #[arg(long, value_name = "MODEL")]
    pub(super) tokenizer: Option<String>,
    /// How much to log
    #[arg(long, value_name = "LEVEL", alias = "log_level", default_value = "info", ignore_case = true)]
    #[serde(skip)]
    pub(crate) log_level: LogLevel,
    /// Whether the log has a line of text or of JSON for each event
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    #[serde(skip)]
    pub(crate) log_format: LogFormat,
    /// Where responses and batches are kept: sqlite://PATH or postgres://... [default: a file under XDG_DATA_HOME]
    #[arg(long, value_name = "URL")]
    pub(super) store: Option<String>,
    /// An OpenTelemetry collector to send a span for each request to
    #[arg(long, value_name = "URL", alias = "otlp_traces_endpoint")]
    pub(super) otlp_traces_endpoint: Option<String>,
    /// Put only the new text in each event of Triton's generate_stream, as LiteLLM expects
    #[arg(long, num_args = 0, default_missing_value = "true", alias = "triton_stream_deltas")]
    pub(super) triton_stream_deltas: Option<bool>,

    /// Serve HTTPS with this PEM file's certificate and chain. A renewed file is picked up within seconds
    #[arg(long, value_name = "FILE", alias = "ssl_certfile", help_heading = "TLS")]
    pub(super) ssl_certfile: Option<PathBuf>,
    /// The certificate's private key [default: the one in the certificate's file]
    #[arg(long, value_name = "FILE", alias = "ssl_keyfile", help_heading = "TLS")]
    pub(super) ssl_keyfile: Option<PathBuf>,
    /// Let in only clients with a certificate that one of the authorities in this file has signed
    #[arg(long, value_name = "FILE", alias = "ssl_ca_certs", help_heading = "TLS")]
    pub(super) ssl_ca_certs: Option<PathBuf>,
    /// Whether a client's certificate is not asked for (0), optional (1) or required (2) [default: 2 with --ssl-ca-certs]
    #[arg(long, value_name = "N", alias = "ssl_cert_reqs", help_heading = "TLS", value_parser = whole_number::<u8>)]
    pub(super) ssl_cert_reqs: Option<u8>,

    /// What the first model is for. A plain decoder generates unless this says otherwise [default: auto]
    #[arg(long, value_name = "TASK", help_heading = "Models", ignore_case = true)]
    pub(super) task: Option<TaskName>,
    /// Answer 404 to a request that names no served model. Without this, it goes to the first model that can serve its route
    #[arg(long, num_args = 0, default_missing_value = "true", alias = "strict_model_names", help_heading = "Models")]
    pub(super) strict_model_names: Option<bool>,
    /// The key for the routes that load and unload models and adapters, which are off without one. HILT_ADMIN_KEY sets it too
    #[arg(long, value_name = "KEY", alias = "admin_key", help_heading = "Models")]
    #[serde(skip)]
    pub(super) admin_key: Option<String>,
    /// The memory that all models may take together, on the GPU if they run there [default: nine tenths of what is free at start-up]
    #[arg(long, value_name = "GIB", alias = "memory_budget_gib", help_heading = "Models")]
    pub(super) memory_budget_gib: Option<f64>,
    /// How long an idle embedding model or reranker lets an input wait for others to batch it with [default: 0]
    #[arg(long, value_name = "SECONDS", alias = "max_queue_delay", help_heading = "Models")]
    pub(super) max_queue_delay: Option<f64>,
    /// How many inputs or choices may wait for each model. It is limits_config.max_queue_length [default: 4096]
    #[arg(long, value_name = "N", alias = "max_queue_size", help_heading = "Models", value_parser = whole_number::<u32>)]
    #[serde(skip)]
    pub(super) max_queue_size: Option<u32>,

    /// A Jinja chat template, or a file that holds one, in place of the model's format
    #[arg(long, value_name = "FILE", alias = "chat_template", help_heading = "Chat")]
    pub(super) chat_template: Option<String>,
    /// How the model writes tool calls [default: auto]
    #[arg(long, value_name = "NAME", alias = "tool_parser", help_heading = "Chat", ignore_case = true)]
    pub(super) tool_parser: Option<ToolParser>,
    /// How the model writes its reasoning [default: auto]
    #[arg(long, value_name = "NAME", alias = "reasoning_parser", help_heading = "Chat", ignore_case = true)]
    pub(super) reasoning_parser: Option<ReasoningParser>,
    /// Where sampling defaults come from: auto reads the model's generation_config.json or GGUF header, trtllm does not [default: auto]
    #[arg(long, value_name = "NAME", alias = "generation_config", help_heading = "Chat", ignore_case = true)]
    pub(super) generation_config: Option<GenerationConfig>,

    /// The most images in a prompt, as image=N or {"image": N}. With 0, the vision encoder is not loaded [default: image=100]
    #[arg(long, value_name = "LIMITS", alias = "limit_mm_per_prompt", help_heading = "Images")]
    pub(super) limit_mm_per_prompt: Option<ModalityLimits>,
    /// The hosts that a request's images may be fetched from [default: none, so only data: URLs work]
    #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',', alias = "allowed_media_domains", help_heading = "Images")]
    pub(super) allowed_media_domains: Option<Vec<String>>,
    /// Settings for the first model's image processor, such as {"max_pixels": 1000000}. No request can then ask for more tokens
    #[arg(long, value_name = "JSON", alias = "mm_processor_kwargs", help_heading = "Images", value_parser = json_object)]
    pub(super) mm_processor_kwargs: Option<Map<String, Value>>,
    /// The memory that keeps decoded and resized images, for each model [default: 0.5]
    #[arg(long, value_name = "GIB", alias = "mm_processor_cache_gb", help_heading = "Images")]
    pub(super) mm_processor_cache_gb: Option<f64>,
    /// The memory that keeps the vision encoder's outputs, for each model [default: 0.5]
    #[arg(long, value_name = "GIB", alias = "mm_encoder_cache_gb", help_heading = "Images")]
    pub(super) mm_encoder_cache_gb: Option<f64>,

    /// Let models take LoRA adapters, which the admin key can then load. --lora-modules implies it
    #[arg(long, num_args = 0, default_missing_value = "true", alias = "enable_lora", help_heading = "LoRA")]
    pub(super) enable_lora: Option<bool>,
    /// Adapters of the first model, each a folder or a hub id. A request picks one by giving its name as the model
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., alias = "lora_modules", help_heading = "LoRA")]
    pub(super) lora_modules: Option<Vec<LoraModule>>,
    /// The most adapters in one step. A request for another waits its turn [default: 8]
    #[arg(long, value_name = "N", alias = "max_loras", help_heading = "LoRA", value_parser = whole_number::<NonZeroUsize>)]
    pub(super) max_loras: Option<NonZeroUsize>,
    /// The highest rank that an adapter may have [default: 64]
    #[arg(long, value_name = "N", alias = "max_lora_rank", help_heading = "LoRA", value_parser = whole_number::<NonZeroUsize>)]
    pub(super) max_lora_rank: Option<NonZeroUsize>,
    /// The most adapters that are kept in memory. Others are read again when they are asked for [default: 64]
    #[arg(long, value_name = "N", alias = "max_cpu_loras", help_heading = "LoRA", value_parser = whole_number::<NonZeroUsize>)]
    pub(super) max_cpu_loras: Option<NonZeroUsize>,

    /// How many GPUs the first model is divided among. With --backend cpu, how many groups of cores [default: 1]
    #[arg(long, value_name = "N", visible_alias = "tp_size", aliases = ["tensor_parallel_size", "tp-size"], help_heading = "Several GPUs", value_parser = whole_number::<NonZeroU8>)]
    #[serde(alias = "tensor-parallel-size")]
    pub(super) tensor_parallel_size: Option<NonZeroU8>,
    /// How many groups of those GPUs its experts are dealt out to. With 1, each GPU has a part of every expert [default: 1]
    #[arg(long, value_name = "N", visible_alias = "ep_size", aliases = ["moe_expert_parallel_size", "ep-size"], help_heading = "Several GPUs", value_parser = whole_number::<NonZeroU8>)]
    pub(super) moe_expert_parallel_size: Option<NonZeroU8>,
    /// How many GPUs are in each of those groups, which is another way to say the same
    #[arg(long, value_name = "N", alias = "moe_tensor_parallel_size", help_heading = "Several GPUs", value_parser = whole_number::<NonZeroU8>)]
    pub(super) moe_tensor_parallel_size: Option<NonZeroU8>,
    /// Give each GPU whole experts of its own, as --ep_size does with the value of --tp_size
    #[arg(
        long,
        num_args = 0,
        default_missing_value = "true",
        alias = "enable_expert_parallel",
        help_heading = "Several GPUs"
    )]
    #[serde(alias = "enable-expert-parallel")]
    pub(super) enable_expert_parallel: Option<bool>,

    /// The executor to run the model on: auto, cpu or cuda [default: auto]
    #[arg(long, value_name = "NAME", help_heading = "Engine")]
    pub(super) backend: Option<String>,
    /// The most sequences that run at once [default: 64 on the CPU, 256 on CUDA]
    #[arg(long, value_name = "N", alias = "max_batch_size", help_heading = "Engine", value_parser = whole_number::<NonZeroUsize>)]
    pub(super) max_batch_size: Option<NonZeroUsize>,
    /// The most tokens in a step; on the CPU a step is also limited in time [default: 2048; 8192 on CUDA]
    #[arg(long, value_name = "N", alias = "max_num_tokens", help_heading = "Engine", value_parser = whole_number::<NonZeroUsize>)]
    pub(super) max_num_tokens: Option<NonZeroUsize>,
    /// How long a step should take while a client waits for tokens, which bounds the gaps in streams [default: 0.25; no limit on CUDA]
    #[arg(long, value_name = "SECONDS", alias = "step_time_s", help_heading = "Engine")]
    pub(super) step_time_s: Option<f64>,
    /// The most tokens in a prompt and its output together [default: the model's context]
    #[arg(long, value_name = "N", alias = "max_seq_len", help_heading = "Engine", value_parser = whole_number::<NonZeroUsize>)]
    pub(super) max_seq_len: Option<NonZeroUsize>,
    /// What the weights are rounded to as they load [default: none]
    #[arg(long, value_name = "TYPE", help_heading = "Engine", ignore_case = true)]
    pub(super) quantization: Option<WeightType>,
    /// How keys and values are stored; auto is int16 on x86, f16 on other CPUs and bf16 on CUDA; f32 also multiplies unquantized weights in f32; fp8 is for CUDA [default: auto]
    #[arg(long, value_name = "TYPE", alias = "kv_cache_dtype", help_heading = "Engine", ignore_case = true)]
    #[serde(skip)]
    pub(super) kv_cache_dtype: Option<KvCacheDtype>,
    /// The share of the GPU memory left after loading that the KV cache takes [default: 0.9]
    #[arg(long, value_name = "SHARE", aliases = ["free_gpu_memory_fraction", "kv_cache_free_gpu_memory_fraction", "kv-cache-free-gpu-memory-fraction"], help_heading = "Engine")]
    #[serde(skip)]
    pub(super) free_gpu_memory_fraction: Option<f64>,
    /// Threads for the CPU kernels [default: one for each core that the process may use]
    #[arg(long, value_name = "N", help_heading = "Engine", value_parser = whole_number::<NonZeroU16>)]
    pub(super) threads: Option<NonZeroU16>,
    /// The CPU kernels, such as amx, avx512-bf16, avx2-int16, avx2 or neon [default: the fastest that the processor has]
    #[arg(long, value_name = "NAME", help_heading = "Engine")]
    #[serde(skip)]
    pub(super) cpu_kernels: Option<String>,
    /// The CUDA kernels [default: hopper on compute capability 9.0, and else ampere]
    #[arg(long, value_name = "NAME", value_parser = ["hopper", "ampere"], help_heading = "Engine", ignore_case = true)]
    #[serde(skip)]
    pub(super) cuda_kernels: Option<String>,
    /// Make a token's logits the same whatever else is in its batch, at some cost in speed. On the CPU they always are
    #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Engine")]
    pub(super) deterministic: Option<bool>,
    /// Threads for templating, tokenizing and parsing output; 0 is automatic [default: 0]
    #[arg(long, value_name = "N", alias = "num_postprocess_workers", help_heading = "Engine", value_parser = whole_number::<u16>)]
    pub(super) num_postprocess_workers: Option<u16>,

    #[command(flatten)]
    #[serde(skip)]
    pub(super) upstream: UpstreamFlags,
}

impl ServeFlags {
    /// The same flags, for a model that is to give embeddings unless they say otherwise.
    pub(crate) fn for_embeddings(self) -> Self {
        Self { task: self.task.or(Some(TaskName::Embed)), ..self }
    }

    pub(super) fn lora(&self) -> LoraFlags {
        let Self { enable_lora, max_loras, max_lora_rank, max_cpu_loras, .. } = *self;
        LoraFlags { enable_lora, lora_modules: self.lora_modules.clone(), max_loras, max_lora_rank, max_cpu_loras }
    }

    /// Fills in the flags that were not given from the file's keys. It names every field, so that a new one cannot be
    /// forgotten.
    pub(super) fn or(self, file: Self) -> Self {
        Self {
            model: self.model.or(file.model),
            host: self.host.or(file.host),
            port: self.port.or(file.port),
            allowed_origins: self.allowed_origins.or(file.allowed_origins),
            served_model_name: self.served_model_name.or(file.served_model_name),
            revision: self.revision.or(file.revision),
            tokenizer: self.tokenizer.or(file.tokenizer),
            store: self.store.or(file.store),
            otlp_traces_endpoint: self.otlp_traces_endpoint.or(file.otlp_traces_endpoint),
            triton_stream_deltas: self.triton_stream_deltas.or(file.triton_stream_deltas),
            ssl_certfile: self.ssl_certfile.or(file.ssl_certfile),
            ssl_keyfile: self.ssl_keyfile.or(file.ssl_keyfile),
            ssl_ca_certs: self.ssl_ca_certs.or(file.ssl_ca_certs),
            ssl_cert_reqs: self.ssl_cert_reqs.or(file.ssl_cert_reqs),
            chat_template: self.chat_template.or(file.chat_template),
            tool_parser: self.tool_parser.or(file.tool_parser),
            reasoning_parser: self.reasoning_parser.or(file.reasoning_parser),
            generation_config: self.generation_config.or(file.generation_config),
            backend: self.backend.or(file.backend),
            max_batch_size: self.max_batch_size.or(file.max_batch_size),
            max_num_tokens: self.max_num_tokens.or(file.max_num_tokens),
            step_time_s: self.step_time_s.or(file.step_time_s),
            max_seq_len: self.max_seq_len.or(file.max_seq_len),
            quantization: self.quantization.or(file.quantization),
            deterministic: self.deterministic.or(file.deterministic),
            threads: self.threads.or(file.threads),
            num_postprocess_workers: self.num_postprocess_workers.or(file.num_postprocess_workers),
            task: self.task.or(file.task),
            strict_model_names: self.strict_model_names.or(file.strict_model_names),
            memory_budget_gib: self.memory_budget_gib.or(file.memory_budget_gib),
            max_queue_delay: self.max_queue_delay.or(file.max_queue_delay),
            limit_mm_per_prompt: self.limit_mm_per_prompt.or(file.limit_mm_per_prompt),
            allowed_media_domains: self.allowed_media_domains.or(file.allowed_media_domains),
            mm_processor_kwargs: self.mm_processor_kwargs.or(file.mm_processor_kwargs),
            mm_processor_cache_gb: self.mm_processor_cache_gb.or(file.mm_processor_cache_gb),
            mm_encoder_cache_gb: self.mm_encoder_cache_gb.or(file.mm_encoder_cache_gb),
            enable_lora: self.enable_lora.or(file.enable_lora),
            lora_modules: self.lora_modules.or(file.lora_modules),
            max_loras: self.max_loras.or(file.max_loras),
            max_lora_rank: self.max_lora_rank.or(file.max_lora_rank),
            max_cpu_loras: self.max_cpu_loras.or(file.max_cpu_loras),
            tensor_parallel_size: self.tensor_parallel_size.or(file.tensor_parallel_size),
            moe_expert_parallel_size: self.moe_expert_parallel_size.or(file.moe_expert_parallel_size),
            moe_tensor_parallel_size: self.moe_tensor_parallel_size.or(file.moe_tensor_parallel_size),
            enable_expert_parallel: self.enable_expert_parallel.or(file.enable_expert_parallel),
            // These are not top-level keys of the file.
            more_models: self.more_models,
            admin_key: self.admin_key,
            max_queue_size: self.max_queue_size,
            config: self.config,
            api_key: self.api_key,
            log_level: self.log_level,
            log_format: self.log_format,
            kv_cache_dtype: self.kv_cache_dtype,
            free_gpu_memory_fraction: self.free_gpu_memory_fraction,
            cpu_kernels: self.cpu_kernels,
            cuda_kernels: self.cuda_kernels,
            upstream: self.upstream,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
pub(super) enum KvCacheDtype {
    Auto,
    // Each device has one type of 16-bit float, so these all mean that one.
    #[value(name = "f16", aliases = ["fp16", "float16", "half", "bf16", "bfloat16"])]
    SixteenBits,
    #[value(aliases = ["fp32", "float32"])]
    F32,
    Int16,
    Int8,
    #[value(aliases = ["fp8_e4m3"])]
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
pub(crate) enum WeightType {
    None,
    Int8,
    Int4,
    Fp8,
}

impl From<WeightType> for Quantization {
    fn from(weights: WeightType) -> Self {
        match weights {
            WeightType::None => Self::None,
            WeightType::Int8 => Self::Int8,
            WeightType::Int4 => Self::Int4,
            WeightType::Fp8 => Self::Fp8,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
pub(super) enum TaskName {
    Auto,
    Generate,
    #[value(alias = "embedding")]
    Embed,
    #[value(aliases = ["score", "classify"])]
    Rerank,
}

impl TaskName {
    pub(super) fn task(self) -> Option<Task> {
        match self {
            Self::Auto => None,
            Self::Generate => Some(Task::Generate),
            Self::Embed => Some(Task::Embed),
            Self::Rerank => Some(Task::Rerank),
        }
    }
}

/// How a template model writes tool calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
#[value(rename_all = "snake_case")]
pub(crate) enum ToolParser {
    #[default]
    Auto,
    None,
    #[value(aliases = ["qwen3", "qwen25"])]
    Hermes,
    #[value(alias = "qwen3-coder")]
    Qwen3Coder,
    #[value(aliases = ["llama3_json", "llama3-json"])]
    Llama3,
    Mistral,
    Gemma4,
    #[value(aliases = ["glm4", "glm"])]
    Glm45,
    Glm47,
    #[value(alias = "minimax-m2")]
    MinimaxM2,
    #[value(alias = "phi4-mini-json")]
    Phi4MiniJson,
    #[value(alias = "deepseek-v3")]
    DeepseekV3,
    #[value(alias = "deepseek-v31")]
    DeepseekV31,
    #[value(alias = "kimi-k2")]
    KimiK2,
    Lfm2,
    #[value(alias = "nemotron-json")]
    NemotronJson,
}

/// How a template model writes its reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
pub(crate) enum ReasoningParser {
    #[default]
    Auto,
    None,
    #[value(aliases = ["qwen3", "qwen3_5", "nano-v3", "minimax_m2", "glm45", "glm47"])]
    #[value(aliases = ["deepseek_v3", "kimi_k2", "nemotron_v3"])]
    Think,
    #[value(alias = "deepseek_r1")]
    DeepseekR1,
    Mistral,
    Gemma4,
}

/// Where the sampling settings that a request leaves out come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
pub(crate) enum GenerationConfig {
    #[default]
    Auto,
    #[value(alias = "vllm")]
    Trtllm,
}

named_like_its_flag!(TaskName, KvCacheDtype, WeightType, ToolParser, ReasoningParser, GenerationConfig);

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub(crate) enum LogLevel {
    #[value(alias = "internal_error")]
    Error,
    #[value(alias = "warn")]
    Warning,
    #[default]
    Info,
    #[value(alias = "verbose")]
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl From<LogLevel> for LevelFilter {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Error => Self::ERROR,
            LogLevel::Warning => Self::WARN,
            LogLevel::Info => Self::INFO,
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Trace => Self::TRACE,
        }
    }
}

// Flags from existing launch scripts that change nothing here. No model's code is ever run, prefill is
// always chunked, and nothing is reported to anyone.
#[derive(Clone, Debug, Default, Args)]
pub(super) struct UpstreamFlags {
    #[arg(long, hide = true, alias = "trust_remote_code")]
    trust_remote_code: bool,
    #[arg(long, hide = true, alias = "enable_chunked_prefill")]
    enable_chunked_prefill: bool,
    #[arg(long, hide = true)]
    no_telemetry: bool,
    #[arg(long, hide = true)]
    telemetry: bool,
    /// In vLLM, these turn on what Hilt always does.
    #[arg(long, hide = true, alias = "enable_ssl_refresh")]
    enable_ssl_refresh: bool,
    #[arg(long, hide = true, alias = "enable_tokenizer_info_endpoint")]
    enable_tokenizer_info_endpoint: bool,
    /// With one GPU, there are no ranks to spread attention over.
    #[arg(long, hide = true, alias = "enable_attention_dp")]
    enable_attention_dp: bool,
    /// It describes the machine, and asks for nothing.
    #[arg(long, hide = true, alias = "gpus_per_node", value_parser = whole_number::<u32>)]
    gpus_per_node: Option<u32>,
    /// Upstream, only TensorRT engines read it.
    #[arg(long, hide = true, alias = "fail_fast_on_attention_window_too_large")]
    fail_fast_on_attention_window_too_large: bool,
    /// Upstream, this is for video, and for the type that holds a decoded image. The next two size pools of threads.
    #[arg(long, hide = true, alias = "media_io_kwargs")]
    media_io_kwargs: Option<String>,
    #[arg(long, hide = true, alias = "media_load_workers")]
    media_load_workers: Option<String>,
    #[arg(long, hide = true, alias = "input_processor_workers")]
    input_processor_workers: Option<String>,
    /// Any worker can take either role.
    #[arg(long, hide = true, alias = "server_role", ignore_case = true, value_parser = ["context", "generation"])]
    server_role: Option<String>,
    #[arg(long, hide = true, aliases = ["pipeline_parallel_size", "pp_size", "pp-size"], value_parser = whole_number::<u32>)]
    pipeline_parallel_size: Option<u32>,
    #[arg(long, hide = true, aliases = ["context_parallel_size", "cp_size", "cp-size"], value_parser = whole_number::<u32>)]
    context_parallel_size: Option<u32>,
    #[arg(long, hide = true, aliases = ["moe_cluster_parallel_size", "cluster_size", "cluster-size"], value_parser = whole_number::<u32>)]
    moe_cluster_parallel_size: Option<u32>,
    #[arg(long, hide = true, alias = "max_beam_width", value_parser = whole_number::<u32>)]
    max_beam_width: Option<u32>,
}

impl UpstreamFlags {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let must_be_one = [
            ("pipeline-parallel-size", self.pipeline_parallel_size),
            ("context-parallel-size", self.context_parallel_size),
            ("moe-cluster-parallel-size", self.moe_cluster_parallel_size),
            ("max-beam-width", self.max_beam_width),
        ];
        for (flag, value) in must_be_one {
            ensure!(value.is_none_or(|value| value == 1), "--{flag} is supported only with the value 1");
        }
        Ok(())
    }
}
