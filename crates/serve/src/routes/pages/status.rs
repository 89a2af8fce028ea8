//! `GET /console/status`, which the console polls. Unlike `/health`, it answers 200 in every state, and says how far a load has come.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::lifecycle::Phase;
use crate::startup::{Startup, StartupProgress};
use crate::state::AppState;

pub(super) const PATH: &str = "/console/status";

/// It differs in every process, so that the console notices a restart that it did not see happen.
static INSTANCE: LazyLock<String> = LazyLock::new(|| format!("{:016x}", fastrand::u64(..)));

#[derive(Serialize)]
struct Status {
    state: &'static str,
    instance: &'static str,
    /// Why the engine has stopped. `/health` tells anyone the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    progress: Option<StartupProgress>,
}

pub(super) fn while_loading(startup: &Startup) -> Response {
    answer(Status { state: "loading", instance: &INSTANCE, cause: None, progress: startup.progress() })
}

pub(super) async fn once_loaded(State(app): State<Arc<AppState>>) -> Response {
    let cause = app.models.total_failure();
    let state = match (&cause, app.lifecycle.phase()) {
        (Some(_), _) => "failed",
        (None, Phase::Serving) => "ready",
        (None, Phase::Leaving | Phase::Draining) => "stopping",
    };
    answer(Status { state, instance: &INSTANCE, cause, progress: None })
}

fn answer(status: Status) -> Response {
    ([(header::CACHE_CONTROL, "no-store")], Json(status)).into_response()
}
