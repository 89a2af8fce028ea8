//! Which keys the YAML file may have: Hilt's own, and those of trtllm-serve that Hilt accepts without reading.

use serde_json::{Map, Value};

use super::SettingError;
use super::spelling::as_digits;

/// How a config key is handled.
#[derive(Clone, Copy)]
enum Handling {
    /// Hilt reads the key, or the key asks for what Hilt always does.
    Accepted,
    /// The key holds other keys, which are checked in turn.
    Section,
    /// A trtllm-serve tuning option that has no effect in Hilt. It logs a warning.
    Ignored,
    /// The key would change results or device placement, so it is rejected unless it has this value.
    Only(&'static str),
}

/// The sections whose types refuse unknown keys themselves.
const SELF_CHECKING_SECTIONS: [&str; 1] = ["prometheus_metrics_config."];

/// The keys of trtllm-serve that have no field in Hilt.
const UNREAD_KEYS: &[(Handling, &[&str])] = &[
    (
        Handling::Accepted,
        &["cache_transceiver_config.backend", "enable_chunked_prefill", "guided_decoding_backend", "trust_remote_code"],
    ),
    (
        Handling::Ignored,
        &[
            "allreduce_strategy",
            "attention_backend",
            "attention_dp_config",
            "attn_backend",
            "batch_wait_max_tokens_ratio",
            "batch_wait_timeout_iters",
            "batch_wait_timeout_ms",
            "cache_transceiver_config.kv_transfer_sender_future_timeout_ms",
            "cache_transceiver_config.transceiver_runtime",
            "cuda_graph_config.enable_padding",
            "disable_flashinfer_sampling",
            "dtype",
            "enable_attention_dp",
            "enable_autotuner",
            "enable_energy_metrics",
            "enable_iter_req_stats",
            "enable_layerwise_nvtx_marker",
            "enable_lm_head_tp_in_adp",
            "enable_min_latency",
            "enable_tqdm",
            "fail_fast_on_attention_window_too_large",
            "garbage_collection_gen0_threshold",
            "gpus_per_node",
            "kv_cache_config.attention_dp_events_gather_period_ms",
            "kv_cache_config.copy_on_partial_reuse",
            "kv_cache_config.cross_kv_cache_fraction",
            "kv_cache_config.disk_cache_path",
            "kv_cache_config.disk_cache_size",
            "kv_cache_config.enable_partial_reuse",
            "kv_cache_config.event_buffer_max_size",
            "kv_cache_config.iteration_stats_interval",
            "kv_cache_config.mamba_ssm_cache_dtype",
            "kv_cache_config.mamba_ssm_philox_rounds",
            "kv_cache_config.mamba_ssm_stochastic_rounding",
            "kv_cache_config.secondary_offload_min_priority",
            "kv_cache_config.use_kv_cache_manager_v2",
            "kv_cache_config.use_uvm",
            "lora_config.trtllm_modules_to_hf_modules",
            "max_input_len",
            "max_stats_len",
            "moe_config",
            "num_serve_frontends",
            "nvfp4_gemm_config",
            "orchestrator_type",
            "peft_cache_config",
            "perf_metrics_max_requests",
            "print_iter_log",
            "request_stats_max_iterations",
            "sampler_force_async_worker",
            "sampler_type",
            "scheduler_config.context_chunking_policy",
            "scheduler_config.dynamic_batch_config",
            "speculative_config.acceptance_rate_threshold",
            "speculative_config.acceptance_rate_window_size",
            "speculative_config.allow_advanced_sampling",
            "speculative_config.begin_thinking_phase_token",
            "speculative_config.draft_len_schedule",
            "speculative_config.dynamic_tree_max_topK",
            "speculative_config.eagle3_one_model",
            "speculative_config.end_thinking_phase_token",
            "speculative_config.global_pool_size",
            "speculative_config.is_keep_all",
            "speculative_config.max_concurrency",
            "speculative_config.max_non_leaves_per_layer",
            "speculative_config.mtp_eagle_one_model",
            "speculative_config.num_eagle_layers",
            "speculative_config.relaxed_delta",
            "speculative_config.relaxed_topk",
            "stream_interval",
            "torch_compile_config",
            "use_cute_dsl_blockscaling_bmm",
            "use_cute_dsl_blockscaling_mm",
        ],
    ),
    (
        Handling::Only("1"),
        &["pipeline_parallel_size", "context_parallel_size", "moe_cluster_parallel_size", "max_beam_width"],
    ),
    (Handling::Only("0"), &["kv_cache_config.max_gpu_total_bytes", "kv_cache_config.sink_token_length"]),
    (Handling::Only("auto"), &["load_format", "tokenizer_mode"]),
    (Handling::Only("llama3"), &["speculative_config.eagle3_model_arch"]),
    (Handling::Only("true"), &["lora_config.swap_gate_up_proj_lora_b_weight", "speculative_config.greedy_sampling"]),
    (Handling::Only("HF"), &["checkpoint_format", "lora_config.lora_ckpt_source"]),
    (
        Handling::Only("false"),
        &[
            "force_dynamic_quantization",
            "gather_generation_logits",
            "mm_encoder_only",
            "skip_tokenizer_init",
            "speculative_config.use_dynamic_tree",
            "speculative_config.use_mtp_vanilla",
            "speculative_config.use_relaxed_acceptance_for_thinking",
        ],
    ),
    (
        Handling::Only("null"),
        &[
            "cp_config",
            "custom_tokenizer",
            "decoding_config",
            "kv_cache_config.max_attention_window",
            "kv_connector_config",
            "model_kwargs",
            "postprocess_tokenizer_dir",
            "pp_partition",
            "sleep_config",
            "sparse_attention_config",
            "speculative_config.eagle_choices",
            "speculative_config.posterior_threshold",
            "tokenizer_revision",
        ],
    ),
];

/// Every key that the file may have, as a dotted path, and what becomes of it.
pub(super) struct KnownKeys(Vec<(String, Handling)>);

impl KnownKeys {
    /// `fields` are the dotted paths of the keys that Hilt reads.
    pub(super) fn new(mut fields: Vec<String>) -> Self {
        fields.retain(|field| !SELF_CHECKING_SECTIONS.iter().any(|section| field.starts_with(section)));
        let mut keys = Vec::new();
        for field in &fields {
            let prefix = format!("{field}.");
            let is_section = fields.iter().any(|other| other.starts_with(&prefix));
            keys.push((field.clone(), if is_section { Handling::Section } else { Handling::Accepted }));
        }
        for &(handling, names) in UNREAD_KEYS {
            keys.extend(names.iter().map(|&name| (name.to_owned(), handling)));
        }
        Self(keys)
    }

