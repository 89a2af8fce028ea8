//! The adapters in `models/adapters` on the engine, against `peft` in float32.

use std::path::{Path, PathBuf};

use hilt_executor::kernels::{Cpu, Device, Dtype, Isa, Quantization, Reference};
use hilt_executor::{
    Adapter, DiskCache, DraftHead, DraftModel, Engine, EngineConfig, Executor, LoraConfig, Refusal, Request,
};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{TestServer, tiny_model, updated};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::outside_device::{OutsideDevice, cpu};
use crate::overlap::run_together;
use crate::sliding_windows::{assert_scheduling_changes_nothing_for, scored};
use crate::support::{COMPLETIONS, Folder, largest, mean, numbers, prompt, read_json};

/// Those whose base is `llama3`.
pub(crate) const FOR_LLAMA: [&str; 5] = ["all_linear", "q_v", "rslora", "patterns", "dora"];
pub(crate) const FOR_OTHER_FAMILIES: [&str; 11] = [
    "qwen2_dora",
    "qwen3_moe",
    "gguf_dora",
    "phi3",
    "lfm2",
    "granitemoehybrid",
    "nemotron_h",
    "deepseek_v3",
    "qwen3_next",
    "qwen3_5",
    "gemma4",
];
pub(crate) const FOR_QUANTIZED_BASES: [&str; 5] =
    ["awq", "awq_dora", "ct_fp8_channel", "ct_fp8_channel_dora", "ct_qwen3_next"];

pub(crate) fn folder(name: &str) -> PathBuf {
    tiny_model(&format!("adapters/{name}"))
}

fn expected(name: &str) -> Value {
    read_json(&folder(name).join("expected.json"))
}

pub(crate) fn base_of(name: &str) -> PathBuf {
    tiny_model(expected(name)["base"].as_str().unwrap())
}

pub(crate) fn with_lora(config: EngineConfig) -> EngineConfig {
    updated!(EngineConfig { lora: Some(LoraConfig::default()), max_seq_len: Some(224), ..config })
}

pub(crate) fn in_f32() -> EngineConfig {
    with_lora(updated!(EngineConfig { kv_dtype: Dtype::F32, ..EngineConfig::default() }))
}

/// How far the prompts' scores with `adapter` are from those that `peft` gives with the one of this name.
pub(crate) async fn errors(engine: &Engine, adapter: &Adapter, name: &str) -> Vec<f64> {
    let mut errors = Vec::new();
    for prompt in expected(name)["prompts"].as_array().unwrap() {
        let ids: Vec<u32> = serde_json::from_value(prompt["ids"].clone()).unwrap();
        let request = updated!(Request {
            prompt_logprobs: Some(0),
            max_tokens: 1,
            adapter: Some(adapter.clone()),
            ..Request::new(ids)
        });
        let scores = Outcome::of(engine, request).await.unwrap().prompt_logprobs.unwrap();
        let expected = numbers(&prompt["logprobs"]);
        assert_eq!(scores.len(), expected.len());
        errors.extend(scores.iter().zip(expected).map(|(score, expected)| (f64::from(score.logprob) - expected).abs()));
    }
    errors
}

