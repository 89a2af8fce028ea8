//! `--backend cuda`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use hilt_executor::kernels::check::{self, Finding};
use hilt_executor::kernels::{Cuda, Dtype, Quantization, Target};
use hilt_executor::{Engine, Executor, Timings, check_device, time_cuda};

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
    let fraction = settings.free_gpu_memory_fraction.unwrap_or(DEFAULT_MEMORY_FRACTION);
    let named =
        settings.cuda_kernels.as_deref().map(|name| if name == "hopper" { Target::Hopper } else { Target::Ampere });
    let open = |target| {
        let mut gpu = Cuda::with_target(fraction, target)?.with_max_graph_batch(settings.max_graph_batch);
        check::every_kernel(&mut gpu, Dtype::Bf16).context("the CUDA kernels did not pass their start-up check")?;
        anyhow::Ok(gpu)
    };
    // Where Ampere's kernels were the first choice, or the driver has faulted, they fail in the same way.
    open(named).or_else(|cause| match named.is_none().then(|| open(Some(Target::Ampere))) {
        Some(Ok(gpu)) => {
            tracing::warn!("Ampere's kernels are used, since Hopper's failed: {cause:#}");
            Ok(gpu)
        }
        _ => Err(cause),
    })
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
        let mut gpus = vec![Cuda::new(DEFAULT_MEMORY_FRACTION)?];
        if gpus[0].target() != Target::Ampere {
            gpus.push(Cuda::with_target(DEFAULT_MEMORY_FRACTION, Some(Target::Ampere))?);
        }
        gpus.iter_mut().map(|gpu| Ok(check_device(gpu, Dtype::Bf16)?)).collect()
    }

    fn timings(&self, tiny: bool) -> anyhow::Result<Timings> {
        Ok(time_cuda(tiny)?)
    }
}
