//! `/v1/messages/batches`.

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, SecondsFormat};
use futures_util::stream;
use hilt_protocol::anthropic::AnthropicErrorBody;
use hilt_protocol::anthropic::batches::{BatchList, BatchRequest, MessageBatch, RequestCounts};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;

use super::new_batch;
use crate::http::AnthropicError;
use crate::http::{self, PathId, current_tenant};
use crate::state::AppState;
use crate::store::{Batch, BatchKind, Cursor};

type JsonResult<T> = Result<Json<T>, AnthropicError>;

/// Run messages when there is room for them.
#[utoipa::path(post, path = "/v1/messages/batches", tag = "Anthropic",
    request_body(content = BatchRequest, example = json!({"requests": [
        {"custom_id": "first", "params": {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}}
    ]})), responses(
    (status = 200, description = "The batch, which is in the store", body = MessageBatch),
    (status = "default", description = "The request is at fault, or the store is full or failed", body = AnthropicErrorBody),
))]
pub(super) async fn create_batch(State(state): State<Arc<AppState>>, body: Bytes) -> JsonResult<MessageBatch> {
    let (model, items) = new_batch::read(&state, body).await?;
    Ok(Json(to_message_batch(state.store.create_batch(&current_tenant(), &model.name, items).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// From 1 to 100; default 20.
    limit: Option<usize>,
    /// Gives the batches that are older than this one.
    after_id: Option<String>,
    /// Gives those that are newer.
    before_id: Option<String>,
}

/// List batches, newest first.
#[utoipa::path(get, path = "/v1/messages/batches", tag = "Anthropic", params(ListQuery), responses(
    (status = 200, description = "A page", body = BatchList),
    (status = "default", description = "The request is at fault, or the store failed", body = AnthropicErrorBody),
))]
pub(super) async fn list_batches(State(state): State<Arc<AppState>>, uri: Uri) -> JsonResult<BatchList> {
    let ListQuery { limit, after_id, before_id } = http::query(&uri)?;
    let name_param = |param| {
        move |error: ApiError| if error.kind == ErrorKind::NotFound { ApiError::invalid(param, error) } else { error }
    };
    let cursor = match (after_id, before_id) {
        (None, None) => Cursor::Start,
        (Some(id), None) => Cursor::After(find_batch(&state, &id).await.map_err(name_param("after_id"))?),
        (None, Some(id)) => Cursor::Before(find_batch(&state, &id).await.map_err(name_param("before_id"))?),
        _ => return Err(ApiError::invalid("before_id", "cannot be given with after_id").into()),
    };
    let (page, has_more) =
        state.store.batches(&current_tenant(), BatchKind::Message, &cursor, http::page_size(limit)?).await?;
    let first_id = page.first().map(|batch| batch.id.clone());
    let last_id = page.last().map(|batch| batch.id.clone());
    Ok(Json(BatchList { data: page.into_iter().map(to_message_batch).collect(), has_more, first_id, last_id }))
}

/// Get a batch.
#[utoipa::path(get, path = "/v1/messages/batches/{id}", tag = "Anthropic", params(("id" = String, Path)), responses(
    (status = 200, description = "The batch", body = MessageBatch),
    (status = "default", description = "It is not there, or the store failed", body = AnthropicErrorBody),
))]
pub(super) async fn get_batch(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<MessageBatch> {
    Ok(Json(to_message_batch(find_batch(&state, &id).await?)))
}

/// Cancel the items of a batch that have not started.
#[utoipa::path(post, path = "/v1/messages/batches/{id}/cancel", tag = "Anthropic", params(("id" = String, Path)), responses(
    (status = 200, description = "The batch", body = MessageBatch),
    (status = "default", description = "It is not there, or the store failed", body = AnthropicErrorBody),
))]
pub(super) async fn cancel_batch(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<MessageBatch> {
    state.store.cancel_batch(&find_batch(&state, &id).await?).await?;
    Ok(Json(to_message_batch(find_batch(&state, &id).await?)))
}

/// Delete a batch that has ended.
#[utoipa::path(delete, path = "/v1/messages/batches/{id}", tag = "Anthropic", params(("id" = String, Path)), responses(
    (status = 200, description = "It is deleted", body = Object),
    (status = "default", description = "It is not there or has not ended, or the store failed", body = AnthropicErrorBody),
))]
pub(super) async fn delete_batch(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<Value> {
    state.store.delete_batch(&ended_batch(&state, &id).await?).await?;
    Ok(Json(json!({"id": id, "message_batch_id": id, "type": "message_batch_deleted"})))
}

/// Get the results of a batch that has ended, a line for each item, in the order of its requests.
#[utoipa::path(get, path = "/v1/messages/batches/{id}/results", tag = "Anthropic", params(("id" = String, Path)), responses(
    (status = 200, description = "The results", body = String, content_type = "application/x-ndjson"),
    (status = "default", description = "It is not there or has not ended, or the store failed", body = AnthropicErrorBody),
))]
pub(super) async fn batch_results(
    State(state): State<Arc<AppState>>,
    PathId(id): PathId,
) -> Result<Response, AnthropicError> {
    let RequestCounts { succeeded, errored, canceled, expired, .. } = ended_batch(&state, &id).await?.counts;
    let total = succeeded + errored + canceled + expired;
    // An error aborts the connection, so that the client cannot mistake partial results for complete ones.
    let pages = stream::try_unfold((state, id, 0), move |(state, id, sent)| async move {
        if sent == total {
            // Only warn: this write fails when the store is full, but the client has received all its results.
            if let Err(error) = state.store.mark_results_read(&id).await {
                tracing::warn!("a batch that has been read keeps its room: {error}");
            }
            return Ok(None);
        }
        let page = state.store.results(&id, sent).await?;
        if page.is_empty() {
            return Err(ApiError::new(ErrorKind::NotFound, "the batch was deleted while it was being read"));
        }
        let line = |(custom_id, result): &(String, String)| {
            format!("{{\"custom_id\":{},\"result\":{result}}}\n", json!(custom_id))
        };
        Ok(Some((page.iter().map(line).collect::<String>(), (state, id, sent + page.len() as i64))))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(pages)).into_response())
}

async fn find_batch(state: &AppState, id: &str) -> Result<Batch, ApiError> {
    state.store.batch(&current_tenant(), BatchKind::Message, id).await
}

async fn ended_batch(state: &AppState, id: &str) -> Result<Batch, ApiError> {
    let batch = find_batch(state, id).await?;
    if batch.ended_at.is_none() {
        return Err(ApiError::new(ErrorKind::Invalid, format!("the batch `{id}` has not ended; wait, or cancel it")));
    }
    Ok(batch)
}

fn to_message_batch(Batch { id, created_at, expires_at, canceled_at, ended_at, counts }: Batch) -> MessageBatch {
    let time = |millis| {
        DateTime::from_timestamp_millis(millis).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Millis, true)
    };
    MessageBatch {
        r#type: "message_batch",
        processing_status: match (ended_at, canceled_at) {
            (Some(_), _) => "ended",
            (None, Some(_)) => "canceling",
            (None, None) => "in_progress",
        },
        request_counts: counts,
        created_at: time(created_at),
        expires_at: time(expires_at),
        ended_at: ended_at.map(time),
        cancel_initiated_at: canceled_at.map(time),
        archived_at: None,
        results_url: ended_at.map(|_| format!("/v1/messages/batches/{id}/results")),
        id,
    }
}
