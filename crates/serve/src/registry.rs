//! The executors and routes that a server is built from.

use std::sync::Arc;

use anyhow::Context;

use crate::backends::{self, Backend};
use crate::routes::{self, Route, Task};

/// The executors and routes that a server is built from.
#[derive(Clone)]
pub struct Registry {
    backends: Vec<Arc<dyn Backend>>,
    pub(crate) routes: Vec<Route>,
    pub(crate) tasks: Vec<Task>,
}

impl Registry {
    /// A registry with Hilt's built-in backends, routes and tasks.
    pub fn builtin() -> Self {
        Self { backends: backends::all(), routes: routes::ALL.to_vec(), tasks: routes::TASKS.to_vec() }
    }

    /// Adds a backend. It overrides an earlier one with the same name.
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
        // trtllm-serve's launch scripts name its own two backends, and both mean `auto` here.
        let name = if ["pytorch", "tensorrt"].contains(&name) { "auto" } else { name };
        self.backends.iter().rfind(|backend| backend.name() == name).cloned().with_context(|| {
            let names: Vec<_> = self.backends.iter().map(|backend| backend.name()).collect();
            format!("this build has no backend `{name}`; it has: {}", names.join(", "))
        })
    }
}
