//! `--quantization fp8` and `--kv-cache-dtype fp8`, against `transformers` rounding in the same places.
//!
//! The reference device shows that the roundings are the right ones. `cuda/fp8.rs` runs the same models on the GPU's kernels.

use hilt_executor::kernels::{Dtype, Reference};
use hilt_executor::{Engine, EngineConfig, Request};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{TestServer, tiny_model, updated};
use serde_json::Value;

use crate::support::{Folder, numbers, read_json, with_yaml};

/// The first two are rounded as they load. The others have scales for their keys and values, each under its own names.
pub(crate) const MODELS: [&str; 4] = ["llama3", "qwen3", "quantized/fp8_tensor", "quantized/modelopt_fp8"];

pub(crate) fn config(model: &str) -> EngineConfig {
    let quantization = if model.starts_with("quantized/") { "none" } else { "fp8" };
    let yaml = format!(
        "{{quantization: {quantization}, kv_cache_config: {{dtype: fp8, max_tokens: 1024}}, max_num_tokens: 100}}"
    );
    with_yaml(&yaml, &[]).unwrap().gpu_engine
}

/// What `transformers` gave for a model, with `weights_and_kv` rounded or `inputs_too`.
pub(crate) fn rounded(model: &str, kind: &str) -> Value {
    read_json(&tiny_model("fp8_rounding.json"))[model][kind].take()
}

/// The logprobs of the model's prompts: the engine's, and those of `transformers` with nothing rounded.
pub(crate) async fn scores(engine: &Engine, model: &str) -> [Vec<f64>; 2] {
    let [mut got, mut exact] = [Vec::new(), Vec::new()];
    for prompt in read_json(&tiny_model(model).join("expected.json"))["prompts"].as_array().unwrap() {
        let ids: Vec<u32> = serde_json::from_value(prompt["ids"].clone()).unwrap();
        let request = updated!(Request { max_tokens: 0, prompt_logprobs: Some(0), ..Request::new(ids) });
        let outcome = Outcome::of(engine, request).await.unwrap();
        got.extend(outcome.prompt_logprobs.unwrap().iter().map(|score| f64::from(score.logprob)));
        exact.extend(numbers(&prompt["logprobs"]));
    }
    [got, exact]
}

pub(crate) fn mean_error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()).sum::<f64>() / got.len() as f64
}

pub(crate) fn all_logprobs(rounded: &Value) -> Vec<f64> {
    rounded["logprobs"].as_array().unwrap().iter().flat_map(numbers).collect()
}

/// A last bit can tip a rounding to FP8, so the bound is a tenth of what the rounding costs.
///
/// With inputs rounded too, each tip causes more in later tokens: noise of 3e-7 moves `transformers` itself by up to 0.1 over a
/// long prompt. So then only the first tokens are compared, which are the short prompt and the start of the long one.
#[tokio::test]
async fn weights_kv_and_inputs_are_rounded_as_transformers_rounds_them() {
    for model in MODELS {
        for (kind, reference, tokens) in [
            ("weights_and_kv", Reference::with_float_inputs(), usize::MAX),
            ("inputs_too", Reference::with_fp8_inputs(), 29),
        ] {
            let engine = Engine::start(reference, &tiny_model(model), &config(model)).unwrap();
            let expected = rounded(model, kind);
            let [got, _] = scores(&engine, model).await;
            let tokens = tokens.min(got.len());
            let error = mean_error(&got[..tokens], &all_logprobs(&expected)[..tokens]);
            println!("{model}: mean error {error:.5}, where the rounding costs {}", expected["mean_error"]);
            assert!(error < expected["mean_error"].as_f64().unwrap() / 10.0, "{model}: {error}");
        }
    }
}

#[test]
fn a_bad_scale_for_kv_is_named_but_only_if_it_is_needed() {
    const SCALE: &str = "model.layers.0.self_attn.v_scale";
    for value in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        let folder = Folder::of("quantized/fp8_tensor");
        folder.edit_weights(|tensors| tensors.get_mut(SCALE).unwrap().data = Dtype::F32.encode(&[value]));
        let start = |kv_fp8| {
            let config = updated!(EngineConfig { kv_fp8, ..config("quantized/fp8_tensor") });
            Engine::start(Reference::default(), folder.path(), &config).map(drop).map_err(|error| error.to_string())
        };
        assert_eq!(start(false), Ok(()));
        let error = start(true).unwrap_err();
        assert!(error.contains(&format!("`{SCALE}` must be a positive, finite scale")), "{error}");
    }
}

#[tokio::test]
async fn scales_that_were_made_for_a_cache_in_nvfp4_do_not_saturate_one_in_fp8() {
    const MODEL: &str = "quantized/modelopt_fp8";
    let folder = Folder::of(MODEL);
    folder.edit("hf_quant_config.json", |config| config["quantization"]["kv_cache_quant_algo"] = "NVFP4".into());
    folder.edit_weights(|tensors| {
        for (_, scale) in
            tensors.iter_mut().filter(|(name, _)| name.ends_with(".k_scale") || name.ends_with(".v_scale"))
        {
            scale.data = Dtype::F32.encode(&[Dtype::F32.decode(&scale.data)[0] / 6.0]);
        }
    });
    let engine = Engine::start(Reference::with_float_inputs(), folder.path(), &config(MODEL)).unwrap();
    let expected = rounded(MODEL, "weights_and_kv");
    let error = mean_error(&scores(&engine, MODEL).await[0], &all_logprobs(&expected));
    assert!(error < expected["mean_error"].as_f64().unwrap() / 10.0, "{error}");
}

#[tokio::test]
async fn the_cpu_takes_weights_in_fp8_and_says_that_its_cache_cannot() {
    let server = TestServer::cpu(&tiny_model("llama3"), &["--quantization", "fp8"]).await.unwrap();
    let errors = crate::support::errors(&server, "llama3").await;
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    assert!((0.05..rounded("llama3", "weights_and_kv")["mean_error"].as_f64().unwrap()).contains(&mean), "{mean}");

    let refusal = TestServer::cpu(&tiny_model("llama3"), &["--kv-cache-dtype", "fp8"]).await.err().unwrap();
    assert!(format!("{refusal:#}").contains("`int8` is as small"), "{refusal:#}");
}

#[test]
fn latent_attention_refuses_a_cache_in_fp8() {
    let started = Engine::start(Reference::default(), &tiny_model("draft_heads/deepseek_v3"), &config("llama3"));
    assert!(started.err().unwrap().to_string().contains("the cache of latent attention cannot be kept in FP8"));
}
