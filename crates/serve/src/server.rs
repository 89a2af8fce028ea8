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

use crate::config::Settings;
use crate::door::{self, Intake, Listener};
use crate::lifecycle::{Lifecycle, Phase};
use crate::model::{self, ModelText};
use crate::pipeline::{Pipeline, SamplingDefaults};
use crate::store::Store;
use crate::telemetry::Telemetry;
use crate::transfer::Transceiver;
use crate::{Backend, Registry, Task};

/// At the end of a drain: how long the work that is cut off has to say so, and then connections to close.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// What every route is handed.
pub struct AppState {
    /// The one way to generate.
    pub pipeline: Pipeline,
    /// The name that replies give the model.
    pub model_name: String,
    /// What the server was told.
    pub settings: Settings,
    /// The document that describes all routes.
    pub(crate) openapi: OpenApi,
    pub(crate) intake: Intake,
    pub(crate) store: Store,
    pub(crate) lifecycle: Lifecycle,
}

impl AppState {
    /// Whether it wants more work. If not, what no request waits for is left to another replica.
    pub(crate) fn is_ready(&self) -> bool {
        self.lifecycle.phase() == Phase::Serving && !self.pipeline.has_stopped()
    }
}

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
        let (listener, lifecycle) = (Listener::bind(settings).await?, Lifecycle::default());
        let (store, model_name, pipeline) = tokio::select! {
            loaded = load(settings, backend, lifecycle.clone()) => loaded?,
            () = listener.serve(door::loading(), std::future::pending()) => unreachable!("it serves until it is dropped"),
        };

        let mut about = OpenApi::new(Info::new("Hilt", env!("CARGO_PKG_VERSION")), Paths::new());
        // Swagger UI shows these first.
        about.tags = Some(["OpenAI", "Anthropic", "Triton"].map(Tag::new).into());
        let routes = registry.routes.iter().fold(OpenApiRouter::with_openapi(about), |all, route| all.merge(route()));
        let (routes, mut openapi) = routes.split_for_parts();
        if settings.access.api_key.is_some() {
            door::describe_key(&mut openapi);
        }
        let intake = Intake::new(settings.limits, pipeline.memory());
        let state =
            Arc::new(AppState { pipeline, model_name, settings: settings.clone(), intake, openapi, store, lifecycle });
        Ok(Self { listener, router: door::around(routes, &state), state, tasks: registry.tasks.clone() })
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
            let (started, allowed) = (Instant::now(), settings.shutdown_timeout.unwrap_or(Duration::MAX));
            if timeout(allowed, lifecycle.idle()).await.is_err() {
                tracing::warn!("the shutdown timeout has passed with requests in flight");
                pipeline.cut_off();
                let _ = timeout(LAST_WORDS, lifecycle.idle()).await;
            }
            // Replies that are still being written, such as a batch's results, have the rest of the time.
            drop(close);
            tokio::time::sleep(allowed.saturating_sub(started.elapsed()).max(LAST_WORDS)).await;
        };
        let failure = async {
            let (cause, grace) = (pipeline.watch(settings.health.stall_timeout).await, settings.health.exit_grace);
            tracing::error!("the engine has stopped: {cause}; exiting in {} seconds", grace.as_secs_f64());
            tokio::time::sleep(grace).await;
        };
        // They are aborted when this is dropped.
        let tasks: JoinSet<()> = self.tasks.iter().map(|task| task(Arc::clone(&self.state))).collect();
        tokio::select! {
            () = store.retain() => {}
            () = serving => {}
            () = drain => {}
            () = failure => {}
        }
        drop(tasks);
        let telemetry = Arc::clone(&pipeline.telemetry);
        tokio::task::spawn_blocking(move || telemetry.flush()).await?;
        pipeline.status().failure.map_or(Ok(()), |cause| Err(anyhow!("the engine has stopped: {cause}")))
    }
}

/// Gives the store, the model's name and its pipeline.
async fn load(
    settings: &Settings,
    backend: Arc<dyn Backend>,
    lifecycle: Lifecycle,
) -> anyhow::Result<(Store, String, Pipeline)> {
    let store = Store::open(&settings.store).await?;
    let model = model::locate(settings, backend.default_model()).await?;
    let (name, settings) = (settings.served_model_name.clone().unwrap_or_else(|| model.name.clone()), settings.clone());
    let start = move || {
        let text = ModelText::load(&model, &settings)?;
        let sampling_defaults = SamplingDefaults::load(&model.folder, &settings)?;
        let executor = backend.start(&model.folder, &settings)?;
        let telemetry = Arc::new(Telemetry::new(&settings, &name, Arc::clone(&executor))?);
        let transceiver = settings
            .transceiver
            .clone()
            .map(|own| Transceiver::new(own, &*executor, Arc::clone(&telemetry), lifecycle));
        let mut pipeline = Pipeline::new(executor, text, &settings, telemetry, transceiver.transpose()?)?;
        pipeline.sampling_defaults = sampling_defaults;
        Ok((store, name, pipeline))
    };
    tokio::task::spawn_blocking(start).await?
}
