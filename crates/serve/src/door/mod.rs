//! What a request passes on its way to a route. It is all here, so that no route can forget a part.

mod access;
mod compression;
mod intake;
mod listener;
mod origin;
mod request_log;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::Response;
use hilt_protocol::ErrorKind;

pub(crate) use self::access::describe_key;
pub(crate) use self::intake::Intake;
pub(crate) use self::listener::{Connection, Listener};
use crate::http::{coalesce_events, refuse};
use crate::{AppState, lifecycle, telemetry, transfer};

const BATCHES: &str = "/v1/messages/batches";
const GENERATING_PROBE: &str = "/health_generate";

/// Puts the door in front of the routes. A request meets the last layer first.
pub(crate) fn around(routes: Router<Arc<AppState>>, state: &Arc<AppState>) -> Router {
    let router = routes
        .fallback(no_such_route)
        .method_not_allowed_fallback(no_such_method)
        .layer(DefaultBodyLimit::disable())
        .layer(map_response(coalesce_events))
        .layer(map_response(transfer::add_offer))
        .layer(from_fn_with_state(Arc::clone(state), intake::read_body))
        .layer(from_fn_with_state(Arc::clone(state), lifecycle::admit))
        .layer(from_fn_with_state(Arc::clone(state), access::guard))
        .layer(from_fn_with_state(Arc::clone(state), origin::guard))
        .layer(from_fn_with_state(Arc::clone(&state.pipeline.telemetry), telemetry::observe))
        .with_state(Arc::clone(state));
    origin::cors(&state.settings.access).into_iter().fold(router, Router::layer).layer(from_fn(request_log::record))
}

/// What answers while the model loads.
pub(crate) fn loading() -> Router {
    let answer =
        async |uri: Uri| lifecycle::unavailable(&uri, "the model is loading; try again when /health answers 200");
    Router::new().fallback(answer).layer(from_fn(request_log::record))
}

/// Whether it is what an orchestrator or a scraper asks for. Those need no key, and are answered at any load.
fn is_probe(path: &str) -> bool {
    ["/health", GENERATING_PROBE, "/v2/health/live", "/v2/health/ready", "/metrics", "/prometheus/metrics"]
        .contains(&path)
}

/// Whether it is a fixed file, which anyone may have.
fn is_page(path: &str) -> bool {
    ["/", "/docs", "/openapi.json"].contains(&path) || path.starts_with("/console/") || path.starts_with("/docs/")
}

async fn no_such_route(uri: Uri) -> Response {
    refuse(&uri, ErrorKind::NotFound, format!("there is no route {}; /docs lists the routes", uri.path()))
}

async fn no_such_method(method: Method, uri: Uri) -> Response {
    refuse(&uri, ErrorKind::MethodNotAllowed, format!("{} does not take {method}; /docs lists the routes", uri.path()))
}
