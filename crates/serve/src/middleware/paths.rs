//! The paths that middleware treats specially.

use axum::http::Method;

use crate::transfer;

pub(super) const ADMIN_USAGE: &str = "/admin/usage";
pub(super) const BATCHES: &str = "/v1/messages/batches";
pub(super) const FILES: &str = "/v1/files";
pub(super) const HEALTH_GENERATE: &str = "/health_generate";

/// Whether a GET of the path shows stored data to a client that knows no id.
pub(super) fn lists_stored_data(path: &str) -> bool {
    [BATCHES, FILES, "/v1/batches", "/v1/usage"].contains(&path)
}

/// Whether the request may start new work. Reading, deleting, cancelling and fetching offered KV blocks do not.
pub(super) fn starts_work(method: &Method, path: &str) -> bool {
    method == Method::POST && !path.starts_with(transfer::PATH) && !path.ends_with("/cancel")
}

/// Whether the path is a health probe or a metrics scrape. Those need no key, and are answered at any load.
pub(super) fn is_probe(path: &str) -> bool {
    let health = ["/health", HEALTH_GENERATE, "/v2/health/live", "/v2/health/ready", "/console/status"];
    health.contains(&path) || ["/metrics", "/prometheus/metrics"].contains(&path)
}

/// Whether the path is a static file, which anyone may fetch.
pub(super) fn is_page(path: &str) -> bool {
    ["/", "/docs", "/openapi.json"].contains(&path) || path.starts_with("/console/") || path.starts_with("/docs/")
}

/// Whether the route needs no API key. Every other route needs it, a plugin's too.
pub(super) fn is_public(method: &Method, path: &str) -> bool {
    match *method {
        Method::GET | Method::HEAD => is_probe(path) || is_page(path),
        // Workers authenticate to each other with a separate key.
        _ => path.starts_with(transfer::PATH),
    }
}

/// Whether the route needs the admin key, in place of the API key.
pub(super) fn is_admin(path: &str) -> bool {
    path == ADMIN_USAGE
        || path.starts_with("/admin/models/")
        || ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"].contains(&path)
}
