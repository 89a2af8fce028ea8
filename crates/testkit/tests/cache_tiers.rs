//! The prefix cache in host memory and on the disk.

use std::path::{Path, PathBuf};

use hilt_executor::kernels::{Dtype, KvIntegers, Quantization};
use hilt_executor::{DiskCache, Engine, EngineConfig, Executor, Request, Token};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{eventually, tiny_model, updated};
use serde_json::json;
use tempfile::TempDir;

use crate::command_line::{launch, serve};
use crate::later_families::model;
use crate::outside_device::{OutsideDevice, cpu};
use crate::sliding_windows::scored;
use crate::support::{Folder, prompt, with_yaml};

/// The whole blocks of [`request`] before its last token.
const REUSABLE: usize = 192;

/// Full attention, windows, recurrent state and latent attention.
fn models() -> [PathBuf; 4] {
    [tiny_model("llama3"), tiny_model("gpt_oss"), model("qwen3_5"), model("deepseek_v3")]
}

fn request(seed: u64) -> Request {
    scored(prompt(seed, 200), 8)
}

/// A pool for one request.
pub(crate) fn small() -> EngineConfig {
    updated!(EngineConfig {
        max_seq_len: Some(224),
        kv_max_tokens: Some(224),
        max_batch_size: 1,
        max_snapshots: Some(0),
        ..EngineConfig::default()
    })
}

fn on_disk(folder: &TempDir) -> EngineConfig {
    updated!(EngineConfig { disk_cache: Some(DiskCache::new(folder.path(), 1 << 30)), ..small() })
}

async fn run(engine: &Engine, request: Request) -> (Vec<Token>, usize) {
    let outcome = Outcome::of(engine, request).await.unwrap();
    (outcome.tokens, outcome.metrics.cached_tokens)
}

/// Runs a request in an engine of its own.
async fn run_once(model: &Path, config: &EngineConfig, request: Request) -> (Vec<Token>, usize) {
    let engine = Engine::start(cpu(), model, config).unwrap();
    let result = run(&engine, request).await;
    engine.shut_down();
    result
}

fn entries(folder: &TempDir) -> Vec<PathBuf> {
    let files = std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|extension| extension == "kv")).collect()
}

/// The tests of CUDA run this too.
pub(crate) async fn assert_evicted_prefix_comes_back(start: impl Fn(&EngineConfig) -> Engine, config: &EngineConfig) {
    for (host_cache_bytes, is_kept) in [(0, false), (1 << 30, true), (100, false)] {
        let engine = start(&updated!(EngineConfig { host_cache_bytes, ..config.clone() }));
        // A GPU's bits depend on the batch, so what is expected is the result of a hit, or of a miss, on the device.
        let (missed, _) = run(&engine, request(1)).await;
        let (hit, _) = run(&engine, request(1)).await;
        for other in 2..5 {
            run(&engine, request(other)).await;
        }
        assert_eq!(run(&engine, request(1)).await, if is_kept { (hit, REUSABLE) } else { (missed, 0) });
        assert!(engine.status().lower_tiers.host_bytes <= host_cache_bytes);
    }
}

#[tokio::test]
async fn an_evicted_prefix_comes_back_from_host_memory_with_the_same_bits() {
    for model in models() {
        assert_evicted_prefix_comes_back(|config| Engine::start(cpu(), &model, config).unwrap(), &small()).await;
    }
    let released =
        |config: &EngineConfig| Engine::start(OutsideDevice::new(|| {}), &tiny_model("llama3"), config).unwrap();
    assert_evicted_prefix_comes_back(released, &small()).await;
}

#[tokio::test]
async fn a_prefix_comes_back_from_the_disk_after_a_restart_with_the_same_bits() {
    // All the models share one folder.
    let folder = TempDir::new().unwrap();
    for model in models() {
        let config = updated!(EngineConfig { kv_integers: Some(KvIntegers::Int16), ..on_disk(&folder) });
        let (expected, cached) = run_once(&model, &config, request(1)).await;
        assert_eq!(cached, 0);
        assert_eq!(run_once(&model, &config, request(1)).await, (expected, REUSABLE), "{model:?}");
    }
}

#[tokio::test]
async fn nothing_is_reused_under_other_weights_settings_arithmetic_or_salt() {
    let folder = TempDir::new().unwrap();
    let config = on_disk(&folder);
    let model = Folder::of("llama3");
    run_once(model.path(), &config, request(1)).await;

    let one_weight = Folder::of("llama3");
    one_weight.edit_weights(|tensors| tensors.get_mut("model.layers.0.self_attn.k_proj.weight").unwrap().data[0] ^= 1);
    let other_norms = Folder::of("llama3");
    other_norms.set("config.json", json!({"rms_norm_eps": 1e-4}));
    for changed in [one_weight, other_norms] {
        assert_eq!(run_once(changed.path(), &config, request(1)).await.1, 0);
    }
    for changed in [
        updated!(EngineConfig { quantization: Quantization::Int8, ..config.clone() }),
        updated!(EngineConfig { kv_dtype: Dtype::F32, ..config.clone() }),
        updated!(EngineConfig { kv_integers: Some(KvIntegers::Int16), ..config.clone() }),
    ] {
        assert_eq!(run_once(model.path(), &changed, request(1)).await.1, 0, "{changed:?}");
    }
    let salted = updated!(Request { cache_salt: Some("other".into()), ..request(1) });
    assert_eq!(run_once(model.path(), &config, salted).await.1, 0);
    let other_kernels = Engine::start(hilt_executor::kernels::Reference::default(), model.path(), &config).unwrap();
    assert_eq!(run(&other_kernels, request(1)).await.1, 0);

    // The same files in another place are the same model.
    assert_eq!(run_once(Folder::of("llama3").path(), &config, request(1)).await.1, REUSABLE);
}