pub(crate) async fn errors_on(device: impl Device, config: &EngineConfig, name: &str) -> Vec<f64> {
    let engine = Engine::start(device, &base_of(name), config).unwrap_or_else(|error| panic!("{name}: {error}"));
    let adapter = engine.load_adapter(&folder(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
    errors(&engine, &adapter, name).await
}

#[tokio::test]
async fn every_token_matches_peft_in_f32_on_every_instruction_set() {
    for name in FOR_LLAMA.into_iter().chain(FOR_OTHER_FAMILIES) {
        for isa in Isa::available() {
            let device = Cpu::new(isa, 2.try_into().unwrap()).unwrap();
            let error = largest(&errors_on(device, &in_f32(), name).await);
            println!("{name} on {}: largest error {error:.6}", isa.name());
            assert!(error < 0.002, "{name} on {}: {error}", isa.name());
        }
    }
}

#[tokio::test]
async fn so_it_does_over_a_quantized_base() {
    for name in FOR_QUANTIZED_BASES {
        let error = largest(&errors_on(Reference::with_float_inputs(), &in_f32(), name).await);
        // The tuned kernels round the inputs of the base's layers, which could hide a small fault.
        let tuned = mean(&errors_on(cpu(), &in_f32(), name).await);
        println!("{name}: largest error {error:.6}, and a mean error of {tuned:.4} on the tuned kernels");
        assert!(error < 0.002 && tuned < 0.05, "{name}: {error} and {tuned}");
    }
}

#[tokio::test]
async fn a_base_that_is_quantized_as_it_loads_takes_adapters() {
    let config = updated!(EngineConfig { quantization: Quantization::Int8, ..in_f32() });
    for name in ["all_linear", "dora"] {
        let error = mean(&errors_on(cpu(), &config, name).await);
        // These are the bounds of the base alone, in `quantization.rs`. Without its adapter it is at least 0.5 away.
        assert!((0.01..0.4).contains(&error), "{name}: {error}");
    }
}

#[tokio::test]
async fn a_server_gives_each_model_name_the_scores_of_its_adapter() {
    let modules = FOR_LLAMA.map(|name| format!("{name}={}", folder(name).display()));
    let flags = ["--kv-cache-dtype", "f32", "--max-loras", "2", "--lora-modules"];
    let args = Vec::from_iter(flags.into_iter().chain(modules.iter().map(String::as_str)));
    let server = TestServer::cpu(&tiny_model("llama3"), &args).await.unwrap();
    for name in FOR_LLAMA {
        let prompt = &expected(name)["prompts"][1];
        let body = json!({"model": name, "prompt": prompt["ids"], "echo": true, "logprobs": 0, "max_tokens": 0});
        let scores = numbers(&server.ok(COMPLETIONS, &body).await["choices"][0]["logprobs"]["token_logprobs"]);
        let errors = scores.iter().zip(numbers(&prompt["logprobs"])).map(|(score, expected)| (score - expected).abs());
        assert!(largest(&Vec::from_iter(errors)) < 0.002, "{name}");
    }
}

/// Gives the requests these adapters, and none, in turn.
pub(crate) fn with_adapters(engine: &Engine, names: &[&str], requests: Vec<Request>) -> Vec<Request> {
    let loaded = names.iter().map(|name| Some(engine.load_adapter(&folder(name)).unwrap()));
    let adapters = Vec::from_iter(loaded.chain([None]));
    let adapted = requests.into_iter().zip(adapters.into_iter().cycle());
    adapted.map(|(request, adapter)| updated!(Request { adapter, ..request })).collect()
}

#[tokio::test]
async fn in_a_crowd_of_other_adapters_the_bits_are_those_of_running_alone() {
    let cases: [(&[&str], usize); 4] = [(&FOR_LLAMA, 8), (&FOR_LLAMA, 2), (&["awq", "awq_dora"], 8), (&["qwen3_5"], 1)];
    for (names, max_loras) in cases {
        let base = &base_of(names[0]);
        let lora = Some(updated!(LoraConfig { max_loras, ..LoraConfig::default() }));
        let alone = |config: &EngineConfig| {
            let config = updated!(EngineConfig { max_batch_size: 1, enable_block_reuse: false, ..config.clone() });
            Engine::start(cpu(), base, &config).unwrap()
        };
        let settings = updated!(EngineConfig { lora, ..EngineConfig::default() });
        assert_scheduling_changes_nothing_for(base, &settings, alone, |engine, all| with_adapters(engine, names, all))
            .await;
    }
}

#[tokio::test]
async fn drafts_from_a_head_or_a_model_that_lacks_the_adapter_change_no_token() {
    let base = &base_of("deepseek_v3");
    let plain = with_lora(EngineConfig::default());
    let tokens = async |config: &EngineConfig| {
        let engine = Engine::start(cpu(), base, config).unwrap();
        let requests = [5, 6]
            .map(|token| updated!(Request { max_tokens: 30, logprobs: Some(2), ..Request::new(vec![token; 40]) }));
        let outcomes = run_together(&engine, &with_adapters(&engine, &["deepseek_v3"], requests.into())).await;
        assert_eq!(outcomes[0].metrics.drafts.totals().0 > 0, *config != plain);
        Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.tokens))
    };
    for config in with_drafts(base, &plain) {
        assert_eq!(tokens(&config).await, tokens(&plain).await);
    }
}

