//! Which keys the YAML file may have: Hilt's own, and those of trtllm-serve that it can pass over.

use serde_json::{Map, Value};

use super::Fault;
use super::spelling::as_digits;

/// What becomes of a key.
#[derive(Clone, Copy)]
enum Handling {
    /// It is a field above, or it asks for what Hilt always does.
    Honoured,
    /// Its own keys are listed.
    Section,
    /// Upstream tuning that means nothing here: a warning.
    Ignored,
    /// It would change results or placement, so it is refused unless it has this value.
    Only(&'static str),
}

const KEYS: &[(Handling, &[&str])] = &[
    (
        Handling::Section,
        &[
            "kv_cache_config",
            "scheduler_config",
            "speculative_config",
            "cuda_graph_config",
            "cache_transceiver_config",
            "health_config",
            "limits_config",
            "store_config",
        ],
    ),
    (
        Handling::Honoured,
        &[
            "model",
            "env_overrides",
            "host",
            "port",
            "allowed_origins",
            "limits_config.max_body_mib",
            "limits_config.max_batch_body_mib",
            "limits_config.max_buffered_mib",
            "limits_config.max_json_depth",
            "limits_config.max_json_values",
            "limits_config.max_n",
            "limits_config.max_choices",
            "limits_config.max_stop_strings",
            "limits_config.max_stop_string_bytes",
            "limits_config.max_tools",
            "limits_config.max_schema_kib",
            "limits_config.max_template_steps",
            "limits_config.max_prompt_mib",
            "limits_config.max_counted_tokens",
            "limits_config.max_scores",
            "limits_config.max_history_mib",
            "limits_config.max_queue_length",
            "limits_config.max_connections",
            "limits_config.header_timeout_s",
            "limits_config.body_timeout_s",
            "limits_config.send_timeout_s",
            "served_model_name",
            "tokenizer",
            "revision",
            "chat_template",
            "tool_parser",
            "reasoning_parser",
            "generation_config",
            "backend",
            "quantization",
            "threads",
            "max_batch_size",
            "max_num_tokens",
            "max_seq_len",
            "num_postprocess_workers",
            "serve_graceful_shutdown_timeout_s",
            "serve_drain_delay_s",
            "cache_transceiver_config.backend",
            "cache_transceiver_config.kv_transfer_timeout_ms",
            "cache_transceiver_config.max_tokens_in_buffer",
            "cache_transceiver_config.advertise_address",
            "internal_request_auth_key",
            "kv_cache_config.enable_block_reuse",
            "kv_cache_config.max_tokens",
            "kv_cache_config.tokens_per_block",
            "kv_cache_config.dtype",
            "kv_cache_config.free_gpu_memory_fraction",
            "kv_cache_free_gpu_memory_fraction",
            "scheduler_config.capacity_scheduler_policy",
            "scheduler_config.waiting_queue_max_wait_s",
            "scheduler_config.waiting_queue_policy",
            "speculative_config.decoding_type",
            "speculative_config.max_draft_len",
            "speculative_config.max_matching_ngram_size",
            "speculative_config.is_use_oldest",
            "speculative_config.is_public_pool",
            "cuda_graph_config.max_batch_size",
            "cuda_graph_config.batch_sizes",
            "disable_overlap_scheduler",
            "store",
            "store_config.max_age_s",
            "store_config.max_size_mib",
            "store_config.lease_s",
            "store_config.batch_expiry_s",
            "health_config.stall_timeout_s",
            "health_config.probe_timeout_s",
            "health_config.exit_grace_s",
            "enable_iter_perf_stats",
            "iter_stats_max_iterations",
            "otlp_traces_endpoint",
            "per_request_spec_decode_stats",
            "perf_metrics_output_dir",
            "prometheus_metrics_config",
            "return_perf_metrics",
            "enable_chunked_prefill",
            "guided_decoding_backend",
            "trust_remote_code",
        ],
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
            "kv_cache_config.host_cache_size",
            "kv_cache_config.iteration_stats_interval",
            "kv_cache_config.mamba_ssm_cache_dtype",
            "kv_cache_config.mamba_ssm_philox_rounds",
            "kv_cache_config.mamba_ssm_stochastic_rounding",
            "kv_cache_config.mamba_state_cache_interval",
            "kv_cache_config.secondary_offload_min_priority",
            "kv_cache_config.use_kv_cache_manager_v2",
            "kv_cache_config.use_uvm",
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
            "speculative_config.is_keep_all",
            "stream_interval",
            "torch_compile_config",
            "use_cute_dsl_blockscaling_bmm",
            "use_cute_dsl_blockscaling_mm",
        ],
    ),
    (
        Handling::Only("1"),
        &[
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "context_parallel_size",
            "moe_expert_parallel_size",
            "moe_tensor_parallel_size",
            "moe_cluster_parallel_size",
            "max_beam_width",
        ],
    ),
    (Handling::Only("0"), &["kv_cache_config.max_gpu_total_bytes", "kv_cache_config.sink_token_length"]),
    (Handling::Only("auto"), &["load_format", "tokenizer_mode"]),
    (Handling::Only("HF"), &["checkpoint_format"]),
    (
        Handling::Only("false"),
        &[
            "enable_lora",
            "force_dynamic_quantization",
            "gather_generation_logits",
            "mm_encoder_only",
            "skip_tokenizer_init",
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
            "lora_config",
            "model_kwargs",
            "postprocess_tokenizer_dir",
            "pp_partition",
            "sleep_config",
            "sparse_attention_config",
            "tokenizer_revision",
        ],
    ),
];

