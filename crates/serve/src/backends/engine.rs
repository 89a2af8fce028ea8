//! Starts whichever of Hilt's two engines a model needs.

use std::path::Path;
use std::sync::Arc;

use hilt_executor::kernels::Device;
use hilt_executor::{Engine, EngineConfig, Executor, Fallback, PoolingEngine, Task};

use crate::config::Settings;

/// Starts the engine, with one device for each rank. It takes turns running with the engines of the server's other
/// models.
pub(super) fn start(
    mut devices: Vec<impl Device>,
    folder: &Path,
    mut config: EngineConfig,
    settings: &Settings,
    fallback: Option<Fallback>,
) -> anyhow::Result<Arc<dyn Executor>> {
    config.turns = Some(settings.hardware.turns.clone());
    Ok(match Task::of(folder, config.task)? {
        Task::Generate => Arc::new(Engine::start_on_ranks(devices, folder, &config)?.with_fallback(fallback)),
        _ => Arc::new(PoolingEngine::start(devices.swap_remove(0), folder, &config)?.with_fallback(fallback)),
    })
}
