//! The CUDA backend, on the simulator. `cargo xtask cuda test` runs these as Ampere, and again as Hopper.

mod adapters;
mod deterministic;
mod draft_heads;
mod fp8;
mod hybrid_families;
mod mixers;
mod overlapping;
mod pooling;
mod ranks;
mod tuning;
mod vision;
mod work;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use hilt_executor::kernels::check::{self, Finding, Trial};
use hilt_executor::kernels::*;
use hilt_executor::model::Preset;
use hilt_executor::{DraftModel, Engine, EngineConfig, Event, Executor, NGram, Request, Sampling};
use hilt_testkit::{TestServer, conformance, tiny_model};
use hilt_testkit::{traffic::count_decoding, updated};
use serde_json::{Value, json};

use crate::accuracy::MODELS;
use crate::command_line::{Running, launch, serve};
use crate::quantized_checkpoints::Fixture;
use crate::support::{
    CHAT, COMPLETIONS, chat, completion, errors, errors_against, llama_with_yaml, numbers, prompt, read_json, turn,
};
use crate::{device_misuse, disaggregation, families, later_families, overlap, sliding_windows};

const GPU_FLAGS: [&str; 6] = ["--backend", "cuda", "--free-gpu-memory-fraction", "0.01", "--max-num-tokens", "200"];

/// The most that the mean error of a logprob may be, on the checkpoints in `HILT_MODEL_FAMILIES`.
const OUTSIDE_FAMILY_TOLERANCE: f64 = 0.15;

fn gpu() -> Cuda {
    hilt_cuda_sim::install().unwrap();
    Cuda::new(0.01).unwrap()
}

async fn server(model: &str) -> TestServer {
    server_of(&tiny_model(model)).await
}

async fn server_of(folder: &Path) -> TestServer {
    hilt_cuda_sim::install().unwrap();
    TestServer::cpu(folder, &GPU_FLAGS).await.unwrap()
}

/// How far the logprobs of the tokens that a GPU drew are from those that the `exact` engine gives the same tokens.
async fn errors_of_generated_tokens(exact: &Engine, request: &Request, outcome: &conformance::Outcome) -> Vec<f64> {
    assert_eq!(outcome.tokens.len(), request.max_tokens);
    let prompt = [&request.prompt[..], &outcome.ids()].concat().into();
    let scoring = updated!(Request { prompt, prompt_logprobs: Some(0), max_tokens: 1, ..request.clone() });
    let scores = conformance::Outcome::of(exact, scoring).await.unwrap().prompt_logprobs.unwrap();
    let pairs = outcome.tokens.iter().zip(&scores[request.prompt.len() - 1..]);
    pairs
        .map(|(token, expected)| f64::from(token.logprobs.as_ref().unwrap().logprob - expected.logprob).abs())
        .collect()
}

/// What one of the toolchain's programs prints.
pub(crate) fn tool(name: &str, args: &[&dyn AsRef<std::ffi::OsStr>]) -> String {
    let output = Command::new(Path::new(env!("HILT_CUDA_BIN")).join(name))
        .args(args.iter().map(|arg| arg.as_ref()))
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{name}: {text}");
    text
}