#[tokio::test]
async fn another_workers_kv_and_what_is_built_on_it_stay_off_the_disk() {
    let folder = TempDir::new().unwrap();
    let model = tiny_model("llama3");
    let exporter = Engine::start(cpu(), &model, &small()).unwrap();
    let exported = Outcome::of(&exporter, updated!(Request { export_kv: true, ..request(1) })).await.unwrap();
    let engine = Engine::start(cpu(), &model, &on_disk(&folder)).unwrap();
    let importing = updated!(Request { imported_kv: exported.kv.unwrap(), ..request(1) });
    assert_eq!(run(&engine, importing).await.1, REUSABLE);
    eventually("nothing is left to save", || engine.status().lower_tiers.unsaved == 0).await;
    assert_eq!(entries(&folder).len(), 0);
    assert_eq!(run(&engine, request(1)).await.1, 0);
}

#[tokio::test]
async fn damaged_files_cost_only_a_recomputation_and_are_replaced() {
    let damages: [fn(&Path, &Path); 5] = [
        |file, _| std::fs::remove_file(file).unwrap(),
        |file, _| std::fs::write(file, b"").unwrap(),
        |file, other| std::fs::write(file, std::fs::read(other).unwrap()).unwrap(),
        |file, _| std::fs::write(file, [std::fs::read(file).unwrap(), vec![0]].concat()).unwrap(),
        |file, _| {
            let mut bytes = std::fs::read(file).unwrap();
            bytes[1000] ^= 4;
            std::fs::write(file, bytes).unwrap();
        },
    ];
    for model in [tiny_model("llama3"), model("qwen3_5")] {
        let folder = TempDir::new().unwrap();
        let config = on_disk(&folder);
        let (expected, _) = run_once(&model, &config, request(1)).await;
        for damage in damages {
            // The engine has listed the files by the time that they are damaged.
            let engine = Engine::start(cpu(), &model, &config).unwrap();
            let files = entries(&folder);
            for file in &files[1..] {
                damage(file, &files[0]);
            }
            let (tokens, cached) = run(&engine, request(1)).await;
            assert!(tokens == expected && cached <= 32 && engine.status().lower_tiers.failures > 0);
            engine.shut_down();
            assert_eq!(run_once(&model, &config, request(1)).await, (expected.clone(), REUSABLE));
        }
    }
}

#[tokio::test]
async fn a_disk_that_takes_no_writes_costs_nothing() {
    let folder = TempDir::new().unwrap();
    let engine = Engine::start(cpu(), &tiny_model("llama3"), &on_disk(&folder)).unwrap();
    drop(folder);
    let (expected, _) = run(&engine, request(1)).await;
    run(&engine, request(2)).await;
    assert_eq!(run(&engine, request(1)).await, (expected, 0));
    eventually("every write has failed", || engine.status().lower_tiers.unsaved == 0).await;
    let tiers = engine.status().lower_tiers;
    assert!(tiers.failures >= 12 && tiers.disk_bytes == 0, "{tiers:?}");
}

#[tokio::test]
async fn the_folder_stays_within_its_size_keeps_the_start_of_a_prompt_and_spares_other_files() {
    let folder = TempDir::new().unwrap();
    let model = tiny_model("llama3");
    let notes = folder.path().join("notes.kv.part");
    std::fs::write(&notes, "mine").unwrap();
    run_once(&model, &on_disk(&folder), request(1)).await;
    let file_bytes = entries(&folder)[0].metadata().unwrap().len().next_multiple_of(4096);

    // The limit is lowered below what the folder holds.
    let config = updated!(EngineConfig { disk_cache: Some(DiskCache::new(folder.path(), 4 * file_bytes)), ..small() });
    assert_eq!(run_once(&model, &config, request(1)).await.1, 4 * 32);
    assert_eq!(run_once(&model, &config, request(2)).await.1, 0);
    assert_eq!(run_once(&model, &config, request(2)).await.1, 4 * 32);
    assert!(entries(&folder).len() == 4 && notes.exists());
}

#[test]
fn bad_settings_are_refused_by_name() {
    for (yaml, message) in [
        ("{max_size_gib: 1}", "disk_cache needs a path"),
        ("{path: kv, max_size_gib: 0}", "max_size_gib must be above 0"),
        ("{path: kv, size: 1}", "kv_cache_config.disk_cache.size"),
    ] {
        let error = with_yaml(&format!("kv_cache_config:\n  disk_cache: {yaml}\n"), &[]).err().unwrap();
        assert!(error.contains(message), "{error}");
    }

    let model = Folder::of("llama3");
    model.write(
        "hilt.yaml",
        format!("kv_cache_config:\n  disk_cache:\n    path: {}\n", model.file("config.json").display()),
    );
    let config = model.file("hilt.yaml");
    let error =
        launch(&mut serve(&[model.arg(), "--backend", "cpu", "--config", config.to_str().unwrap()])).err().unwrap();
    assert!(error.contains("cannot be used as a folder"), "{error}");
}
