//! `--backend cpu`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, PoisonError};

use anyhow::{Context, ensure};
use hilt_executor::benchmark::{Benchmark, Roofline};
use hilt_executor::kernels::check::{self, Finding};
use hilt_executor::kernels::{Cpu, Device, Dtype, Isa, default_threads, memory_left};
use hilt_executor::model::ModelConfig;
use hilt_executor::{Engine, EngineConfig, Executor, Fallback, check_device, select_cpu};

use super::{Backend, FreeMemory, engine};
use crate::config::Settings;

pub(super) struct CpuBackend;

pub(super) fn start(
    folder: &Path,
    settings: &Settings,
    fallback: Option<Fallback>,
) -> anyhow::Result<Arc<dyn Executor>> {
    let (checked, config) = open(settings)?;
    let isa = checked.isa();
    if let Some(ranks) = NonZeroUsize::new(config.tp_size).filter(|ranks| ranks.get() > 1) {
        drop(checked);
        return engine::start(Cpu::for_ranks(isa, settings.threads, ranks)?, folder, config, settings, fallback);
    }
    // All models share the thread pool that was created for the first.
    let cpu =
        settings.hardware.cpu.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(checked).share_with(isa);
    engine::start(vec![cpu], folder, config, settings, fallback)
}

/// Refuses settings that the CPU cannot run with. This needs no model and starts no threads.
pub(crate) fn check_settings(settings: &Settings) -> anyhow::Result<()> {
    ensure!(!settings.engine.kv_fp8, "a KV cache in `fp8` is for CUDA. On the CPU, `int8` is as small");
    candidates(settings).map(drop)
}

/// Returns the CPU device with the fastest kernels that pass their check, and the engine config for those kernels.
fn open(settings: &Settings) -> anyhow::Result<(Cpu, EngineConfig)> {
    if settings.free_gpu_memory_fraction.is_some() {
        tracing::warn!("free_gpu_memory_fraction has no effect on the CPU");
    }
    check_settings(settings)?;
    let mut config = settings.engine.clone();
    let cpu = select_cpu(&candidates(settings)?, settings.threads, &config)?;
    if settings.is_kv_type_automatic && config.kv_dtype == Dtype::F16 {
        config.kv_integers = config.kv_integers.or(cpu.isa().fastest_kv());
    }
    Ok((cpu, config))
}

/// The kernels that the settings allow, fastest first.
fn candidates(settings: &Settings) -> anyhow::Result<Vec<Isa>> {
    let Some(name) = &settings.cpu_kernels else {
        // An f32 KV cache implies exact arithmetic throughout.
        return Ok(if settings.engine.kv_dtype == Dtype::F32 { Isa::available() } else { Isa::all() });
    };
    let all = Isa::all();
    let named = all.iter().copied().chain([Isa::simulated_amx()]).find(|isa| isa.name() == name);
    let names: Vec<_> = all.into_iter().map(Isa::name).collect();
    let names = names.join(", ");
    Ok(vec![named.with_context(|| format!("--cpu-kernels {name} cannot run here; this processor has: {names}"))?])
}

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        "cpu"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        start(folder, settings, None)
    }

    fn can_pool(&self) -> bool {
        true
    }

    fn can_shard(&self) -> bool {
        true
    }

    fn free_memory(&self, _: &Settings) -> Option<FreeMemory> {
        Some(FreeMemory { bytes: memory_left()?, is_on_gpu: false })
    }

    fn benchmark(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Benchmark> {
        // Peak performance is measured on a single thread pool, so it does not account for reductions between ranks.
        if settings.engine.tp_size > 1 {
            return Ok(Benchmark::new(self.start(folder, settings)?, None));
        }
        let model = ModelConfig::read(folder)?;
        let (cpu, config) = open(settings)?;
        let ceilings = cpu.measure_ceilings()?;
        let precision = cpu.precision();
        let engine = Engine::start(cpu, folder, &config)?;
        let roofline = Roofline::new(ceilings, precision, model, &engine, &config);
        Ok(Benchmark::new(Arc::new(engine), Some(roofline)))
    }

    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        let threads = default_threads();
        let check = |isa| {
            let cpu = &mut Cpu::new(isa, threads)?;
            let (name, findings) = check_device(cpu, EngineConfig::default().kv_dtype)?;
            Ok((name, [findings, check::quantized(cpu, 200, 960)?].concat()))
        };
        Isa::all().into_iter().map(check).collect()
    }
}
