//! `GET /v1/models`, `GET /v1/models/{id}`, `GET /version` and `GET /openapi.json`: what the server says about itself.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use chrono::{SecondsFormat, Utc};
use hilt_protocol::anthropic::{ModelInfo, ModelPage};
use hilt_protocol::openai::{ErrorBody, Model, ModelList};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::AnthropicError;
use crate::http::PathId;
use crate::http::openai::OpenAiError;
use crate::state::AppState;

#[derive(OpenApi)]
#[openapi(paths(get_model))]
struct ModelPath;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::with_openapi(ModelPath::openapi())
        // A served name such as `org/model` has a slash in it, which `{id}` would not match.
        .route("/v1/models/{*id}", get(get_model))
        .routes(routes!(list_models))
        .routes(routes!(version))
        .routes(routes!(openapi))
}

/// List the served model.
///
/// A request with an `anthropic-version` header gets Anthropic's shape.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses((status = 200, description = "One model", body = ModelList)))]
async fn list_models(State(state): State<Arc<AppState>>, headers: HeaderMap) -> Response {
    if !is_from_anthropic_client(&headers) {
        return Json(ModelList { object: "list", data: vec![openai_model(&state)] }).into_response();
    }
    let id = &state.model_name;
    let page =
        ModelPage { data: vec![anthropic_model(&state)], has_more: false, first_id: id.clone(), last_id: id.clone() };
    Json(page).into_response()
}

/// Describe the served model.
///
/// A request with an `anthropic-version` header gets Anthropic's shape.
#[utoipa::path(get, path = "/v1/models/{id}", tag = "OpenAI", params(("id" = String, Path, description = "The served name")), responses(
    (status = 200, description = "The model", body = Model),
    (status = 404, description = "Another model is served", body = ErrorBody),
))]
async fn get_model(State(state): State<Arc<AppState>>, headers: HeaderMap, PathId(id): PathId) -> Response {
    let unknown = || {
        let cause = format!("there is no model `{id}`; this server has `{}`", state.model_name);
        ApiError { param: Some("model".into()), ..ApiError::new(ErrorKind::NotFound, cause) }
    };
    match (id == state.model_name, is_from_anthropic_client(&headers)) {
        (true, false) => Json(openai_model(&state)).into_response(),
        (true, true) => Json(anthropic_model(&state)).into_response(),
        (false, false) => OpenAiError::from(unknown()).into_response(),
        (false, true) => AnthropicError::from(unknown()).into_response(),
    }
}

/// Both APIs have these two paths, so only a header tells their clients apart.
fn is_from_anthropic_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

fn openai_model(state: &AppState) -> Model {
    Model {
        id: state.model_name.clone(),
        object: "model",
        created: Utc::now().timestamp(),
        owned_by: "hilt",
        max_model_len: state.pipeline.limits().max_seq_len,
    }
}

fn anthropic_model(state: &AppState) -> ModelInfo {
    let context = state.pipeline.limits().max_seq_len;
    ModelInfo {
        id: state.model_name.clone(),
        r#type: "model",
        display_name: state.model_name.clone(),
        created_at: Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true),
        lifecycle: "active",
        max_input_tokens: context,
        max_tokens: context,
    }
}

#[derive(Serialize, ToSchema)]
struct Version {
    version: &'static str,
}

/// Give Hilt's version.
#[utoipa::path(get, path = "/version", tag = "Server", responses((status = 200, description = "The version", body = Version)))]
async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}

/// Describe every route.
#[utoipa::path(get, path = "/openapi.json", tag = "Server", responses((status = 200, description = "This document", body = Object)))]
async fn openapi(State(state): State<Arc<AppState>>) -> Response {
    Json(&state.openapi).into_response()
}
