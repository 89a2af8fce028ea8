//! The checkpoints in `models/quantized`, against `transformers` holding the same weights in float32.
//!
//! The executor's own tests compare every weight. These show that the weights reach the right places.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use hilt_executor::kernels::{Isa, Reference};
use hilt_executor::{Engine, EngineConfig, Executor};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{TestServer, settings, tiny_model};
use serde_json::{Value, json};

use crate::outside_device::OutsideDevice;
use crate::support::{COMPLETIONS, errors_in, largest};

/// One model file or folder, with what it should give.
pub(crate) struct Fixture {
    pub(crate) name: String,
    pub(crate) model: PathBuf,
    expected: PathBuf,
}

impl Fixture {
    pub(crate) fn named(name: &str) -> Self {
        Self::all().into_iter().find(|fixture| fixture.name == name).unwrap()
    }

    /// The quantized ones.
    pub(crate) fn all() -> Vec<Self> {
        let mut all = Self::find("model.gguf", "expected.json");
        all.extend(Self::find("config.json", "expected.json"));
        assert!(all.len() >= 58);
        all
    }

    fn find(file: &str, expected: &str) -> Vec<Self> {
        let mut folders: Vec<_> =
            tiny_model("quantized").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        folders.retain(|folder| folder.join(file).exists());
        folders.sort();
        let fixture = |folder: PathBuf| Self {
            name: folder.file_name().unwrap().to_str().unwrap().into(),
            model: if file.ends_with(".gguf") { folder.join(file) } else { folder.clone() },
            expected: folder.join(expected),
        };
        folders.into_iter().map(fixture).collect()
    }

    /// A GGUF file has its own tokenizer, and the folders share one.
    pub(crate) async fn serve(&self, args: &[&str]) -> TestServer {
        let tokenizer = tiny_model("quantized/tokenizer");
        let shared = if self.model.is_dir() { vec!["--tokenizer", tokenizer.to_str().unwrap()] } else { vec![] };
        let args = [&[self.model.to_str().unwrap()], &shared[..], args].concat();
        let registry = Registry::builtin().with_backend(FloatReference).with_backend(Fp8Reference);
        let started = TestServer::start(&settings(&args).unwrap(), &registry).await;
        started.unwrap_or_else(|error| panic!("{}: {error:#}", self.name))
    }

    pub(crate) async fn errors(&self, args: &[&str]) -> Vec<f64> {
        errors_in(&self.serve(args).await, &self.expected).await
    }

    pub(crate) async fn mean_error(&self, args: &[&str]) -> f64 {
        let errors = self.errors(args).await;
        errors.iter().sum::<f64>() / errors.len() as f64
    }
}

/// The tuned devices round a layer's inputs, which could hide a small fault. This one does not.
struct FloatReference;

impl Backend for FloatReference {
    fn name(&self) -> &str {
        "reference"
    }

    fn start(&self, model: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        let devices = (0..settings.engine.tp_size).map(|_| Reference::with_float_inputs()).collect();
        Ok(Arc::new(Engine::start_on_ranks(devices, model, &settings.engine)?))
    }

    fn can_shard(&self) -> bool {
        true
    }
}

/// This one rounds only the inputs of layers in FP8, and so shows what that alone costs.
struct Fp8Reference;

impl Backend for Fp8Reference {
    fn name(&self) -> &str {
        "fp8-reference"
    }

    fn start(&self, model: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        Ok(Arc::new(Engine::start(Reference::with_fp8_inputs(), model, &settings.engine)?))
    }
}

#[tokio::test]
async fn every_token_matches_where_inputs_are_not_rounded() {
    for fixture in Fixture::all() {
        let args = ["--backend", "reference", "--kv-cache-dtype", "f32", "--max-seq-len", "256"];
        let error = largest(&fixture.errors(&args).await);
        println!("{}: largest error {error:.6}", fixture.name);
        assert!(error < 0.001, "{}: {error}", fixture.name);
    }
}

