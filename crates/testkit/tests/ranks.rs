//! Tensor and expert parallelism, with ranks on the CPU. `cuda/ranks.rs` has the same on simulated GPUs.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use hilt_executor::kernels::{Cpu, Dtype, Isa, Reference};
use hilt_executor::{Engine, EngineConfig, Executor, Footprint};
use hilt_serve::Registry;
use hilt_testkit::conformance::{self, Outcome};
use hilt_testkit::{FakeBackend, TestServer, settings, tiny_model, updated};
use serde_json::json;

use crate::accuracy::MODELS;
use crate::quantized_checkpoints::Fixture;
use crate::support::{
    COMPLETIONS, EMBEDDINGS, completion, errors_against, largest, llama_with_yaml, series, with_yaml,
};
use crate::{cache_tiers, disaggregation, draft_heads, families, images, later_families, lora, overlap};

pub(crate) fn sized(config: &EngineConfig, [tp_size, ep_size]: [usize; 2]) -> EngineConfig {
    updated!(EngineConfig { tp_size, ep_size, ..config.clone() })
}

/// Those of the usual pairs of `tp_size` and `ep_size` that divide this model.
pub(crate) fn sizes_for(model: &Path) -> Vec<[usize; 2]> {
    let divides = |&sizes: &_| match Footprint::of(model, &sized(&EngineConfig::default(), sizes)) {
        Ok(_) => true,
        Err(error) if error.to_string().contains("p_size") => false,
        Err(error) => panic!("{model:?}: {error}"),
    };
    [[2, 1], [2, 2], [3, 1], [4, 1], [4, 2], [4, 4]].into_iter().filter(divides).collect()
}

pub(crate) fn flags([tp_size, ep_size]: [usize; 2]) -> [&'static str; 4] {
    const NUMBERS: [&str; 5] = ["0", "1", "2", "3", "4"];
    ["--tp_size", NUMBERS[tp_size], "--ep_size", NUMBERS[ep_size]]
}

fn start(model: &Path, config: &EngineConfig) -> Engine {
    let ranks = config.tp_size.try_into().unwrap();
    let devices = Cpu::for_ranks(Isa::available()[0], ranks, ranks).unwrap();
    Engine::start_on_ranks(devices, model, config).unwrap_or_else(|error| panic!("{model:?}: {error}"))
}

fn on_two_ranks() -> EngineConfig {
    updated!(EngineConfig { tp_size: 2, max_seq_len: Some(224), step_time: None, ..EngineConfig::default() })
}

/// Gives how many sizes it has tried.
async fn assert_every_size_matches(folder: &Path) -> usize {
    let all_sizes = sizes_for(folder);
    for &sizes in &all_sizes {
        let server =
            TestServer::cpu(folder, &[&flags(sizes)[..], &["--kv-cache-dtype", "f32"]].concat()).await.unwrap();
        let error = largest(&errors_against(&server, folder).await);
        println!("{} at {sizes:?}: largest error {error:.6}", folder.display());
        assert!(error < 0.002, "{folder:?} at {sizes:?}: {error}");
    }
    all_sizes.len()
}

