//! The composition root: settings and a registry in, a listening server out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use axum::extract::DefaultBodyLimit;
use axum::{Router, middleware};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;
use utoipa::openapi::{Info, OpenApi, Paths};
use utoipa_axum::router::OpenApiRouter;

use crate::config::Settings;
use crate::lifecycle::{self, Lifecycle, Phase};
use crate::model::{self, ModelText};
use crate::pipeline::Pipeline;
use crate::store::Store;
use crate::telemetry::{self, Telemetry};
use crate::transfer::{self, Transceiver};
use crate::{Backend, Registry, Task, access, http};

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
    pub openapi: OpenApi,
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
    listener: TcpListener,
    address: SocketAddr,
    router: Router,
    state: Arc<AppState>,
    tasks: Vec<Task>,
}

impl Server {
    /// Opens the port, fetches the model if need be, and starts the executor. Meanwhile every request gets a 503.
    pub async fn start(settings: &Settings, registry: &Registry) -> anyhow::Result<Self> {
        let backend = registry.backend(&settings.backend)?;
        raise_open_file_limit();
        // First, so that a port in use is reported before a long download.
        let Settings { host, port, .. } = settings;
        let listener = TcpListener::bind((host.as_str(), *port)).await;
        let listener =
            listener.with_context(|| format!("could not listen on {host}:{port} (see --host and --port)"))?;
        let listener = listener.into_std()?;
        if settings.access.api_key.is_none() && !listener.local_addr()?.ip().to_canonical().is_loopback() {
            tracing::warn!("anyone who can reach {host} can use this server; set HILT_API_KEY to ask for a key");
        }
        let early = axum::serve(TcpListener::from_std(listener.try_clone()?)?, lifecycle::loading());
        let (listener, lifecycle) = (TcpListener::from_std(listener)?, Lifecycle::default());
        let (store, model_name, pipeline) = tokio::select! {
            loaded = load(settings, backend, lifecycle.clone()) => loaded?,
            _ = early => unreachable!("it serves until it is dropped"),
        };

        let about = OpenApi::new(Info::new("Hilt", env!("CARGO_PKG_VERSION")), Paths::new());
        let routes = registry.routes.iter().fold(OpenApiRouter::with_openapi(about), |all, route| all.merge(route()));
        let (router, openapi) = routes.split_for_parts();
        let state = Arc::new(AppState { pipeline, model_name, settings: settings.clone(), openapi, store, lifecycle });
        let router = router
            .fallback(http::no_such_route)
            .method_not_allowed_fallback(http::no_such_method)
            .layer(DefaultBodyLimit::max(http::MAX_BODY_BYTES))
            .layer(middleware::map_response(http::coalesce_events))
            .layer(middleware::map_response(transfer::add_offer))
            .layer(middleware::from_fn_with_state(Arc::clone(&state), lifecycle::admit))
            .layer(middleware::from_fn_with_state(Arc::clone(&state), access::guard))
            .layer(middleware::from_fn_with_state(Arc::clone(&state.pipeline.telemetry), telemetry::observe))
            .with_state(Arc::clone(&state));
        let router = access::cors(&settings.access).into_iter().fold(router, Router::layer);
        Ok(Self { address: listener.local_addr()?, listener, router, state, tasks: registry.tasks.clone() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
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
        let routes = self.router.into_make_service_with_connect_info::<http::Connection>();
        let serving = axum::serve(self.listener, routes).with_graceful_shutdown(async { _ = closing.await });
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
            served = serving => served?,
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
        let executor = backend.start(&model.folder, &settings)?;
        let telemetry = Arc::new(Telemetry::new(&settings, &name, Arc::clone(&executor))?);
        let transceiver = settings
            .transceiver
            .clone()
            .map(|own| Transceiver::new(own, &*executor, Arc::clone(&telemetry), lifecycle));
        Ok((
            store,
            name,
            Pipeline::new(executor, text, settings.postprocess_workers, telemetry, transceiver.transpose()?)?,
        ))
    };
    tokio::task::spawn_blocking(start).await?
}

/// Each connection is an open file, and the usual soft limit is only 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("the limit on open files stays at {:?}: {error}", limit.current);
    }
}
