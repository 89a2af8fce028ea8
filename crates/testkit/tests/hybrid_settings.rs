//! The settings of the families with recurrent layers or latent attention, in `config.json` and in GGUF.

use hilt_executor::gguf::Gguf;
use hilt_executor::model::ModelConfig;
use hilt_testkit::tiny_model;
use serde_json::json;
use tempfile::TempDir;

use crate::gguf::writer::{GgufFile, Tensor};
use crate::model_configs::{bare, shape};
use crate::quantized_faults::changed_gguf;
use crate::support::with;

/// The figures are those of `AutoConfig.for_model` in `transformers` 5.27. Latent attention has one KV head, as wide as its cache.
#[test]
fn absent_keys_take_the_defaults_of_their_config_class() {
    for (model_type, expected) in [
        ("qwen3_5", [32, 0, 4096, 16, 4, 256, 0, 0, 12_288, 248_320, 32_768]),
        ("qwen3_5_moe", [40, 0, 2048, 16, 2, 256, 256, 8, 512, 248_320, 32_768]),
        ("qwen3_next", [48, 0, 2048, 16, 2, 256, 512, 10, 512, 151_936, 32_768]),
        ("nemotron_h", [4, 0, 4096, 32, 8, 128, 8, 2, 7688, 131_072, 4096]),
        ("lfm2", [32, 0, 2560, 32, 8, 80, 0, 0, 8192, 65_536, 128_000]),
        ("lfm2_moe", [32, 0, 2048, 32, 8, 64, 32, 4, 1792, 65_536, 128_000]),
        ("deepseek_v3", [61, 0, 7168, 128, 1, 576, 256, 8, 2048, 129_280, 4096]),
        ("glm4_moe_lite", [47, 0, 2048, 20, 1, 576, 64, 4, 1536, 154_880, 202_752]),
    ] {
        assert_eq!(shape(&bare(model_type, json!({})).unwrap()), expected, "{model_type}");
    }
}

