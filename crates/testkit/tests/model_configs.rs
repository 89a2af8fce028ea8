//! What `config.json` comes to, for each architecture.

use std::path::Path;

use hilt_executor::model::ModelConfig;
use serde_json::{Value, json};

use crate::support::Folder;

fn config(model: &str, keys: Value) -> Result<ModelConfig, String> {
    let folder = Folder::of(model);
    folder.set("config.json", keys);
    ModelConfig::read(folder.path()).map_err(|error| error.to_string())
}

#[test]
fn windows_and_experts_go_layer_by_layer() {
    let windows =
        |model, keys| config(model, keys).unwrap().layers.iter().map(|layer| layer.window).collect::<Vec<_>>();
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [None; 4]);
    assert_eq!(windows("qwen2", json!({"use_sliding_window": true, "max_window_layers": 1})), [None, Some(18)]);
    assert_eq!(windows("gpt_oss", json!({"layer_types": null})), [Some(20), None, Some(20)]);

    let keys = json!({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]});
    let mixed: Vec<_> = config("qwen3_moe", keys).unwrap().layers.iter().map(|layer| layer.has_experts).collect();
    assert_eq!(mixed, [false, true, false, false, false, true]);
}

#[test]
fn yarn_stretches_the_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192});
    assert_eq!(config("qwen3", json!({"rope_scaling": yarn})).unwrap().context, 32_768);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (model, keys, cause) in [
        (
            "qwen3",
            json!({"rope_scaling": {"rope_type": "longrope"}}),
            "`longrope` is not supported; supported: default, linear, llama3, yarn",
        ),
        (
            "qwen3_moe",
            json!({"quantization_config": {"quant_method": "mxfp4"}}),
            "`mxfp4` is not supported; supported: none",
        ),
        ("qwen3_moe", json!({"num_experts_per_tok": 7}), "above the number of experts"),
        ("qwen3_moe", json!({"moe_intermediate_size": null}), "`moe_intermediate_size` is missing"),
        ("gpt_oss", json!({"layer_types": ["linear_attention"]}), "layer_types[0]: unknown variant `linear_attention`"),
        ("gpt_oss", json!({"layer_types": []}), "one entry for each"),
        ("gpt_oss", json!({"hidden_size": 48}), "multiples of 32"),
        ("gpt_oss", json!({"swiglu_limit": -1}), "swiglu_limit"),
        ("mistral", json!({"sliding_window": 0}), "sliding_window"),
        ("mistral", json!({"num_hidden_layers": 4_000_000_000_u32}), "num_hidden_layers"),
    ] {
        let error = config(model, keys).unwrap_err();
        assert!(error.contains("config.json: ") && error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs HILT_PUBLIC_DATA"]
fn the_real_configs_have_the_published_shapes() {
    // Layers, of which windowed; hidden; query heads, KV heads, head size; experts, active, width; vocabulary; context.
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
        let ModelConfig { layers, hidden, heads, experts, intermediate, vocab, context, .. } =
            ModelConfig::read(folder.path()).unwrap();
        let (count, active, width) =
            experts.map_or((0, 0, intermediate), |e| (e.count, e.routing.top_k, e.intermediate));
        let windowed = layers.iter().filter(|layer| layer.window.is_some()).count();
        let got =
            [layers.len(), windowed, hidden, heads.query, heads.kv, heads.dim, count, active, width, vocab, context];
        assert_eq!(got, expected, "{name}");
    }
}
