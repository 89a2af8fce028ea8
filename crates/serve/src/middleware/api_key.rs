//! The API key, and the admin key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hilt_protocol::ErrorKind;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};

use super::paths::{is_admin, is_public};
use crate::config::Secret;
use crate::http::refuse;
use crate::state::AppState;

/// Says in the document which routes need the key, which gives Swagger UI a place to enter it.
pub(crate) fn describe_api_key(document: &mut OpenApi) {
    const NAME: &str = "api_key";
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme(NAME, scheme);
    document.security = Some(vec![SecurityRequirement::new(NAME, [""; 0])]);
    for (path, item) in &mut document.paths.paths {
        for (method, operation) in [(Method::GET, &mut item.get), (Method::POST, &mut item.post)] {
            if let Some(operation) = operation
                && is_public(&method, path)
            {
                operation.security = Some(Vec::new());
            }
        }
    }
}

/// Refuses a request that lacks its key, before its body is read.
pub(super) async fn check(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let access = &state.settings.access;
    let path = request.uri().path();
    let needs_admin_key = is_admin(path) && access.admin_key.is_some();
    let (key, name) = if needs_admin_key { (&access.admin_key, "admin") } else { (&access.api_key, "API") };
    if let Some(key) = key
        && !is_public(request.method(), path)
        && !has_key(request.headers(), key)
    {
        let cause =
            format!("the {name} key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`");
        let refusal = refuse(request.uri(), ErrorKind::Unauthorized, cause);
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    // These routes have no other method, and the router says so.
    if is_admin(path) && !needs_admin_key && request.method() == Method::POST {
        let cause = "the routes that load and unload are off; start the server with --admin-key or HILT_ADMIN_KEY";
        return refuse(request.uri(), ErrorKind::NotFound, cause.into());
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
