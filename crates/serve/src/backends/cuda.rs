//! `--backend cuda`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hilt_executor::kernels::check::{self, Finding};
use hilt_executor::kernels::{Cuda, CudaOptions, Dtype, ProbeError, Quantization, Target};
use hilt_executor::{Executor, Fallback, Timings, check_device, time_tuned_cuda, tune_cuda};

use super::{Backend, FreeMemory, engine, tile_cache};
use crate::config::{CudaCheckFlags, Environment, Settings};

/// The default share of free GPU memory for the KV cache, as in trtllm-serve.
const DEFAULT_MEMORY_FRACTION: f64 = 0.9;
/// How long `hilt check` lets a probe go without progress. It is the server's default.
const CHECK_STALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CudaBackend {
    pub(super) flags: CudaCheckFlags,
}

/// A GPU for each rank of a model, with kernels that agree with the reference.
pub(super) struct CheckedGpus {
    devices: Vec<Cuda>,
    fallback: Option<Fallback>,
}

/// Opens the GPUs with the best kernels that pass their probe.
pub(super) fn open(settings: &Settings) -> anyhow::Result<CheckedGpus> {
    let targets = match &settings.cuda_kernels {
        Some(name) => vec![named_target(name)?],
        None => Target::available()?,
    };
    ensure!(
        settings.gpu_engine.kv_dtype == Dtype::Bf16 && settings.gpu_engine.kv_integers.is_none(),
        "CUDA keeps KV only in bf16, which is `--kv-cache-dtype auto`, or in fp8"
    );
    let ranks = NonZeroUsize::new(settings.gpu_engine.tp_size).context("tp_size must not be 0")?;
    Cuda::check_ranks(ranks)?;
    let mut options = CudaOptions::default();
    options.max_graph_batch = settings.max_graph_batch;
    options.early_launch = !settings.environment.disable_early_launch;
    options.deterministic = settings.deterministic;

    let verdict = settings.hardware.gpu_check.get_or_init(|| probe(targets, options, settings.health.stall_timeout));
    let (target, fallback) = verdict.clone().map_err(anyhow::Error::msg)?;
    options.target = Some(target);
    CheckedGpus::open(options, ranks, fallback, settings)
}

/// Returns the first of `targets` whose kernels pass the probe, and the reason any earlier targets failed.
fn probe(
    targets: Vec<Target>,
    mut options: CudaOptions,
    stall_timeout: Duration,
) -> Result<(Target, Option<Fallback>), String> {
    let mut failures = Vec::new();
    for target in targets {
        options.target = Some(target);
        tracing::info!("checking {target:?}'s kernels on the GPU");
        match Cuda::probe(options, stall_timeout) {
            Ok(()) => {
                let fallback = failures.pop().map(|cause: String| Fallback::AmpereKernels(cause.into()));
                return Ok((target, fallback));
            }
            Err(cause) => {
                failures.push(format!("{target:?}'s kernels did not pass their start-up check: {cause}"));
                // A failure in this process may have corrupted its CUDA context, so no other kernels can be tried.
                if matches!(cause, ProbeError::InThisProcess(_)) {
                    break;
                }
            }
        }
    }
    Err(failures.join("; "))
}

fn named_target(name: &str) -> anyhow::Result<Target> {
    match name {
        "hopper" => Ok(Target::Hopper),
        "ampere" => Ok(Target::Ampere),
        _ => bail!("there are no CUDA kernels named `{name}`; there are: hopper, ampere"),
    }
}

impl CheckedGpus {
    fn open(
        options: CudaOptions,
        ranks: NonZeroUsize,
        fallback: Option<Fallback>,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let fraction = settings.free_gpu_memory_fraction.unwrap_or(DEFAULT_MEMORY_FRACTION);
        let mut devices = Vec::new();
        for (ordinal, mut device) in Cuda::for_ranks(fraction, options, ranks)?.into_iter().enumerate() {
            // The probe ran in its own CUDA context. Launch a few kernels to check that this context works too.
            let name = if ranks.get() > 1 { format!("GPU {ordinal}") } else { "the GPU".into() };
            check::plumbing(&mut device, Dtype::Bf16)
                .with_context(|| format!("{name} did not pass its start-up check"))?;
            let table = tile_cache::load(&device, &settings.environment);
            devices.push(device.with_tile_table(table));
        }
        Ok(Self { devices, fallback })
    }

