//! Flags and the YAML file.

mod recipes;

use hilt_executor::kernels::Dtype;
use hilt_serve::config::Otlp;
use hilt_testkit::settings;

use crate::support::with_yaml;

#[test]
fn a_flag_beats_the_file_and_the_file_beats_the_default() {
    let yaml = "\
max_batch_size: 8
max_num_tokens: 512
num_postprocess_workers: 3
cuda_graph_config: {enable_padding: true}
tensor_parallel_size: 1
kv_cache_config:
  enable_block_reuse: false
  max_tokens: 4096
  dtype: f32
  free_gpu_memory_fraction: 0.9
";
    for yaml in [yaml.into(), format!("\u{feff}{}", yaml.replace('\n', "\r\n"))] {
        let settings = with_yaml(&yaml, &["--max_batch_size", "64"]).unwrap();
        let engine = settings.engine;
        assert_eq!((engine.max_batch_size, engine.max_num_tokens, settings.postprocess_workers.get()), (64, 512, 3));
        assert_eq!((engine.enable_block_reuse, engine.kv_max_tokens, engine.kv_dtype), (false, Some(4096), Dtype::F32));
        assert_eq!(settings.host, "127.0.0.1");
    }
}

#[test]
fn a_file_that_says_nothing_changes_nothing() {
    for yaml in [
        "",
        "# nothing yet\n",
        "---\n",
        "kv_cache_config:\nmax_batch_size: null\n",
        "lora_config: {}\nspeculative_config: {}\nenable_lora: 'No'",
    ] {
        assert_eq!(with_yaml(yaml, &[]).unwrap().engine, settings(&[]).unwrap().engine, "{yaml:?}");
    }
}

#[test]
fn values_are_read_however_people_spell_them() {
    for (yes, eight) in [("True", "\"8\""), ("yes", "'8'"), ("\"true\"", "8 # eight"), ("'On'", "\t8\t")] {
        let yaml = format!(
            "# Réglages\nserved_model_name: '007'\nmax_batch_size: {eight}\nreturn_perf_metrics: {yes}\nlimits_config:\n\
             kv_cache_config: {{free_gpu_memory_fraction: \"0.5\", enable_block_reuse: No}}\nenable_lora: no\n"
        );
        let settings = with_yaml(&yaml, &[]).unwrap();
        assert_eq!((settings.engine.max_batch_size, settings.free_gpu_memory_fraction), (8, Some(0.5)), "{yaml}");
        assert!(settings.telemetry.return_perf_metrics && !settings.engine.enable_block_reuse, "{yaml}");
        assert_eq!(settings.served_model_name.as_deref(), Some("007"));
    }
}

#[test]
fn a_whole_number_may_be_written_as_a_float() {
    for thousand in ["1e3", "1000.0", "1E+3", "1.0e3", "1_000", "+1000", "1000."] {
        for written in [thousand.to_owned(), format!("\"{thousand}\"")] {
            let yaml = format!(
                "# Réglages\nmax_num_tokens: {written} # 1e3\nserved_model_name: 1e3\ntensor_parallel_size: 1.0\n\
                 kv_cache_config: {{max_tokens: {written}, enable_block_reuse: 0}}\nmax_seq_len: None\n\
                 cuda_graph_config:\n  batch_sizes: [1.0, {written}]"
            );
            let settings = with_yaml(&yaml, &["--max-batch-size", thousand, "--tp_size", "1.0"]).unwrap();
            let engine = settings.engine;
            assert_eq!([engine.max_num_tokens, engine.max_batch_size, settings.max_graph_batch], [1000; 3], "{yaml}");
            assert_eq!(
                (engine.kv_max_tokens, engine.enable_block_reuse, engine.max_seq_len),
                (Some(1000), false, None)
            );
            assert_eq!(settings.served_model_name.as_deref(), Some("1e3"));
        }
    }
    for not_whole in ["1.5", "1e-3", "1e30", "1,000", "1 000", "8k", "inf"] {
        assert!(with_yaml(&format!("max_seq_len: {not_whole}"), &[]).unwrap_err().contains("line 1"), "{not_whole}");
        assert!(settings(&["--max-seq-len", not_whole]).unwrap_err().to_string().contains("a whole number"));
    }
}

