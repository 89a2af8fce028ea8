//! `GET /v1/models`, `GET /v1/models/{id}`, `GET /version` and `GET /openapi.json`: what the server says about itself.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use chrono::{SecondsFormat, Utc};
use hilt_executor::Task;
use hilt_protocol::anthropic::{ModelInfo, ModelPage};
use hilt_protocol::openai::{ErrorBody, Model, ModelList};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::AnthropicError;
use crate::http::openai::OpenAiError;
use crate::http::{PathId, current_tenant};
use crate::models::Entry;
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

/// List the models that the caller may use, each followed by its LoRA adapters.
///
/// A request with an `anthropic-version` header gets Anthropic's shape, and only the models that generate.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses((status = 200, description = "The models, in order", body = ModelList)))]
async fn list_models(State(state): State<Arc<AppState>>, headers: HeaderMap) -> Response {
    if !is_from_anthropic_client(&headers) {
        let data = describe_all(&state.models.entries(), openai_model);
        return Json(ModelList { object: "list", data }).into_response();
    }
    let data = describe_all(&state.models.generators(), anthropic_model);
    let [first_id, last_id] = [data.first(), data.last()].map(|model| model.map(|model| model.id.clone()));
    Json(ModelPage { data, has_more: false, first_id, last_id }).into_response()
}

/// Describe a served model or adapter.
///
/// A request with an `anthropic-version` header gets Anthropic's shape.
#[utoipa::path(get, path = "/v1/models/{id}", tag = "OpenAI", params(("id" = String, Path, description = "The served name")), responses(
    (status = 200, description = "The model", body = Model),
    (status = 404, description = "No model has that name", body = ErrorBody),
))]
async fn get_model(State(state): State<Arc<AppState>>, headers: HeaderMap, PathId(id): PathId) -> Response {
    let entry = state.models.find_served(&id, &current_tenant());
    match (entry, is_from_anthropic_client(&headers)) {
        (Ok(entry), false) => Json(openai_model(&entry, id)).into_response(),
        (Ok(entry), true) => Json(anthropic_model(&entry, id)).into_response(),
        (Err(unknown), false) => OpenAiError::from(unknown).into_response(),
        (Err(unknown), true) => AnthropicError::from(unknown).into_response(),
    }
}

/// The OpenAI and Anthropic APIs share the model listing paths, so only a header tells their clients apart.
fn is_from_anthropic_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

fn describe_all<T>(entries: &[Arc<Entry>], describe: fn(&Entry, String) -> T) -> Vec<T> {
    let tenant = current_tenant();
    let named = entries.iter().flat_map(|entry| entry.served_names().into_iter().map(move |name| (entry, name)));
    named.filter(|(_, name)| tenant.may_use(name)).map(|(entry, name)| describe(entry, name)).collect()
}

/// `name` is the model's own, or that of one of its adapters.
fn openai_model(entry: &Entry, name: String) -> Model {
    let task = match entry.task {
        Task::Generate => None,
        Task::Rerank => Some("rerank"),
        _ => Some("embed"),
    };
    let status = match entry.pipeline() {
        Some(pipeline) => pipeline.status().failure.map(|_| "failed"),
        None => Some("unloaded"),
    };
    Model {
        task,
        status,
        input_modalities: entry.can_see().then(|| vec!["text", "image"]),
        parent: (name != entry.name).then(|| entry.name.clone()),
        id: name,
        object: "model",
        created: Utc::now().timestamp(),
        owned_by: "hilt",
        max_model_len: entry.max_seq_len(),
    }
}

fn anthropic_model(entry: &Entry, name: String) -> ModelInfo {
    let context = entry.max_seq_len();
    ModelInfo {
        id: name.clone(),
        r#type: "model",
        display_name: name,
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
    Json(&*state.openapi).into_response()
}
