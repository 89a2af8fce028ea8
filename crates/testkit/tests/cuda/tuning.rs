//! The table of Hopper's tile shapes: tuning it, keeping it, and surviving a bad one.

use std::process::Command;
use std::time::Duration;

use hilt_executor::kernels::{
    Cuda, Device, DeviceError, Expert, Gate, Quantization, Routing, Target, TileTable, TimedWeights,
};
use hilt_testkit::tiny_model;
use serde_json::json;

use super::{gpu, simulated_command};
use crate::command_line::launch;
use crate::support::read_json;

/// Tuning compares the outputs of every tiling with those of the estimated one, and fails if they differ.
#[test]
fn every_tiling_gives_the_same_outputs() {
    if gpu().target() != Target::Hopper {
        return;
    }
    for (quantization, gate) in
        [(Quantization::None, Some(Gate::SwiGlu)), (Quantization::Fp8, Some(Gate::SwiGlu)), (Quantization::Int4, None)]
    {
        let load = |gpu: &mut Cuda| TimedWeights::Rounded(quantization).load_random(gpu, (512, 128, gate)).map(drop);
        let table = gpu().tune::<DeviceError>(load, 96, 1, Duration::ZERO).unwrap();
        assert_eq!(table.entries(), 5);
    }
}

#[test]
fn so_does_every_tiling_of_many_rows_and_of_experts() {
    if gpu().target() != Target::Hopper {
        return;
    }
    let load = |gpu: &mut Cuda| {
        TimedWeights::BF16.load_random(gpu, (128, 64, None))?;
        let fp8 = TimedWeights::Rounded(Quantization::Fp8);
        let mut experts = Vec::new();
        for _ in 0..2 {
            let gate_up = fp8.load_random(gpu, (64, 128, Some(Gate::SwiGlu)))?;
            experts.push(Expert { gate_up, down: fp8.load_random(gpu, (64, 64, None))? });
        }
        gpu.group_experts(experts, Routing { top_k: 1, normalize: true }).map(drop)
    };
    let table = gpu().tune::<DeviceError>(load, 256, 1, Duration::ZERO).unwrap();
    assert_eq!(table.entries(), 2 * 8);
}

#[test]
fn an_entry_decides_the_tiles_unless_the_kernels_could_not_run_it() {
    if gpu().target() != Target::Hopper {
        return;
    }
    // With one part the layer's one tile is one block's, and otherwise all the blocks share it.
    let busiest_block = |rows: usize, parts: usize| {
        let tiling = json!({"rows": rows, "is_double": false, "parts": parts, "blocks": 1, "shared_kib": 110});
        let table: TileTable = serde_json::from_value(json!({"bf16, 2048 to 128": {"8": tiling}})).unwrap();
        gpu().with_tile_table(table).time_gemm((2048, 128, None), &[3], 1, Duration::ZERO).unwrap();
        hilt_cuda_sim::block_traffic(c"wgmma_narrow").unwrap()[0]
    };
    let all_weights = 2048 * 128 * 2;
    assert!(busiest_block(8, 1) > all_weights);
    assert!(busiest_block(7, 1) < all_weights && busiest_block(8, 0) < all_weights);
}

#[test]
fn hilt_check_keeps_the_table_and_the_server_reads_it() {
    if gpu().target() != Target::Hopper {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_hilt-dev"))
        .args([
            "check",
            "--cuda-kernels",
            "hopper",
            "--simulate",
            "--timings",
            "--tiny",
            "--quantization",
            "fp8",
            "--tune",
        ])
        .arg(tiny_model("qwen3_moe"))
        .envs([("HILT_CUDA_SIM", "capability=90,multiprocessors=1".as_ref()), ("XDG_CACHE_HOME", cache.path())])
        .current_dir(&cache)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let file = cache.path().join("hilt/tiles/simulator-sm-90-1.json");
    let table = read_json(&file);
    let layers = table.as_object().unwrap();
    assert!(layers.keys().any(|layer| layer.starts_with("fp8") && layer.ends_with("experts")), "{table}");

    let log = || launch(simulated_command("", &[]).env("XDG_CACHE_HOME", cache.path())).unwrap().log();
    assert!(log().contains(&format!("{} tuned tile shapes from", layers.len())));
    std::fs::write(&file, "{").unwrap();
    assert!(log().contains("are not used: EOF while parsing"));
}
