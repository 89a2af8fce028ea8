//! The built-in backends.

mod auto;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod hardware;

use std::sync::Arc;

use anyhow::ensure;
use clap::Args;

use crate::{Backend, Registry};

pub(crate) fn all() -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(auto::AutoBackend),
        Arc::new(cpu::CpuBackend),
        #[cfg(feature = "cuda")]
        Arc::new(cuda::CudaBackend::default()),
    ]
}

/// The flags of `hilt check` that narrow a fault on a GPU down.
#[derive(Debug, Default, PartialEq, Args)]
pub(crate) struct CudaCheckFlags {
    /// Check only these kernels, and in this process, where a sanitizer or a profiler can watch them
    #[arg(long, value_name = "NAME", value_parser = ["hopper", "ampere"], help_heading = "CUDA")]
    cuda_kernels: Option<String>,
    /// Launch kernels one by one, and never as a graph
    #[arg(long, help_heading = "CUDA")]
    no_cuda_graphs: bool,
    /// On Hopper, start no kernel before the last has ended
    #[arg(long, help_heading = "CUDA")]
    no_early_launch: bool,
}

impl CudaCheckFlags {
    /// The backend that `hilt check --backend NAME` checks with these flags.
    pub(crate) fn backend(self, name: &str, registry: &Registry) -> anyhow::Result<Arc<dyn Backend>> {
        if self == Self::default() {
            return registry.backend(name);
        }
        ensure!(
            matches!(name, "auto" | "cuda"),
            "--cuda-kernels, --no-cuda-graphs and --no-early-launch are for `--backend cuda`"
        );
        #[cfg(feature = "cuda")]
        return Ok(Arc::new(cuda::CudaBackend { flags: self }));
        #[cfg(not(feature = "cuda"))]
        anyhow::bail!("this build has no GPU support")
    }
}
