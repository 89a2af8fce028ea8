//! What `config.json` comes to, for each architecture.

use std::io::Write;
use std::path::Path;

use hilt_executor::kernels::Heads;
use hilt_executor::model::{ModelConfig, Preset};
use hilt_executor::{Engine, EngineConfig, Executor, Limits, Request};
use hilt_testkit::conformance::Outcome;
use serde_json::{Value, json};

use crate::outside_device::cpu;
use crate::support::{Folder, with};

fn config(model: &str, keys: Value) -> Result<ModelConfig, String> {
    let folder = Folder::of(model);
    folder.set("config.json", keys);
    ModelConfig::read(folder.path()).map_err(|error| error.to_string())
}

/// A config with only these keys.
pub(crate) fn bare(model_type: &str, keys: Value) -> Result<ModelConfig, String> {
    let folder = tempfile::tempdir().unwrap();
    let config = with(json!({"model_type": model_type}), keys);
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    ModelConfig::read(folder.path()).map_err(|error| error.to_string())
}

#[test]
fn windows_and_experts_go_layer_by_layer() {
    let windows =
        |model, keys| config(model, keys).unwrap().layers.iter().map(|layer| layer.window).collect::<Vec<_>>();
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [None; 4]);
    assert_eq!(windows("qwen2", json!({"use_sliding_window": true, "max_window_layers": 1})), [None, Some(18)]);
    assert_eq!(windows("gpt_oss", json!({"layer_types": null})), [Some(20), None, Some(20)]);

    let smollm3 = json!({"model_type": "smollm3", "use_sliding_window": true, "no_rope_layers": [1, 0, 0, 1]});
    assert_eq!(windows("mistral", smollm3), [None, Some(20), Some(20), None]);

    assert_eq!(windows("mistral", json!({"model_type": "smollm3", "sliding_window": 0})), [None; 4]);

    let unread_types =
        json!({"use_sliding_window": true, "sliding_window": 9, "layer_types": ["attention", "attention"]});
    assert_eq!(windows("qwen3_moe", unread_types), [Some(9); 2]);

    let dense = config("qwen3_moe", json!({"num_experts": 0})).unwrap();
    assert!(dense.experts.is_none() && dense.layers.iter().all(|layer| !layer.has_experts));
    let keys = json!({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]});
    let mixed: Vec<_> = config("qwen3_moe", keys).unwrap().layers.iter().map(|layer| layer.has_experts).collect();
    assert_eq!(mixed, [false, true, false, false, false, true]);
}

#[test]
fn yarn_stretches_the_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192});
    assert_eq!(config("qwen3", json!({"rope_scaling": yarn})).unwrap().context, 32_768);
}

/// Each pair comes to the same rope in `transformers`, except where a comment says otherwise.
#[test]
fn rope_keys_that_are_left_out_or_misplaced_mean_what_they_do_to_transformers() {
    let yarn =
        |extra: Value| with(json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}), extra);
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4});
    let whole_context = json!({"original_max_position_embeddings": 8192});
    let gpt_oss = json!({"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false});
    for (model, keys, plain) in [
        ("qwen3", json!({"rope_scaling": {"type": "yarn", "factor": 4}}), yarn(whole_context.clone())),
        ("qwen3", json!({"rope_scaling": llama3}), with(llama3.clone(), whole_context.clone())),
        (
            "qwen3",
            json!({"rope_scaling": yarn(whole_context), "original_max_position_embeddings": 2048}),
            yarn(json!({})),
        ),
        ("qwen3", json!({"rope_scaling": yarn(json!({"factor": null}))}), yarn(json!({}))),
        ("qwen3", json!({"rope_scaling": yarn(json!({"beta_fast": 0, "beta_slow": null}))}), yarn(json!({}))),
        ("qwen3", json!({"rope_scaling": yarn(json!({"truncate": null}))}), yarn(json!({"truncate": false}))),
        ("qwen3", json!({"rope_scaling": {}, "rope_parameters": yarn(json!({}))}), yarn(json!({}))),
        ("qwen3", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), json!(null)),
        ("gpt_oss", json!({"rope_scaling": null}), gpt_oss.clone()),
        ("gpt_oss", json!({"rope_scaling": null, "rope_parameters": null}), gpt_oss),
        // `transformers` would drop the saved theta for its default.
        (
            "qwen3",
            json!({"rope_theta": null, "rope_parameters": {"rope_theta": 5e5}, "rope_scaling": yarn(json!({}))}),
            yarn(json!({"rope_theta": 5e5})),
        ),
    ] {
        let rope = |keys| config(model, with(json!({"rope_parameters": null}), keys)).unwrap();
        assert_eq!(rope(keys.clone()), rope(json!({"rope_scaling": plain})), "{keys}");
    }
}

