//! The composition root: settings and a registry in, a listening server out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use axum::Router;
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::timeout;
use utoipa::openapi::{Info, OpenApi, Paths, Tag};
use utoipa_axum::router::OpenApiRouter;

use crate::config::{Settings, SharedHardware};
use crate::lifecycle::{Lifecycle, Phase};
use crate::listener::Listener;
use crate::middleware;
use crate::models::Models;
use crate::pipeline::Pipeline;
use crate::registry::Registry;
use crate::routes::{self, Task};
use crate::startup::Startup;
use crate::state::AppState;
use crate::store::Store;
use crate::tenants::Tenants;

/// After the shutdown timeout, aborted requests get this long to send their errors, and connections as long to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Once requests have ended, the disk cache gets this long to write what they left.
const DISK_CACHE_TIMEOUT: Duration = Duration::from_secs(10);
/// The store gets this long to take the usage of the last requests.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// A server whose models are loaded and whose port is open.
pub struct Server {
    listener: Listener,
    router: Router,
    state: Arc<AppState>,
    tasks: Vec<Task>,
}

impl Server {
    /// Opens the port, fetches the models if need be, and starts their executors. Meanwhile it serves the console, and every other
    /// request gets a 503.
    pub async fn start(settings: &Settings, registry: &Registry) -> anyhow::Result<Self> {
        registry.backend(&settings.backend)?;
        // First, so that a port in use is reported before a long download.
        let listener = Listener::bind(settings).await?;
        let startup = Startup::default();
        let while_loading = middleware::while_loading(routes::pages_while_loading(startup.clone()));
        // Box this large future, so that it does not inflate every caller's future.
        let loading = Box::pin(async { load(settings, registry, Store::open(&settings.store).await?).await });
        let state = tokio::select! {
            state = startup.scope(loading) => state?,
            () = listener.serve(while_loading, std::future::pending()) => unreachable!("it serves until it is dropped"),
        };
        let router = middleware::wrap(state.routes.clone(), &state);
        Ok(Self { listener, router, state, tasks: registry.tasks.clone() })
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// The state that is passed to the routes.
    pub fn state(&self) -> &Arc<AppState> {
        &self.state
    }

    /// Serves until `shutdown` resolves. Its value is how long to keep accepting new work while `/health` fails. The
    /// server then drains: work in flight finishes, or is aborted with an error at the timeout.
    ///
    /// If every model's engine dies or hangs, the server answers with errors for a grace period, and then this fails.
    pub async fn serve(self, shutdown: impl Future<Output = Duration> + Send + 'static) -> anyhow::Result<()> {
        let AppState { models, settings, store, tenants, lifecycle, .. } = &*self.state;
        // The port stays open through the drain, or a liveness probe would have the process killed.
        let (close, closing) = tokio::sync::oneshot::channel::<()>();
        let serving = self.listener.serve(self.router, async { _ = closing.await });
        let drain = async {
            let delay = shutdown.await;
            lifecycle.enter(Phase::Leaving);
            tokio::time::sleep(delay).await;
            lifecycle.enter(Phase::Draining);
            let started = Instant::now();
            let allowed = settings.shutdown_timeout.unwrap_or(Duration::MAX);
            if timeout(allowed, lifecycle.idle()).await.is_err() {
                tracing::warn!("the shutdown timeout has passed with requests in flight");
                models.abort_all();
                let _ = timeout(CLOSE_TIMEOUT, lifecycle.idle()).await;
            }
            // Replies that are still being written, such as a batch's results, have the rest of the time.
            drop(close);
            tokio::time::sleep(allowed.saturating_sub(started.elapsed()).max(CLOSE_TIMEOUT)).await;
        };
        let failure = async {
            loop {
                let cause = models.all_failed().await;
                let grace = settings.health.exit_grace;
                tracing::error!("the engine has stopped: {cause}; exiting in {} seconds", grace.as_secs_f64());
                tokio::time::sleep(grace).await;
                // The operator may have replaced a model meanwhile.
                if models.total_failure().is_some() {
                    break;
                }
            }
        };
        // The tasks are aborted when this set is dropped.
        let tasks: JoinSet<()> = self.tasks.iter().map(|task| task(Arc::clone(&self.state))).collect();
        tokio::select! {
            () = store.run_maintenance(tenants, &models.sinks().ledger) => {}
            () = serving => {}
            () = drain => {}
            () = failure => {}
        }
        drop(tasks);
        if !timeout(USAGE_TIMEOUT, store.save_usage(&models.sinks().ledger)).await.is_ok_and(|saved| saved.is_ok()) {
            tracing::warn!("the latest usage was not saved to the store");
        }
        let pipelines = models.pipelines();
        if timeout(DISK_CACHE_TIMEOUT, join_all(pipelines.iter().map(Pipeline::disk_cache_saved))).await.is_err() {
            tracing::warn!("the latest blocks were not saved to the disk cache in time");
        }
        let sinks = Arc::clone(models.sinks());
        let flush = move || {
            for pipeline in pipelines {
                pipeline.telemetry.transfers.flush();
            }
            sinks.flush();
        };
        tokio::task::spawn_blocking(flush).await?;
        match models.total_failure() {
            Some(cause) => Err(anyhow!("the engine has stopped: {cause}")),
            None => Ok(()),
        }
    }
}

/// Loads the models, and returns the state for the routes.
pub(crate) async fn load(settings: &Settings, registry: &Registry, store: Store) -> anyhow::Result<Arc<AppState>> {
    let backend = registry.backend(&settings.backend)?;
    let lifecycle = Lifecycle::default();
    // Another server in this process may have been started from the same settings.
    let mut settings = settings.clone();
    settings.hardware = SharedHardware::default();
    let models = Models::start(&settings, backend, lifecycle.clone()).await?;
    let (model_name, pipeline) = models.default_pipeline(&settings)?;
    let (routes, openapi) = merge_routes(registry, &settings);
    let state = AppState {
        pipeline,
        model_name,
        tenants: Arc::new(Tenants::new(settings.access.tenants.as_deref())),
        openapi: Arc::new(openapi),
        routes,
        store: Arc::new(store),
        lifecycle,
        models: Arc::new(models),
        settings,
        _lease: None,
    };
    state.warn_of_unserved_models(state.settings.access.tenants.as_deref().unwrap_or_default());
    Ok(Arc::new(state))
}

/// Gives one router for all the registry's routes, and the document that describes them.
fn merge_routes(registry: &Registry, settings: &Settings) -> (Router<Arc<AppState>>, OpenApi) {
    let mut about = OpenApi::new(Info::new("Hilt", env!("CARGO_PKG_VERSION")), Paths::new());
    // Swagger UI shows these first.
    about.tags = Some(["OpenAI", "Anthropic", "Retrieval", "Triton"].map(Tag::new).into());
    let mut router = OpenApiRouter::with_openapi(about);
    for route in &registry.routes {
        router = router.merge(route());
    }
    let (router, mut openapi) = router.split_for_parts();
    if settings.access.tenants.is_some() {
        middleware::describe_api_key(&mut openapi);
    }
    (router, openapi)
}