#[tokio::test]
async fn every_token_of_a_gguf_file_of_floats_matches() {
    let mut fixtures = Fixture::find("float.gguf", "expected_float.json");
    fixtures.extend(Fixture::find("model-00002-of-00002.gguf", "expected.json"));
    assert!(fixtures.len() >= 9);
    for fixture in fixtures {
        let error = largest(&fixture.errors(&["--backend", "cpu", "--kv-cache-dtype", "f32"]).await);
        assert!(error < 0.001, "{}: {error}", fixture.name);
    }
}

/// The integer kernels round their inputs to bytes. FP8 rounds nothing, so it has the bound of 16-bit weights.
#[tokio::test]
async fn the_mean_error_is_small_on_every_instruction_set() {
    for fixture in Fixture::all() {
        let bound = if fixture.name.contains("fp8") { 0.005 } else { 0.15 };
        for isa in Isa::available() {
            let mean = fixture.mean_error(&["--backend", "cpu", "--cpu-kernels", isa.name()]).await;
            println!("{} on {}: mean error {mean:.4}", fixture.name, isa.name());
            assert!(mean < bound, "{} on {}: {mean}", fixture.name, isa.name());
        }
    }
}

#[tokio::test]
async fn a_reply_does_not_depend_on_the_rest_of_the_batch() {
    let body = |seed: u64| {
        let prompt: Vec<_> = (0..5 + 23 * (seed % 4)).map(|position| (position * 37 + seed) % 250).collect();
        json!({"prompt": prompt, "seed": seed, "max_tokens": 12, "ignore_eos": true, "logprobs": 2, "echo": seed == 3})
    };
    let bodies: Vec<_> = (0..7).map(body).collect();
    for name in ["gguf_llama", "gguf_qwen3_moe", "gguf_gpt_oss", "fp8_block", "ct_mixed", "gptq_desc_act"] {
        let mut replies: Vec<Vec<Value>> = Vec::new();
        for args in [["--threads", "1", "--max-batch-size", "1"], ["--threads", "3", "--max-num-tokens", "45"]] {
            let server = Fixture::named(name).serve(&[&args[..], &["--backend", "cpu"]].concat()).await;
            let all = join_all(bodies.iter().map(|body| server.ok(COMPLETIONS, body))).await;
            replies.push(all.into_iter().map(|mut reply| reply["choices"].take()).collect());
        }
        assert_eq!(replies[0], replies[1], "{name}");
    }
}

#[tokio::test]
async fn the_quantization_flag_never_rounds_what_is_quantized_already() {
    let fixture = Fixture::named("gguf_llama");
    let plain = fixture.errors(&["--backend", "cpu"]).await;
    assert_eq!(fixture.errors(&["--backend", "cpu", "--quantization", "int4"]).await, plain);
}

/// These files have the mixers of Qwen3.5 and of Mamba-2 in floats.
#[tokio::test]
async fn the_quantization_flag_rounds_a_hybrid_model_of_floats() {
    let floats = Fixture::find("float.gguf", "expected_float.json");
    for name in ["gguf_qwen3_5", "gguf_nemotron_h_dense"] {
        let fixture = floats.iter().find(|fixture| fixture.name == name).unwrap();
        let int8 = fixture.mean_error(&["--backend", "cpu", "--quantization", "int8"]).await;
        let int4 = fixture.mean_error(&["--backend", "cpu", "--quantization", "int4"]).await;
        println!("{name}: mean errors {int8:.4} and {int4:.4}");
        assert!((0.01..0.4).contains(&int8) && (2.0..10.0).contains(&(int4 / int8)), "{name}");
    }
}

#[test]
fn a_device_without_encoded_weights_is_refused_by_name_but_takes_a_gguf_file_of_floats() {
    let start = |model: &str| Engine::start(OutsideDevice::new(|| {}), &tiny_model(model), &EngineConfig::default());
    for model in ["quantized/awq", "quantized/gguf_qwen2/model.gguf"] {
        let error = start(model).err().unwrap().to_string();
        assert!(error.contains("needs `Device::load_encoded_matrix`, since its weights are quantized"), "{error}");
    }
    start("quantized/gguf_qwen2/float.gguf").unwrap();
}