/// Gives the keys that have no effect.
pub(super) fn judge(tree: &Map<String, Value>) -> Result<Vec<String>, Fault> {
    let mut ignored = Vec::new();
    judge_section("", tree, &mut ignored).map(|()| ignored)
}

fn judge_section(prefix: &str, tree: &Map<String, Value>, ignored: &mut Vec<String>) -> Result<(), Fault> {
    let known = || KEYS.iter().flat_map(|&(handling, names)| names.iter().map(move |&name| (handling, name)));
    for (name, value) in tree {
        let key = format!("{prefix}{name}");
        let cause = match (known().find(|known| known.1 == key && !name.contains('.')), value) {
            (None, _) => {
                // By last part too, which finds a key that is indented wrongly.
                let leaf = |key: &'static str| key.rsplit('.').next().unwrap_or(key);
                let distance = |known| strsim::levenshtein(&key, known).min(1 + strsim::levenshtein(name, leaf(known)));
                let nearest = known().map(|known| known.1).min_by_key(|&known| distance(known)).unwrap_or_default();
                // With no space after its colon, a key runs on into its value, which may be a secret.
                let shown = key.split([':', '=']).next().unwrap_or_default().escape_debug();
                format!(
                    "unknown key `{shown}`; the nearest known key is `{}`",
                    nearest.replace('.', "`, then indented `")
                )
            }
            (_, Value::Null) => continue,
            (_, Value::Object(section)) if section.is_empty() => continue,
            (Some((Handling::Section, _)), Value::Object(section)) => {
                judge_section(&format!("{key}."), section, ignored)?;
                continue;
            }
            (Some((Handling::Honoured | Handling::Section, _)), _) => continue,
            (Some((Handling::Ignored, _)), _) => {
                ignored.push(key);
                continue;
            }
            (Some((Handling::Only(allowed), _)), _) if spells(value, allowed) => {
                continue;
            }
            // A section may hold a password, so it is not shown.
            (Some((Handling::Only(_), _)), Value::Object(_)) => format!("`{key}` is not supported; remove it"),
            (Some((Handling::Only(allowed), _)), _) => {
                format!("`{key}: {value}` is not supported; remove it or set it to {allowed}")
            }
        };
        return Err(Fault::new(&key, cause));
    }
    Ok(())
}

fn spells(value: &Value, allowed: &str) -> bool {
    let text = value.to_string().trim_matches('"').to_ascii_lowercase();
    let text = as_digits(&text).unwrap_or(text);
    match allowed {
        "false" => ["false", "no", "off", "0"].contains(&text.as_str()),
        "null" => text == "none",
        _ => text.eq_ignore_ascii_case(allowed),
    }
}
