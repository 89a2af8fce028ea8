//! Reading, deleting and cancelling stored responses.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::responses::{CONTINUATION, ItemList, Response};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;

use super::history::{self, parse};
use crate::http::openai::OpenAiError;
use crate::http::{self, PathId};
use crate::state::AppState;
use crate::telemetry::Caller;

#[derive(Deserialize)]
struct GetQuery {
    stream: Option<bool>,
}

/// Keeps its request's share of the memory for bodies until its last byte has been sent.
struct Reply {
    json: String,
    _caller: Caller,
}

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

/// Get a stored response.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The response", body = Response),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
pub(super) async fn get_response(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    uri: Uri,
) -> Result<impl IntoResponse, OpenAiError> {
    if http::query::<GetQuery>(&uri)?.stream == Some(true) {
        return Err(ApiError::invalid("stream", "events are not stored; poll for the response instead").into());
    }
    let reply = Reply { json: read(&state, &id).await?, _caller: Caller::current() };
    Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(reply)))
}

/// Delete a stored response. Those that came after it can still be read, but not continued.
#[utoipa::path(delete, path = "/v1/responses/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "It is deleted", body = Object),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
pub(super) async fn delete_response(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
) -> Result<Json<Value>, OpenAiError> {
    state.store.delete_response(&id).await?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

/// Cancel a background response.
#[utoipa::path(post, path = "/v1/responses/{id}/cancel", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The response, unchanged if it had ended", body = Response),
    (status = "default", description = "It is not there or not in the background, or the store failed", body = ErrorBody),
))]
pub(super) async fn cancel_response(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
) -> Result<Json<Value>, OpenAiError> {
    let mut response = load(&state, &id).await?;
    if response["background"] != true {
        return Err(ApiError::new(ErrorKind::Invalid, "only a background response can be cancelled").into());
    }
    response["status"] = "cancelled".into();
    let was_running = state.store.end_response(&id, &response.to_string()).await?;
    Ok(Json(if was_running { response } else { load(&state, &id).await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ItemsQuery {
    /// From 1 to 100; default 20.
    limit: Option<usize>,
    /// `asc`, or the default `desc`.
    order: Option<String>,
    /// The id of the item before the page.
    after: Option<String>,
}

/// List the items that a response was given.
#[utoipa::path(get, path = "/v1/responses/{id}/input_items", tag = "OpenAI", params(("id" = String, Path), ItemsQuery), responses(
    (status = 200, description = "A page", body = ItemList),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
pub(super) async fn list_input_items(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    uri: Uri,
) -> Result<impl IntoResponse, OpenAiError> {
    let query = http::query(&uri)?;
    let history = history::load(&state, &id, usize::MAX).await?;
    let respond = move || {
        let mut items = history::items(&history, false)?;
        items.retain(|item| item["type"] != CONTINUATION);
        page(items, query).map(|page| Json(page).into_response())
    };
    Ok(state.pipeline.offload(respond).await??)
}

fn page(mut data: Vec<Value>, ItemsQuery { limit, order, after }: ItemsQuery) -> Result<ItemList, ApiError> {
    let limit = http::page_size(limit)?;
    match order.as_deref() {
        None | Some("desc") => data.reverse(),
        Some("asc") => {}
        Some(_) => return Err(ApiError::invalid("order", "must be `asc` or `desc`")),
    }
    if let Some(after) = after {
        // The last with that id, so that paging ends even if a client has used one twice.
        let seen = data.iter().rposition(|item| item["id"] == after);
        data.drain(..=seen.ok_or_else(|| ApiError::invalid("after", "no item has this id"))?);
    }
    let has_more = data.len() > limit;
    data.truncate(limit);
    let [first_id, last_id] =
        [data.first(), data.last()].map(|item| item.and_then(|item| item["id"].as_str()).unwrap_or("").into());
    Ok(ItemList { object: "list", data, first_id, last_id, has_more })
}

/// A stored response counts as a body while it is in memory, so that many slow readers of a large one are refused.
async fn read(state: &AppState, id: &str) -> Result<String, ApiError> {
    let json = state.store.response(id).await?;
    state.reserve_memory(json.len().min(state.settings.limits.max_buffered_bytes))?;
    Ok(json)
}

async fn load(state: &AppState, id: &str) -> Result<Value, ApiError> {
    let json = read(state, id).await?;
    state.pipeline.offload(move || parse(&json)).await?
}
