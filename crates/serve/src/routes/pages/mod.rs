//! The console at `/` and Swagger UI at `/docs`. Both are in the binary, and their URLs are relative, so they work with
//! no network and under a proxy's prefix.

use std::sync::Arc;

use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use utoipa_axum::router::OpenApiRouter;

use crate::state::AppState;

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 10] = [
    ("/", HTML, include_str!("console.html")),
    ("/console/api.js", SCRIPT, include_str!("api.js")),
    ("/console/charts.js", SCRIPT, include_str!("charts.js")),
    ("/console/console.css", CSS, include_str!("console.css")),
    ("/console/console.js", SCRIPT, include_str!("console.js")),
    ("/console/dom.js", SCRIPT, include_str!("dom.js")),
    ("/console/settings.js", SCRIPT, include_str!("settings.js")),
    ("/console/turns.js", SCRIPT, include_str!("turns.js")),
    ("/docs", HTML, include_str!("docs.html")),
    ("/docs/docs.js", SCRIPT, include_str!("docs.js")),
];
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
    let mut router = OpenApiRouter::new().route("/docs/", get(async || Redirect::permanent("../docs")));
    for (path, kind, text) in FILES {
        router = router.route(path, get(async move || (HEADERS, [(header::CONTENT_TYPE, kind)], text)));
    }
    for name in SWAGGER_FILES {
        router = router.route(&format!("/docs/{name}"), get(async move || swagger_file(name)));
    }
    router
}

/// It is kept compressed, which every browser takes.
fn swagger_file(name: &str) -> Response {
    let file = utoipa_swagger_ui::serve(name, Arc::default()).ok().flatten().expect("Swagger UI has this file");
    let encoding = file.gzpipped.then_some([(header::CONTENT_ENCODING, "gzip")]);
    (HEADERS, encoding, [(header::CONTENT_TYPE, file.content_type)], file.bytes).into_response()
}
