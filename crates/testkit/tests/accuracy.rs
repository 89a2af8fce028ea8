//! The tiny checkpoints against what `transformers` computes in float32.

use std::num::NonZeroUsize;
use std::path::Path;

use hilt_executor::kernels::{Cpu, Device, Dtype, Format, Isa};
use hilt_testkit::{TestServer, tiny_model};
use serde_json::json;

use crate::support::{COMPLETIONS, Folder, Tensor, errors, largest, numbers, read_json, with};

pub(crate) const MODELS: [&str; 6] = ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"];

#[tokio::test]
async fn every_token_matches_with_f32_kv_on_every_instruction_set() {
    for model in MODELS {
        for isa in Isa::available() {
            let args = ["--kv-cache-dtype", "f32", "--cpu-kernels", isa.name()];
            let error = largest(&errors(&TestServer::cpu(&tiny_model(model), &args).await.unwrap(), model).await);
            println!("{model} on {}: largest error {error:.6}", isa.name());
            assert!(error < 0.001, "{model} on {}: {error}", isa.name());
        }
    }
}

async fn mean_error(model: &str, args: &[&str]) -> f64 {
    let errors = errors(&TestServer::cpu(&tiny_model(model), args).await.unwrap(), model).await;
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("{model} with {args:?}: mean error {mean:.6}");
    mean
}

/// The mean error of `transformers` itself in bf16.
fn bf16_error(model: &str) -> f64 {
    read_json(&tiny_model(model).join("expected.json"))["bf16_error"]["mean"].as_f64().unwrap()
}

#[tokio::test]
async fn the_mean_error_is_small_in_16_bits_and_no_worse_in_bf16_than_that_of_transformers() {
    for model in MODELS {
        for isa in Isa::all().into_iter().chain([Isa::simulated_amx()]) {
            let is_bf16 = Cpu::new(isa, NonZeroUsize::MIN).unwrap().precision() == Dtype::Bf16;
            let bound = if is_bf16 { bf16_error(model) } else { 0.005 };
            let mean = mean_error(model, &["--cpu-kernels", isa.name()]).await;
            assert!(mean < bound, "{model} on {}: {mean}", isa.name());
        }
    }
}

#[tokio::test]
async fn a_cache_of_bytes_is_within_the_bf16_tolerance() {
    for model in MODELS {
        let mean = mean_error(model, &["--kv-cache-dtype", "int8", "--cpu-kernels", Isa::available()[0].name()]).await;
        // Below the lower bound, the cache cannot have been in bytes.
        assert!((0.005..0.1).contains(&mean), "{model}: {mean}");
    }
}

#[tokio::test]
async fn greedy_decoding_matches() {
    for model in MODELS {
        assert_greedy_decoding_matches(&tiny_model(model)).await;
    }
}

pub(crate) async fn assert_greedy_decoding_matches(folder: &Path) {
    let model = folder.display();
    let server = TestServer::cpu(folder, &["--kv-cache-dtype", "f32"]).await.unwrap();
    for prompt in read_json(&folder.join("expected.json"))["prompts"].as_array().unwrap() {
        let body = json!({
            "prompt": prompt["ids"], "temperature": 0, "max_tokens": 8, "ignore_eos": true,
            "detokenize": false, "logprobs": 0,
        });
        let choice = &server.ok(COMPLETIONS, &body).await["choices"][0];
        assert_eq!(choice["token_ids"], prompt["greedy_ids"], "{model}");
        let scores = numbers(&choice["logprobs"]["token_logprobs"]);
        for (got, expected) in scores.iter().zip(numbers(&prompt["greedy_logprobs"])) {
            assert!((got - expected).abs() < 0.001, "{model}: {got} for {expected}");
        }
    }
}

#[tokio::test]
async fn smollm3_is_llama_but_for_the_layers_without_rope() {
    let largest_error = async |keys| {
        let folder = Folder::of("llama3");
        let tied = read_json(&folder.file("config.json"))["tie_word_embeddings"] == true;
        folder.set("config.json", with(json!({"model_type": "smollm3", "tie_word_embeddings": tied}), keys));
        largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "llama3").await)
    };
    assert!(largest_error(json!({"no_rope_layer_interval": 100})).await < 0.001);
    assert!(largest_error(json!({"no_rope_layer_interval": 2, "no_rope_layers": vec![1; 9]})).await < 0.001);
    assert!(largest_error(json!({"no_rope_layer_interval": 2})).await > 0.1);
}

#[tokio::test]
async fn gpt_oss_loads_with_its_experts_widened_to_bf16() {
    let folder = Folder::of("gpt_oss");
    folder.set("config.json", json!({"quantization_config": null}));
    folder.edit_weights(|tensors| {
        let names: Vec<String> = tensors.keys().filter_map(|name| Some(name.strip_suffix("_blocks")?.into())).collect();
        for name in names {
            let [codes, scales] =
                ["_blocks", "_scales"].map(|suffix| tensors.remove(&format!("{name}{suffix}")).unwrap());
            let blocks =
                scales.data.iter().zip(codes.data.chunks(16)).flat_map(|(scale, codes)| [&[*scale], codes].concat());
            let weights = Format::Mxfp4.decode(&blocks.collect::<Vec<_>>());
            let (count, rows, inputs) = (scales.shape[0], scales.shape[1], scales.shape[2] * 32);
            let transposed = weights
                .chunks(rows * inputs)
                .flat_map(|expert| (0..rows * inputs).map(|at| expert[at % rows * inputs + at / rows]));
            let data = Dtype::Bf16.encode(&transposed.collect::<Vec<_>>());
            tensors.insert(name, Tensor { dtype: safetensors::Dtype::BF16, shape: vec![count, inputs, rows], data });
        }
    });
    let error = largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "gpt_oss").await);
    assert!(error < 0.001, "{error}");
}

#[tokio::test]
async fn qwen3_moe_loads_with_its_experts_fused_as_transformers_holds_them() {
    let folder = Folder::of("qwen3_moe");
    folder.edit_weights(|tensors| {
        for layer in 0..2 {
            let experts = format!("model.layers.{layer}.mlp.experts");
            for (fused, modules, shape) in [
                ("gate_up_proj", &["gate_proj", "up_proj"][..], [6, 64, 64]),
                ("down_proj", &["down_proj"], [6, 64, 32]),
            ] {
                let mut data = Vec::new();
                for expert in 0..6 {
                    for module in modules {
                        data.extend(tensors.remove(&format!("{experts}.{expert}.{module}.weight")).unwrap().data);
                    }
                }
                let tensor = Tensor { dtype: safetensors::Dtype::BF16, shape: shape.into(), data };
                tensors.insert(format!("{experts}.{fused}"), tensor);
            }
        }
    });
    let error = largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "qwen3_moe").await);
    assert!(error < 0.001, "{error}");
}
