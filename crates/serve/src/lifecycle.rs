//! Stopping without failing a request: the phases of a shutdown, and what a drain waits for.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Method, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hilt_protocol::ErrorKind;
use tokio::sync::watch;

use crate::{AppState, http, transfer};

/// How far a shutdown has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Serving,
    /// `/health` fails so that routers notice, and work is still accepted.
    Leaving,
    /// Only the work in flight goes on.
    Draining,
}

#[derive(Clone, Default)]
pub(crate) struct Lifecycle {
    phase: watch::Sender<Phase>,
    /// Each piece of work in flight holds a receiver.
    work: watch::Sender<()>,
}

/// A drain waits until this is dropped.
pub(crate) struct Busy {
    _held: watch::Receiver<()>,
}

impl Lifecycle {
    pub(crate) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub(crate) fn busy(&self) -> Busy {
        Busy { _held: self.work.subscribe() }
    }

    pub(crate) async fn idle(&self) {
        self.work.closed().await;
    }
}

/// The middleware that counts the work in flight, and refuses more once the server is draining.
pub(crate) async fn admit(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    // Probes must go on being answered, KV that was promised given out, and work in flight open to cancelling.
    let path = request.uri().path();
    if request.method() != Method::POST || path.starts_with(transfer::PATH) || path.ends_with("/cancel") {
        return next.run(request).await;
    }
    let busy = state.lifecycle.busy();
    if state.lifecycle.phase() == Phase::Draining {
        return unavailable(request.uri(), "the server is shutting down; try another");
    }
    let response = next.run(request).await;
    if !http::is_event_stream(&response) {
        return response;
    }
    response.map(|body| Body::from_stream(body.into_data_stream().inspect(move |_| _ = &busy)))
}

/// The connection is closed, so that a client's next try reaches whatever serves by then.
pub(crate) fn unavailable(uri: &Uri, cause: &str) -> Response {
    ([(header::CONNECTION, "close")], http::refuse(uri, ErrorKind::Unavailable, cause.into())).into_response()
}