    /// Rejects unknown and unsupported keys, and returns the keys that have no effect.
    pub(super) fn check(&self, tree: &Map<String, Value>) -> Result<Vec<String>, SettingError> {
        let mut ignored = Vec::new();
        self.check_section("", tree, &mut ignored)?;
        Ok(ignored)
    }

    fn check_section(
        &self,
        prefix: &str,
        tree: &Map<String, Value>,
        ignored: &mut Vec<String>,
    ) -> Result<(), SettingError> {
        for (name, value) in tree {
            let key = format!("{prefix}{name}");
            // In YAML, `a.b` is one name, and not the key `b` of the section `a`.
            let known = self.0.iter().find(|(known, _)| *known == key && !name.contains('.'));
            let Some(&(_, handling)) = known else { return Err(self.unknown(&key, name)) };
            if value.is_null() || value.as_object().is_some_and(Map::is_empty) {
                continue;
            }
            match (handling, value) {
                (Handling::Section, Value::Object(section)) => {
                    self.check_section(&format!("{key}."), section, ignored)?
                }
                (Handling::Accepted | Handling::Section, _) => {}
                (Handling::Ignored, _) => ignored.push(key),
                (Handling::Only(allowed), _) if spells(value, allowed) => {}
                (Handling::Only(allowed), _) => return Err(unsupported(&key, value, allowed)),
            }
        }
        Ok(())
    }

    /// The error for an unknown key, whose last part is `name`. It suggests the nearest known key.
    fn unknown(&self, key: &str, name: &str) -> SettingError {
        if ["api_key", "admin_key", "log_level", "log_format"].contains(&key) {
            let flag = key.replace('_', "-");
            return SettingError::new(
                key,
                format!("unknown key `{key}`; it cannot be in the file, so give it as --{flag}"),
            );
        }
        let distance = |known: &str| {
            // Comparing the last parts too finds a key that is only indented wrongly.
            let known_name = known.rsplit('.').next().unwrap_or(known);
            strsim::levenshtein(key, known).min(1 + strsim::levenshtein(name, known_name))
        };
        let nearest = self.0.iter().map(|(known, _)| known.as_str()).min_by_key(|known| distance(known));
        let nearest = nearest.unwrap_or_default().replace('.', "`, then indented `");
        // Without a space after the colon, YAML reads the value as part of the key. The value may be a secret, so cut
        // it off.
        let shown = key.split([':', '=']).next().unwrap_or_default().escape_debug();
        SettingError::new(key, format!("unknown key `{shown}`; the nearest known key is `{nearest}`"))
    }
}

fn unsupported(key: &str, value: &Value, allowed: &str) -> SettingError {
    let cause = match value {
        // A section may hold a password, so it is not shown.
        Value::Object(_) => format!("`{key}` is not supported; remove it"),
        _ => format!("`{key}: {value}` is not supported; remove it or set it to {allowed}"),
    };
    SettingError::new(key, cause)
}

/// Whether `value` is an accepted spelling of `allowed`.
fn spells(value: &Value, allowed: &str) -> bool {
    let text = value.to_string().trim_matches('"').to_ascii_lowercase();
    let text = as_digits(&text).unwrap_or(text);
    match allowed {
        "false" => ["false", "no", "off", "0"].contains(&text.as_str()),
        "null" => text == "none",
        _ => text.eq_ignore_ascii_case(allowed),
    }
}
