//! The settings that TensorRT-LLM's deployment guides and `examples/configs` recommend, on the tiny model.

use serde_json::json;

use crate::support::{COMPLETIONS, completion, llama_with_yaml, with_yaml};

struct Recipe {
    name: &'static str,
    yaml: &'static str,
    flags: &'static str,
    /// `max_batch_size`, `max_num_tokens` and the largest batch in a CUDA graph, as a GPU gets them.
    sizes: [usize; 3],
    memory_fraction: f64,
}

const ONE_GPU: [Recipe; 6] = [
    Recipe {
        name: "Qwen3",
        yaml: "
            enable_attention_dp: true
            kv_cache_free_gpu_memory_fraction: 0.8
            max_batch_size: 161
            max_num_tokens: 1160
            cuda_graph_config: {batch_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 384], enable_padding: true}
            moe_expert_parallel_size: 1
            tensor_parallel_size: 1
            print_iter_log: true",
        flags: "",
        sizes: [161, 1160, 384],
        memory_fraction: 0.8,
    },
    Recipe {
        name: "Qwen3 as a prefill worker",
        yaml: "
            enable_attention_dp: true
            kv_cache_config: {free_gpu_memory_fraction: 0.8}
            max_batch_size: 161
            max_num_tokens: 1160
            trust_remote_code: true",
        flags: "--server_role CONTEXT",
        sizes: [161, 1160, usize::MAX],
        memory_fraction: 0.8,
    },
    Recipe {
        name: "gpt-oss on an H200",
        yaml: "
            backend: pytorch
            env_overrides: {TRTLLM_ENABLE_PDL: 1, NCCL_GRAPH_REGISTER: 0}
            cuda_graph_config: {max_batch_size: 4, enable_padding: true}
            kv_cache_config: {dtype: auto, free_gpu_memory_fraction: 0.85}
            moe_config: {backend: TRITON}
            enable_attention_dp: false
            max_num_tokens: 20000
            max_seq_len: 2068
            num_postprocess_workers: 4
            stream_interval: 20",
        flags: "",
        sizes: [256, 20_000, 4],
        memory_fraction: 0.85,
    },
    Recipe {
        name: "gpt-oss for throughput, with its parallel sizes set to 1",
        yaml: "
            enable_attention_dp: true
            attention_dp_config: {enable_balance: true, batching_wait_iters: 50, timeout_iters: 1}
            cuda_graph_config: {max_batch_size: 720, enable_padding: true}
            moe_config: {backend: CUTLASS}
            kv_cache_free_gpu_memory_fraction: 0.5",
        flags: "--max_batch_size 720 --max_num_tokens 16384 --kv_cache_free_gpu_memory_fraction 0.9 --tp_size 1 --ep_size 1",
        sizes: [720, 16_384, 720],
        memory_fraction: 0.9,
    },
    Recipe {
        name: "Llama 3.3, without its FP8 cache",
        yaml: "
            enable_attention_dp: false
            cuda_graph_config: {max_batch_size: 1024, enable_padding: true}",
        flags: "--max_batch_size 1024 --max_num_tokens 2048 --max_seq_len 2048 --kv_cache_free_gpu_memory_fraction 0.9 \
                --tp_size 1 --ep_size 1 --trust_remote_code",
        sizes: [1024, 2048, 1024],
        memory_fraction: 0.9,
    },
    Recipe {
        name: "other tuning, and defaults that are spelled out",
        yaml: "
            allreduce_strategy: NCCL
            attn_backend: TRTLLM
            batch_wait_timeout_iters: 10
            sampler_type: auto
            nvfp4_gemm_config: {allowed_backends: [marlin]}
            load_format: AUTO
            checkpoint_format: HF
            skip_tokenizer_init: False
            kv_cache_config: {enable_partial_reuse: true, mamba_ssm_cache_dtype: bfloat16, max_gpu_total_bytes: 0}",
        flags: "--gpus_per_node 8 --fail_fast_on_attention_window_too_large --enable_attention_dp --cluster_size 1 \
                --max_beam_width 1 --telemetry --free_gpu_memory_fraction 0.7",
        sizes: [256, 8192, usize::MAX],
        memory_fraction: 0.7,
    },
];

#[tokio::test]
async fn a_recipe_for_one_gpu_starts() {
    for recipe in ONE_GPU {
        let flags: Vec<_> = recipe.flags.split_whitespace().collect();
        let settings = with_yaml(recipe.yaml, &flags).expect(recipe.name);
        let sizes = [settings.gpu_engine.max_batch_size, settings.gpu_engine.max_num_tokens, settings.max_graph_batch];
        assert_eq!(sizes, recipe.sizes, "{}", recipe.name);
        assert_eq!(settings.free_gpu_memory_fraction, Some(recipe.memory_fraction), "{}", recipe.name);

        let server = llama_with_yaml(recipe.yaml, &flags).await;
        server.ok(COMPLETIONS, &completion(json!({"max_tokens": 1}))).await;
    }
}

#[test]
fn what_would_change_results_or_placement_is_refused_by_name() {
    for (yaml, flags, cause) in [
        ("enable_attention_dp: true\npipeline_parallel_size: 2", "", "`pipeline_parallel_size: 2` is not supported"),
        ("", "--cp_size 8", "--context-parallel-size"),
        ("", "--cluster_size 2", "--moe-cluster-parallel-size"),
        ("kv_cache_config:\n  dtype: nvfp4", "", "line 2 (dtype): `nvfp4` is not one of: auto, f16, f32"),
        ("", "--kv_cache_dtype nvfp4", "nvfp4"),
        ("speculative_config: {decoding_type: PARD, max_draft_len: 3}", "", "is PARD; supported: NGram"),
        ("kv_cache_config: {max_attention_window: [128]}", "", "kv_cache_config.max_attention_window"),
        ("model_kwargs: {num_hidden_layers: 2}", "", "`model_kwargs` is not supported"),
        ("sparse_attention_config: {algorithm: rocket}", "", "`sparse_attention_config` is not supported"),
        ("load_format: dummy", "", "load_format"),
        ("", "--custom_tokenizer x", "--custom_tokenizer"),
        ("env_overrides:\n  CUDA_VISIBLE_DEVICES: 1", "", "line 2: env_overrides cannot set CUDA_VISIBLE_DEVICES"),
        ("env_overrides: {HF_TOKEN: hunter2}", "", "env_overrides cannot set HF_TOKEN"),
        ("port: 1\nkv_cache_free_gpu_memory_fraction: 90", "", "line 2: free_gpu_memory_fraction must be between"),
    ] {
        let error = with_yaml(yaml, &flags.split_whitespace().collect::<Vec<_>>()).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{yaml} {flags}: {error}");
    }
}

#[test]
fn env_overrides_set_the_variables_that_hilt_shares_with_trtllm_serve() {
    let yaml = "env_overrides: {DISABLE_HARMONY_ADAPTER: 1, HF_HUB_OFFLINE: true, TRTLLM_KVCACHE_TIME_OUTPUT_PATH: kv}";
    let environment = with_yaml(yaml, &[]).unwrap().environment;
    assert!(environment.disable_harmony && environment.hub_offline && !environment.allow_unused_template_kwargs);
    assert_eq!(environment.kv_cache_time_output_path, Some("kv".into()));
}
