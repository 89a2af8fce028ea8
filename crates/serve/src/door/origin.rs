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

use super::{BATCHES, Connection, GENERATING_PROBE, is_page};
use crate::AppState;
use crate::config::AccessSettings;
use crate::http::refuse;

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

/// The middleware. A page needs no permission to send a POST or load an image, and bodies are read whatever their type
/// says. So the server must refuse.
pub(super) async fn guard(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let access = &state.settings.access;
    let is_allowed = |origin: &HeaderValue| origin == "*" || Some(origin) == request.headers().get("origin");
    let cause = if access.allowed_origins.iter().any(is_allowed)
        || (request.method().is_safe() && is_page(request.uri().path()))
    {
        return next.run(request).await;
    } else if is_for_another_origin(&request) {
        "a web page from another origin may not call this server; see --allowed-origin"
    } else if may_be_rebound(access, &request) {
        "any web page could reach this server under that host name; set HILT_API_KEY, or see --allowed-origin"
    } else {
        return next.run(request).await;
    };
    refuse(request.uri(), ErrorKind::Forbidden, cause.into())
}

/// Only browsers send these headers, and pages cannot change them.
fn is_for_another_origin(request: &Request) -> bool {
    let site = header(request, "sec-fetch-site");
    if request.headers().contains_key("origin") {
        // A proxy may have changed the host, but not the browser's word.
        let is_own =
            header(request, "origin").and_then(authority).is_some_and(|page| Some(page) == header(request, "host"));
        return !is_own && site != Some("same-origin");
    }
    // Following a link is the user's own doing, but one to the probe would still generate.
    let is_link = header(request, "sec-fetch-dest") == Some("document") && request.uri().path() != GENERATING_PROBE;
    matches!(site, Some("cross-site" | "same-site")) && !is_link
}

/// Anyone can point a name of theirs at this machine's loopback, and their page is then of the server's own origin
/// (DNS rebinding). A key stops that, and else the name must be one that nobody can buy.
fn may_be_rebound(access: &AccessSettings, request: &Request) -> bool {
    let is_loopback =
        Connection::of(request).is_some_and(|connection| connection.local.ip().to_canonical().is_loopback());
    // A page's GET looks like that of a proxy's client. Only these two do work, or tell what is stored.
    let is_guarded = request.headers().contains_key("origin")
        || (request.method().is_safe() && [GENERATING_PROBE, BATCHES].contains(&request.uri().path()));
    let Some(host) = header(request, "host").filter(|_| is_loopback && is_guarded && access.api_key.is_none()) else {
        return false;
    };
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
