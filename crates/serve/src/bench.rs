//! `hilt bench`: loads a model as `hilt serve` would, and times it.

use std::io::Write;

use anyhow::{anyhow, ensure};
use hilt_executor::Task;
use hilt_executor::benchmark::Workload;

use crate::config::{BenchFlags, Environment, Settings};
use crate::registry::Registry;
use crate::{hub, model};

pub(crate) async fn run(flags: BenchFlags, registry: &Registry) -> anyhow::Result<()> {
    let BenchFlags { only, rounds, serve } = flags;
    let mut models = Settings::resolve(serve, Environment::read())?.of_each_model()?;
    ensure!(models.len() == 1, "`hilt bench` times one model, and {} were given", models.len());
    let settings = models.remove(0);
    let backend = registry.backend(&settings.backend)?;
    let files = hub::locate(&settings, backend.default_model()).await?;
    let load = move || {
        let generates = !backend.can_pool() || Task::of(&files.path, settings.engine.task)? == Task::Generate;
        ensure!(generates, "`hilt bench` times generation, and {} is an embedding model or a reranker", files.name);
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