/// The settings with the model's MTP head, and with the model as its own draft model.
pub(crate) fn with_drafts(model: &Path, plain: &EngineConfig) -> [EngineConfig; 2] {
    let draft_head = Some(updated!(DraftHead { adapts_length: false, ..DraftHead::mtp(2) }));
    let draft_model = Some(updated!(DraftModel { adapts_length: false, ..DraftModel::new(model, 2) }));
    [updated!(EngineConfig { draft_head, ..plain.clone() }), updated!(EngineConfig { draft_model, ..plain.clone() })]
}

#[tokio::test]
async fn different_adapters_share_steps_and_the_base_model_is_as_without_them() {
    let config = with_lora(EngineConfig::default());
    let engine = Engine::start(cpu(), &tiny_model("llama3"), &config).unwrap();
    let request = scored(prompt(1, 20), 200);
    let requests = with_adapters(&engine, &FOR_LLAMA, vec![request.clone(); 6]);
    let mut outcomes = run_together(&engine, &requests).await;
    // One after another, they would take 1,200 steps.
    assert!(engine.status().steps < 600, "{}", engine.status().steps);

    let without_lora = Engine::start(cpu(), &tiny_model("llama3"), &EngineConfig::default()).unwrap();
    assert_eq!(outcomes.pop().unwrap().tokens, Outcome::of(&without_lora, request).await.unwrap().tokens);
}

#[tokio::test]
async fn cached_kv_serves_only_the_same_weights_also_after_a_restart() {
    let disk = TempDir::new().unwrap();
    let config = updated!(EngineConfig { disk_cache: Some(DiskCache::new(disk.path(), 1 << 30)), ..in_f32() });
    let cached_tokens = async |folders: &[Option<&Path>]| {
        let engine = Engine::start(cpu(), &tiny_model("llama3"), &config).unwrap();
        let mut cached_tokens = Vec::new();
        for folder in folders {
            let adapter = folder.map(|folder| engine.load_adapter(folder).unwrap());
            let request = updated!(Request { adapter, ..scored(prompt(1, 70), 1) });
            cached_tokens.push(Outcome::of(&engine, request).await.unwrap().metrics.cached_tokens);
        }
        engine.shut_down();
        cached_tokens
    };
    let copy = Folder::of("adapters/q_v");
    let original = &folder("q_v");
    assert_eq!(cached_tokens(&[None, Some(original), Some(copy.path()), Some(&folder("dora"))]).await, [0, 0, 64, 0]);
    copy.set("adapter_config.json", json!({"lora_alpha": 1}));
    assert_eq!(cached_tokens(&[Some(copy.path()), Some(original), None]).await, [0, 64, 64]);
}

#[tokio::test]
async fn an_engine_takes_only_the_adapters_that_it_has_read() {
    let start = |config: &EngineConfig| Engine::start(cpu(), &tiny_model("llama3"), config).unwrap();
    let adapter = Some(start(&in_f32()).load_adapter(&folder("q_v")).unwrap());
    let without_lora = start(&EngineConfig::default());
    assert!(without_lora.load_adapter(&folder("q_v")).unwrap_err().to_string().contains("without LoRA"));
    for engine in [start(&in_f32()), without_lora] {
        let request = updated!(Request { adapter: adapter.clone(), ..scored(prompt(1, 5), 1) });
        assert_eq!(engine.generate(request).await.err(), Some(Refusal::UnfitAdapter));
    }
}

#[test]
fn a_device_without_the_operation_is_refused_at_start_up() {
    let error = Engine::start(OutsideDevice::new(|| {}), &tiny_model("llama3"), &in_f32()).err().unwrap();
    assert!(error.to_string().contains("LoRA"), "{error}");
}
