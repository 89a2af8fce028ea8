//! The built-in backends.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::path::Path;
use std::sync::Arc;

use hilt_executor::Executor;
use hilt_executor::kernels::check::Finding;

use self::cpu::CpuBackend;
use crate::Backend;
use crate::config::Settings;

pub(crate) fn all() -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(AutoBackend),
        Arc::new(CpuBackend),
        #[cfg(feature = "cuda")]
        Arc::new(cuda::CudaBackend),
    ]
}

/// CUDA if it is built in and a GPU passes its check, and else the CPU.
struct AutoBackend;

impl Backend for AutoBackend {
    fn name(&self) -> &str {
        "auto"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        // A model that does not fit the GPU is an error: nobody wants it served a hundred times slower.
        #[cfg(feature = "cuda")]
        match cuda::open(settings) {
            Ok(gpu) => return cuda::start(gpu, folder, settings),
            Err(cause) => tracing::warn!("backend: cpu, since {cause:#}"),
        }
        #[cfg(not(feature = "cuda"))]
        tracing::info!("backend: cpu, since this build has no GPU support");
        CpuBackend.start(folder, settings)
    }

    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        #[cfg(feature = "cuda")]
        match hilt_executor::kernels::Cuda::new(0.0) {
            Ok(_) => return cuda::CudaBackend.check(),
            Err(cause) => tracing::warn!("backend: cpu, since {cause}"),
        }
        CpuBackend.check()
    }

    #[cfg(feature = "cuda")]
    fn timings(&self, tiny: bool) -> anyhow::Result<hilt_executor::Timings> {
        cuda::CudaBackend.timings(tiny)
    }
}
