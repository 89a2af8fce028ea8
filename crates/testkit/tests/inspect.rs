//! `hilt inspect`, and the estimates behind it.

use std::path::Path;
use std::process::Command;

use hilt_executor::kernels::Quantization;
use hilt_executor::model::ModelConfig;
use hilt_executor::{EngineConfig, Footprint, Sizing};
use hilt_testkit::tiny_model;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{Folder, files_in, snapshot};

pub(crate) fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hilt-dev"));
    command.env_clear().args(["inspect", "--backend", "cpu"]).args(args);
    command
}

pub(crate) fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Inspects a folder that has nothing but this config.
fn inspect(config: Value, args: &[&str]) -> Result<String, String> {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("model");
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    output(command(&[folder.to_str().unwrap()]).args(args))
}

/// Llama 3.1 8B has 8.03 billion parameters, and 32 layers of 8 KV heads of 128, which is 128 KiB for a token.
fn llama_8b() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072, "torch_dtype": "bfloat16",
    })
}

#[test]
fn a_config_alone_gives_the_report() {
    let mut awq = llama_8b();
    awq["quantization_config"] = json!({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"});
    // Mixtral 8x7B has 46.7 billion parameters, of which 12.9 billion are active.
    let mixtral = json!({
        "model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 32768, "num_local_experts": 8, "num_experts_per_tok": 2,
    });
    let bert = json!({
        "model_type": "bert", "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "vocab_size": 30522, "max_position_embeddings": 512,
    });
    let reports = [
        inspect(llama_8b(), &["--memory-budget-gib", "12"]),
        inspect(awq, &["--memory-budget-gib", "12", "--kv-cache-dtype", "int8", "--max-seq-len", "4096"]),
        inspect(mixtral, &["--memory-budget-gib", "72", "--tp-size", "2", "--backend", "cuda"]),
        inspect(bert, &["--memory-budget-gib", "1"]),
    ];
    snapshot!("reports", reports.map(Result::unwrap).join("\n"));
}

#[test]
fn a_model_that_does_not_load_is_a_failure_with_the_cause() {
    let mut bitsandbytes = llama_8b();
    bitsandbytes["quantization_config"] = json!({"quant_method": "bitsandbytes"});
    for (config, args, cause) in [
        (json!({"model_type": "t5"}), &[][..], "t5"),
        (bitsandbytes, &[], "bitsandbytes"),
        (llama_8b(), &["--tp-size", "3"], "3"),
    ] {
        let error = inspect(config, args).unwrap_err();
        assert!(error.split_once("model does not load: ").is_some_and(|(_, why)| why.contains(cause)), "{error}");
    }
    assert!(inspect(llama_8b(), &["--kv-cache-dtype", "fp8"]).unwrap_err().contains("pass --backend cuda"));
    let folder = Folder::of("llama3");
    assert!(output(&mut command(&[folder.file("config.json").to_str().unwrap()])).is_ok());
    folder.remove("config.json");
    assert!(output(&mut command(&[folder.arg()])).unwrap_err().contains("config.json"));
}

/// `Footprint` adds up the tensors that the checkpoint really has. Tiny models have a larger share in norms and biases than real ones.
fn assert_matches_the_checkpoint(folder: &Path) {
    for quantization in [Quantization::None, Quantization::Int8, Quantization::Int4] {
        let mut config = EngineConfig::default();
        config.quantization = quantization;
        let sizing = Sizing::read(folder, &config).unwrap();
        let footprint = Footprint::of(folder, &config).unwrap();
        let ratio = sizing.weight_bytes(quantization) as f64 / (footprint.fixed - sizing.activation_bytes()) as f64;
        assert!((0.9..1.05).contains(&ratio), "{ratio} for {} in {quantization:?}", folder.display());
        assert_eq!(sizing.kv_per_token(), footprint.kv_per_token);
    }
}

#[test]
fn the_estimate_matches_the_checkpoint() {
    for model in ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss", "pooling/qwen3_embedding"] {
        assert_matches_the_checkpoint(&tiny_model(model));
    }
}

#[test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
fn the_estimate_matches_the_checkpoints_of_outside_families() {
    for folder in crate::families::folders() {
        let layers = ModelConfig::read(&folder).unwrap().layers.len();
        // A server loads these only if it is asked for images or for a draft head.
        let draft_layer = format!("layers.{layers}.");
        let mut optional = vec!["vision", "visual", "projector", "audio", "mtp.", &draft_layer];
        if folder.ends_with("gemma4_edge") {
            // Its last two layers read the KV of earlier ones, and so never use the projections that they are saved with.
            optional.extend(["3.self_attn.k_", "3.self_attn.v_", "4.self_attn.k_", "4.self_attn.v_"]);
        }
        let mut stored = 0;
        for (_, file) in files_in(&folder).iter().filter(|(name, _)| name.ends_with(".safetensors")) {
            let tensors = SafeTensors::deserialize(file).unwrap();
            let loaded = tensors.iter().filter(|(name, _)| !optional.iter().any(|part| name.contains(part)));
            stored += loaded.map(|(_, tensor)| tensor.shape().iter().product::<usize>()).sum::<usize>();
        }
        let ratio = Sizing::read(&folder, &EngineConfig::default()).unwrap().parameters() as f64 / stored as f64;
        assert!((0.97..=1.0).contains(&ratio), "{ratio} for {}", folder.display());
    }
}

#[test]
fn a_sliding_window_bounds_what_a_sequence_holds() {
    let folder = Folder::of("mistral");
    folder.set("config.json", json!({"sliding_window": 16}));
    assert!(output(&mut command(&[folder.arg()])).unwrap().contains("and 0 B past the sliding window of 16 tokens"));
    let sizing = Sizing::read(folder.path(), &EngineConfig::default()).unwrap();
    assert_eq!(
        [8, 200].map(|tokens| sizing.sequence_bytes(tokens)),
        [8, 16].map(|tokens| tokens * sizing.kv_per_token())
    );
}
