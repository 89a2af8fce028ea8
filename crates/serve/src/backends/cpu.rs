//! `--backend cpu`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use hilt_executor::kernels::check::{self, Finding};
use hilt_executor::kernels::{Cpu, Isa};
use hilt_executor::{Engine, EngineConfig, Executor, check_device, select_cpu};

use super::Backend;
use crate::config::Settings;

pub(super) struct CpuBackend;

pub(super) fn start(folder: &Path, settings: &Settings) -> anyhow::Result<Engine> {
    let mut candidates = Isa::available();
    if let Some(name) = &settings.cpu_kernels {
        candidates = Isa::all();
        let names: Vec<_> = candidates.iter().map(|isa| isa.name()).collect();
        candidates.retain(|isa| isa.name() == name);
        ensure!(
            !candidates.is_empty(),
            "--cpu-kernels {name} cannot run here; this processor has: {}",
            names.join(", ")
        );
    }
    if settings.free_gpu_memory_fraction.is_some() {
        tracing::warn!("free_gpu_memory_fraction has no effect on the CPU");
    }
    let cpu = select_cpu(&candidates, settings.threads, &settings.engine)?;
    Ok(Engine::start(cpu, folder, &settings.engine)?)
}

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        "cpu"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        Ok(Arc::new(start(folder, settings)?))
    }

    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let check = |isa| {
            let cpu = &mut Cpu::new(isa, threads)?;
            let (name, findings) = check_device(cpu, EngineConfig::default().kv_dtype)?;
            Ok((name, [findings, check::quantized(cpu, 200, 960)?].concat()))
        };
        Isa::all().into_iter().map(check).collect()
    }
}
