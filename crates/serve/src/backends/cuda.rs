//! `--backend cuda`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use hilt_executor::kernels::check::{self, Finding};
use hilt_executor::kernels::{Cuda, Dtype, Quantization};
use hilt_executor::{Engine, Executor, check_device};

use crate::Backend;
use crate::config::Settings;

/// trtllm-serve's.
const DEFAULT_MEMORY_FRACTION: f64 = 0.9;

pub(super) struct CudaBackend;

/// A GPU whose kernels agree with the reference.
pub(super) fn open(settings: &Settings) -> anyhow::Result<Cuda> {
    ensure!(
        settings.gpu_engine.kv_dtype == Dtype::Bf16,
        "CUDA keeps KV only in bf16, which is `--kv-cache-dtype auto`"
    );
    ensure!(
        settings.gpu_engine.quantization == Quantization::None,
        "CUDA has no kernels for --quantization int8 or int4; leave the flag out to use the GPU"
    );
    let mut gpu = Cuda::new(settings.free_gpu_memory_fraction.unwrap_or(DEFAULT_MEMORY_FRACTION))?;
    check::every_kernel(&mut gpu, settings.gpu_engine.kv_dtype)
        .context("the CUDA kernels did not pass their start-up check")?;
    Ok(gpu)
}

pub(super) fn start(gpu: Cuda, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
    tracing::info!("backend: cuda");
    Ok(Arc::new(Engine::start(gpu, folder, &settings.gpu_engine)?))
}

impl Backend for CudaBackend {
    fn name(&self) -> &str {
        "cuda"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        start(open(settings).context("--backend cuda cannot run")?, folder, settings)
    }

    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        Ok(vec![check_device(&mut Cuda::new(DEFAULT_MEMORY_FRACTION)?, Dtype::Bf16)?])
    }
}
