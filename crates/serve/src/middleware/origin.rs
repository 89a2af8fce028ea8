//! Which web pages a browser may call the server for.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::Response;
use hilt_protocol::ErrorKind;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::paths::{HEALTH_GENERATE, is_page, lists_stored_data};
use crate::config::AccessSettings;
use crate::http::refuse;
use crate::listener::Connection;
use crate::state::AppState;

/// Answers preflights, and lets the allowed pages read replies. `None` if there are none.
pub(super) fn cors(AccessSettings { allowed_origins, .. }: &AccessSettings) -> Option<CorsLayer> {
    let origins = match &allowed_origins[..] {
        [] => return None,
        origins if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        origins => AllowOrigin::list(origins.to_vec()),
    };
    // A wildcard would not cover `Authorization`.
    Some(
        CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(Any)
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any),
    )
}

/// Refuses requests from web pages that are not allowed.
///
/// CORS alone would not do: a browser sends a plain POST or loads an image without asking first, and Hilt reads a body
/// whatever its `Content-Type` is.
pub(super) async fn check(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let access = &state.settings.access;
    let is_allowed = |origin: &HeaderValue| origin == "*" || Some(origin) == request.headers().get("origin");
    let is_static_file = request.method().is_safe() && is_page(request.uri().path());
    if is_static_file || access.allowed_origins.iter().any(is_allowed) {
        return next.run(request).await;
    }
    let cause = if is_for_another_origin(&request) {
        "a web page from another origin may not call this server; see --allowed-origin"
    } else if !state.tenants.needs_key() && may_be_rebound(access, &request) {
        "any web page could reach this server under that host name; set HILT_API_KEY, or see --allowed-origin"
    } else {
        return next.run(request).await;
    };
    refuse(request.uri(), ErrorKind::Forbidden, cause.into())
}

/// Whether a browser sent the request from another origin. Only browsers send these headers, and pages cannot change
/// them.
fn is_for_another_origin(request: &Request) -> bool {
    let site = header(request, "sec-fetch-site");
    if request.headers().contains_key("origin") {
        // A proxy may have rewritten `Host`, so `Sec-Fetch-Site` can vouch for the page too.
        let is_own =
            header(request, "origin").and_then(authority).is_some_and(|page| Some(page) == header(request, "host"));
        return !is_own && site != Some("same-origin");
    }
    // A link that the user follows is allowed, unless it leads to `/health_generate`, which runs the model.
    let is_link = header(request, "sec-fetch-dest") == Some("document") && request.uri().path() != HEALTH_GENERATE;
    matches!(site, Some("cross-site" | "same-site")) && !is_link
}

/// Detects possible DNS rebinding: an attacker points their own domain at 127.0.0.1, which gives their page the
/// server's origin. An API key stops that. Without one, the host name must be one that nobody can register.
fn may_be_rebound(access: &AccessSettings, request: &Request) -> bool {
    let is_loopback =
        Connection::of(request).is_some_and(|connection| connection.local.ip().to_canonical().is_loopback());
    // A page's GET has no `Origin`, so it looks like a request through a proxy. It is refused only on the paths
    // that run the model or list stored data.
    let path = request.uri().path();
    let is_guarded = request.headers().contains_key("origin")
        || (request.method().is_safe() && (path == HEALTH_GENERATE || lists_stored_data(path)));
    if !is_loopback || !is_guarded {
        return false;
    }
    let Some(host) = header(request, "host") else { return false };
    let is_local = host.parse::<Authority>().is_ok_and(|host| {
        let name = host.host();
        !name.contains('.')
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || [".localhost", ".internal"].iter().any(|end| name.ends_with(end))
    });
    !is_local && !access.allowed_origins.iter().any(|allowed| allowed.to_str().ok().and_then(authority) == Some(host))
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

fn authority(origin: &str) -> Option<&str> {
    Some(origin.split_once("://")?.1)
}
