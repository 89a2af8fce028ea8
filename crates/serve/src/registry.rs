//! The executors and routes that a server is built from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use hilt_executor::kernels::Isa;
use hilt_executor::{Engine, Executor, select_cpu};
use utoipa_axum::router::OpenApiRouter;

use crate::config::Settings;
use crate::{AppState, routes};

/// A route plugin: gives its handlers together with their OpenAPI paths.
pub type Route = fn() -> OpenApiRouter<Arc<AppState>>;

/// Starts an executor. `--backend` picks one by name.
pub trait Backend: Send + Sync {
    /// The name that picks it.
    fn name(&self) -> &str;

    /// Starts it on the model in `folder`. This may block.
    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>>;

    /// A folder to serve in place of the default model, when the command line names none.
    fn default_model(&self) -> Option<PathBuf> {
        None
    }
}

/// The executors and routes that a server is built from.
#[derive(Clone)]
pub struct Registry {
    backends: Vec<Arc<dyn Backend>>,
    pub(crate) routes: Vec<Route>,
}

impl Registry {
    /// Hilt's own.
    pub fn builtin() -> Self {
        Self { backends: vec![Arc::new(CpuBackend)], routes: routes::ALL.to_vec() }
    }

    /// Adds an executor. It hides an earlier one with the same name.
    #[must_use]
    pub fn with_backend(mut self, backend: impl Backend + 'static) -> Self {
        self.backends.push(Arc::new(backend));
        self
    }

    /// Adds a route.
    #[must_use]
    pub fn with_route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }

    pub(crate) fn backend(&self, name: &str) -> anyhow::Result<Arc<dyn Backend>> {
        // trtllm-serve's launch scripts name its two backends.
        if ["auto", "pytorch", "tensorrt"].contains(&name) {
            tracing::info!("backend: cpu, since this build has no GPU support");
            return self.backend("cpu");
        }
        self.backends.iter().rfind(|backend| backend.name() == name).cloned().with_context(|| {
            let names: Vec<_> = self.backends.iter().map(|backend| backend.name()).collect();
            format!("this build has no backend `{name}`; it has: auto, {}", names.join(", "))
        })
    }
}

struct CpuBackend;

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        "cpu"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        let mut candidates = Isa::available();
        if let Some(name) = &settings.cpu_kernels {
            let names: Vec<_> = candidates.iter().map(|isa| isa.name()).collect();
            candidates.retain(|isa| isa.name() == name);
            ensure!(
                !candidates.is_empty(),
                "--cpu-kernels {name} cannot run here; this processor has: {}",
                names.join(", ")
            );
        }
        let cpu = select_cpu(&candidates, settings.threads, settings.engine.kv_dtype)?;
        Ok(Arc::new(Engine::start(cpu, folder, &settings.engine)?))
    }
}
