//! An adapter's folder as trainers save it, and what is refused in one.

use hilt_executor::{Engine, EngineConfig, Executor, Footprint, LoraConfig};
use hilt_testkit::{tiny_model, updated};
use serde_json::json;

use super::engine::{folder, in_f32};
use crate::outside_device::cpu;
use crate::support::{Folder, Tensor};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const MODULE: &str = "base_model.model.model.layers.0.self_attn.q_proj";

type Tensors = std::collections::BTreeMap<String, Tensor>;

fn engine() -> Engine {
    Engine::start(cpu(), &tiny_model("llama3"), &in_f32()).unwrap()
}

fn with_weights(change: impl FnOnce(&mut Tensors)) -> Folder {
    let adapter = Folder::of("adapters/all_linear");
    adapter.edit_weights(change);
    std::fs::rename(adapter.file("model.safetensors"), adapter.file(WEIGHTS)).unwrap();
    adapter
}

fn renamed(rename: impl Fn(&str) -> String) -> Folder {
    with_weights(|tensors| *tensors = tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect())
}

/// With copies of one module's two tensors under another module's name. `B` is zeros unless it `is_trained`.
fn with_module(module: &str, is_trained: bool) -> Folder {
    with_weights(|tensors| {
        for role in ["lora_A", "lora_B"] {
            let mut tensor = tensors[&format!("{MODULE}.{role}.weight")].clone();
            if role == "lora_B" && !is_trained {
                tensor.data.fill(0);
            }
            tensors.insert(format!("base_model.model.{module}.{role}.weight"), tensor);
        }
    })
}

fn assert_refused(engine: &Engine, adapter: &Folder, cause: &str) {
    let error = engine.load_adapter(adapter.path()).expect_err(cause).to_string();
    assert!(error.contains(cause) && error.contains(adapter.arg()), "{cause}: {error}");
}

#[test]
fn other_ways_to_save_an_adapter_give_the_same_one() {
    let engine = engine();
    let expected = engine.load_adapter(&folder("all_linear")).unwrap();
    let from_windows = Folder::of("adapters/all_linear");
    let text = std::fs::read_to_string(from_windows.file(CONFIG)).unwrap();
    from_windows.write(CONFIG, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let terse = Folder::of("adapters/all_linear");
    terse
        .edit(CONFIG, |config| *config = json!({"r": config["r"], "lora_alpha": config["lora_alpha"], "a_new_key": 1}));
    // The model has no biases to train.
    let with_harmless_keys = Folder::of("adapters/all_linear");
    with_harmless_keys.set(CONFIG, json!({"bias": "lora_only", "init_lora_weights": "mica"}));
    for adapter in [
        from_windows,
        with_harmless_keys,
        terse,
        renamed(|name| name.replace(".weight", ".default.weight")),
        renamed(|name| name.replace("base_model.model.", "")),
        renamed(|name| name.replace("model.layers", "model.language_model.layers")),
        with_module("model.vision_tower.layers.0.q_proj", false),
    ] {
        assert_eq!(engine.load_adapter(adapter.path()).unwrap(), expected);
    }
}

#[test]
fn a_setting_that_cannot_be_honoured_is_refused_by_name() {
    let engine = engine();
    let settings = json!({
        "peft_type": "IA3",
        "modules_to_save": ["lm_head"],
        "trainable_token_indices": [1],
        "target_parameters": ["mlp.experts.gate_up_proj"],
        "lora_bias": true,
        "alora_invocation_tokens": [1, 2],
        "layer_replication": [[0, 1]],
        "init_lora_weights": "pissa",
        "use_qalora": true,
        "arrow_config": {"top_k": 3},
        "rank_pattern": {"(": 2},
        "alpha_pattern": {"q_proj": "two"},
        "r": 0,
    });
    for (key, value) in settings.as_object().unwrap() {
        let adapter = Folder::of("adapters/all_linear");
        adapter.set(CONFIG, json!({key: value}));
        assert_refused(&engine, &adapter, key);
    }
}

#[test]
fn weights_that_cannot_be_used_are_refused_by_name() {
    let engine = engine();
    let a = &format!("{MODULE}.lora_A.weight");
    let changed = |keys| {
        let adapter = Folder::of("adapters/all_linear");
        adapter.set(CONFIG, keys);
        adapter
    };
    let pickled = Folder::of("adapters/all_linear");
    std::fs::rename(pickled.file(WEIGHTS), pickled.file("adapter_model.bin")).unwrap();
    let cut_short = Folder::of("adapters/all_linear");
    cut_short.write(WEIGHTS, &std::fs::read(cut_short.file(WEIGHTS)).unwrap()[..5000]);
    let without_dora = Folder::of("adapters/dora");
    without_dora.set(CONFIG, json!({"use_dora": false}));

    for (adapter, cause) in [
        (Folder::of("adapters/head_and_embeddings"), "embed_tokens"),
        (with_module("lm_head", true), "lm_head"),
        (Folder::of("adapters/qwen3_next"), "model.layers.0"),
        (with_module("model.vision_tower.layers.0.q_proj", true), "vision_tower"),
        (with_module("model.layers.9.self_attn.q_proj", true), "layers.9"),
        (with_weights(|tensors| drop(tensors.remove(a))), "has no lora_A"),
        (with_weights(|tensors| tensors.get_mut(a).unwrap().data[..4].fill(0xff)), "not finite"),
        (
            with_weights(|tensors| drop(tensors.insert(format!("{MODULE}.base_layer.bias"), tensors[a].clone()))),
            ".bias",
        ),
        (with_weights(Tensors::clear), "adapts none"),
        (changed(json!({"r": 4})), "lora_A.weight"),
        (changed(json!({"use_dora": true})), "has no lora_magnitude_vector"),
        (without_dora, "use_dora is not set"),
        (pickled, "adapter_model.bin"),
        (cut_short, WEIGHTS),
    ] {
        assert_refused(&engine, &adapter, cause);
    }
}

#[test]
fn a_rank_above_the_limit_is_refused() {
    let lora = Some(updated!(LoraConfig { max_rank: 7, ..LoraConfig::default() }));
    let engine = Engine::start(cpu(), &tiny_model("llama3"), &updated!(EngineConfig { lora, ..in_f32() })).unwrap();
    assert_refused(&engine, &Folder::of("adapters/all_linear"), "rank 8, but max_lora_rank is 7");
    engine.load_adapter(&folder("rslora")).unwrap();

    let lora = Some(updated!(LoraConfig { max_rank: usize::MAX, max_loras: usize::MAX, ..LoraConfig::default() }));
    let config = updated!(EngineConfig { lora, ..in_f32() });
    Footprint::of(&tiny_model("llama3"), &config).unwrap();
    let error = Engine::start(cpu(), &tiny_model("llama3"), &config).err().unwrap();
    assert!(error.to_string().contains("max_lora_rank must be at most 4096"), "{error}");
}
