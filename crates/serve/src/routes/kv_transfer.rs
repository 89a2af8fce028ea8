//! `POST /_internal/kv/{id}`, where one worker fetches the KV that another has kept for it.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::{ApiError, ErrorKind};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::PathId;
use crate::http::openai::OpenAiError;
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(claim_kv))
}

/// Give a prompt's KV blocks, once, to a worker that has the key.
#[utoipa::path(post, path = "/_internal/kv/{id}", tag = "Server", params(("id" = String, Path)), responses(
    (status = 200, description = "The blocks", content_type = "application/octet-stream"),
    (status = "4XX", description = "The request is not signed, or the KV is not here", body = ErrorBody),
))]
async fn claim_kv(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    headers: HeaderMap,
) -> Result<Response, OpenAiError> {
    let absent = || ApiError::new(ErrorKind::NotFound, "this server has no cache_transceiver_config");
    Ok(state.pipeline.transceiver.as_ref().ok_or_else(absent)?.send(&id, &headers)?)
}
