//! The middleware around every route. It is all applied here, so that no route can forget a part.

mod api_key;
mod body;
mod coalesce;
mod compression;
mod drain;
mod kv_offer;
mod metrics;
mod origin;
mod paths;
mod plain_http;
mod rate_limit;
mod request_log;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::Response;
use hilt_protocol::ErrorKind;

pub(crate) use self::api_key::describe_api_key;
use self::body::BodyReader;
use crate::http::refuse;
use crate::state::AppState;

/// Wraps the routes in all the middleware. A request passes through the last layer first.
pub(crate) fn wrap(routes: Router<Arc<AppState>>, state: &Arc<AppState>) -> Router {
    let mut router = routes
        .fallback(no_such_route)
        .method_not_allowed_fallback(no_such_method)
        .layer(DefaultBodyLimit::disable())
        .layer(map_response(coalesce::coalesce_events))
        .layer(map_response(kv_offer::add_to_reply))
        .layer(from_fn_with_state(Arc::new(BodyReader::new(state)), body::read))
        .layer(from_fn(rate_limit::check))
        .layer(from_fn_with_state(Arc::clone(state), drain::track))
        .layer(from_fn_with_state(Arc::clone(state), api_key::check))
        .layer(from_fn_with_state(Arc::clone(state), origin::check))
        .layer(from_fn_with_state(Arc::clone(state), metrics::observe))
        .with_state(Arc::clone(state));
    if let Some(cors) = origin::cors(&state.settings.access) {
        router = router.layer(cors);
    }
    router.layer(from_fn(plain_http::check)).layer(from_fn(request_log::record))
}

/// The router that answers while the model loads. Everything but the `pages` gets a 503.
pub(crate) fn while_loading(pages: Router) -> Router {
    let answer = async |uri: Uri| drain::unavailable(&uri, "the model is loading; try again when /health answers 200");
    pages
        .fallback(answer)
        .method_not_allowed_fallback(answer)
        .layer(from_fn(plain_http::check))
        .layer(from_fn(request_log::record))
}

async fn no_such_route(uri: Uri) -> Response {
    refuse(&uri, ErrorKind::NotFound, format!("there is no route {}; /docs lists the routes", uri.path()))
}

async fn no_such_method(method: Method, uri: Uri) -> Response {
    refuse(&uri, ErrorKind::MethodNotAllowed, format!("{} does not take {method}; /docs lists the routes", uri.path()))
}