/// Layers, of which windowed; hidden; query heads, KV heads, head size; experts, active, width; vocabulary; context.
pub(crate) fn shape(config: &ModelConfig) -> [usize; 11] {
    let ModelConfig { hidden, heads, experts, intermediate, vocab, context, .. } = *config;
    let (count, active, width) = experts.map_or((0, 0, intermediate), |e| (e.count, e.routing.top_k, e.intermediate));
    let windowed = config.layers.iter().filter(|layer| layer.window.is_some()).count();
    [config.layers.len(), windowed, hidden, heads.query, heads.kv, heads.dim, count, active, width, vocab, context]
}

/// The figures are those of `AutoConfig.for_model` in `transformers` 5.27.
#[test]
fn absent_keys_take_the_defaults_of_their_config_class() {
    for (model_type, expected) in [
        ("llama", [32, 0, 4096, 32, 32, 128, 0, 0, 11_008, 32_000, 2048]),
        ("mistral", [32, 32, 4096, 32, 8, 128, 0, 0, 14_336, 32_000, 131_072]),
        ("qwen2", [32, 0, 4096, 32, 32, 128, 0, 0, 22_016, 151_936, 32_768]),
        ("qwen3", [32, 0, 4096, 32, 32, 128, 0, 0, 22_016, 151_936, 32_768]),
        ("qwen3_moe", [24, 0, 2048, 32, 4, 64, 128, 8, 768, 151_936, 32_768]),
        ("smollm3", [36, 0, 2048, 16, 4, 128, 0, 0, 11_008, 128_256, 32_768]),
        ("mixtral", [32, 0, 4096, 32, 8, 128, 8, 2, 14_336, 32_000, 131_072]),
        ("mistral3", [40, 0, 5120, 32, 8, 128, 0, 0, 32_768, 131_072, 131_072]),
        ("ministral3", [34, 0, 4096, 32, 8, 128, 0, 0, 14_336, 131_072, 262_144]),
        ("phi3", [32, 0, 3072, 32, 32, 96, 0, 0, 8192, 32_064, 4096]),
        ("gemma3_text", [26, 22, 2304, 8, 4, 256, 0, 0, 9216, 262_208, 131_072]),
        ("gemma3", [26, 22, 2304, 8, 4, 256, 0, 0, 9216, 262_208, 131_072]),
        ("gemma4_text", [30, 25, 2304, 8, 4, 256, 0, 0, 9216, 262_144, 131_072]),
        ("gemma4", [30, 25, 2304, 8, 4, 256, 0, 0, 9216, 262_144, 131_072]),
        ("gemma4_unified", [30, 25, 2304, 8, 4, 256, 0, 0, 9216, 262_144, 262_144]),
        ("minimax_m2", [62, 0, 3072, 48, 8, 128, 256, 8, 1536, 200_064, 196_608]),
        ("gpt_oss", [36, 18, 2880, 64, 8, 64, 128, 4, 2880, 201_088, 131_072]),
    ] {
        assert_eq!(shape(&bare(model_type, json!({})).unwrap()), expected, "{model_type}");
    }
    // This family's default sizes give heads of 42, which have no even half to rotate.
    let glm = bare("glm4_moe", json!({"head_dim": 128})).unwrap();
    assert_eq!(shape(&glm), [46, 0, 4096, 96, 8, 128, 128, 8, 1408, 151_552, 131_072]);
}

