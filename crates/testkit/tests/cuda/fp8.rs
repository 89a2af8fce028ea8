//! FP8 on the GPU: its cache, its GEMMs, and the kernels that round those GEMMs' inputs.

use hilt_executor::kernels::check::{self, Finding};
use hilt_executor::kernels::{Device, Dtype, Quantization, Target};
use hilt_executor::model::Preset;
use hilt_executor::{Engine, EngineConfig, Executor};
use hilt_testkit::traffic::count_decoding_with;
use hilt_testkit::{tiny_model, updated};

use super::gpu;
use crate::fp8::{MODELS, all_logprobs, config, mean_error, rounded, scores};
use crate::sliding_windows;

/// Rounding to bf16 tips many of the roundings to FP8, so the two cannot agree closely. Hilt must lose about as much as
/// `transformers` does, and be nearer to it than that.
#[tokio::test]
async fn whole_models_lose_no_more_than_in_transformers() {
    for model in MODELS {
        let gpu = gpu();
        let theirs = rounded(model, if gpu.rounding().multiplies_in_fp8 { "inputs_too" } else { "weights_and_kv" });
        let their_loss = theirs["mean_error"].as_f64().unwrap();
        let [got, exact] = scores(&Engine::start(gpu, &tiny_model(model), &config(model)).unwrap(), model).await;
        let (loss, distance) = (mean_error(&got, &exact), mean_error(&got, &all_logprobs(&theirs)));
        println!("{model}: loses {loss:.4} against {their_loss:.4}, and is {distance:.4} from transformers");
        assert!(loss < 1.25 * their_loss && distance < their_loss, "{model}");
    }
}

#[test]
fn attention_over_fp8_matches_the_reference_for_every_width_of_head() {
    // The prefix takes Hopper's ring of tiles round more than once, and is split for decoding. Some heads are padded.
    for dim in [18, 64, 80, 128, 192, 256, 512] {
        let findings = check::fp8_kv(&mut gpu(), Dtype::Bf16, dim, 832).unwrap();
        assert_eq!(findings.len(), 2);
        findings.iter().try_for_each(Finding::check).unwrap_or_else(|error| panic!("heads of {dim}: {error}"));
    }
}

#[test]
fn rounding_inputs_in_the_kernel_before_changes_nothing() {
    let mut gpu = gpu();
    // Attention cannot round heads of 80, so the GEMM after it does.
    for dim in [64, 80, 128, 256, 512] {
        let findings = check::fp8_inputs(&mut gpu, Dtype::Bf16, dim, &[300, 1, 20, 40]).unwrap();
        assert_eq!(findings.len(), if gpu.target() == Target::Hopper { 4 } else { 0 });
        findings.iter().try_for_each(Finding::check).unwrap_or_else(|error| panic!("heads of {dim}: {error}"));
    }
}

#[tokio::test]
async fn a_step_in_fp8_has_no_kernel_more_than_one_in_bf16() {
    let mut launches = Vec::new();
    for quantization in [Quantization::None, Quantization::Fp8] {
        let config = updated!(EngineConfig { quantization, ..EngineConfig::for_gpu() });
        launches.push(count_decoding_with(&Preset::Llama8b.scaled_down(2, 64), 32, &config).await.unwrap().launches);
    }
    assert_eq!(launches[0], launches[1]);
}

#[tokio::test]
async fn a_cache_in_fp8_holds_twice_the_tokens_and_is_handed_off_whole() {
    let engine = |kv_fp8| {
        let sizes = updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 32, ..EngineConfig::for_gpu() });
        Engine::start(gpu(), &tiny_model("gpt_oss"), &updated!(EngineConfig { kv_fp8, ..sizes })).unwrap()
    };
    let [bf16, fp8] = [false, true].map(|kv_fp8| engine(kv_fp8).kv_format().unwrap());
    assert!(bf16.block_bytes == 2 * fp8.block_bytes && bf16.precision != fp8.precision);
    sliding_windows::assert_imports_change_nothing(|| engine(true)).await;
}
