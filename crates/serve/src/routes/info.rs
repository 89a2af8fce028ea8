//! `GET /v1/models`, `GET /version` and `GET /openapi.json`: what the server says about itself.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hilt_protocol::openai::{Model, ModelList};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(list_models)).routes(routes!(version)).routes(routes!(openapi))
}

/// List the served model.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses((status = 200, description = "One model", body = ModelList)))]
async fn list_models(State(state): State<Arc<AppState>>) -> Json<ModelList> {
    let model = Model {
        id: state.model_name.clone(),
        object: "model",
        created: chrono::Utc::now().timestamp(),
        owned_by: "hilt",
        max_model_len: state.pipeline.limits().max_seq_len,
    };
    Json(ModelList { object: "list", data: vec![model] })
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