#[test]
fn a_word_may_be_in_any_case() {
    let debug = |settings| format!("{settings:?}");
    for (key, plain, others) in [
        ("quantization", "int8", ["INT8", "Int8"]),
        ("backend", "cpu", ["CPU", "Cpu"]),
        ("tool_parser", "qwen3_coder", ["Qwen3_Coder", "qwen3-coder"]),
        ("reasoning_parser", "think", ["qwen3", "kimi_k2"]),
        ("reasoning_parser", "deepseek-r1", ["DeepSeek-R1", "DEEPSEEK_R1"]),
        ("generation_config", "trtllm", ["TRTLLM", "vLLM"]),
    ] {
        let flag = format!("--{key}");
        let expected = debug(settings(&[&flag, plain]).unwrap());
        assert_ne!(expected, debug(settings(&[]).unwrap()));
        for other in others {
            assert_eq!(debug(settings(&[&flag, other]).unwrap()), expected, "{other}");
            assert_eq!(debug(with_yaml(&format!("{key}: {other}"), &[]).unwrap()), expected, "{other}");
        }
    }
    let kernels = settings(&["--cpu-kernels", "AVX512_VNNI", "--cuda-kernels", "Hopper"]).unwrap();
    assert_eq!((kernels.cpu_kernels.unwrap(), kernels.cuda_kernels.unwrap()), ("avx512-vnni".into(), "hopper".into()));
    let scheduler =
        "scheduler_config: {waiting_queue_policy: PRIORITY, capacity_scheduler_policy: guaranteed_no_evict}";
    let policy = hilt_executor::QueuePolicy::Priority { max_wait: None, displaces: false };
    assert_eq!(with_yaml(scheduler, &[]).unwrap().engine.queue_policy, policy);
}

#[test]
fn the_step_time_bounds_steps_while_a_stream_waits() {
    let seconds = |settings: hilt_serve::config::Settings| {
        [settings.engine.streaming_step_time, settings.engine.step_time, settings.gpu_engine.streaming_step_time]
            .map(|time| time.map(|time| time.as_secs_f64()))
    };
    assert_eq!(seconds(settings(&[]).unwrap()), [Some(0.25), Some(1.0), None]);
    assert_eq!(seconds(with_yaml("step_time_s: 3", &[]).unwrap()), [Some(3.0); 3]);
    assert_eq!(
        seconds(with_yaml("step_time_s: 3", &["--step-time-s", "0.5"]).unwrap()),
        [Some(0.5), Some(1.0), Some(0.5)]
    );
    for bad in ["0", "-1", ".nan", "1e30", "soon"] {
        assert!(with_yaml(&format!("step_time_s: {bad}"), &[]).unwrap_err().contains("step_time_s"), "{bad}");
    }
}

#[test]
fn a_kv_type_may_have_pytorchs_name() {
    let sixteen_bits = [Dtype::F16, Dtype::Bf16];
    for (name, expected) in
        [("float16", sixteen_bits), ("BF16", sixteen_bits), ("Auto", sixteen_bits), ("FP32", [Dtype::F32; 2])]
    {
        let from_file = with_yaml(&format!("kv_cache_config: {{dtype: {name}}}"), &[]).unwrap();
        for settings in [from_file, settings(&["--kv-cache-dtype", name]).unwrap()] {
            assert_eq!([settings.engine.kv_dtype, settings.gpu_engine.kv_dtype], expected, "{name}");
        }
    }
}

#[test]
fn a_file_has_one_document_however_many_markers_it_has() {
    for yaml in ["model: a/b\n---", "---\nmodel: a/b\n---\n# end\n", "---\n---\nmodel: a/b\n...\n"] {
        assert_eq!(with_yaml(yaml, &[]).unwrap().model.as_deref(), Some("a/b"), "{yaml:?}");
    }
    assert!(with_yaml("threads: 1\n---\nthreads: 2", &[]).unwrap_err().contains("several documents"));
}

