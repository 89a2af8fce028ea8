//! `/v1/conversations`.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use hilt_protocol::list::Page;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::conversations::{ConversationObject, CreateConversation, CreateItems, UpdateConversation};
use hilt_protocol::openai::responses::{ItemList, as_resource, check_item};
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::context::STORE_IS_OFF;
use super::history::{self, parse};
use super::stored::ItemsQuery;
use crate::http::openai::OpenAiError;
use crate::http::{self, JsonRequest, PathId, current_tenant};
use crate::state::AppState;
use crate::store::{self, ItemRange, StoredConversation, StoredItem};

/// A page of items ends early once it is above this size. Items can hold images.
const MAX_PAGE_BYTES: usize = 16 << 20;

type JsonResult<T> = Result<Json<T>, OpenAiError>;
/// The ids of a conversation and of its item. If they are not valid UTF-8, they name nothing.
type ItemPath = Result<Path<(String, String)>, PathRejection>;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(create_conversation))
        .routes(routes!(get_conversation, update_conversation, delete_conversation))
        .routes(routes!(create_conversation_items, list_conversation_items))
        .routes(routes!(get_conversation_item, delete_conversation_item))
}

/// Create a conversation, which responses can then read from and add to.
#[utoipa::path(post, path = "/v1/conversations", tag = "OpenAI",
    request_body(content = Option<CreateConversation>, example = json!({"items": [{"role": "user", "content": "Hello!"}]})), responses(
    (status = 200, description = "The conversation, which is in the store", body = ConversationObject),
    (status = "default", description = "The request is at fault, or the store failed", body = ErrorBody),
))]
async fn create_conversation(State(state): State<Arc<AppState>>, body: Bytes) -> JsonResult<ConversationObject> {
    // No field is required, so some clients send no body.
    let body = if body.is_empty() { Bytes::from_static(b"{}") } else { body };
    let CreateConversation { items, metadata } = http::parse_body(body, &state).await?;
    let items = to_stored_items(&state, items.unwrap_or_default()).await?;
    to_object(state.store.create_conversation(&current_tenant(), to_json(metadata), &items).await?)
}

/// Get a conversation, without its items.
#[utoipa::path(get, path = "/v1/conversations/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The conversation", body = ConversationObject),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn get_conversation(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<ConversationObject> {
    to_object(state.store.conversation(&current_tenant(), &id).await?)
}

/// Replace a conversation's metadata.
#[utoipa::path(post, path = "/v1/conversations/{id}", tag = "OpenAI", params(("id" = String, Path)),
    request_body(content = UpdateConversation, example = json!({"metadata": {"topic": "demo"}})), responses(
    (status = 200, description = "The conversation", body = ConversationObject),
    (status = "default", description = "It is not there, the request is at fault, or the store failed", body = ErrorBody),
))]
async fn update_conversation(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    JsonRequest(request): JsonRequest<UpdateConversation>,
) -> JsonResult<ConversationObject> {
    to_object(state.store.set_metadata(&current_tenant(), &id, to_json(request?.metadata)).await?)
}

/// Delete a conversation and its items. The responses that were generated in it stay.
#[utoipa::path(delete, path = "/v1/conversations/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "It is deleted", body = Object),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn delete_conversation(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<Value> {
    state.store.delete_conversation(&current_tenant(), &id).await?;
    Ok(Json(json!({"id": id, "object": "conversation.deleted", "deleted": true})))
}

/// Add items to the end of a conversation.
#[utoipa::path(post, path = "/v1/conversations/{id}/items", tag = "OpenAI", params(("id" = String, Path)),
    request_body(content = CreateItems, example = json!({"items": [{"role": "user", "content": "Hello!"}]})), responses(
    (status = 200, description = "The new items", body = ItemList),
    (status = "default", description = "It is not there, the request is at fault, or the store failed", body = ErrorBody),
))]
async fn create_conversation_items(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    JsonRequest(request): JsonRequest<CreateItems>,
) -> Result<Response, OpenAiError> {
    let items = to_stored_items(&state, request?.items).await?;
    let items = state.store.add_items(&current_tenant(), &id, items).await?;
    Ok(page(&state, items, false).await?)
}

