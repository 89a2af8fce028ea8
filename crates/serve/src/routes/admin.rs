//! `POST /admin/models/load` and `POST /admin/models/unload`. The middleware has checked the admin key.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::{ApiError, ErrorKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::config::ModelKeys;
use crate::http::JsonRequest;
use crate::http::openai::OpenAiError;
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(load_model)).routes(routes!(unload_model))
}

struct LoadRequest(ModelKeys);

impl FromBody for LoadRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        if !body.has("model") {
            return Err(ApiError::missing("model"));
        }
        body.read().map(Self)
    }
}

#[derive(Deserialize, ToSchema)]
struct UnloadRequest {
    /// The served name.
    model: String,
}

impl FromBody for UnloadRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.read()
    }
}

#[derive(Serialize, ToSchema)]
struct ModelChange {
    /// The served name.
    id: String,
    /// `loaded` or `unloaded`. A model that is on demand is unloaded until its first request.
    status: &'static str,
}

/// Add a model, and answer when it is ready.
///
/// The body has the keys of an entry of `models` in the YAML file. It needs the admin key.
#[utoipa::path(post, path = "/admin/models/load", tag = "Admin",
    request_body(content = Object, example = json!({"model": "sentence-transformers/all-MiniLM-L6-v2"})), responses(
    (status = 200, description = "It is served", body = ModelChange),
    (status = "4XX", description = "It cannot be loaded, or does not fit. The other models are as they were", body = ErrorBody),
))]
async fn load_model(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<LoadRequest>,
) -> Result<Json<ModelChange>, OpenAiError> {
    let settings =
        state.settings.of_model(request?.0).map_err(|error| ApiError::new(ErrorKind::Invalid, format!("{error:#}")))?;
    let entry = state.models.add(settings).await?;
    let status = if entry.settings.on_demand { "unloaded" } else { "loaded" };
    Ok(Json(ModelChange { id: entry.name.clone(), status }))
}

/// Remove a model, and answer when its requests have ended and its memory is free.
///
/// It needs the admin key.
#[utoipa::path(post, path = "/admin/models/unload", tag = "Admin",
    request_body(content = UnloadRequest, example = json!({"model": "sentence-transformers/all-MiniLM-L6-v2"})), responses(
    (status = 200, description = "It is gone", body = ModelChange),
    (status = "4XX", description = "No model has that name", body = ErrorBody),
))]
async fn unload_model(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<UnloadRequest>,
) -> Result<Json<ModelChange>, OpenAiError> {
    let UnloadRequest { model } = request?;
    state.models.remove(model.clone()).await?;
    Ok(Json(ModelChange { id: model, status: "unloaded" }))
}