#[test]
fn two_spellings_of_a_setting_give_one_model() {
    let local = json!({"rope_theta": 500});
    let linear = json!({"rope_type": "linear", "factor": 8});
    let global_heads = json!({"head_dim": 64, "num_key_value_heads": 2});
    let factors = json!({"short_factor": vec![1.5; 48], "long_factor": vec![4; 48]});
    let longrope = |name: &str| json!({"rope_scaling": with(factors.clone(), json!({"type": name}))});
    for (model_type, old, new) in [
        (
            "gemma3_text",
            json!({"rope_theta": 2e6, "rope_local_base_freq": 500, "rope_scaling": linear}),
            json!({"rope_parameters": {"sliding_attention": local, "full_attention": with(linear.clone(), json!({"rope_theta": 2e6}))}}),
        ),
        (
            "gemma3_text",
            json!({"num_hidden_layers": 2, "sliding_window_pattern": 2}),
            json!({"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
        ),
        (
            "gemma4_text",
            json!({"num_hidden_layers": 12, "attention_k_eq_v": true, "global_head_dim": 64, "num_global_key_value_heads": 2}),
            json!({"num_hidden_layers": 12, "attention_k_eq_v": true, "per_layer_config": {"05": global_heads, "11": global_heads}}),
        ),
        // The last layer is a full one whatever the config says, and global KV heads need `attention_k_eq_v`.
        (
            "gemma4_text",
            json!({"num_hidden_layers": 2, "layer_types": ["sliding_attention", "sliding_attention"], "num_global_key_value_heads": 1}),
            json!({"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
        ),
        ("minimax_m2", json!({"rotary_dim": 64}), json!({"rope_parameters": {"partial_rotary_factor": 0.5}})),
        ("phi3", longrope("su"), longrope("longrope")),
        ("phi3", longrope("yarn"), longrope("longrope")),
    ] {
        assert_eq!(bare(model_type, old.clone()).unwrap(), bare(model_type, new).unwrap(), "{old}");
        assert_ne!(bare(model_type, old).unwrap(), bare(model_type, json!({})).unwrap());
    }
}

#[test]
fn a_key_that_would_change_the_arithmetic_is_refused_by_name() {
    for (model_type, key, value) in [
        ("gemma3_text", "attn_logit_softcapping", json!(50.0)),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "query_pre_attn_scalar", json!(0)),
        ("gemma3_text", "hidden_activation", json!("gelu")),
        ("gemma3_text", "final_logit_softcapping", json!(-1)),
        ("gemma3_text", "partial_rotary_factor", json!(0.5)),
        ("gemma3_text", "rope_parameters", json!({"rope_type": "linear", "factor": 8})),
        ("gemma3", "text_config", json!({"final_logit_softcapping": 30})),
        ("gemma4_text", "use_bidirectional_attention", json!("all")),
        ("gemma4_text", "query_pre_attn_scalar", json!(256)),
        ("gemma4_text", "rope_scaling", json!({"rope_type": "linear", "factor": 8})),
        ("gemma4_text", "rope_parameters", json!({"full_attention": {}})),
        ("gemma4_text", "per_layer_config", json!({"5": {"sliding_window": 8}})),
        ("gemma4_text", "per_layer_config", json!({"last": {}})),
        ("gemma4_text", "num_kv_shared_layers", json!(26)),
        ("gemma4_text", "num_kv_shared_layers", json!(99)),
        ("gemma4_text", "vocab_size_per_layer_input", json!(100)),
        ("glm4_moe", "scoring_func", json!("softmax")),
        ("glm4_moe", "topk_method", json!("greedy")),
        ("glm4_moe", "sliding_window", json!(128)),
        ("glm4_moe", "n_group", json!(3)),
        ("glm4_moe", "n_group", json!(128)),
        ("glm4_moe", "topk_group", json!(2)),
        ("glm4_moe", "routed_scaling_factor", json!("NaN")),
        ("glm4_moe", "partial_rotary_factor", json!(1.5)),
        ("minimax_m2", "qk_norm_type", json!("per_head")),
        ("minimax_m2", "use_qk_norm", json!(false)),
        ("minimax_m2", "use_routing_bias", json!(false)),
        ("minimax_m2", "shared_intermediate_size", json!(512)),
        ("minimax_m2", "attn_type_list", json!([1, 0])),
        ("minimax_m2", "rotary_dim", json!(63)),
        ("ministral3", "attention_bias", json!(true)),
        ("mixtral", "logits_scaling", json!(8)),
        ("mixtral", "norm_topk_prob", json!(false)),
        ("gemma3_text", "attention_k_eq_v", json!(true)),
        ("gemma3", "rope_scaling", json!({"rope_type": "linear", "factor": 8})),
        ("gemma4", "final_logit_softcapping", json!(30)),
        ("mistral3", "text_config", json!({"attention_bias": true})),
        ("mistral3", "text_config", json!({"rope_parameters": {"llama_4_scaling_beta": 0.1}})),
        ("phi3", "lm_head_bias", json!(true)),
    ] {
        let error = bare(model_type, with(json!({"head_dim": 128}), json!({key: value}))).unwrap_err();
        assert!(error.contains(key), "{model_type}: {error}");
    }
    let factors = json!({"type": "longrope", "short_factor": vec![1; 48], "long_factor": vec![2; 48]});
    for (model_type, parameters, name) in [
        ("phi3", with(factors.clone(), json!({"long_mscale": 1.2})), "long_mscale"),
        ("phi3", with(factors.clone(), json!({"long_factor": [2]})), "long_factor"),
        ("phi3", with(factors, json!({"short_factor": vec![0; 48]})), "short_factor"),
        ("mixtral", json!({"llama_4_scaling_beta": 0.1}), "llama_4_scaling_beta"),
        ("ministral3", json!({"llama_4_scaling_beta": 0.1}), "original_max_position_embeddings"),
    ] {
        let error = bare(model_type, json!({"rope_parameters": parameters})).unwrap_err();
        assert!(error.contains(name), "{model_type}: {error}");
    }
}

#[test]
fn a_wrapper_may_have_copies_of_its_decoders_keys() {
    let keys = json!({"sliding_window": 8, "rope_theta": 1e5});
    let copied = bare("gemma3", with(keys.clone(), json!({"text_config": keys}))).unwrap();
    assert_eq!(copied.layers[0].window, Some(8));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (model, keys, cause) in [
        (
            "qwen3",
            json!({"rope_scaling": {"rope_type": "xdrope"}}),
            "`xdrope` is not supported; supported: default, linear, llama3, yarn",
        ),
        (
            "qwen3_moe",
            json!({"quantization_config": {"quant_method": "mxfp4"}}),
            "`mxfp4` is not supported; supported: none",
        ),
        ("qwen3_moe", json!({"num_experts_per_tok": 7}), "above the number of experts"),
        ("qwen3_moe", json!({"moe_intermediate_size": 0}), "moe_intermediate_size"),
        ("qwen3", json!({"is_causal": false}), "bidirectional attention"),
        ("qwen3", json!({"per_layer_config": {"0": {"sliding_window": 4}}}), "per_layer_config"),
        ("qwen3", json!({"rms_norm_eps": "NaN"}), "rms_norm_eps"),
        ("llama3", json!({"rope_theta": "Infinity"}), "rope_theta"),
        ("qwen3", json!({"hidden_size": 64.5}), "hidden_size"),
        ("qwen3", json!({"hidden_act": "gelu"}), "`gelu` is not supported"),
        ("gpt_oss", json!({"layer_types": ["linear_attention"]}), "layer_types[0]: unknown variant `linear_attention`"),
        ("gpt_oss", json!({"layer_types": []}), "one entry for each"),
        ("gpt_oss", json!({"hidden_size": 48}), "multiples of 32"),
        ("gpt_oss", json!({"swiglu_limit": -1}), "swiglu_limit"),
        ("mistral", json!({"model_type": "smollm3", "no_rope_layers": [1]}), "no_rope_layers must have an entry"),
        ("mistral", json!({"model_type": "smollm3", "no_rope_layer_interval": 0}), "no_rope_layer_interval"),
        ("mistral", json!({"sliding_window": 0}), "sliding_window"),
        ("mistral", json!({"model_type": "mixtral", "num_experts": 1}), "above the number of experts (1)"),
        ("mistral", json!({"model_type": "mistral3", "text_config": {"hidden_size": 0}}), "in text_config, "),
        ("mistral", json!({"model_type": "mistral3", "text_config": {"model_type": "mamba"}}), "`mamba` is not"),
        ("mistral", json!({"num_hidden_layers": 4_000_000_000_u32}), "num_hidden_layers"),
    ] {
        let error = config(model, keys).unwrap_err();
        assert!(error.contains("config.json: ") && error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs HILT_PUBLIC_DATA"]
fn the_real_configs_have_the_published_shapes() {
    for (name, expected) in [
        ("Llama-3.2-1B", [16, 0, 2048, 32, 8, 64, 0, 0, 8192, 128_256, 131_072]),
        ("SmolLM2-135M-Instruct", [30, 0, 576, 9, 3, 64, 0, 0, 1536, 49_152, 8192]),
        ("Qwen2.5-7B-Instruct", [28, 0, 3584, 28, 4, 128, 0, 0, 18_944, 152_064, 32_768]),
        ("Qwen3-0.6B", [28, 0, 1024, 16, 8, 128, 0, 0, 3072, 151_936, 40_960]),
        ("Qwen3-30B-A3B", [48, 0, 2048, 32, 4, 128, 128, 8, 768, 151_936, 40_960]),
        ("gpt-oss-20b", [24, 12, 2880, 64, 8, 64, 32, 4, 2880, 201_088, 131_072]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let file = Path::new(&std::env::var_os("HILT_PUBLIC_DATA").unwrap()).join(format!("model-configs/{name}.json"));
        std::os::unix::fs::symlink(file, folder.path().join("config.json")).unwrap();
        assert_eq!(shape(&ModelConfig::read(folder.path()).unwrap()), expected, "{name}");
    }
}

/// The figures are those of `AutoConfig` in `transformers` 5.27, for the first layer.
#[test]
#[ignore = "needs HILT_PUBLIC_DATA"]
fn the_real_configs_of_the_later_families_load() {
    let configs = Path::new(&std::env::var_os("HILT_PUBLIC_DATA").unwrap()).join("model-configs/later-families");
    if !configs.is_dir() {
        // The test harness would hide what `eprintln!` writes.
        return writeln!(std::io::stderr(), "skipped: {} is not there", configs.display()).unwrap();
    }
    for (name, expected) in [
        ("MiniMax-M2.5", [62, 0, 3072, 48, 8, 128, 256, 8, 1536, 200_064, 196_608]),
        ("MiniMax-M2.7", [62, 0, 3072, 48, 8, 128, 256, 8, 1536, 200_064, 204_800]),
        ("gemma-3-1b-it", [26, 22, 1152, 4, 1, 256, 0, 0, 6912, 262_144, 32_768]),
        ("gemma-3-27b-it", [62, 52, 5376, 32, 16, 128, 0, 0, 21_504, 262_208, 131_072]),
        ("gemma-3-4b-it", [34, 29, 2560, 8, 4, 256, 0, 0, 10_240, 262_208, 131_072]),
        ("gemma-4-12B", [48, 40, 3840, 16, 8, 256, 0, 0, 15_360, 262_144, 262_144]),
        ("gemma-4-26B-A4B", [30, 25, 2816, 16, 8, 256, 128, 8, 704, 262_144, 262_144]),
        ("gemma-4-E4B-it", [42, 35, 2560, 8, 2, 256, 0, 0, 10_240, 262_144, 131_072]),
        ("Phi-3-mini-4k-instruct", [32, 32, 3072, 32, 32, 96, 0, 0, 8192, 32_064, 4096]),
        ("Phi-3.5-mini-instruct", [32, 32, 3072, 32, 32, 96, 0, 0, 8192, 32_064, 131_072]),
        ("phi-4", [40, 0, 5120, 40, 10, 128, 0, 0, 17_920, 100_352, 16_384]),
        ("Devstral-2-123B-Instruct", [88, 0, 12_288, 96, 8, 128, 0, 0, 28_672, 131_072, 262_144]),
        ("Devstral-Small-2-24B-Instruct", [40, 0, 5120, 32, 8, 128, 0, 0, 32_768, 131_072, 393_216]),
        ("Ministral-3-3B-Instruct-2512", [26, 0, 3072, 32, 8, 128, 0, 0, 9216, 131_072, 262_144]),
        ("Mistral-Small-3.1-24B", [40, 0, 5120, 32, 8, 128, 0, 0, 32_768, 131_072, 131_072]),
        ("Mixtral-8x22B-v0.1", [56, 0, 6144, 48, 8, 128, 8, 2, 16_384, 32_000, 65_536]),
        ("Mixtral-8x7B-v0.1", [32, 0, 4096, 32, 8, 128, 8, 2, 14_336, 32_000, 32_768]),
        ("Phi-4-mini-instruct-4bit", [32, 32, 3072, 24, 8, 128, 0, 0, 8192, 200_064, 131_072]),
        ("GLM-4.7-NVFP4", [92, 0, 5120, 96, 8, 128, 160, 8, 1536, 151_552, 202_752]),
        ("Gemma-4-26B-A4B-NVFP4", [30, 25, 2816, 16, 8, 256, 128, 8, 704, 262_144, 262_144]),
        ("Gemma-4-31B-IT-NVFP4", [60, 50, 5376, 32, 16, 256, 0, 0, 21_504, 262_144, 262_144]),
        ("GLM-4.5-Air", [46, 0, 4096, 96, 8, 128, 128, 8, 1408, 151_552, 131_072]),
    ] {
        let mut keys: Value =
            serde_json::from_slice(&std::fs::read(configs.join(format!("{name}.json"))).unwrap()).unwrap();
        // This copy of Phi-4-mini's config is from a conversion to MLX, whose quantization Hilt does not read.
        if name.ends_with("-4bit") {
            keys["quantization_config"].take();
        }
        let model_type = keys["model_type"].as_str().unwrap().to_owned();
        let config = bare(&model_type, keys).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(shape(&config), expected, "{name}");
    }
}

#[tokio::test]
async fn changes_to_the_public_fields_reach_an_engine_with_random_weights() {
    let mut model = Preset::GptOss20b.scaled_down(2, 64);
    model.layers.extend_from_within(..1);
    model.layers[0].window = None;
    model.layers[1].has_experts = false;
    model.layers[2].window = None;
    model.heads = Heads { query: 3, kv: 3, dim: 96 };
    model.vocab = 77;
    model.context = 99;
    let engine = Engine::with_random_weights(cpu(), &model, &EngineConfig::default()).unwrap();
    assert_eq!(engine.limits(), Limits { max_seq_len: 99, vocab_size: 77 });
    // Three layers, each with keys and values for 32 tokens in f16.
    assert_eq!(engine.kv_format().unwrap().block_bytes, 3 * 2 * 32 * (3 * 96) * 2);
    assert_eq!(Outcome::of(&engine, Request::new([1, 2, 3])).await.unwrap().tokens.len(), 96);

    let mut truncated = Preset::Llama8b.config();
    truncated.layers.truncate(2);
    assert_eq!(truncated, Preset::Llama8b.scaled_down(2, 1));

    model.layers.clear();
    assert!(Engine::with_random_weights(cpu(), &model, &EngineConfig::default()).is_err());
}
