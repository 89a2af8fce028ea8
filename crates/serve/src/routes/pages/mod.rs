//! The console at `/` and Swagger UI at `/docs`. Both are in the binary, and their URLs are relative, so they work with
//! no network and under a proxy's prefix.

mod files;
mod status;

use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use utoipa_axum::router::OpenApiRouter;

use self::files::FILES;
use crate::startup::Startup;
use crate::state::AppState;

const SWAGGER_FILES: [&str; 2] = ["swagger-ui-bundle.js", "swagger-ui.css"];

/// Even if a model's output did become markup, it could run nothing and send nothing elsewhere.
const HEADERS: [(HeaderName, &str); 3] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-cache"),
];

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    let mut router = console_files().route(status::PATH, get(status::once_loaded));
    router = router.route("/docs/", get(async || Redirect::permanent("../docs")));
    for name in SWAGGER_FILES {
        router = router.route(&format!("/docs/{name}"), get(async move || swagger_file(name)));
    }
    router.into()
}

/// The pages that are served while the models load.
pub(crate) fn while_loading(startup: Startup) -> Router {
    console_files().route(status::PATH, get(async move || status::while_loading(&startup)))
}

fn console_files<State: Clone + Send + Sync + 'static>() -> Router<State> {
    let mut router = Router::new();
    for &(path, kind, text) in FILES {
        router = router.route(path, get(async move || (HEADERS, [(header::CONTENT_TYPE, kind)], text)));
    }
    router
}

/// It is kept compressed, which every browser takes.
fn swagger_file(name: &str) -> Response {
    let file = utoipa_swagger_ui::serve(name, Arc::default()).ok().flatten().expect("Swagger UI has this file");
    let encoding = file.gzpipped.then_some([(header::CONTENT_ENCODING, "gzip")]);
    (HEADERS, encoding, [(header::CONTENT_TYPE, file.content_type)], file.bytes).into_response()
}
