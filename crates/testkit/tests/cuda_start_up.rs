//! Starting on a GPU that is unfit, faults or hangs. Each test says what the simulator poses as.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use hilt_testkit::{eventually, tiny_model};
use serde_json::json;

use crate::command_line::{Running, launch, serve};
use crate::cuda::{simulated, simulated_command};
use crate::support::{COMPLETIONS, completion};

async fn get(running: &Running, path: &str) -> String {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let response = client.get(format!("{}{path}", running.url)).send().await.unwrap();
    response.error_for_status().unwrap().text().await.unwrap()
}

/// Checks that it serves, and that `/health`, the metric and the log all tell of the fallback and its cause.
async fn assert_fell_back(running: Running, to: &str, cause: &str) {
    let reply = running.post(COMPLETIONS, &completion(json!({"max_tokens": 2}))).send().await.unwrap();
    assert_eq!(reply.status(), 200);
    let health = get(&running, "/health").await;
    assert!(health.starts_with("Degraded: ") && health.contains(cause), "{health}");

    let metrics = get(&running, "/metrics").await;
    let raised = metrics.lines().filter(|line| line.starts_with("trtllm_backend_fallback") && line.ends_with(" 1"));
    let raised: Vec<_> = raised.collect();
    assert!(raised.len() == 1 && raised[0].contains(&format!("to=\"{to}\"")), "{metrics}");

    let log = running.log();
    let engine = if to == "cpu" { "engine on cpu" } else { "engine on cuda (simulator, sm_90, Ampere kernels" };
    assert!(log.contains(engine) && log.lines().any(|line| line.contains("ERROR") && line.contains(cause)), "{log}");
}

#[tokio::test]
async fn a_gpu_that_cannot_serve_is_an_error_or_a_fallback_that_says_why() {
    for (settings, args, cause) in [
        ("driver=12040", &[][..], "supports CUDA 12.4, but 13.0 is needed"),
        ("capability=75", &[], "compute capability 7.5"),
        ("fail_launch=5", &[], "did not pass their start-up check"),
        ("capability=90,fail_kernel=attention", &[], "; Ampere's kernels did not pass their start-up check"),
        ("memory_mib=0", &[], "out of GPU memory"),
        ("", &["--kv-cache-dtype", "f32"], "CUDA keeps KV only in bf16"),
        ("capability=89", &["--cuda-kernels", "hopper"], "need compute capability 9.0, and the simulator has 8.9"),
        ("capability=90,fail_kernel=wgmma", &["--cuda-kernels", "hopper"], "injected fault in wgmma"),
    ] {
        let error = simulated(settings, &[&["--backend", "cuda"], args].concat()).err().expect(cause);
        assert!(error.contains(cause), "{error}");
        assert_fell_back(simulated(settings, args).unwrap(), "cpu", cause).await;
    }
    let error = simulated("memory_mib=48", &["--max-num-tokens", "60000"]).err().unwrap();
    assert!(error.contains("out of GPU memory") && !error.contains("backend: cpu"), "{error}");
}

#[tokio::test]
async fn when_hoppers_kernels_fail_in_any_way_amperes_serve() {
    for (settings, cause) in [
        ("fail_kernel=wgmma_wide_mxfp4", "an injected fault in wgmma_wide_mxfp4"),
        ("crash_kernel=wgmma", "the process that checks them ended with exit status: 70"),
        ("refuse_tensor_maps=1", "an injected refusal"),
        ("registers=128", "with 128 registers, and it would hang with fewer than 168"),
        ("fail_early_launch=1", "an injected fault"),
    ] {
        assert_fell_back(simulated(&format!("capability=90,{settings}"), &[]).unwrap(), "ampere", cause).await;
    }
}

#[tokio::test]
async fn a_kernel_that_hangs_is_killed_at_the_deadline() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "health_config: {stall_timeout_s: 20}").unwrap();
    let running = simulated("capability=90,hang_kernel=wgmma", &["--config", config.path().to_str().unwrap()]);
    assert_fell_back(running.unwrap(), "ampere", "it gave no result for 20 seconds, at the small shapes").await;
}

