//! `--quantization`, on the tiny checkpoints.

use futures_util::future::join_all;
use hilt_executor::kernels::{Isa, Quantization};
use hilt_testkit::{TestServer, tiny_model};
use serde_json::json;

use crate::accuracy::MODELS;
use crate::support::{COMPLETIONS, Folder, errors, prompt, with_yaml};

const KINDS: [&str; 3] = ["int8", "int4", "fp8"];

/// A layer in int8 errs about four times as much as in bf16, whose bound is 0.1, and in int4 seven times more again.
/// The lower bounds fail if the flag does nothing.
#[tokio::test]
async fn every_checkpoint_loses_about_what_its_bits_imply() {
    for (model, isa) in Isa::available().into_iter().flat_map(|isa| MODELS.map(|model| (model, isa.name()))) {
        let mean_error = async |kind| {
            let server = TestServer::cpu(&tiny_model(model), &["--quantization", kind, "--cpu-kernels", isa]).await;
            let errors = errors(&server.unwrap(), model).await;
            errors.iter().sum::<f64>() / errors.len() as f64
        };
        let (int8, int4) = (mean_error("int8").await, mean_error("int4").await);
        println!("{model} on {isa}: mean errors {int8:.4} and {int4:.4}");
        assert!((0.01..0.4).contains(&int8) && (2.0..10.0).contains(&(int4 / int8)), "{model} on {isa}");
    }
}

#[tokio::test]
async fn a_reply_does_not_depend_on_the_rest_of_the_batch() {
    let body = |seed: u64| {
        let prompt = [prompt(0, 70 * (seed as usize % 3)), prompt(100 + seed, 9)].concat();
        json!({"prompt": prompt, "seed": seed, "max_tokens": 20, "ignore_eos": true, "logprobs": 2, "echo": seed == 4})
    };
    let bodies: Vec<_> = (0..7).map(body).collect();
    for (model, kind) in
        ["llama3", "qwen3_moe", "gpt_oss"].into_iter().flat_map(|model| KINDS.map(|kind| (model, kind)))
    {
        let mut replies = Vec::new();
        for args in [["--threads", "1", "--max-batch-size", "1"], ["--threads", "3", "--max-num-tokens", "45"]] {
            let args = [&args[..], &["--quantization", kind]].concat();
            let server = TestServer::cpu(&tiny_model(model), &args).await.unwrap();
            let all = join_all(bodies.iter().map(|body| server.ok(COMPLETIONS, body))).await;
            replies.push(all.into_iter().map(|mut reply| reply["choices"].take()).collect::<Vec<_>>());
        }
        assert_eq!(replies[0], replies[1], "{model} in {kind}");
    }
}

#[tokio::test]
async fn rounding_does_not_hide_a_weight_that_is_not_a_number() {
    for tensor in ["model.layers.0.mlp.up_proj.weight", "model.layers.0.input_layernorm.weight"] {
        let folder = Folder::of("llama3");
        folder.edit_weights(|tensors| tensors.get_mut(tensor).unwrap().data[10..12].fill(0xff));
        for (kind, isa) in Isa::available().into_iter().flat_map(|isa| KINDS.map(|kind| (kind, isa.name()))) {
            let server = folder.serve(&["--quantization", kind, "--cpu-kernels", isa]).await;
            let (status, reply) = server.post(COMPLETIONS, &json!({"prompt": [5, 6], "max_tokens": 1})).await;
            assert!(status == 500 && reply.to_string().contains("not finite"), "{tensor} in {kind} on {isa}: {reply}");
        }
    }
}

#[test]
fn it_is_a_flag_and_a_key() {
    let quantization = |yaml, args| with_yaml(yaml, args).map(|settings| settings.engine.quantization);
    assert_eq!(quantization("quantization:", &[]), Ok(Quantization::None));
    assert_eq!(quantization("quantization: int4", &[]), Ok(Quantization::Int4));
    assert_eq!(quantization("quantization: int4", &["--quantization", "int8"]), Ok(Quantization::Int8));
    assert_eq!(quantization("quantization: int4", &["--quantization", "none"]), Ok(Quantization::None));
    assert_eq!(quantization("quantization: FP8", &[]), Ok(Quantization::Fp8));
    let error = quantization("quantization: fp4", &[]).unwrap_err();
    assert!(error.contains("`fp4` is not one of: none, int8, int4, fp8"), "{error}");
}