#[test]
fn a_bad_key_is_refused_by_name() {
    for (model_type, key, value) in [
        ("qwen3_5_text", "attn_output_gate", json!(false)),
        ("qwen3_5_text", "full_attention_interval", json!(0)),
        ("qwen3_5_text", "hidden_act", json!("gelu_pytorch_tanh")),
        ("qwen3_5_text", "layer_types", json!(["full_attention"])),
        ("qwen3_5_text", "layer_types", json!(["linear_attention", "sliding_attention"])),
        ("qwen3_5_text", "linear_conv_kernel_dim", json!(9)),
        ("qwen3_5_text", "linear_key_head_dim", json!(257)),
        ("qwen3_5_text", "linear_num_key_heads", json!(5)),
        ("qwen3_5_text", "linear_value_head_dim", json!(0)),
        ("qwen3_5_text", "output_gate_type", json!("sigmoid")),
        ("qwen3_5_text", "partial_rotary_factor", json!(0)),
        ("qwen3_5", "rope_scaling", json!({"rope_type": "yarn", "factor": 4})),
        ("qwen3_5_moe_text", "norm_topk_prob", json!(false)),
        ("qwen3_5_moe_text", "num_experts_per_tok", json!(257)),
        ("qwen3_5_moe_text", "shared_expert_intermediate_size", json!(0)),
        ("qwen3_next", "decoder_sparse_step", json!(0)),
        ("qwen3_next", "sliding_window", json!(128)),
        ("nemotron_h", "conv_kernel", json!(9)),
        ("nemotron_h", "hybrid_override_pattern", json!("M*X")),
        ("nemotron_h", "layers_block_type", json!(["attention", "conv"])),
        ("nemotron_h", "mamba_hidden_act", json!("gelu")),
        ("nemotron_h", "mlp_hidden_act", json!("silu")),
        ("nemotron_h", "moe_latent_size", json!(0)),
        ("nemotron_h", "n_groups", json!(3)),
        ("nemotron_h", "ssm_state_size", json!(512)),
        ("nemotron_h", "time_step_limit", json!([1, 0])),
        ("granitemoehybrid", "attention_multiplier", json!(0)),
        ("granitemoehybrid", "logits_scaling", json!(0)),
        ("granitemoehybrid", "mamba_d_state", json!(512)),
        ("granitemoehybrid", "mamba_n_heads", json!(7)),
        ("granitemoehybrid", "normalization_function", json!("layernorm")),
        ("granitemoehybrid", "num_experts_per_tok", json!(0)),
        ("granitemoehybrid", "position_embedding_type", json!("alibi")),
        ("granitemoehybrid", "residual_multiplier", json!(-1)),
        ("lfm2", "block_ffn_dim_multiplier", json!(0)),
        ("lfm2", "block_multiple_of", json!(0)),
        ("lfm2", "block_use_swiglu", json!(false)),
        ("lfm2", "conv_L_cache", json!(9)),
        ("lfm2_moe", "num_experts_per_tok", json!(33)),
        ("lfm2_moe", "routed_scaling_factor", json!("NaN")),
        ("deepseek_v3", "kv_lora_rank", json!(513)),
        ("deepseek_v3", "moe_layer_freq", json!(2)),
        ("deepseek_v3", "n_group", json!(7)),
        ("deepseek_v3", "q_lora_rank", json!(0)),
        ("deepseek_v3", "qk_rope_head_dim", json!(0)),
        ("deepseek_v3", "qk_rope_head_dim", json!(33)),
        ("deepseek_v3", "qk_rope_head_dim", json!(128)),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("kimi_k2", "topk_method", json!("group_limited_greedy")),
        ("kimi_k25", "kv_lora_rank", json!(512)),
        ("glm4_moe_lite", "mlp_layer_types", json!(["dense"])),
    ] {
        // By default Granite has no layer with attention.
        let layers = json!({"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]});
        let usual = if model_type == "granitemoehybrid" { layers } else { json!({}) };
        let error = bare(model_type, with(usual, json!({key: value}))).expect_err(key);
        assert!(error.contains(key), "{model_type}, {key}: {error}");
    }
}

#[test]
fn a_model_without_attention_is_refused() {
    for (model_type, keys) in [
        ("qwen3_5_text", json!({"num_hidden_layers": 3})),
        ("nemotron_h", json!({"hybrid_override_pattern": "M-"})),
        ("granitemoehybrid", json!({})),
        ("lfm2", json!({"full_attn_idxs": []})),
    ] {
        let error = bare(model_type, keys).unwrap_err();
        assert!(error.contains("none of its layers has attention"), "{model_type}: {error}");
    }
}

/// Starts a copy of a GGUF file in which a key of 32 bits has another value.
fn with_key(family: &str, key: &str, value: u32) -> Result<(), String> {
    // In the file a key comes after its length, and before the type of its value.
    let marker = format!("\0{key}");
    changed_gguf(&format!("gguf_{family}"), &marker, |rest| rest[4..8].copy_from_slice(&value.to_le_bytes()))
}

#[test]
fn a_gguf_setting_that_hilt_cannot_follow_is_refused_with_the_cause() {
    for (family, key, value, cause) in [
        ("qwen3_5", "qwen35.block_count", 1 << 30, "qwen35.block_count is 1073741824, but the file has only"),
        ("qwen3_5", "qwen35.nextn_predict_layers", 9, "qwen35.nextn_predict_layers (9) is above"),
        ("qwen3_5", "qwen35.ssm.conv_kernel", 9, "linear_conv_kernel_dim (9) is above the limit of 8"),
        ("qwen3_5", "qwen35.ssm.conv_kernel", 3, "`blk.0.ssm_conv1d.weight` has the shape"),
        ("qwen3_5", "qwen35.ssm.inner_size", 65, "ssm.inner_size (65) is not a multiple of"),
        ("nemotron_h", "nemotron_h_moe.ssm.state_size", 512, "ssm_state_size (512) is above the limit of 256"),
        ("granite", "granite.rope.dimension_count", 8, "granite.rope.dimension_count is 8"),
        ("granitemoehybrid", "granitehybrid.ssm.inner_size", 96, "ssm.inner_size (96) is not a multiple of"),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1, "expert_gating_func is 1"),
        ("deepseek_v3", "deepseek2.expert_gating_func", 1, "expert_gating_func is 1"),
        ("deepseek_v3", "deepseek2.attention.kv_lora_rank", 1024, "kv_lora_rank (1024) is above the limit of 512"),
        ("deepseek_v3", "deepseek2.attention.key_length_mla", 16, "qk_nope_head_dim"),
    ] {
        let error = with_key(family, key, value).expect_err(cause);
        assert!(error.contains(".gguf: ") && error.contains(cause), "{error}");
    }
    let error = changed_gguf("gguf_qwen3_5", "qwen35.ssm.conv_kerne", |rest| rest[0] = b'x').unwrap_err();
    assert!(error.contains("qwen35.ssm.conv_kernel is missing"), "{error}");
    // An array's items come after two types and its length.
    let error = changed_gguf("gguf_lfm2", "lfm2.attention.head_count_kv", |rest| rest[16] = 2).unwrap_err();
    assert!(error.contains("num_key_value_heads is 2 in one layer and 1 in another"), "{error}");
}

#[test]
fn no_size_in_a_gguf_file_causes_a_panic() {
    for family in ["qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2_moe", "deepseek_v3"] {
        let metadata = Gguf::open(&tiny_model(&format!("quantized/gguf_{family}/model.gguf"))).unwrap().metadata;
        let architecture = metadata.string("general.architecture").unwrap().unwrap();
        let is_size = |key: &&str| key.starts_with(architecture) && metadata.integer(key).is_ok();
        for key in metadata.keys().filter(is_size) {
            for value in [0, 1, u32::MAX] {
                // Some of these values are harmless.
                let _ = with_key(family, key, value);
            }
        }
    }
}

fn read(file: &GgufFile) -> Result<ModelConfig, String> {
    let folder = TempDir::new().unwrap();
    ModelConfig::read(&file.write(folder.path(), "model.gguf")).map_err(|error| error.to_string())
}

/// A header with the keys that every architecture has, and these. Each of its blocks has these tensors.
fn header(architecture: &str, blocks: u32, keys: &[(&str, u32)], tensors: &[&str]) -> GgufFile {
    let mut file = GgufFile::default()
        .with("general.architecture", architecture)
        .with(&format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-6_f32)
        .with_tensor(Tensor::ones("token_embd.weight", &[8, 64]));
    let usual = [
        ("block_count", blocks),
        ("context_length", 4096),
        ("embedding_length", 64),
        ("feed_forward_length", 96),
        ("attention.head_count", 4),
    ];
    for &(key, value) in usual.iter().chain(keys) {
        file = file.with(&format!("{architecture}.{key}"), value);
    }
    for block in 0..blocks {
        file.tensors.extend(tensors.iter().map(|name| Tensor::ones(&format!("blk.{block}.{name}"), &[8])));
    }
    file
}

/// A header as the first converters wrote it for DeepSeek, with no key for its gating or its groups.
fn early_deepseek(experts: u32, tensors: &[&str]) -> GgufFile {
    let keys = [
        ("attention.key_length", 192),
        ("attention.value_length", 128),
        ("attention.kv_lora_rank", 512),
        ("rope.dimension_count", 64),
        ("expert_count", experts),
        ("expert_shared_count", 1),
    ];
    header("deepseek2", 61, &keys, tensors)
}

#[test]
fn deepseek_v2s_softmax_is_refused() {
    let error = read(&early_deepseek(160, &["ffn_gate_inp.weight"])).unwrap_err();
    assert!(error.contains("expert_gating_func is missing, which means softmax"), "{error}");
}

#[test]
fn only_deepseek_v3_has_groups_if_a_file_states_none() {
    for (experts, groups, top_groups) in [(256, 8_u32, 4_u32), (384, 1, 1)] {
        let early = early_deepseek(experts, &["ffn_gate_inp.weight", "exp_probs_b.bias"]);
        let stated = early.clone().with("deepseek2.expert_group_count", groups);
        assert_eq!(read(&early).unwrap(), read(&stated.with("deepseek2.expert_group_used_count", top_groups)).unwrap());
    }
}

#[test]
fn granite_3_is_granite_4_with_a_rope_and_no_shared_mlp() {
    let granite = json!({
        "vocab_size": 8, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 4096,
        "num_attention_heads": 4, "num_hidden_layers": 1, "layer_types": ["attention"], "tie_word_embeddings": true,
    });
    let expected = |keys| shape(&bare("granitemoehybrid", with(granite.clone(), keys)).unwrap());
    let dense = header("granite", 1, &[], &[]);
    let sparse = header("granitemoe", 1, &[("expert_count", 4), ("expert_used_count", 2)], &[]);
    assert_eq!(
        shape(&read(&dense).unwrap()),
        expected(json!({"num_local_experts": 0, "shared_intermediate_size": 96}))
    );
    assert_eq!(shape(&read(&sparse).unwrap()), expected(json!({"num_local_experts": 4})));
    assert_eq!(read(&dense).unwrap(), read(&dense.clone().with("granite.rope.scaling.finetuned", true)).unwrap());
    assert_eq!(
        read(&sparse).unwrap(),
        read(&sparse.clone().with("granitemoe.expert_shared_feed_forward_length", 0_u32)).unwrap()
    );
}

#[test]
fn weights_that_need_rotated_inputs_are_refused() {
    let error = read(&header("qwen3", 1, &[], &[]).with("prism.hadamard.version", 1_u32)).unwrap_err();
    assert!(error.contains("prism.hadamard.version says that the layers' inputs are rotated"), "{error}");
}
