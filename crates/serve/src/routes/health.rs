//! `GET /health` and `GET /health_generate`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use hilt_executor::Class;
use hilt_protocol::conversation::{Conversation, Message, Role};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::AppState;
use crate::pipeline::{Job, Prompt};

const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(health_generate))
}

/// Say whether the engine is alive, without giving it work.
#[utoipa::path(get, path = "/health", tag = "Health", responses(
    (status = 200, description = "It is alive"),
    (status = 503, description = "It has died", body = String),
))]
async fn health(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    match state.pipeline.status().failure {
        None => (StatusCode::OK, String::new()),
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("The engine has stopped: {cause}")),
    }
}

/// Generate one token, the way that chat does.
#[utoipa::path(get, path = "/health_generate", tag = "Health", responses(
    (status = 200, description = "It generated a token", body = String),
    (status = 500, description = "It failed, or took more than 30 seconds", body = String),
))]
async fn health_generate(State(state): State<Arc<AppState>>) -> (StatusCode, String) {
    let mut job = Job::new(vec![match state.pipeline.can_chat() {
        true => Prompt::Chat {
            conversation: Conversation::new(vec![Message::new(Role::User, "hi")]),
            add_special_tokens: false,
        },
        false => Prompt::Text { text: "hi".into(), add_special_tokens: true },
    }]);
    (job.max_tokens, job.sampling.temperature, job.class) = (Some(1), 0.0, Class::Probe);
    // A template's own system prompt could outgrow a very short context.
    job.truncate_prompt = Some(state.pipeline.limits().max_seq_len.saturating_sub(1));

    let cause =
        match tokio::time::timeout(PROBE_TIMEOUT, async { state.pipeline.submit(job).await?.collect().await }).await {
            Ok(Ok(_)) => return (StatusCode::OK, "Generation health check OK".into()),
            Ok(Err(error)) => error.message,
            Err(_) => format!("no token after {} seconds", PROBE_TIMEOUT.as_secs()),
        };
    (StatusCode::INTERNAL_SERVER_ERROR, format!("Generation health check failed: {cause}"))
}
