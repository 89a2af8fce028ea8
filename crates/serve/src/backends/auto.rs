//! `--backend auto`: CUDA if it is built in and the GPU passes its check, and else the CPU.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use hilt_executor::benchmark::Benchmark;
use hilt_executor::kernels::check::Finding;
use hilt_executor::{Executor, Fallback};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{Backend, FreeMemory};
use super::{cpu, hardware};
use crate::config::Settings;

#[cfg(not(feature = "cuda"))]
const NOT_BUILT: &str = "this build has no GPU support";

pub(super) struct AutoBackend;

impl Backend for AutoBackend {
    fn name(&self) -> &str {
        "auto"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        // Do not fall back if the model does not fit the GPU: the CPU would serve it a hundred times slower.
        #[cfg(feature = "cuda")]
        let cause = match cuda::open(settings) {
            Ok(gpu) => return gpu.start(folder, settings),
            Err(cause) => format!("{cause:#}"),
        };
        #[cfg(not(feature = "cuda"))]
        let cause = NOT_BUILT;
        refuse_ranks_on_cpu(&cause, settings)?;
        let fallback = choose_cpu(cause, settings.environment.system_root.as_deref());
        cpu::start(folder, settings, fallback)
    }

    fn can_pool(&self) -> bool {
        true
    }

    fn can_shard(&self) -> bool {
        true
    }

    fn free_memory(&self, settings: &Settings) -> Option<FreeMemory> {
        #[cfg(feature = "cuda")]
        if let Ok(gpu) = cuda::open(settings) {
            return gpu.free_memory();
        }
        cpu::CpuBackend.free_memory(settings)
    }

    fn benchmark(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Benchmark> {
        #[cfg(feature = "cuda")]
        let cause = match cuda::open(settings) {
            Ok(gpu) => return Ok(Benchmark::new(gpu.start(folder, settings)?, None)),
            Err(cause) => format!("{cause:#}"),
        };
        #[cfg(not(feature = "cuda"))]
        let cause = NOT_BUILT;
        refuse_ranks_on_cpu(&cause, settings)?;
        choose_cpu(cause, settings.environment.system_root.as_deref());
        cpu::CpuBackend.benchmark(folder, settings)
    }

    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        #[cfg(feature = "cuda")]
        let cause = match hilt_executor::kernels::Target::available() {
            Ok(_) => return cuda::CudaBackend::default().check(),
            Err(cause) => cause.to_string(),
        };
        #[cfg(not(feature = "cuda"))]
        let cause = NOT_BUILT;
        choose_cpu(cause, None);
        cpu::CpuBackend.check()
    }

    #[cfg(feature = "cuda")]
    fn timings(&self, tiny: bool) -> anyhow::Result<hilt_executor::Timings> {
        cuda::CudaBackend::default().timings(tiny)
    }
}

/// Refuses to fall back to the CPU when several GPUs were requested. That implies a model too large for one GPU, which
/// the user would not want on the CPU.
fn refuse_ranks_on_cpu(cause: &impl Display, settings: &Settings) -> anyhow::Result<()> {
    let ranks = settings.engine.tp_size;
    ensure!(ranks == 1, "tp_size {ranks} cannot run on GPUs, since {cause}. Pass `--backend cpu` for ranks on the CPU");
    Ok(())
}

/// Logs why the CPU is used. That is a fallback only if the machine has a GPU.
fn choose_cpu(cause: impl Into<Arc<str>>, system_root: Option<&Path>) -> Option<Fallback> {
    let cause = cause.into();
    if !hardware::has_nvidia_gpu(system_root.unwrap_or(Path::new("/"))) {
        tracing::info!("backend: cpu, since {cause}");
        return None;
    }
    // Logged at the error level so that no log filter hides it.
    tracing::error!(
        "backend: cpu, since {cause}. This machine has a GPU, which is left idle. \
         Pass `--backend cuda` to stop instead, or `--backend cpu` if the CPU is what you want"
    );
    Some(Fallback::Cpu(cause))
}