/// List the items of a conversation.
#[utoipa::path(get, path = "/v1/conversations/{id}/items", tag = "OpenAI", params(("id" = String, Path), ItemsQuery), responses(
    (status = 200, description = "A page", body = ItemList),
    (status = "default", description = "It is not there, the request is at fault, or the store failed", body = ErrorBody),
))]
async fn list_conversation_items(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
    uri: Uri,
) -> Result<Response, OpenAiError> {
    let ItemsQuery { limit, order, after } = http::query(&uri)?;
    let range = ItemRange {
        after: after.as_deref(),
        is_ascending: http::is_ascending(order.as_deref())?,
        // Cap the limit rather than reject it, since the Agents SDK forwards its session's limit unchecked.
        limit: http::page_size(limit.map(|limit| limit.min(100)))?,
        max_bytes: MAX_PAGE_BYTES,
    };
    let conversation = state.store.conversation(&current_tenant(), &id).await?;
    let (items, has_more) = state.store.items(&conversation, range).await?;
    Ok(page(&state, items, has_more).await?)
}

/// Get an item of a conversation.
#[utoipa::path(get, path = "/v1/conversations/{id}/items/{item_id}", tag = "OpenAI",
    params(("id" = String, Path), ("item_id" = String, Path)), responses(
    (status = 200, description = "The item", body = Object),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn get_conversation_item(State(state): State<Arc<AppState>>, path: ItemPath) -> Result<Response, OpenAiError> {
    let (id, item_id) = path.map(|Path(ids)| ids).unwrap_or_default();
    let conversation = state.store.conversation(&current_tenant(), &id).await?;
    let item = state.store.item(&conversation, &item_id).await?;
    Ok(([(axum::http::header::CONTENT_TYPE, "application/json")], item.json()).into_response())
}

/// Delete an item of a conversation.
#[utoipa::path(delete, path = "/v1/conversations/{id}/items/{item_id}", tag = "OpenAI",
    params(("id" = String, Path), ("item_id" = String, Path)), responses(
    (status = 200, description = "The conversation", body = ConversationObject),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn delete_conversation_item(
    State(state): State<Arc<AppState>>,
    path: ItemPath,
) -> JsonResult<ConversationObject> {
    let (id, item_id) = path.map(|Path(ids)| ids).unwrap_or_default();
    to_object(state.store.delete_item(&current_tenant(), &id, &item_id).await?)
}

async fn to_stored_items(state: &AppState, mut items: Vec<Value>) -> Result<Vec<StoredItem>, ApiError> {
    if state.settings.environment.disable_response_store {
        return Err(ApiError::new(ErrorKind::Invalid, STORE_IS_OFF));
    }
    history::resolve_references(state, "items", &mut items).await?;
    let to_stored = |(index, item): (usize, Value)| {
        check_item(&item, &format!("items[{index}]"))?;
        Ok(StoredItem::new(as_resource(item, || store::new_id("item"))))
    };
    state.pipeline.offload(move || items.into_iter().enumerate().map(to_stored).collect()).await?
}

async fn page(state: &AppState, items: Vec<StoredItem>, has_more: bool) -> Result<Response, ApiError> {
    let bytes = items.iter().map(StoredItem::size).sum();
    let with_id = |item: StoredItem| (item.id.clone(), RawValue::from_string(item.json()).unwrap_or_default());
    http::json_reply(&state.pipeline, bytes, move || Page::new(items.into_iter().map(with_id), has_more)).await
}

fn to_json(metadata: Option<Map<String, Value>>) -> String {
    Value::from(metadata.unwrap_or_default()).to_string()
}

fn to_object(
    StoredConversation { id, created_at, metadata, .. }: StoredConversation,
) -> JsonResult<ConversationObject> {
    Ok(Json(ConversationObject {
        id,
        object: "conversation",
        created_at: created_at / 1000,
        metadata: parse(&metadata)?,
    }))
}
