//! The built-in backends.

mod auto;
mod backend;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod engine;
mod hardware;
#[cfg(feature = "cuda")]
mod tile_cache;

use std::sync::Arc;

pub use self::backend::{Backend, FreeMemory};
pub(crate) use self::cpu::check_settings as check_cpu_settings;
use crate::config::CudaCheckFlags;

pub(crate) fn all() -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(auto::AutoBackend),
        Arc::new(cpu::CpuBackend),
        #[cfg(feature = "cuda")]
        Arc::new(cuda::CudaBackend::default()),
    ]
}

/// The CUDA backend, set up as these flags of `hilt check` ask.
#[cfg(feature = "cuda")]
pub(crate) fn cuda_with(flags: CudaCheckFlags) -> anyhow::Result<Arc<dyn Backend>> {
    Ok(Arc::new(cuda::CudaBackend { flags }))
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn cuda_with(_: CudaCheckFlags) -> anyhow::Result<Arc<dyn Backend>> {
    anyhow::bail!("this build has no GPU support")
}
