//! The tenants' API keys, and the admin key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hilt_protocol::ErrorKind;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};

use super::paths::{ADMIN_USAGE, is_admin, is_public};
use crate::config::{KeyDigest, Secret};
use crate::http::refuse;
use crate::state::AppState;
use crate::telemetry::Caller;

/// Marks the routes that need the API key in the OpenAPI document, which makes Swagger UI offer a field for it.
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

/// Finds a request's tenant, or refuses the request, before its body is read.
pub(super) async fn check(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if is_public(request.method(), path) {
        return next.run(request).await;
    }
    if let Some(Secret(admin_key)) = state.settings.access.admin_key.as_ref().filter(|_| is_admin(path)) {
        let admin_key = KeyDigest::of(admin_key);
        let has_key = given_keys(request.headers()).any(|given| given == admin_key);
        return if has_key { next.run(request).await } else { unauthorized(request.uri(), "admin") };
    }
    let Some(tenant) = state.tenants.authenticate(given_keys(request.headers())) else {
        return unauthorized(request.uri(), "API");
    };
    Caller::current().set_tenant(tenant);
    // The router itself rejects the methods that a route does not take.
    if path == ADMIN_USAGE && matches!(*request.method(), Method::GET | Method::HEAD) {
        let cause = "the usage of all tenants needs an admin key; start the server with --admin-key or HILT_ADMIN_KEY";
        return refuse(request.uri(), ErrorKind::NotFound, cause.into());
    }
    if is_admin(path) && path != ADMIN_USAGE && request.method() == Method::POST {
        let cause = "the routes that load and unload are off; start the server with --admin-key or HILT_ADMIN_KEY";
        return refuse(request.uri(), ErrorKind::NotFound, cause.into());
    }
    next.run(request).await
}

fn unauthorized(uri: &Uri, kind: &str) -> Response {
    let cause = format!("the {kind} key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`");
    ([(header::WWW_AUTHENTICATE, "Bearer")], refuse(uri, ErrorKind::Unauthorized, cause)).into_response()
}

/// The keys in both authentication headers. Either may match, since some clients put a placeholder in one.
fn given_keys(headers: &HeaderMap) -> impl Iterator<Item = KeyDigest> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    [bearer, text("x-api-key")].into_iter().flatten().map(|key| KeyDigest::of(key.trim()))
}