#[test]
fn a_file_that_is_not_utf8_gets_a_message_that_says_so() {
    let utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>();
    for (bytes, cause) in [
        (utf16("\u{feff}port: 1", u16::to_le_bytes), "is in UTF-16; save it as UTF-8"),
        (utf16("\u{feff}port: 1", u16::to_be_bytes), "is in UTF-16"),
        (utf16("port: 1", u16::to_le_bytes), "is in UTF-16"),
        (b"port: 1\n# R\xe9glages".into(), "line 2 is not valid UTF-8"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let error = settings(&["--config", file.path().to_str().unwrap()]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_fault_is_known_by_its_line_and_no_password_is_shown() {
    for (yaml, cause) in [
        ("kv_cache_config:\n\tmax_tokens: 64", "line 3 (max_tokens): it is indented with a tab"),
        ("kv_cache_config:\n\u{a0}\u{a0}max_tokens: 64", "line 3 (max_tokens): it has a no-break space"),
        ("port:\u{a0}80", "line 2 (port): it has a no-break space"),
        ("```", "line 2: this is a Markdown fence"),
        ("# prot: 1\nprot: 1", "line 3 (prot): unknown key"),
        ("max_batch_size: 1\nkv_cache_config:\n  max_batch_size: 1", "line 4 (max_batch_size): unknown key"),
        ("port: \"eighty\"", "line 2 (port): expected a whole number"),
        ("port: \"1.5\"", "line 2 (port): expected a whole number"),
        ("limits_config:\n  max_body: 1", "line 3 (max_body): unknown key `limits_config.max_body`"),
        ("store: postgres://me:hunter2@db/other", "line 2 (store): this key is there twice"),
        ("internal_request_auth_key:hunter2\nport: 1", "line 2"),
        ("internal_request_auth_key: [hunter2", "line 2"),
        ("quantization: int8\n  internal_request_auth_key:hunter2", "is not one of: none, int8, int4"),
        ("max_n: 3", "`limits_config`, then indented `max_n`"),
        ("health_config: 5", "line 2 (health_config): expected keys"),
        ("serve_drain_delay_s: soon", "expected a number"),
        ("return_perf_metrics: maybe", "expected true or false"),
        ("health_config:\n  exit_grace_s: 0", "line 3: health_config.exit_grace_s must be above 0"),
        ("limits_config:\n  max_n: 1\n  max_json_depth: 200", "line 4: limits_config.max_json_depth must be at most"),
        ("serve_drain_delay_s: .nan", "line 2"),
        ("serve_drain_delay_s: 1e18", "line 2: serve_drain_delay_s must be under a century"),
        ("kv_cache_config:\n  free_gpu_memory_fraction: 90", "line 3: free_gpu_memory_fraction must be between"),
        ("allowed_origins:\n  - app.example", "line 2: the allowed origin `app.example`"),
        ("otlp_traces_endpoint: ftp://collector", "line 2: the OTLP endpoint"),
        ("speculative_config:\n  decoding_type: PARD", "line 3 (decoding_type): speculative_config.decoding_type is"),
        ("cache_transceiver_config: {}\ninternal_request_auth_key: hunter2", "line 3: internal_request_auth_key must"),
        ("prometheus_metrics_config:\n  request_queue_time_buckets: [2, 1]", "line 3"),
    ] {
        let error = with_yaml(&format!("store: postgres://me:hunter2@db/hilt\n{yaml}"), &[]).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{yaml}: {error}");
    }
}

#[test]
fn a_bad_flag_is_not_blamed_on_the_line_that_it_beats() {
    let error = with_yaml("store: sqlite://a.db", &["--store", "mysql://db"]).unwrap_err();
    assert!(error.starts_with("--store must be"), "{error}");
}

#[test]
fn a_bad_file_is_refused_with_the_key_and_the_cause() {
    for (yaml, cause) in [
        ("max_batchsize: 4", "unknown key `max_batchsize`; the nearest known key is `max_batch_size`"),
        ("enable_block_reuse: true", "`kv_cache_config`, then indented `enable_block_reuse`"),
        ("pipeline_parallel_size: 2", "`pipeline_parallel_size: 2` is not supported"),
        ("max_batch_size: 0", "max_batch_size"),
        ("max_batch_size: many", "max_batch_size"),
        ("kv_cache_config: {dtype: nvfp4}", "nvfp4"),
        ("port: 1\nport: 2", "port"),
        ("serve_graceful_shutdown_timeout_s: -1", "serve_graceful_shutdown_timeout_s"),
        ("speculative_config: {decoding_type: Medusa, medusa_choices: x}", "is Medusa; supported: NGram"),
        ("speculative_config: {decoding_type: NGram}", "needs max_draft_len"),
        ("speculative_config: {decoding_type: NGram, max_draft_len: 0}", "max_draft_len"),
        ("speculative_config: {decoding_type: NGram, max_draft: 4}", "then indented `max_draft_len`"),
        ("health_config: {stall_timeout_s: 0}", "health_config.stall_timeout_s must be above 0"),
        ("health_config: {exit_grace_s: 1e30}", "health_config.exit_grace_s"),
        ("prometheus_metrics_config: {e2e_request_latency_buckets: [2, 1]}", "a list that rises"),
        ("prometheus_metrics_config: {e2e_buckets: [1]}", "e2e_request_latency_buckets"),
        ("otlp_traces_endpoint: ftp://collector", "not an http or https URL"),
        ("cuda_graph_config: {batch_size: [1]}", "then indented `batch_sizes`"),
        ("cuda_graph_config: {max_batch_size: -1}", "max_batch_size"),
        ("- a list", "line 1"),
    ] {
        let error = with_yaml(yaml, &[]).unwrap_err();
        assert!(error.contains(cause), "{yaml}: {error}");
    }
}

#[test]
fn flags_of_existing_launch_scripts_are_accepted_unless_they_ask_for_more() {
    let script = "org/model --backend pytorch --tp_size 1 --pp_size 1 --trust_remote_code --log_level INFO \
                  --kv_cache_free_gpu_memory_fraction 0.9 --max_seq_len 99 --hf_revision v2";
    let accepted = settings(&script.split_whitespace().collect::<Vec<_>>()).unwrap();
    assert_eq!((accepted.engine.max_seq_len, accepted.revision.as_deref()), (Some(99), Some("v2")));
    assert!(settings(&["--pp_size", "2"]).unwrap_err().to_string().contains("--pipeline-parallel-size"));
}

#[test]
fn the_queue_policy() {
    use hilt_executor::QueuePolicy::{Fcfs, Priority};
    let policy = |keys: &str| {
        with_yaml(&format!("scheduler_config: {{{keys}}}"), &[]).map(|settings| settings.engine.queue_policy)
    };
    assert_eq!(policy("capacity_scheduler_policy: MAX_UTILIZATION"), Ok(Fcfs));
    assert_eq!(policy("waiting_queue_policy: priority"), Ok(Priority { max_wait: None, displaces: true }));
    assert_eq!(
        policy(
            "waiting_queue_policy: priority, waiting_queue_max_wait_s: 2, capacity_scheduler_policy: GUARANTEED_NO_EVICT"
        ),
        Ok(Priority { max_wait: Some(std::time::Duration::from_secs(2)), displaces: false })
    );
    for (keys, cause) in [
        ("waiting_queue_max_wait_s: 2", "needs `waiting_queue_policy: priority`"),
        ("waiting_queue_policy: priority, waiting_queue_max_wait_s: -1", "waiting_queue_max_wait_s"),
        ("waiting_queue_policy: lifo", "lifo"),
    ] {
        assert!(policy(keys).unwrap_err().contains(cause), "{keys}");
    }
}

#[test]
fn graphs_and_overlap_are_on_for_a_gpu_unless_they_are_turned_off() {
    for (yaml, largest, overlap) in [
        ("max_batch_size: 4", usize::MAX, true),
        ("cuda_graph_config: {max_batch_size: 0}\ndisable_overlap_scheduler: false", usize::MAX, true),
        ("cuda_graph_config: {max_batch_size: 8, enable_padding: true}\ndisable_overlap_scheduler: true", 8, false),
        ("cuda_graph_config:\n  batch_sizes: [1, 64, 2]", 64, true),
        ("cuda_graph_config: null", 0, true),
    ] {
        let settings = with_yaml(yaml, &[]).unwrap();
        assert_eq!(
            (settings.max_graph_batch, settings.gpu_engine.overlap, settings.engine.overlap),
            (largest, overlap, false)
        );
    }
}

#[test]
fn an_otlp_endpoint_without_a_scheme_is_secure() {
    for (given, url) in [("http://a:1", "http://a:1"), ("a:1", "https://a:1"), ("grpc://a:1", "https://a:1")] {
        let otlp = settings(&["--otlp_traces_endpoint", given]).unwrap().telemetry.otlp;
        assert_eq!(otlp, Some(Otlp::Grpc(url.into())));
    }
}

#[test]
fn trtllm_serves_files_for_production_and_for_speculation() {
    let production = "\
max_batch_size: 64
enable_chunked_prefill: true
guided_decoding_backend: xgrammar
kv_cache_config: {free_gpu_memory_fraction: 0.85, enable_block_reuse: true, tokens_per_block: 32}
scheduler_config: {capacity_scheduler_policy: GUARANTEED_NO_EVICT, waiting_queue_policy: priority}
return_perf_metrics: true
enable_iter_perf_stats: true
perf_metrics_output_dir: ./perf
";
    let settings = with_yaml(production, &[]).unwrap();
    assert!(settings.telemetry.return_perf_metrics && settings.engine.max_iterations == 1000);
    assert_eq!(settings.telemetry.perf_metrics_output_dir, Some("./perf".into()));

    let speculation = "\
disable_overlap_scheduler: true
cuda_graph_config: {max_batch_size: 8, enable_padding: true}
speculative_config: {decoding_type: NGram, max_draft_len: 4, max_matching_ngram_size: 3, is_public_pool: false}
";
    let ngram = hilt_executor::NGram { max_draft_len: 4, max_matching_ngram_size: 3, is_use_oldest: true };
    assert_eq!(with_yaml(speculation, &[]).unwrap().gpu_engine.speculation, Some(ngram));
}
