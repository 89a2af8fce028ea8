//! Tensor and expert parallelism, on several simulated GPUs and the stand-in NCCL.

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use hilt_cuda_sim::Counters;
use hilt_executor::kernels::{Cuda, CudaOptions, Quantization};
use hilt_executor::model::Preset;
use hilt_executor::{Engine, EngineConfig, Request};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{TestServer, tiny_model, updated};
use serde_json::json;

use super::{
    GPU_FLAGS, OUTSIDE_FAMILY_TOLERANCE, assert_fixture_is_within_the_bf16_tolerance, errors_of_generated_tokens,
    simulated,
};
use crate::outside_device::cpu;
use crate::quantized_checkpoints::Fixture;
use crate::ranks::{flags, sized, sizes_for};
use crate::sliding_windows::{assert_imports_change_nothing, scored};
use crate::support::{COMPLETIONS, completion, errors_against, mean, prompt};
use crate::{draft_heads, families, lora, overlap};

fn gpus(count: usize) -> Vec<Cuda> {
    hilt_cuda_sim::install().unwrap();
    Cuda::for_ranks(0.01, CudaOptions::default(), count.try_into().unwrap()).unwrap()
}

fn config() -> EngineConfig {
    updated!(EngineConfig {
        tp_size: 2,
        max_seq_len: Some(224),
        kv_max_tokens: Some(512),
        max_batch_size: 4,
        max_num_tokens: 100,
        ..EngineConfig::for_gpu()
    })
}

fn start(model: &Path, config: &EngineConfig) -> Engine {
    Engine::start_on_ranks(gpus(config.tp_size), model, config).unwrap()
}

fn counters(ranks: usize) -> Vec<Counters> {
    (0..ranks).map(|gpu| hilt_cuda_sim::counters_on(gpu).unwrap()).collect()
}

async fn mean_error(folder: &Path, sizes: [usize; 2]) -> f64 {
    hilt_cuda_sim::install().unwrap();
    let server = TestServer::cpu(folder, &[&GPU_FLAGS[..], &flags(sizes)].concat()).await.unwrap();
    let error = mean(&errors_against(&server, folder).await);
    println!("{} at {sizes:?}: mean error {error:.4}", folder.display());
    error
}

#[tokio::test]
async fn dense_models_and_experts_are_within_the_bf16_tolerance() {
    for (model, sizes) in
        [("llama3", [2, 1]), ("llama3", [4, 1]), ("qwen3_moe", [4, 2]), ("gpt_oss", [2, 1]), ("gpt_oss", [2, 2])]
    {
        assert!(mean_error(&tiny_model(model), sizes).await < 0.1);
    }
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn hybrids_and_latent_attention_are_within_the_bf16_tolerance() {
    let is_chosen =
        |folder: &&_| ["qwen3_next", "nemotron_h", "glm4_moe_lite"].iter().any(|name| Path::ends_with(folder, name));
    for folder in families::folders().iter().map(AsRef::as_ref).filter(is_chosen) {
        for sizes in [[2, 1], sizes_for(folder).pop().unwrap()] {
            assert!(mean_error(folder, sizes).await < OUTSIDE_FAMILY_TOLERANCE);
        }
    }
}

#[tokio::test]
async fn quantized_checkpoints_are_within_the_bf16_tolerance() {
    for (name, sizes) in
        [("awq", [2, 1]), ("fp8_deepseek_v3", [2, 2]), ("gguf_granitemoehybrid", [2, 1]), ("gguf_minimax_m2", [2, 1])]
    {
        assert_fixture_is_within_the_bf16_tolerance(&Fixture::named(name), &flags(sizes)).await;
    }
}

#[tokio::test]
async fn a_decoding_step_is_one_graph_on_each_rank_with_two_all_reduces_a_layer() {
    for (model, sizes) in [("llama3", [2, 1]), ("qwen3_moe", [4, 2])] {
        let layers = hilt_executor::model::ModelConfig::read(&tiny_model(model)).unwrap().layers.len() as u64;
        let engine = start(&tiny_model(model), &sized(&config(), sizes));
        // The second run has four more steps than the first.
        let mut totals = vec![counters(sizes[0])];
        for (seed, max_tokens) in [(1, 3), (2, 7)] {
            Outcome::of(&engine, updated!(Request { max_tokens, ..Request::new(prompt(seed, 5)) })).await.unwrap();
            totals.push(counters(sizes[0]));
        }
        for ((before, between), after) in totals[0].iter().zip(&totals[1]).zip(&totals[2]) {
            let in_a_step = |count: fn(&Counters) -> u64| {
                let [before, between, after] = [before, between, after].map(count);
                ((after - between) - (between - before)) as f64 / 4.0
            };
            assert_eq!(in_a_step(|counters| counters.graph_launches), 1.0);
            assert_eq!(in_a_step(|counters| counters.round_trips), 1.0);
            // The embeddings take one more, and the logits take the all-gather.
            assert_eq!(in_a_step(|counters| counters.all_reduces), (2 * layers + 1) as f64);
            assert_eq!(in_a_step(|counters| counters.all_gathers), 1.0);
        }
    }
}

#[test]
fn each_rank_is_sent_little_more_than_its_even_share_of_the_weights() {
    for (preset, quantization, all_sizes) in [
        (Preset::Llama8b, Quantization::None, [[2, 1], [4, 1]]),
        (Preset::Llama8b, Quantization::Fp8, [[2, 1], [4, 1]]),
        (Preset::GptOss20b, Quantization::None, [[2, 1], [4, 4]]),
    ] {
        let config = updated!(EngineConfig { quantization, ..config() });
        let mut model = preset.scaled_down(1, 2);
        model.vocab = 8192;
        let uploaded = |sizes: [usize; 2]| {
            let engine = Engine::with_random_weights_on_ranks(gpus(sizes[0]), &model, &sized(&config, sizes)).unwrap();
            // That waits for the copies.
            engine.shut_down();
            counters(sizes[0]).iter().map(|counters| counters.uploaded).max().unwrap() as f64
        };
        let whole = uploaded([1, 1]);
        for sizes in all_sizes {
            let share = uploaded(sizes) / (whole / sizes[0] as f64);
            println!("{preset:?} at {sizes:?}: {share:.3} of the even share");
            assert!((1.0..=1.1).contains(&share), "{preset:?} at {sizes:?}: {share}");
        }
    }
}

#[tokio::test]
async fn overlap_drafts_and_adapters_give_the_scores_of_the_cpu() {
    let assert_scores_match = async |model: &Path, config: EngineConfig, adapters: &[&str], requests: Vec<Request>| {
        let exact = Engine::start(cpu(), model, &lora::engine::with_lora(EngineConfig::default())).unwrap();
        let engine = start(model, &config);
        let outcomes = lora::engine::with_adapters(&engine, adapters, requests.clone())
            .into_iter()
            .map(|request| Outcome::of(&engine, request));
        let outcomes = futures_util::future::join_all(outcomes).await;
        for (request, outcome) in lora::engine::with_adapters(&exact, adapters, requests).iter().zip(outcomes) {
            let error = mean(&errors_of_generated_tokens(&exact, request, &outcome.unwrap()).await);
            assert!(error < OUTSIDE_FAMILY_TOLERANCE, "{model:?}: {error}");
        }
    };
    let llama = tiny_model("llama3");
    let requests = vec![
        scored(prompt(1, 9), 8),
        scored(prompt(2, 40), 6),
        updated!(Request { max_tokens: 8, ..overlap::penalized(1) }),
    ];
    assert_scores_match(&llama, lora::engine::with_lora(config()), &["all_linear", "dora"], requests.clone()).await;
    let [_, with_draft_model] = lora::engine::with_drafts(&llama, &config());
    assert_scores_match(&llama, with_draft_model, &[], requests).await;

    let request = updated!(Request { max_tokens: 8, ..draft_heads::random_request(&mut Rng::with_seed(26)) });
    for (model, head) in draft_heads::models_and_heads(2).into_iter().step_by(4) {
        let config = updated!(EngineConfig { draft_head: draft_heads::fixed(head), ..config() });
        assert_scores_match(&model, config, &[], vec![request.clone()]).await;
    }
}

#[tokio::test]
async fn kv_is_handed_from_two_gpus_to_two_others() {
    let config = updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 32, ..config() });
    assert_imports_change_nothing(|| start(&tiny_model("gpt_oss"), &config)).await;
}

