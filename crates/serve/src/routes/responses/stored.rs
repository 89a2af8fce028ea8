//! Reading, deleting and cancelling stored responses.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::responses::{ItemList, Response};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use utoipa::IntoParams;

use crate::AppState;
use crate::http::openai::OpenAiError;
use crate::http::{self, PathId};
use crate::store::History;

#[derive(Deserialize)]
struct GetQuery {
    stream: Option<bool>,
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
) -> Result<Json<Value>, OpenAiError> {
    if http::query::<GetQuery>(&uri)?.stream == Some(true) {
        return Err(ApiError::invalid("stream", "events are not stored; poll for the response instead").into());
    }
    Ok(Json(load(&state, &id).await?))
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
) -> Result<Json<ItemList>, OpenAiError> {
    let ItemsQuery { limit, order, after } = http::query(&uri)?;
    let (limit, history) = (http::page_size(limit)?, state.store.history(&id).await?);
    let mut data = state.pipeline.offload(move || items(&history, false)).await??;
    match order.as_deref() {
        None | Some("desc") => data.reverse(),
        Some("asc") => {}
        Some(_) => return Err(ApiError::invalid("order", "must be `asc` or `desc`").into()),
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
    Ok(Json(ItemList { object: "list", data, first_id, last_id, has_more }))
}

async fn load(state: &AppState, id: &str) -> Result<Value, ApiError> {
    parse(&state.store.response(id).await?)
}

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> Result<T, ApiError> {
    serde_json::from_str(json).map_err(|cause| ApiError::internal(format!("a stored response is damaged: {cause}")))
}

/// Every turn's input and output, in order, with or without the last one's output.
pub(super) fn items(history: &History, with_last_output: bool) -> Result<Vec<Value>, ApiError> {
    #[derive(Deserialize)]
    struct Body {
        output: Vec<Value>,
    }
    let mut items = Vec::new();
    for (index, (input, body)) in history.turns.iter().enumerate() {
        items.extend(parse::<Vec<Value>>(input)?);
        if with_last_output || index + 1 < history.turns.len() {
            items.extend(parse::<Body>(body)?.output);
        }
    }
    Ok(items)
}

/// An output item's id says where it is stored.
pub(super) fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.strip_prefix("resp_").unwrap_or(response_id))
}

/// If the input item at `index` is an `item_reference`, puts the output item that it names in its place.
async fn resolve_reference(state: &AppState, item: &mut Value, index: usize) -> Result<usize, ApiError> {
    let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
    let Some(id) = item["id"].as_str().filter(|_| is_reference) else { return Ok(0) };
    let gone = ApiError {
        kind: ErrorKind::NotFound,
        ..ApiError::invalid(&format!("input[{index}].id"), format!("no item `{id}` is stored"))
    };
    let response = id.split_once('_').and_then(|(_, rest)| rest.rsplit_once('_')).unwrap_or_default().0;
    let response = match load(state, &format!("resp_{response}")).await {
        Err(error) if error.kind == ErrorKind::NotFound => return Err(gone),
        response => response?,
    };
    *item = response["output"].as_array().into_iter().flatten().find(|item| item["id"] == id).ok_or(gone)?.clone();
    Ok(item.to_string().len())
}

/// The same for all the items. What they refer to is held to the size of a body, since references are cheap to repeat.
pub(super) async fn resolve_references(state: &AppState, items: &mut [Value]) -> Result<(), ApiError> {
    let (max_bytes, mut bytes) = (state.settings.limits.max_body_bytes, 0);
    for (index, item) in items.iter_mut().enumerate() {
        bytes += resolve_reference(state, item, index).await?;
        if bytes > max_bytes {
            let cause = format!("the items that it refers to are above {} MiB", max_bytes >> 20);
            return Err(ApiError::invalid("input", cause).past("max_body_mib"));
        }
    }
    Ok(())
}