#[test]
fn no_kernel_spills_and_the_heavy_ones_use_the_tensor_cores() {
    // It covers both architectures, so once is enough.
    if gpu().target() != Target::Hopper {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (source, cubin) = (folder.path().join("module.ptx"), folder.path().join("module.cubin"));
    let mut hoppers = 0;
    for (ptx, target) in
        [(Target::Ampere, "-arch=sm_80"), (Target::Ampere, "-arch=sm_90"), (Target::Hopper, "-arch=sm_90a")]
            .into_iter()
            .flat_map(|(target, flag)| target.ptx().iter().map(move |ptx| (ptx, flag)))
    {
        std::fs::write(&source, ptx).unwrap();
        let report = tool("ptxas", &[&"-v", &target, &source, &"-o", &cubin]);
        let clean = report.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads").count();
        assert_eq!(clean, ptx.matches(".entry ").count(), "{report}");
        // This is how it says that it has made `wgmma` synchronous, or ignored `setmaxnreg`.
        assert!(!report.contains("Potential Performance Loss"), "{report}");
        let sharing = ptx.split(".entry ").filter(|kernel| kernel.contains("setmaxnreg")).count();
        // With fewer, the consumers would wait for ever for those that `setmaxnreg` asks for.
        assert_eq!(report.matches("Used 168 registers").count().min(sharing), sharing, "{report}");

        let machine_code = tool("nvdisasm", &[&"--print-code", &cubin]);
        let kernels: Vec<_> = machine_code.split("\n.text.").skip(1).collect();
        assert_eq!(kernels.len(), clean);
        for kernel in kernels {
            let is_heavy = ["gemm", "attention", "adapter"].iter().any(|kind| kernel.starts_with(kind));
            assert_eq!(kernel.contains("HMMA"), is_heavy, "{:.40}", kernel);
            let is_hoppers = kernel.starts_with("wgmma");
            let name = kernel.split(':').next().unwrap();
            // Attention widens a cache in FP8 as it loads it, which TMA cannot do.
            let is_fp8_attention = name.starts_with("wgmma_attention_fp8");
            let product = if name.contains("fp8") && !is_fp8_attention { "QGMMA" } else { "HGMMA" };
            assert_eq!(
                [kernel.contains(product), kernel.contains("UTMALDG")],
                [is_hoppers, is_hoppers && !is_fp8_attention],
                "{name}"
            );
            hoppers += usize::from(is_hoppers);
        }
    }
    assert_eq!(hoppers, 27);
}

#[test]
fn ragged_shapes_match_the_reference() {
    let (mut rng, mut gpu) = (Rng::with_seed(11), gpu());
    for _ in 0..25 {
        let trial = Trial::random(rng.u64(..), Dtype::Bf16);
        trial.check(&mut gpu).unwrap_or_else(|error| panic!("{error} in {trial:?}"));
    }
}

#[test]
fn wide_groups_and_split_windows_match_the_reference() {
    let small = Trial::small(Dtype::Bf16);
    let heads = |query| Heads { query, kv: 1, dim: 64 };
    for trial in [
        Trial { heads: heads(12), window: Some(270), steps: vec![vec![330, 1], vec![1, 1]], ..small.clone() },
        Trial { heads: heads(20), steps: vec![vec![9], vec![1]], ..small.clone() },
    ] {
        trial.check(&mut gpu()).unwrap_or_else(|error| panic!("{error} in {trial:?}"));
    }
}

#[test]
fn heads_of_up_to_512_match_the_reference() {
    let small = Trial { hidden: 16, intermediate: 16, sinks: true, ..Trial::small(Dtype::Bf16) };
    // Two of these are padded. The prompts take several blocks, and the contexts are split for decoding.
    for (dim, query, kv, window) in [(256, 2, 2, None), (192, 3, 1, Some(70)), (512, 8, 1, None), (320, 2, 1, Some(21))]
    {
        let steps = vec![vec![150, 1], vec![1, 2], vec![2, 1]];
        let trial = Trial { heads: Heads { query, kv, dim }, window, steps, ..small.clone() };
        trial.check(&mut gpu()).unwrap_or_else(|error| panic!("{error} in {trial:?}"));
    }
}

#[test]
fn optional_operations_match_the_reference() {
    for width in [2, 18, 64, 136, 512] {
        let findings = check::optional(&mut gpu(), Dtype::Bf16, width).unwrap();
        assert_eq!(findings.len(), 21);
        for finding in findings {
            finding.check().unwrap_or_else(|error| panic!("width {width}: {error}"));
        }
    }
}

#[tokio::test]
async fn shared_kv_and_longrope_give_the_same_results_with_graphs_and_overlap_on_and_off() {
    for family in ["gemma4_edge", "phi3"] {
        // This grows past the short context of the one with LongRoPE.
        let request = sliding_windows::scored(prompt(1, 60), 8);
        let mut outcomes = Vec::new();
        for (largest, overlap) in [(0, false), (usize::MAX, true)] {
            let config =
                updated!(EngineConfig { overlap, max_num_tokens: 100, step_time: None, ..EngineConfig::for_gpu() });
            let engine = Engine::start(gpu().with_max_graph_batch(largest), &later_families::model(family), &config);
            outcomes.push(conformance::Outcome::of(&engine.unwrap(), request.clone()).await.unwrap().tokens);
        }
        assert_eq!(outcomes[0], outcomes[1], "{family}");
    }
}

#[test]
fn tiles_of_many_rows_and_shared_tiles_match_the_reference() {
    let small = Trial::small(Dtype::Bf16);
    let routing = small.experts.0;
    for trial in [
        // More tiles of rows than run together, and more picks than have logits at once.
        Trial { intermediate: 200, window: Some(3), steps: vec![vec![2400]], ..small.clone() },
        // Blocks whose share of the steps ends in one tile and begins in the next.
        Trial {
            hidden: 1504,
            intermediate: 352,
            experts: (routing, Format::Mxfp4),
            steps: vec![vec![3, 2], vec![70, 1]],
            ..small.clone()
        },
        // Decoding that fills a bucket.
        Trial { steps: vec![vec![2; 35], vec![1; 35], [vec![1; 5], vec![0; 30]].concat()], ..small.clone() },
    ] {
        trial.check(&mut gpu()).unwrap_or_else(|error| panic!("{error} in {trial:?}"));
    }
}

#[tokio::test]
async fn results_are_the_same_with_graphs_and_overlap_on_and_off() {
    for model in ["llama3", "gpt_oss"] {
        let (requests, mut expected) = (overlap::requests(6), None::<Vec<_>>);
        for (largest, overlap) in [(0, false), (usize::MAX, true), (0, true), (3, false)] {
            let config = updated!(EngineConfig {
                overlap,
                max_seq_len: Some(128),
                max_num_tokens: 400,
                ..EngineConfig::for_gpu()
            });
            let engine = Engine::start(gpu().with_max_graph_batch(largest), &tiny_model(model), &config).unwrap();
            let outcomes = overlap::run_together(&engine, &requests).await;
            assert_eq!(hilt_cuda_sim::counters().unwrap().graph_launches > 0, largest > 0);
            match &expected {
                Some(expected) => overlap::assert_same(&outcomes, expected),
                None => expected = Some(outcomes),
            }
        }
    }
}

#[tokio::test]
async fn kv_is_handed_from_one_gpu_to_another_and_not_to_a_cpu() {
    hilt_cuda_sim::install().unwrap();
    let config = disaggregation::worker_config();
    let worker = || {
        llama_with_yaml(
            &config,
            &["--backend", "cuda", "--free-gpu-memory-fraction", "0.01", "--max-num-tokens", "200"],
        )
    };
    let (context, generation, alone) = (worker().await, worker().await, server("llama3").await);
    disaggregation::assert_handoff_changes_nothing(&context, &generation, &alone).await;

    let body = completion(json!({}));
    let second =
        disaggregation::generation_only(&body, &context.ok(COMPLETIONS, &disaggregation::context_only(&body)).await);
    assert_eq!(llama_with_yaml(&config, &[]).await.post(COMPLETIONS, &second).await.0, 400);
}

#[tokio::test]
async fn windowed_layers_give_blocks_back_and_hand_them_off() {
    let config = updated!(EngineConfig { kv_max_tokens: Some(256), max_num_tokens: 32, ..EngineConfig::for_gpu() });
    let engine = || Engine::start(gpu(), &tiny_model("gpt_oss"), &config).unwrap();
    sliding_windows::assert_imports_change_nothing(engine).await;
}

#[tokio::test]
async fn a_decoding_step_is_one_round_trip_and_reads_everything_once() {
    let one_layer = |preset: Preset, divisor| {
        let mut model = preset.scaled_down(1, divisor);
        model.vocab = 64;
        model
    };
    // In the last, KV is a quarter of the bytes.
    let models = [
        (one_layer(Preset::Llama8b, 4), 32),
        (one_layer(Preset::GptOss20b, 2), 32),
        (one_layer(Preset::Llama8b, 16), 1024),
    ];
    for (model, context) in models {
        let counts = count_decoding(&model, context).await.unwrap();
        println!("{counts:?}");
        assert_eq!((counts.round_trips, counts.graph_launches), (1.0, 1.0));
        // Ampere's GEMMs merge slices a whole tile at a time, which outweighs layers as small as these.
        let most = if gpu().target() == Target::Hopper { 1.1 } else { f64::INFINITY };
        assert!((1.0..=most).contains(&(counts.bytes / counts.least_bytes)), "{counts:?}");
    }
    let launches = async |layers| count_decoding(&Preset::Llama8b.scaled_down(layers, 64), 32).await.unwrap().launches;
    assert_eq!(launches(2).await - launches(1).await, 9.0);
}

#[test]
fn draws_pipelining_and_block_transfers_match_the_reference() {
    let (mut rng, mut gpu) = (Rng::with_seed(3), gpu());
    for vocab in [1, 7, 33, 300, 1500] {
        check::draws(&mut gpu, rng.u64(..), vocab).unwrap().iter().try_for_each(Finding::check).unwrap();
    }
    check::plumbing(&mut gpu, Dtype::Bf16).unwrap();
}

#[test]
fn the_full_load_check_takes_every_block_twice_round_its_pipeline() {
    let mut gpu = gpu();
    for finding in gpu.check_at_full_load().unwrap() {
        println!("{finding:?}");
        finding.check().unwrap();
    }
    if gpu.target() == Target::Hopper {
        let fp8 = [c"wgmma_narrow_gated_fp8", c"wgmma_wide_gated_fp8"];
        for kernel in
            [c"wgmma_narrow", c"wgmma_narrow_mxfp4", c"wgmma_wide", c"wgmma_wide_mxfp4"].into_iter().chain(fp8)
        {
            assert!(hilt_cuda_sim::pipeline_laps(kernel).unwrap() >= 2, "{kernel:?}");
        }
    }
}

#[test]
fn misuse_is_stopped_on_the_host_and_never_faults_the_gpu() {
    device_misuse::assert_bad_batches_panic(gpu(), Dtype::Bf16);
    device_misuse::assert_bad_picks_give_no_token(gpu(), Dtype::Bf16);
    device_misuse::assert_impossible_shapes_are_refused(gpu(), Dtype::Bf16);
}

#[test]
fn offsets_into_kv_and_weights_pass_32_bits() {
    // A block has 8,192 elements, so these sequences live past element 2³².
    let mut gpu = gpu();
    Trial { unused_blocks: (1 << 19) + 5, ..Trial::small(Dtype::Bf16) }.check(&mut gpu).unwrap();

    // So does this table's last row, in bytes. The rest is NaN, which the simulator keeps for free.
    let (rows, inputs) = ((1 << 17) + 1, 1 << 14);
    let read = |first: usize, out: &mut [u8]| {
        out.fill(if first == rows - 1 { 0x40 } else { 0xff });
        Ok(())
    };
    let source = MatrixSource {
        format: Format::Float(Dtype::Bf16),
        rows,
        inputs,
        read: &read,
        bias: None,
        gate: None,
        quantization: Quantization::None,
    };
    let (table, mut x) = (gpu.load_matrix(&source).unwrap(), gpu.alloc_buffer(1, inputs).unwrap());
    let sequences = vec![Sequence { start: 0, len: 1, blocks: vec![0] }];
    gpu.begin(Batch { tokens: vec![Input::Token(rows as u32 - 1)], sequences, picks: Vec::new() });
    gpu.embed(&table, &mut x);
    assert!(gpu.read(&x).unwrap() == vec![3.0; inputs]);
}

#[tokio::test]
async fn it_conforms() {
    let config = updated!(EngineConfig {
        max_seq_len: Some(256),
        kv_max_tokens: Some(1024),
        max_num_tokens: 100,
        speculation: Some(NGram { max_draft_len: 4, max_matching_ngram_size: 2, is_use_oldest: true }),
        ..EngineConfig::for_gpu()
    });
    conformance::check(Arc::new(Engine::start(gpu(), &tiny_model("llama3"), &config).unwrap())).await.unwrap();
}

#[tokio::test]
async fn a_draft_model_runs_beside_the_model_and_mostly_guesses_right_if_it_is_the_same() {
    let folder = tiny_model("gpt_oss");
    let config = updated!(EngineConfig {
        max_seq_len: Some(256),
        kv_max_tokens: Some(512),
        max_num_tokens: 100,
        draft_model: Some(updated!(DraftModel { adapts_length: false, ..DraftModel::new(&folder, 3) })),
        ..EngineConfig::for_gpu()
    });
    let engine = Engine::start(gpu(), &folder, &config).unwrap();
    let sampling = updated!(Sampling { temperature: 0.0, ..Sampling::default() });
    let request = updated!(Request { max_tokens: 24, sampling, ..Request::new([7; 40]) });
    let mut generation = engine.generate(request).await.unwrap();
    let mut totals = (0, 0);
    while let Some(event) = generation.next().await {
        if let Event::Finished(_, metrics) = event {
            totals = metrics.drafts.totals();
        }
    }
    // On a GPU the last bits of a logit depend on the batch, so a near tie may go the other way.
    let (drafted, accepted) = totals;
    assert!(accepted > 0 && 2 * accepted > drafted, "{accepted} of {drafted}");
}

#[tokio::test]
async fn every_checkpoint_is_within_the_bf16_tolerance() {
    for model in MODELS {
        let server = server(model).await;
        let errors = errors(&server, model).await;
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        println!("{model}: mean error {mean:.4}");
        assert!(mean < 0.1, "{model}: {mean}");

        // Decoding has kernels of its own.
        let prompt = &read_json(&tiny_model(model).join("expected.json"))["prompts"][1];
        let body =
            json!({"prompt": prompt["ids"], "temperature": 0, "max_tokens": 8, "ignore_eos": true, "logprobs": 0});
        let scores = numbers(&server.ok(COMPLETIONS, &body).await["choices"][0]["logprobs"]["token_logprobs"]);
        let errors =
            scores.iter().zip(numbers(&prompt["greedy_logprobs"])).map(|(got, expected)| (got - expected).abs());
        assert!(errors.sum::<f64>() / 8.0 < 0.1, "{model}: {scores:?}");
    }
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn every_outside_family_is_within_the_bf16_tolerance() {
    for folder in families::folders() {
        let errors = errors_against(&server_of(&folder).await, &folder).await;
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        println!("{}: mean error {mean:.4}", folder.display());
        assert!(mean < OUTSIDE_FAMILY_TOLERANCE);
    }
}

#[test]
fn quantized_and_encoded_layers_match_the_reference() {
    let gpu = &mut gpu();
    let mut findings = check::quantized(gpu, 70, 100).unwrap();
    findings.extend(check::encoded(gpu, [1, 1], &[1]).unwrap());
    // These rows are long enough to be split between blocks.
    findings.extend(check::encoded(gpu, [70, 530], &[3, 70]).unwrap());
    assert!(findings.len() > 2 * check::encodings().len());
    findings.iter().try_for_each(Finding::check).unwrap();
}

/// A row of 2,848 inputs has more steps than two laps of any pipeline, and ends in part of one.
#[test]
fn every_packed_format_goes_twice_round_its_pipeline() {
    let mut gpu = gpu();
    if gpu.target() != Target::Hopper {
        return;
    }
    let formats = [
        (TimedWeights::Named("NVFP4"), [c"wgmma_narrow_nvfp4", c"wgmma_wide_nvfp4"]),
        (TimedWeights::Named("GPTQ"), [c"wgmma_narrow_affine4", c"wgmma_wide_affine4"]),
        (TimedWeights::Named("Q4_K"), [c"wgmma_narrow_two_level4", c"wgmma_wide_two_level4"]),
        (TimedWeights::Named("Q4_0"), [c"wgmma_narrow_table4", c"wgmma_wide_table4"]),
        (TimedWeights::Named("W8A8"), [c"wgmma_narrow_int8", c"wgmma_wide_int8"]),
        (TimedWeights::Named("FP8 in blocks"), [c"wgmma_narrow_fp8", c"wgmma_wide_fp8"]),
    ];
    let multiprocessors = gpu.card().1;
    for (weights, [narrow, wide]) in formats {
        // Each block gets a whole tile, and a multiprocessor has two narrow ones.
        for (kernel, rows, blocks) in [(narrow, 5, 2 * multiprocessors), (wide, 70, multiprocessors)] {
            // The timings compare outputs with the reference.
            gpu.time_linear(weights, (2848, 128 * blocks, None), &[rows], 1, Duration::ZERO).unwrap();
            assert!(hilt_cuda_sim::pipeline_laps(kernel).unwrap() >= 2, "{kernel:?}");
        }
    }
}

/// Hopper rounds the inputs of layers in FP8, which the expected logprobs do not. What that costs in f32 is set aside.
async fn assert_fixture_is_within_the_bf16_tolerance(fixture: &Fixture, flags: &[&str]) {
    let mut of_fp8 = 0.0;
    hilt_cuda_sim::install().unwrap();
    if (fixture.name.contains("fp8") || fixture.name == "ct_mixed") && gpu().rounding().multiplies_in_fp8 {
        of_fp8 = fixture.mean_error(&["--backend", "fp8-reference", "--max-seq-len", "256"]).await;
    }
    let mean = fixture.mean_error(&[&GPU_FLAGS, flags].concat()).await;
    println!("{} {flags:?}: mean error {mean:.4}, and {of_fp8:.4} from inputs in FP8 alone", fixture.name);
    assert!(mean - of_fp8 < 0.1, "{}: {mean}", fixture.name);
}

#[tokio::test]
async fn every_quantized_checkpoint_is_within_the_bf16_tolerance() {
    for fixture in Fixture::all() {
        assert_fixture_is_within_the_bf16_tolerance(&fixture, &[]).await;
    }
}

/// The bounds are those that the CPU has.
#[tokio::test]
async fn the_quantization_flag_loses_about_what_its_bits_imply() {
    hilt_cuda_sim::install().unwrap();
    for model in ["qwen3_moe", "gpt_oss"] {
        let mean_error = async |kind| {
            let args = [&GPU_FLAGS[..], &["--quantization", kind]].concat();
            let errors = errors(&TestServer::cpu(&tiny_model(model), &args).await.unwrap(), model).await;
            errors.iter().sum::<f64>() / errors.len() as f64
        };
        let (int8, int4) = (mean_error("int8").await, mean_error("int4").await);
        println!("{model}: mean errors {int8:.4} and {int4:.4}");
        assert!(int8 < 0.4 && (2.0..10.0).contains(&(int4 / int8)), "{model}");
    }
}

#[tokio::test]
async fn harmony_and_a_grammar_run_on_it() {
    let messages = json!([{"role": "user", "content": "What is 2 + 2?"}]);
    let body = json!({"messages": messages, "temperature": 0, "response_format": {"type": "regex", "regex": "[5-7]"}});
    let turn = turn(&server("parrot").await, &body).await;
    assert!(
        turn["reasoning"] == "Simple sum. Answer four." && "567".contains(turn["content"].as_str().unwrap()),
        "{turn}"
    );
}

/// A server process on a small simulated GPU, which its start-up check is quick to fill.
pub(crate) fn simulated_command(settings: &str, args: &[&str]) -> Command {
    let model = tiny_model("llama3");
    let mut command = serve(&[&[model.to_str().unwrap(), "--simulate", "--max-num-tokens", "64"], args].concat());
    let inherited = std::env::var("HILT_CUDA_SIM").unwrap_or_default();
    command.env("HILT_CUDA_SIM", format!("{inherited},multiprocessors=1,{settings}"));
    command
}

pub(crate) fn simulated(settings: &str, args: &[&str]) -> Result<Running, String> {
    launch(&mut simulated_command(settings, args))
}

#[test]
fn the_pool_is_a_share_of_the_free_memory() {
    let tokens = |share| {
        let log = simulated("memory_mib=256", &["--free_gpu_memory_fraction", share]).unwrap().log();
        assert!(log.contains("engine on cuda"), "{log}");
        log.split("KV cache ").last().unwrap().split(' ').next().unwrap().parse::<f64>().unwrap()
    };
    assert!((tokens("0.8") / tokens("0.2") - 4.0).abs() < 0.01);
}

#[tokio::test]
async fn a_fault_fails_the_requests_in_flight_and_turns_health_red_and_ends_the_process() {
    // The start-up check has fewer launches than this, and the second request has more.
    let mut running = simulated("memory_mib=64,fail_launch=1500", &["--backend", "cuda"]).unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let post = async |path: &str, body: Value| {
        let response = running.post(path, &body).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    assert_eq!(post(CHAT, chat(json!({"max_tokens": 2}))).await.0, 200);
    let (status, body) = post(COMPLETIONS, completion(json!({"n": 3, "max_tokens": 200, "ignore_eos": true}))).await;
    assert!(status == 500 && body.contains("injected fault"), "{body}");
    assert_eq!(client.get(format!("{}/health", running.url)).send().await.unwrap().status(), 503);
    assert_eq!(running.exit_code(), Some(1));
}

#[test]
fn hilt_check_passes_and_its_timings_run() {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_hilt-dev"))
        .args(["check", "--backend", "cuda", "--simulate", "--timings", "--tiny"])
        .env("HILT_CUDA_SIM", format!("{},multiprocessors=2", std::env::var("HILT_CUDA_SIM").unwrap_or_default()))
        .current_dir(&folder)
        .output()
        .unwrap();
    let table = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("{table}");
    assert!(
        output.status.success() && table.starts_with("cuda (simulator") && table.contains("a whole gpt_oss model"),
        "{table}"
    );
    assert!(table.contains("Ampere kernels") && table.contains("Hopper kernels") == (gpu().target() == Target::Hopper));

    let report = read_json(&folder.path().join("hilt-timings.json"));
    for name in [
        "llama-3.1-8b down, 70 rows",
        "gpt-oss-20b attention, decode 2",
        "gpt-oss-20b decode 3 after 40",
        "deltanet recurrence, prefill 1",
        "latent attention of 128 heads, decode 3",
    ] {
        let timing = report["timings"].as_array().unwrap().iter().find(|timing| timing["name"] == name).unwrap();
        assert!(table.contains(name) && timing["share_of_ceiling"].as_f64().unwrap() > 0.0, "{timing}");
    }
}
