//! `hilt bench`: loads a model as `hilt serve` would, and times it.

use std::io::Write;

use anyhow::anyhow;
use hilt_executor::benchmark::Workload;

use crate::config::{BenchFlags, Environment, Settings};
use crate::registry::Registry;
use crate::{hub, model};

pub(crate) async fn run(flags: BenchFlags, registry: &Registry) -> anyhow::Result<()> {
    let BenchFlags { only, rounds, serve } = flags;
    let settings = Settings::resolve(serve, Environment::read())?;
    let backend = registry.backend(&settings.backend)?;
    let files = hub::locate(&settings, backend.default_model()).await?;
    let load = move || {
        let settings = model::with_draft_model(settings, &files)?;
        backend.benchmark(&files.path, &settings)
    };
    let mut benchmark = tokio::task::spawn_blocking(load).await??;

    let mut out = std::io::stdout();
    writeln!(out, "{}", benchmark.heading())?;
    let is_wanted = |workload: &&Workload| only.is_empty() || only.iter().any(|name| name == workload.name);
    for workload in Workload::ALL.iter().filter(is_wanted) {
        let name = workload.name;
        match benchmark.run(workload, rounds.get().into()).await.map_err(|cause| anyhow!("{name} failed: {cause}"))? {
            Some(score) => writeln!(out, "{score}")?,
            None => {
                writeln!(out, "{name:8} skipped: its sequences are longer than the model's context or the KV cache")?
            }
        }
    }
    Ok(())
}
