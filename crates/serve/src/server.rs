//! The composition root: settings and a registry in, a listening server out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use axum::Router;
use tokio::task::JoinSet;
use tokio::time::timeout;
use utoipa::openapi::{Info, OpenApi, Paths, Tag};
use utoipa_axum::router::OpenApiRouter;

use crate::backends::Backend;
use crate::config::Settings;
use crate::lifecycle::{Lifecycle, Phase};
use crate::listener::Listener;
use crate::model::{ModelText, with_draft_model};
use crate::pipeline::{Pipeline, SamplingDefaults};
use crate::registry::Registry;
use crate::routes::Task;
use crate::state::AppState;
use crate::store::Store;
use crate::telemetry::Telemetry;
use crate::transfer::Transceiver;
use crate::{hub, middleware};

/// After the shutdown timeout, aborted requests get this long to send their errors, and connections as long to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Once requests have ended, the disk cache gets this long to write what they left.
const DISK_CACHE_TIMEOUT: Duration = Duration::from_secs(10);

/// A server whose model is loaded and whose port is open.
pub struct Server {
    listener: Listener,
    router: Router,
    state: Arc<AppState>,
    tasks: Vec<Task>,
}

impl Server {
    /// Opens the port, fetches the model if need be, and starts the executor. Meanwhile every request gets a 503.
    pub async fn start(settings: &Settings, registry: &Registry) -> anyhow::Result<Self> {
        let backend = registry.backend(&settings.backend)?;
        // First, so that a port in use is reported before a long download.
        let listener = Listener::bind(settings).await?;
        let lifecycle = Lifecycle::default();
        let (store, model_name, pipeline) = tokio::select! {
            loaded = load(settings, backend, lifecycle.clone()) => loaded?,
            () = listener.serve(middleware::while_loading(), std::future::pending()) => unreachable!("it serves until it is dropped"),
        };

        let (routes, openapi) = merge_routes(registry, settings);
        let state = Arc::new(AppState { pipeline, model_name, settings: settings.clone(), openapi, store, lifecycle });
        let router = middleware::wrap(routes, &state);
        Ok(Self { listener, router, state, tasks: registry.tasks.clone() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// What its routes are handed.
    pub fn state(&self) -> &Arc<AppState> {
        &self.state
    }

    /// Serves until `shutdown`, which gives how long new work is still accepted while `/health` fails. Then it drains:
    /// the work in flight ends, or is cut off with an error when its time is up.
    ///
    /// If the engine dies or hangs, it serves errors for a grace period, and then fails.
    pub async fn serve(self, shutdown: impl Future<Output = Duration> + Send + 'static) -> anyhow::Result<()> {
        let AppState { pipeline, settings, store, lifecycle, .. } = &*self.state;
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
                pipeline.abort_all();
                let _ = timeout(CLOSE_TIMEOUT, lifecycle.idle()).await;
            }
            // Replies that are still being written, such as a batch's results, have the rest of the time.
            drop(close);
            tokio::time::sleep(allowed.saturating_sub(started.elapsed()).max(CLOSE_TIMEOUT)).await;
        };
        let failure = async {
            let cause = pipeline.watch(settings.health.stall_timeout).await;
            let grace = settings.health.exit_grace;
            tracing::error!("the engine has stopped: {cause}; exiting in {} seconds", grace.as_secs_f64());
            tokio::time::sleep(grace).await;
        };
        // They are aborted when this is dropped.
        let tasks: JoinSet<()> = self.tasks.iter().map(|task| task(Arc::clone(&self.state))).collect();
        tokio::select! {
            () = store.run_maintenance() => {}
            () = serving => {}
            () = drain => {}
            () = failure => {}
        }
        drop(tasks);
        if timeout(DISK_CACHE_TIMEOUT, pipeline.disk_cache_saved()).await.is_err() {
            tracing::warn!("the latest blocks were not saved to the disk cache in time");
        }
        let telemetry = Arc::clone(&pipeline.telemetry);
        tokio::task::spawn_blocking(move || telemetry.flush()).await?;
        match pipeline.status().failure {
            Some(cause) => Err(anyhow!("the engine has stopped: {cause}")),
            None => Ok(()),
        }
    }
}

/// Gives one router for all the registry's routes, and the document that describes them.
fn merge_routes(registry: &Registry, settings: &Settings) -> (Router<Arc<AppState>>, OpenApi) {
    let mut about = OpenApi::new(Info::new("Hilt", env!("CARGO_PKG_VERSION")), Paths::new());
    // Swagger UI shows these first.
    about.tags = Some(["OpenAI", "Anthropic", "Triton"].map(Tag::new).into());
    let mut router = OpenApiRouter::with_openapi(about);
    for route in &registry.routes {
        router = router.merge(route());
    }
    let (router, mut openapi) = router.split_for_parts();
    if settings.access.api_key.is_some() {
        middleware::describe_api_key(&mut openapi);
    }
    (router, openapi)
}

/// Gives the store, the model's name and its pipeline.
async fn load(
    settings: &Settings,
    backend: Arc<dyn Backend>,
    lifecycle: Lifecycle,
) -> anyhow::Result<(Store, String, Pipeline)> {
    let store = Store::open(&settings.store).await?;
    let model = hub::locate(settings, backend.default_model()).await?;
    let name = settings.served_model_name.clone().unwrap_or_else(|| model.name.clone());
    let settings = settings.clone();
    let start = move || {
        let settings = with_draft_model(settings, &model)?;
        let text = ModelText::load(&model, &settings)?;
        let sampling_defaults = SamplingDefaults::load(&model.path, &settings)?;
        let executor = backend.start(&model.path, &settings)?;
        let telemetry = Arc::new(Telemetry::new(&settings, &name, Arc::clone(&executor))?);
        let transceiver = match settings.transceiver.clone() {
            Some(config) => Some(Transceiver::new(config, &*executor, Arc::clone(&telemetry), lifecycle)?),
            None => None,
        };
        let mut pipeline = Pipeline::new(executor, text, &settings, telemetry, transceiver)?;
        pipeline.sampling_defaults = sampling_defaults;
        Ok((store, name, pipeline))
    };
    tokio::task::spawn_blocking(start).await?
}
