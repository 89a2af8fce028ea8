//! The `hilt-dev` binary: `hilt`, plus the `fake` backend, and `--simulate` to stand in for the CUDA driver.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let (simulate, args): (Vec<_>, Vec<_>) = std::env::args_os().partition(|arg| arg == "--simulate");
    if !simulate.is_empty()
        && let Err(cause) = install_simulator()
    {
        eprintln!("error: {cause}");
        return ExitCode::FAILURE;
    }
    hilt_serve::run_with(args, hilt_serve::Registry::builtin().with_backend(hilt_testkit::FakeBackend))
}

#[cfg(feature = "cuda")]
use hilt_cuda_sim::install as install_simulator;

#[cfg(not(feature = "cuda"))]
fn install_simulator() -> Result<(), String> {
    Err("--simulate needs a build with the `cuda` feature".into())
}
