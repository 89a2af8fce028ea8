//! `POST /v1/load_lora_adapter` and `POST /v1/unload_lora_adapter`, as vLLM has them. The middleware has checked the admin key.

use std::sync::Arc;

use axum::extract::State;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::lora::{LoadLoraAdapter, UnloadLoraAdapter};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::JsonRequest;
use crate::http::openai::OpenAiError;
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(load_lora_adapter)).routes(routes!(unload_lora_adapter))
}

/// Serve a LoRA adapter, and answer when it is ready.
///
/// It needs the admin key.
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Admin",
    request_body(content = LoadLoraAdapter, example = json!({"lora_name": "sql", "lora_path": "/adapters/sql"})), responses(
    (status = 200, description = "It is served", body = String),
    (status = "4XX", description = "It cannot be loaded, or its name is taken", body = ErrorBody),
))]
async fn load_lora_adapter(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<LoadLoraAdapter>,
) -> Result<String, OpenAiError> {
    let request = request?;
    let reply = format!("Success: LoRA adapter '{}' added successfully.", request.lora_name);
    state.models.load_adapter(request).await?;
    Ok(reply)
}

/// Stop serving a LoRA adapter. Its requests in flight run to their end.
///
/// It needs the admin key.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Admin",
    request_body(content = UnloadLoraAdapter, example = json!({"lora_name": "sql"})), responses(
    (status = 200, description = "It is gone", body = String),
    (status = "4XX", description = "No adapter has that name", body = ErrorBody),
))]
async fn unload_lora_adapter(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<UnloadLoraAdapter>,
) -> Result<String, OpenAiError> {
    let name = request?.lora_name;
    state.models.unload_adapter(&name)?;
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}
