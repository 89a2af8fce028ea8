//! The executors and routes that a server is built from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use futures_util::future::BoxFuture;
use hilt_executor::kernels::check::Finding;
use hilt_executor::{Executor, Timings};
use utoipa_axum::router::OpenApiRouter;

use crate::config::Settings;
use crate::{AppState, backends, routes};

/// A route plugin: gives its handlers together with their OpenAPI paths.
pub type Route = fn() -> OpenApiRouter<Arc<AppState>>;

/// A plugin's work outside any request. It runs for as long as the server serves.
pub type Task = fn(Arc<AppState>) -> BoxFuture<'static, ()>;

/// Starts an executor. `--backend` picks one by name.
pub trait Backend: Send + Sync {
    /// The name that picks it.
    fn name(&self) -> &str;

    /// Starts it on the model in `folder`. This may block.
    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>>;

    /// For `hilt check`: how far each operation is from the reference, under the name of each device checked.
    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        bail!("the backend `{}` has no check", self.name())
    }

    /// For `hilt check --timings`: how fast it is, at real sizes or at `tiny` ones.
    fn timings(&self, _tiny: bool) -> anyhow::Result<Timings> {
        bail!("the backend `{}` has no timings; they are for `--backend cuda`", self.name())
    }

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
    pub(crate) tasks: Vec<Task>,
}

impl Registry {
    /// Hilt's own.
    pub fn builtin() -> Self {
        Self { backends: backends::all(), routes: routes::ALL.to_vec(), tasks: routes::TASKS.to_vec() }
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

    /// Adds a task.
    #[must_use]
    pub fn with_task(mut self, task: Task) -> Self {
        self.tasks.push(task);
        self
    }

    pub(crate) fn backend(&self, name: &str) -> anyhow::Result<Arc<dyn Backend>> {
        // trtllm-serve's launch scripts name its two backends.
        let name = if ["pytorch", "tensorrt"].contains(&name) { "auto" } else { name };
        self.backends.iter().rfind(|backend| backend.name() == name).cloned().with_context(|| {
            let names: Vec<_> = self.backends.iter().map(|backend| backend.name()).collect();
            format!("this build has no backend `{name}`; it has: {}", names.join(", "))
        })
    }
}
