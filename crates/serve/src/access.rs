//! Who may use the server: the API key, and which web pages a browser may call it for.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hilt_protocol::ErrorKind;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::config::{AccessSettings, Secret};
use crate::http::{local_address, refuse};
use crate::{AppState, transfer};

/// What probes and scrapers fetch with no key. Any other route needs it, a plugin's too.
const OPEN: [&str; 7] = [
    "/health",
    "/health_generate",
    "/v2/health/live",
    "/v2/health/ready",
    "/metrics",
    "/prometheus/metrics",
    "/openapi.json",
];

/// Answers preflights, and lets the allowed pages read replies. `None` if there are none.
pub(crate) fn cors(AccessSettings { allowed_origins, .. }: &AccessSettings) -> Option<CorsLayer> {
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

/// The middleware that turns others away, before their bodies are read.
pub(crate) async fn guard(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let (access, path) = (&state.settings.access, request.uri().path());
    if is_from_a_strangers_page(access, &request) {
        let cause = "a web page from another origin may not call this server; see --allowed-origin";
        return refuse(request.uri(), ErrorKind::Forbidden, cause.into());
    }
    // Workers show each other a key of their own.
    let is_open = match *request.method() {
        Method::GET | Method::HEAD => OPEN.contains(&path),
        _ => path.starts_with(transfer::PATH),
    };
    if !is_open && access.api_key.as_ref().is_some_and(|key| !has_key(request.headers(), key)) {
        let cause = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`";
        let refusal = refuse(request.uri(), ErrorKind::Unauthorized, cause.into());
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    next.run(request).await
}

/// Either header will do, since some clients fill one with a placeholder. Digests are compared, so that the time taken
/// shows neither the key nor its length.
fn has_key(headers: &HeaderMap, Secret(key): &Secret) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    let expected = Sha256::digest(key);
    [bearer, text("x-api-key")]
        .into_iter()
        .flatten()
        .any(|given| Sha256::digest(given.trim())[..].ct_eq(&expected[..]).into())
}

/// A page needs no permission to send a POST or load an image, and bodies are read whatever their type says. So the
/// server must refuse. Only browsers send these headers, and pages cannot change them.
fn is_from_a_strangers_page(access: &AccessSettings, request: &Request) -> bool {
    let header = |name: &str| request.headers().get(name);
    let is_allowed = |origin: Option<&HeaderValue>| {
        access.allowed_origins.iter().any(|allowed| allowed == "*" || Some(allowed) == origin)
    };
    let Some(origin) = header("origin") else {
        // Following a link is the user's own doing, but one to the probe would still generate.
        let is_link =
            header("sec-fetch-dest").is_some_and(|to| to == "document") && request.uri().path() != "/health_generate";
        let is_foreign = header("sec-fetch-site").is_some_and(|site| site == "cross-site" || site == "same-site");
        return is_foreign && !is_link && !is_allowed(None);
    };
    let page = origin.to_str().ok().and_then(|origin| origin.split_once("://")).map(|(_, authority)| authority);
    let own = page
        .filter(|&page| header("host").is_some_and(|host| host == page))
        .and_then(|page| page.parse::<Authority>().ok());
    // Anyone can point a name of theirs at this machine's loopback (DNS rebinding). A key stops that, and else this must.
    let is_exposed =
        access.api_key.is_none() && local_address(request).is_some_and(|local| local.ip().to_canonical().is_loopback());
    let is_local = |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    !is_allowed(Some(origin)) && !own.is_some_and(|own| !is_exposed || is_local(own.host()))
}