#[tokio::test]
async fn a_rank_that_faults_or_hangs_fails_the_requests_and_turns_health_red() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(config.path(), "health_config: {stall_timeout_s: 8}").unwrap();
    let args = ["--backend", "cuda", "--tp_size", "2", "--config", config.path().to_str().unwrap()];
    for (fault, causes) in
        [("fail_launch", ["rank 1 failed"; 2]), ("hang_launch", ["did not answer", "finished no step"])]
    {
        let mut running = simulated(&format!("memory_mib=64,faulty_device=1,{fault}=400"), &args).unwrap();
        // The client gives up long before the default limit would be reached.
        let endless = completion(json!({"n": 2, "max_tokens": 100, "ignore_eos": true}));
        let response = running.post(COMPLETIONS, &endless).timeout(Duration::from_secs(30)).send().await.unwrap();
        let (status, body) = (response.status(), response.text().await.unwrap());
        // A hang is noticed by the engine and by the watchdog at about the same time.
        assert!(status.is_server_error() && causes.iter().any(|cause| body.contains(cause)), "{status} {body}");
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        assert_eq!(client.get(format!("{}/health", running.url)).send().await.unwrap().status(), 503);
        assert_eq!(running.exit_code(), Some(1));
        let log = running.log();
        assert!(["1", "2"].iter().all(|end| log.contains(&format!("communicator {end} is aborted"))), "{log}");
    }
}

#[tokio::test]
async fn if_one_rank_has_no_memory_for_a_graph_then_none_uses_one() {
    let running = simulated("memory_mib=64,faulty_device=1,refuse_graphs=1", &["--tp_size", "2"]).unwrap();
    let request = completion(json!({"max_tokens": 4, "ignore_eos": true}));
    let response = running.post(COMPLETIONS, &request).send().await.unwrap();
    assert_eq!(response.status(), 200);
    assert!(running.log().contains("will have no graph"));
}

#[test]
fn what_the_machine_lacks_is_said_before_any_weights_load() {
    for (settings, args, cause) in [
        ("devices=1", "--backend cuda --tp_size 2", "2 GPUs are needed, but the driver shows 1"),
        ("devices=2", "--tp_size 4", "4 GPUs are needed, but the driver shows 2"),
        ("nccl=2800", "--tp_size 2", "2.10 or later is needed"),
        ("memory_mib=64", "--tp_size 4 --deterministic", "at most 2 GPUs"),
    ] {
        let log = simulated(settings, &Vec::from_iter(args.split(' '))).err().expect(cause);
        assert!(log.contains(cause) && !log.contains("engine on"), "{log}");
    }
    // A machine may have the real library, which then finds no real GPU.
    let log = simulated("nccl=0", &["--tp_size", "2"]).err().unwrap();
    assert!(log.contains("several GPUs need NCCL") || log.contains("ncclCommInitAll failed"), "{log}");
}