    pub(super) fn start(self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        if let Some(fallback) = &self.fallback {
            tracing::error!("{fallback}");
        }
        tracing::info!("backend: cuda");
        let start = || engine::start(self.devices, folder, settings.gpu_engine.clone(), settings, self.fallback);
        if settings.gpu_engine.tp_size == 1 {
            return start();
        }
        let mut divided_model = settings.hardware.divided_model.lock().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            divided_model.strong_count() == 0,
            "only one loaded model may have a tensor_parallel_size above 1 on CUDA"
        );
        let executor = start()?;
        *divided_model = executor.liveness();
        Ok(executor)
    }

    /// The free memory of the first GPU, which every model uses.
    pub(super) fn free_memory(&self) -> Option<FreeMemory> {
        Some(FreeMemory { bytes: self.devices[0].free_memory().ok()?, is_on_gpu: true })
    }
}

impl CudaBackend {
    fn check_options(&self) -> anyhow::Result<CudaOptions> {
        let mut options = CudaOptions::default();
        options.target = self.flags.cuda_kernels.as_deref().map(named_target).transpose()?;
        options.early_launch = !self.flags.no_early_launch;
        options.deterministic = self.flags.deterministic;
        if self.flags.no_cuda_graphs {
            options.max_graph_batch = 0;
        }
        Ok(options)
    }
}

impl Backend for CudaBackend {
    fn name(&self) -> &str {
        "cuda"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        open(settings).context("--backend cuda cannot run")?.start(folder, settings)
    }

    fn can_pool(&self) -> bool {
        true
    }

    fn can_shard(&self) -> bool {
        true
    }

    fn free_memory(&self, settings: &Settings) -> Option<FreeMemory> {
        open(settings).ok()?.free_memory()
    }

    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        let mut options = self.check_options()?;
        if options.target.is_some() {
            let mut gpu = Cuda::with_options(DEFAULT_MEMORY_FRACTION, options)?;
            let (name, mut findings) = check_device(&mut gpu, Dtype::Bf16)?;
            findings.extend(gpu.check_at_full_load()?);
            return Ok(vec![(name, findings)]);
        }

        // All probes come first, since a GPU in exclusive mode allows only one process a context.
        let mut probes = Vec::new();
        for target in Target::available()? {
            options.target = Some(target);
            probes.push((target, options, Cuda::probe(options, CHECK_STALL_TIMEOUT)));
        }
        let mut report = Vec::new();
        for (target, options, probe) in probes {
            let error = if probe.is_ok() { 0.0 } else { f32::INFINITY };
            let verdict = Finding { name: "start-up check".into(), error, tolerance: 0.0 };
            let (name, mut findings) = match probe {
                Ok(()) => check_device(&mut Cuda::with_options(DEFAULT_MEMORY_FRACTION, options)?, Dtype::Bf16)?,
                Err(cause) => (format!("cuda ({target:?} kernels): {cause}"), Vec::new()),
            };
            findings.push(verdict);
            report.push((name, findings));
        }
        Ok(report)
    }

    fn timings(&self, tiny: bool) -> anyhow::Result<Timings> {
        let options = self.check_options()?;
        let environment = Environment::read();
        let gpu = Cuda::with_options(0.0, options)?;
        let mut table = tile_cache::load(&gpu, &environment);
        let mut gpu = gpu.with_tile_table(table.clone());
        if let Some(model) = &self.flags.tune {
            ensure!(gpu.target() == Target::Hopper, "only Hopper's kernels have tile shapes to tune");
            ensure!(!options.deterministic, "--tune cannot time shared tiles under --deterministic");
            let quantization = self.flags.quantization.map_or(Quantization::None, Quantization::from);
            table = tune_cuda(&mut gpu, model.as_deref(), quantization, tiny)?;
            tile_cache::save(&table, &gpu, &environment)?;
        }
        drop(gpu);
        Ok(time_tuned_cuda(tiny, options, &table)?)
    }
}
