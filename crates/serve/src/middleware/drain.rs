//! Counts the requests in flight, and refuses new ones once the server is draining.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hilt_protocol::ErrorKind;

use super::paths::starts_work;
use crate::http;
use crate::lifecycle::Phase;
use crate::state::AppState;

pub(super) async fn track(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    // A draining server still answers probes, sends the KV that it has promised, and lets clients cancel their work.
    if !starts_work(request.method(), request.uri().path()) {
        return next.run(request).await;
    }
    let work = state.lifecycle.start_work();
    if state.lifecycle.phase() == Phase::Draining {
        return unavailable(request.uri(), "the server is shutting down; try another");
    }
    let response = next.run(request).await;
    if !http::is_event_stream(&response) {
        return response;
    }
    // The closure holds the guard until the stream ends.
    response.map(|body| Body::from_stream(body.into_data_stream().inspect(move |_| _ = &work)))
}

/// The connection is closed, so that the client's retry can reach another server.
pub(super) fn unavailable(uri: &Uri, cause: &str) -> Response {
    ([(header::CONNECTION, "close")], http::refuse(uri, ErrorKind::Unavailable, cause.into())).into_response()
}
