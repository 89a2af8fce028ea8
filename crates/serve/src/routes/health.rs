//! `GET /health` and `GET /health_generate`.

use std::sync::{Arc, Mutex, PoisonError};

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use hilt_executor::{Class, Request};
use hilt_protocol::conversation::{Conversation, Message, Role};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::lifecycle::Phase;
use crate::pipeline::{Job, Prompt};
use crate::state::AppState;

/// The probe under way. Only its callers hold it, so it is aborted when the last of them leaves.
type RunningProbe = Mutex<Option<WeakShared<BoxFuture<'static, Result<(), String>>>>>;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(health_generate))
        .layer(Extension(Arc::<RunningProbe>::default()))
}

/// Say whether to send work here, without giving the engine any.
#[utoipa::path(get, path = "/health", tag = "Health", responses(
    (status = 200, description = "It is ready"),
    (status = 503, description = "It is loading or shutting down, or its engine has died or hung", body = String),
))]
async fn health(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    let status = state.pipeline.status();
    match status.failure {
        None if state.lifecycle.phase() > Phase::Serving => (StatusCode::SERVICE_UNAVAILABLE, "Shutting down".into()),
        None => (StatusCode::OK, status.fallback.map(|fallback| format!("Degraded: {fallback}")).unwrap_or_default()),
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("The engine has stopped: {cause}")),
    }
}

/// Generate one token, the way that chat does.
#[utoipa::path(get, path = "/health_generate", tag = "Health", responses(
    (status = 200, description = "It generated a token", body = String),
    (status = 500, description = "It failed, or ran out of time", body = String),
))]
async fn health_generate(
    State(state): State<Arc<AppState>>,
    Extension(running): Extension<Arc<RunningProbe>>,
) -> (StatusCode, String) {
    let shared = {
        let mut running = running.lock().unwrap_or_else(PoisonError::into_inner);
        // One that has ended says nothing about now, even if a caller has yet to read it.
        let under_way = running.as_ref().and_then(WeakShared::upgrade).filter(|probe| probe.peek().is_none());
        let shared = under_way.unwrap_or_else(|| probe(state).boxed().shared());
        *running = shared.downgrade();
        shared
    };
    match shared.await {
        Ok(()) => (StatusCode::OK, "Generation health check OK".into()),
        Err(cause) => (StatusCode::INTERNAL_SERVER_ERROR, format!("Generation health check failed: {cause}")),
    }
}

async fn probe(state: Arc<AppState>) -> Result<(), String> {
    let mut job = Job::new(vec![match state.pipeline.can_chat() {
        true => Prompt::Chat {
            conversation: Conversation::new(vec![Message::new(Role::User, "hi")]),
            add_special_tokens: false,
        },
        false => Prompt::Text { text: "hi".into(), add_special_tokens: true },
    }]);
    job.max_tokens = Some(1);
    job.sampling.temperature = 0.0;
    job.class = Class::Probe;
    // A template's own system prompt would outgrow the room that is kept for probes.
    job.truncate_prompt = Some(state.pipeline.limits().max_seq_len.min(Request::PROBE_TOKENS).saturating_sub(1));

    let timeout = state.settings.health.probe_timeout;
    match tokio::time::timeout(timeout, async { state.pipeline.submit(job).await?.collect().await }).await {
        Ok(outcome) => outcome.map(drop).map_err(|error| error.message),
        Err(_) => Err(format!("no token after {} seconds", timeout.as_secs_f64())),
    }
}
