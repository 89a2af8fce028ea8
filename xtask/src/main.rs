//! Hilt's development commands. `cargo xtask` lists them.

mod bundle;
mod cuda;
mod dist;
mod fuzz;
mod layering;
mod nccl;
mod process;
mod released;

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, bail};

use crate::process::{cargo, run, target_folder, workspace};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  serve [ARGS]    Build and run `hilt serve ARGS`, with CUDA if there is a GPU. --simulate stands in for one
  check [ARGS]    The same for `hilt check ARGS`
  test [ARGS]     Run the tests that need no GPU and no download; ARGS go to `cargo test`
  ci              Check formatting, lints and layering
  layering        Check only which crates and modules import which
  released [ARGS] Check that code and stores from each release work with today's crates; ARGS go to its tests
  released record COMMIT
                  Build a release, and record its public items and a store that it writes
  soak [ARGS]     Overload a server with good and bad clients for ten minutes; see `soak --help`
  fuzz SECONDS [TARGETS]
                  Run cargo-fuzz on the parsers, for that long each
  dist [--cuda]   Write a release archive to target/dist
  cuda setup      Install the CUDA toolchain into .cuda
  cuda nccl       Check Hilt's bindings against the header in NVIDIA's wheel of NCCL, which it downloads
  cuda test       Check the CUDA kernels, on a simulator
  gpu bundle      Write target/gpu-bundle, which checks and times a GPU on a machine with no Rust
  gpu test [ARGS] Run that bundle's stages at tiny sizes, on the simulator
  bench           Run the Criterion benchmarks, kernels and front_end
  bench NAME      Run one of those; or adapters, disk_cache, families, gaps, gaps_while_embedding,
                  images, kv_memory, large_batch, perplexity, priority, probes, refusals, scale_out, speculation, store
                  or tenants on the CPU; or gpu_host or gpu_traffic on the simulator;
                  or gpu_accuracy or gpu_speed on a GPU";

fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args.as_slice() {
        args @ ["serve" | "check", ..] => hilt(args),
        [
            "bench",
            name @ ("adapters"
            | "disk_cache"
            | "families"
            | "gaps"
            | "gaps_while_embedding"
            | "images"
            | "kv_memory"
            | "large_batch"
            | "perplexity"
            | "priority"
            | "probes"
            | "refusals"
            | "scale_out"
            | "speculation"
            | "store"
            | "tenants"
            | "gpu_accuracy"
            | "gpu_speed"),
            args @ ..,
        ] => bench(name, args),
        ["bench", name @ ("kernels" | "front_end"), args @ ..] => criterion(&["--bench", name], args),
        ["bench", name @ ("gpu_host" | "gpu_traffic")] => cuda::bench(name),
        ["bench"] => criterion(&["--bench", "kernels", "--bench", "front_end"], &[]),
        ["soak", args @ ..] => bench("soak", args),
        ["fuzz", seconds, names @ ..] => fuzz::fuzz(seconds, names),
        ["released", "record", commit] => released::record(commit),
        ["released", args @ ..] => released::check(args),
        ["dist"] => dist::dist(false),
        ["dist", "--cuda"] => dist::dist(true),
        ["cuda", "setup"] => cuda::setup(),
        ["cuda", "nccl"] => nccl::check(),
        ["cuda", "test", args @ ..] => cuda::test(args),
        ["gpu", "bundle"] => bundle::bundle(),
        ["gpu", "test", args @ ..] => bundle::test(args),
        ["test", args @ ..] => run(cargo(&["test", "--workspace", "--locked"]).args(args)),
        ["ci"] => {
            check_formatting()?;
            run(&mut cargo(&["clippy", "--workspace", "--all-targets", "--locked", "--", "--deny", "warnings"]))?;
            layering::check()
        }
        ["layering"] => layering::check(),
        _ => bail!("no such command\n\n{USAGE}"),
    }
}

fn check_formatting() -> anyhow::Result<()> {
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    // A macro declares the model families' modules, so `cargo fmt` does not find their files.
    let mut rustfmt = Command::new("rustfmt");
    rustfmt.args(["--edition", "2024", "--check"]);
    for file in std::fs::read_dir(workspace().join("crates/executor/src/model/families"))? {
        let path = file?.path();
        rustfmt.arg(if path.is_dir() { path.join("mod.rs") } else { path });
    }
    run(&mut rustfmt)
}

/// Replaces this process with the server, so that signals reach it.
fn hilt(args: &[&str]) -> anyhow::Result<()> {
    let backend = args.windows(2).rfind(|pair| pair[0] == "--backend").map(|pair| pair[1]);
    let backend = backend.or(args.iter().find_map(|arg| arg.strip_prefix("--backend=")));
    let is_simulated = args.contains(&"--simulate");
    let mut command = cargo(&["run", "--locked"]);
    // Neither the fake nor the simulator is about speed, so the quicker build will do.
    command.args(if is_simulated || backend == Some("fake") {
        &["--bin", "hilt-dev"][..]
    } else {
        &["--bin", "hilt", "--release"]
    });
    if is_simulated || backend == Some("cuda") || (!matches!(backend, Some("cpu" | "fake")) && cuda::has_gpu()) {
        cuda::setup()?;
        command.args(["--features", "cuda"]);
    }
    Err(command.arg("--").args(args).exec()).context("could not run cargo")
}

fn bench(name: &str, args: &[&str]) -> anyhow::Result<()> {
    let program = if name == "store" { "hilt-dev" } else { "hilt" };
    let mut build = cargo(&["build", "--locked", "--release", "--bin", program]);
    if name.starts_with("gpu") {
        cuda::setup()?;
        build.args(["--features", "cuda"]);
    }
    run(&mut build)?;
    let binary = target_folder()?.join("release").join(program);
    run(Command::new("python3")
        .arg(workspace().join(format!("crates/testkit/benches/{name}.py")))
        .arg(binary)
        .args(args))
}

fn criterion(targets: &[&str], args: &[&str]) -> anyhow::Result<()> {
    run(cargo(&["bench", "--workspace", "--locked"]).args(targets).arg("--").args(args))
}
