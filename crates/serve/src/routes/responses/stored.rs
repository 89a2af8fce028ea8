//! Reading, deleting and cancelling stored responses.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use axum::response::sse::KeepAlive;
use futures_util::StreamExt;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::responses::{CONTINUATION, ItemList, Response};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;

use super::event::to_sse;
use super::history::{self, parse};
use super::replay;
use crate::http::openai::OpenAiError;
use crate::http::{self, PathId, ServerSentEvent, current_tenant, named_events};
use crate::state::AppState;
use crate::store::ResponseKey;
use crate::telemetry::Caller;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct GetQuery {
    /// Whether to give its events. It must have been created with `background` and `stream`.
    stream: Option<bool>,
    /// The `sequence_number` of the last event that the client has.
    starting_after: Option<i64>,
}

/// A response body that holds its request's memory reservation until its last byte has been sent.
struct Reply {
    json: String,
    _caller: Caller,
}

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

/// Get a stored response, or resume its stream.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "OpenAI", params(("id" = String, Path), GetQuery), responses(
    (status = 200, description = "The response, or its events", content(
        (Response = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
pub(super) async fn get_response(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    uri: Uri,
) -> Result<impl IntoResponse, OpenAiError> {
    let GetQuery { stream, starting_after } = http::query(&uri)?;
    if stream == Some(true) {
        let keep_alive = KeepAlive::new().interval(state.settings.keep_alive).text("keep-alive");
        let events = replay::start(state, key(&id), starting_after).await?;
        return Ok(named_events(events.map(to_sse)).keep_alive(keep_alive).into_response());
    }
    let reply = Reply { json: read(&state, &id).await?, _caller: Caller::current() };
    Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(reply)).into_response())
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
    state.store.delete_response(&key(&id)).await?;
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
    let was_running = state.store.end_response(&key(&id), &response.to_string(), None).await?;
    Ok(Json(if was_running { response } else { load(&state, &id).await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct ItemsQuery {
    /// From 1 to 100; default 20.
    pub(super) limit: Option<usize>,
    /// `asc`, or the default `desc`.
    pub(super) order: Option<String>,
    /// The id of the item before the page.
    pub(super) after: Option<String>,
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
    let history = history::load_chain(&state, &key(&id), usize::MAX).await?;
    let respond = move || {
        let mut items = history.items(false)?;
        items.retain(|item| item["type"] != CONTINUATION);
        page(items, query).map(|page| Json(page).into_response())
    };
    Ok(state.pipeline.offload(respond).await??)
}

fn page(mut data: Vec<Value>, ItemsQuery { limit, order, after }: ItemsQuery) -> Result<ItemList, ApiError> {
    let limit = http::page_size(limit)?;
    if !http::is_ascending(order.as_deref())? {
        data.reverse();
    }
    if let Some(after) = after {
        // Use the last item with that id, so that paging terminates even if a client used an id twice.
        let seen = data.iter().rposition(|item| item["id"] == after);
        data.drain(..=seen.ok_or_else(|| ApiError::invalid("after", "no item has this id"))?);
    }
    let has_more = data.len() > limit;
    data.truncate(limit);
    let [first_id, last_id] =
        [data.first(), data.last()].map(|item| item.and_then(|item| item["id"].as_str()).unwrap_or("").into());
    Ok(ItemList { object: "list", data, first_id, last_id, has_more })
}

fn key(id: &str) -> ResponseKey {
    ResponseKey::new(&current_tenant(), id)
}

/// Reads a stored response. It counts against the memory budget while in memory, so that many slow readers of a large
/// response are rejected.
async fn read(state: &AppState, id: &str) -> Result<String, ApiError> {
    let json = state.store.response(&key(id)).await?;
    state.reserve_memory(json.len().min(state.settings.limits.max_buffered_bytes))?;
    Ok(json)
}

async fn load(state: &AppState, id: &str) -> Result<Value, ApiError> {
    let json = read(state, id).await?;
    state.pipeline.offload(move || parse(&json)).await?
}