#[tokio::test]
async fn a_hung_probe_does_not_outlive_its_server() {
    let mut server = simulated_command("hang_kernel=", &[]).stderr(Stdio::piped()).spawn().unwrap();
    let has_child = || {
        let parent = format!("\nPPid:\t{}\n", server.id());
        let mut processes = std::fs::read_dir("/proc").unwrap().flatten();
        processes.any(|one| std::fs::read_to_string(one.path().join("status")).is_ok_and(|text| text.contains(&parent)))
    };
    eventually("the probe has started", has_child).await;
    server.kill().unwrap();
    server.wait().unwrap();
    // The probe shares the server's log, which therefore ends only when the probe does.
    let log = BufReader::new(server.stderr.take().unwrap());
    let reader = std::thread::spawn(|| log.lines().count());
    eventually("the probe has ended", || reader.is_finished()).await;
}

#[test]
fn kernels_that_have_failed_are_not_tried_again() {
    let log = simulated("capability=80,fail_kernel=gemm", &[]).unwrap().log();
    assert_eq!(log.matches("checking ").count(), 1, "{log}");
}

#[tokio::test]
async fn kernels_are_picked_by_compute_capability_or_by_name_and_neither_is_a_fallback() {
    for (settings, args, kernels) in [
        ("capability=90", &[][..], "Hopper kernels)"),
        ("capability=90,hang_kernel=wgmma", &["--cuda-kernels", "ampere"], "Ampere kernels)"),
        ("capability=100", &[], "Ampere kernels)"),
        ("refuse_graphs=1", &["--backend", "cuda"], "will have no graph"),
    ] {
        let running = simulated(settings, args).unwrap();
        assert_eq!(get(&running, "/health").await, "");
        let log = running.log();
        assert!(log.contains(kernels), "{log}");
    }
}

#[test]
fn early_launch_can_be_turned_off() {
    let mut command = simulated_command("capability=90,fail_early_launch=1", &[]);
    let log = launch(command.env("TRTLLM_ENABLE_PDL", "0")).unwrap().log();
    assert!(log.contains("Hopper kernels, without early launch"), "{log}");
}

#[test]
fn hilt_check_reports_the_kernels_that_fail_and_goes_on_to_the_others() {
    let output = Command::new(env!("CARGO_BIN_EXE_hilt-dev"))
        .args(["check", "--simulate"])
        .env("HILT_CUDA_SIM", "capability=90,multiprocessors=1,fail_kernel=wgmma")
        .output()
        .unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let (hopper, ampere) = table.split_once("Ampere kernels").expect(&table);
    assert!(hopper.contains("injected fault in wgmma") && hopper.contains("FAILED"), "{table}");
    assert!(ampere.contains("a whole gpt_oss model") && !ampere.contains("FAILED"), "{table}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn without_a_driver_or_a_gpu_it_says_so() {
    // On a machine that has one, this hides its GPUs.
    let start = |backend| {
        launch(serve(&[tiny_model("llama3").to_str().unwrap(), "--backend", backend]).env("CUDA_VISIBLE_DEVICES", ""))
    };
    assert!(start("cuda").err().unwrap().contains("NVIDIA driver"));
    assert!(start("auto").unwrap().log().contains("engine on cpu"));

    assert!(simulated("devices=0", &["--backend", "cuda"]).err().unwrap().contains("opens no GPU"));
    let log = simulated("devices=0", &[]).unwrap().log();
    assert!(log.contains("backend: cpu, since the NVIDIA driver opens no GPU"), "{log}");
}

/// Each is planted in the PTX that ships, and is about an instruction or a form of one that the simpler tests lack.
#[test]
fn the_start_up_check_catches_a_bug_in_each_of_hoppers_instructions() {
    for (bug, cause) in [
        ("bar.sync 1, 256;=>", "race"),
        ("bar.sync 1, 256;=>bar.sync 1, 288;", "deadlock"),
        ("wgmma.wait_group.sync.aligned 1;=>wgmma.wait_group.sync.aligned 2;", "missing wgmma wait"),
        ("fence.proxy.async.shared::cta;=>", "missing proxy fence"),
        // The values are no longer transposed.
        (" 1,  1,  1;=> 1,  1,  0;", "attention"),
        ("k32.f32.e4m3.e4m3=>k32.f32.e5m2.e4m3", "unknown instruction"),
        ("cvt.rn.satfinite.e4m3x2.f32=>cvt.rn.bf16x2.f32", "is off by"),
        (", 0xea;=>, 0xe8;", "is off by"),
    ] {
        let mut command = simulated_command("capability=90", &["--backend", "cuda", "--cuda-kernels", "hopper"]);
        let error = launch(command.env("HILT_CUDA_SIM_PLANT", bug)).err().expect(bug);
        assert!(error.contains(cause), "{bug}: {error}");
    }
}