#[tokio::test]
async fn dense_models_and_experts_match_transformers() {
    let mut tried = Vec::new();
    for model in MODELS {
        tried.push(assert_every_size_matches(&tiny_model(model)).await);
    }
    assert_eq!(tried, [2, 2, 1, 2, 4, 2]);
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn outside_families_match_transformers() {
    for folder in families::folders() {
        assert!(assert_every_size_matches(&folder).await > 0, "{folder:?}");
    }
}

/// These have every kind of layer. The reference does not round a layer's inputs, so a weight in the wrong place shows.
#[tokio::test]
async fn every_quantized_checkpoint_matches_transformers() {
    for fixture in Fixture::all() {
        let all_sizes = sizes_for(&fixture.model);
        assert!(!all_sizes.is_empty(), "{}", fixture.name);
        for sizes in all_sizes {
            let args = ["--backend", "reference", "--kv-cache-dtype", "f32", "--max-seq-len", "256"];
            let error = largest(&fixture.errors(&[&args[..], &flags(sizes)].concat()).await);
            println!("{} at {sizes:?}: largest error {error:.6}", fixture.name);
            assert!(error < 0.002, "{} at {sizes:?}: {error}", fixture.name);
        }
    }
}

#[tokio::test]
async fn so_they_do_on_the_tuned_kernels_within_the_bound_of_one_rank() {
    for fixture in Fixture::all() {
        for sizes in sizes_for(&fixture.model) {
            let mean = fixture.mean_error(&[&["--backend", "cpu"], &flags(sizes)[..]].concat()).await;
            assert!(mean < 0.15, "{} at {sizes:?}: {mean}", fixture.name);
        }
    }
}

#[tokio::test]
async fn adapters_match_peft() {
    use lora::engine::{FOR_LLAMA, FOR_OTHER_FAMILIES, FOR_QUANTIZED_BASES, base_of, errors, folder, in_f32};
    for name in FOR_LLAMA.into_iter().chain(FOR_OTHER_FAMILIES).chain(FOR_QUANTIZED_BASES) {
        let sizes = sizes_for(&base_of(name)).pop().unwrap();
        let devices = (0..sizes[0]).map(|_| Reference::with_float_inputs()).collect();
        let engine = Engine::start_on_ranks(devices, &base_of(name), &sized(&in_f32(), sizes)).unwrap();
        let error = largest(&errors(&engine, &engine.load_adapter(&folder(name)).unwrap(), name).await);
        assert!(error < 0.002, "{name} at {sizes:?}: {error}");
    }
}

#[tokio::test]
async fn images_match_transformers() {
    use images::engine::{errors, folder, with_vision};
    let config = with_vision(updated!(EngineConfig { kv_dtype: Dtype::F32, tp_size: 2, ..EngineConfig::default() }));
    for model in ["smolvlm", "qwen3_vl_moe", "gemma4_edge"] {
        let error = largest(&errors(&start(&folder(model), &config), model).await);
        assert!(error < 0.002, "{model}: {error}");
    }
}

#[tokio::test]
async fn batching_overlap_and_speculation_change_no_bits() {
    let requests = overlap::requests(6);
    for model in [tiny_model("qwen3_moe"), later_families::model("granitemoehybrid")] {
        let alone = updated!(EngineConfig { max_batch_size: 1, enable_block_reuse: false, ..on_two_ranks() });
        let expected = overlap::run_together(&start(&model, &alone), &requests).await;
        let [_, with_draft_model] = lora::engine::with_drafts(&model, &on_two_ranks());
        let overlapped = updated!(EngineConfig {
            overlap: true,
            speculation: Some(overlap::NGRAM),
            max_num_tokens: 33,
            ..on_two_ranks()
        });
        for config in [overlapped, with_draft_model] {
            overlap::assert_same(&overlap::run_together(&start(&model, &config), &requests).await, &expected);
        }
    }
}

#[tokio::test]
async fn draft_heads_guess_as_they_do_on_one_rank() {
    let request = draft_heads::random_request(&mut Rng::with_seed(26));
    for (model, head) in draft_heads::models_and_heads(3) {
        let config = updated!(EngineConfig {
            draft_head: draft_heads::fixed(head),
            kv_dtype: Dtype::F32,
            max_seq_len: Some(160),
            ..on_two_ranks()
        });
        let mut results = Vec::new();
        for sizes in [[1, 1], [2, 1]] {
            let engine = start(&model, &sized(&config, sizes));
            results.push((Outcome::of(&engine, request.clone()).await.unwrap().ids(), engine.status().steps));
        }
        assert_eq!(results[0], results[1], "{model:?}");
    }
}

#[tokio::test]
async fn an_engine_on_ranks_keeps_the_executors_contract() {
    conformance::check(Arc::new(start(&tiny_model("llama3"), &on_two_ranks()))).await.unwrap();
}

#[tokio::test]
async fn an_evicted_prefix_comes_back_to_every_rank() {
    for model in [tiny_model("gpt_oss"), later_families::model("qwen3_5")] {
        let config = sized(&cache_tiers::small(), [2, 1]);
        cache_tiers::assert_evicted_prefix_comes_back(|config| start(&model, config), &config).await;
    }
}

#[tokio::test]
async fn kv_is_handed_between_workers_of_one_size_and_refused_by_another() {
    let config = disaggregation::worker_config();
    let worker = || llama_with_yaml(&config, &["--tp_size", "2"]);
    let (context, generation, alone) = tokio::join!(worker(), worker(), worker());
    disaggregation::assert_handoff_changes_nothing(&context, &generation, &alone).await;
    assert_eq!(series(&alone, "parallel_config_info", "tp_size=\"2\"").await, 1.0);

    let second = disaggregation::prefill(&context, COMPLETIONS, &completion(json!({}))).await;
    let (status, refusal) = llama_with_yaml(&config, &[]).await.post(COMPLETIONS, &second).await;
    assert!(status == 400 && refusal.to_string().contains("2 ranks"), "{refusal}");
}

#[test]
fn every_spelling_of_the_sizes_is_read() {
    let read = |yaml: &str, flags: &str| {
        let engine = with_yaml(yaml, &Vec::from_iter(flags.split_whitespace()))?.gpu_engine;
        Ok::<_, String>([engine.tp_size, engine.ep_size])
    };
    for (yaml, flags, sizes) in [
        ("", "--tp_size 4 --ep_size 2", [4, 2]),
        ("", "--tensor_parallel_size=4 --moe_expert_parallel_size 4", [4, 4]),
        ("", "--tensor-parallel-size 8 --enable-expert-parallel", [8, 8]),
        ("", "-tp 2 -ep", [2, 2]),
        ("", "-tp=2", [2, 1]),
        ("tensor_parallel_size: 8\nmoe_tensor_parallel_size: 2", "", [8, 4]),
        ("tensor_parallel_size: 8\nmoe_tensor_parallel_size: 2\nmoe_expert_parallel_size: 4", "", [8, 4]),
        ("tensor-parallel-size: 2\nenable-expert-parallel: true", "", [2, 2]),
        ("tensor_parallel_size: 8\nmoe_expert_parallel_size: null", "--tp_size 2", [2, 1]),
    ] {
        assert_eq!(read(yaml, flags), Ok(sizes), "{yaml} {flags}");
    }
    for (yaml, flags, cause) in [
        ("", "--tp_size 0", "--tensor-parallel-size"),
        ("", "--ep_size 8", "moe_expert_parallel_size must divide tensor_parallel_size, which is 1"),
        ("moe_tensor_parallel_size: 4", "--tp_size 4 --ep_size 2", "line 1: moe_tensor_parallel_size times"),
        ("", "-tp 4 -ep --ep_size 2", "ask for 2 groups"),
    ] {
        let error = read(yaml, flags).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn what_cannot_be_divided_is_refused_by_name() {
    for (model, flags, cause) in [
        (
            "llama3",
            "--backend cpu --tp_size 3",
            "tp_size 3 does not divide the model's 4 attention heads; of the sizes up to 8, tp_size can be 1, 2, 4",
        ),
        ("gpt_oss", "--backend cpu --tp_size 3", "neither divides the model's 2 KV heads"),
        ("qwen3_moe", "--backend cpu --tp_size 4 --ep_size 4", "ep_size 4 does not divide the model's 6 experts"),
        ("llama3", "--backend cpu --tp_size 2 --ep_size 2", "the model has no experts"),
        ("qwen3", "--backend cpu --tp_size 2 --task embed", "tp_size must be 1 for an embedding model"),
        ("llama3", "--backend auto --tp_size 64", "Pass `--backend cpu`"),
    ] {
        let model = tiny_model(model);
        let args = Vec::from_iter([model.to_str().unwrap()].into_iter().chain(flags.split(' ')));
        let error = TestServer::start(&settings(&args).unwrap(), &Registry::builtin()).await.err().expect(cause);
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
}

#[tokio::test]
async fn so_is_a_backend_that_cannot_divide_a_model_and_a_second_divided_model_on_gpus() {
    let registry = Registry::builtin().with_backend(FakeBackend);
    let error =
        TestServer::start(&settings(&["--backend", "fake", "--tp_size", "2"]).unwrap(), &registry).await.err().unwrap();
    assert!(format!("{error:#}").contains("`fake` supports only a tp_size of 1"), "{error:#}");

    let second = "models: [{model: org/second, tensor_parallel_size: 2}]";
    assert!(with_yaml(second, &["org/first", "--tp_size", "2"]).unwrap_err().contains("only one loaded model"));
    with_yaml(second, &["org/first", "--tp_size", "2", "--backend", "cpu"]).unwrap();
}

#[tokio::test]
async fn the_sizes_are_the_first_models_alone() {
    let file = json!({"tensor-parallel-size": 2, "models": [{"model": tiny_model("qwen3"), "task": "embed"}]});
    let server = llama_with_yaml(&file.to_string(), &[]).await;
    server.ok(COMPLETIONS, &completion(json!({}))).await;
    server.ok(EMBEDDINGS, &json!({"model": "qwen3", "input": "Hi"})).await;
    assert_eq!(series(&server, "parallel_config_info", "tp_size=\"2\"").await, 1.0);
}
