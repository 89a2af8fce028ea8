//! The composition root: settings and a registry in, a listening server out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::extract::DefaultBodyLimit;
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use utoipa::openapi::{Info, OpenApi, Paths};
use utoipa_axum::router::OpenApiRouter;

use crate::config::Settings;
use crate::model::{self, ModelText};
use crate::pipeline::Pipeline;
use crate::store::Store;
use crate::telemetry::{self, Telemetry};
use crate::{Registry, Task, http};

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
    /// Opens the port, fetches the model if need be, and starts the executor.
    pub async fn start(settings: &Settings, registry: &Registry) -> anyhow::Result<Self> {
        let backend = registry.backend(&settings.backend)?;
        raise_open_file_limit();
        // First, so that a port in use is reported before a long download.
        let Settings { host, port, .. } = settings;
        let listener = TcpListener::bind((host.as_str(), *port)).await;
        let listener =
            listener.with_context(|| format!("could not listen on {host}:{port} (see --host and --port)"))?;

        let store = Store::open(&settings.store).await?;

        let model = model::locate(settings, backend.default_model()).await?;
        let model_name = settings.served_model_name.clone().unwrap_or_else(|| model.name.clone());
        let (owned, name) = (settings.clone(), model_name.clone());
        let pipeline = tokio::task::spawn_blocking(move || {
            let text = ModelText::load(&model, &owned)?;
            let executor = backend.start(&model.folder, &owned)?;
            let telemetry = Telemetry::new(&owned, &name, Arc::clone(&executor))?;
            Pipeline::new(executor, text, owned.postprocess_workers, telemetry)
        });
        let pipeline = pipeline.await??;

        let about = OpenApi::new(Info::new("Hilt", env!("CARGO_PKG_VERSION")), Paths::new());
        let routes = registry.routes.iter().fold(OpenApiRouter::with_openapi(about), |all, route| all.merge(route()));
        let (router, openapi) = routes.split_for_parts();
        let state = Arc::new(AppState { pipeline, model_name, settings: settings.clone(), openapi, store });
        let router = router
            .fallback(http::no_such_route)
            .method_not_allowed_fallback(http::no_such_method)
            .layer(DefaultBodyLimit::max(http::MAX_BODY_BYTES))
            .layer(middleware::map_response(http::coalesce_events))
            .layer(middleware::from_fn_with_state(Arc::clone(&state.pipeline.telemetry), telemetry::observe))
            .with_state(Arc::clone(&state));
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

    /// Serves until `shutdown`, then until the requests in flight have ended or their time is up.
    ///
    /// If the engine dies or hangs, it serves errors for a grace period, and then fails.
    pub async fn serve(self, shutdown: impl Future<Output = ()> + Send + 'static) -> anyhow::Result<()> {
        let (shutdown, AppState { pipeline, settings, store, .. }) = (shutdown.shared(), &*self.state);
        // Nagle's algorithm would hold a token back until the one before it is acknowledged.
        let listener = self.listener.tap_io(|stream| _ = stream.set_nodelay(true));
        let deadline =
            shutdown.clone().then(|()| tokio::time::sleep(settings.shutdown_timeout.unwrap_or(Duration::MAX)));
        let failure = async {
            let (cause, grace) = (pipeline.watch(settings.health.stall_timeout).await, settings.health.exit_grace);
            tracing::error!("the engine has stopped: {cause}; exiting in {} seconds", grace.as_secs_f64());
            tokio::time::sleep(grace).await;
        };
        // They are aborted when this is dropped.
        let tasks: JoinSet<()> = self.tasks.iter().map(|task| task(Arc::clone(&self.state))).collect();
        tokio::select! {
            () = store.retain() => {}
            served = axum::serve(listener, self.router).with_graceful_shutdown(shutdown) => served?,
            () = deadline => tracing::warn!("the shutdown timeout has passed with requests in flight"),
            () = failure => {}
        }
        drop(tasks);
        let telemetry = Arc::clone(&pipeline.telemetry);
        tokio::task::spawn_blocking(move || telemetry.flush()).await?;
        pipeline.status().failure.map_or(Ok(()), |cause| Err(anyhow!("the engine has stopped: {cause}")))
    }
}

/// Each connection is an open file, and the usual soft limit is only 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("the limit on open files stays at {:?}: {error}", limit.current);
    }
}
