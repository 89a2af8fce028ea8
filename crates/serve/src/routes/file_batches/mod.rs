//! `/v1/batches`: OpenAI's Batch API.

mod estimate;
mod new_batch;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use hilt_protocol::anthropic::batches::RequestCounts;
use hilt_protocol::list::Page;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::batches::{BatchErrors, BatchObject, BatchRequestCounts, COMPLETION_WINDOW, CreateBatch};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::http::{self, JsonRequest, PathId, current_tenant};
use crate::state::AppState;
use crate::store::{Batch, BatchKind, BatchOutputs, BatchSource, Cursor, FileBatch};

type JsonResult<T> = Result<Json<T>, OpenAiError>;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(create_file_batch, list_file_batches))
        .routes(routes!(get_file_batch))
        .routes(routes!(cancel_file_batch))
}

/// Run a file of requests when there is room for them.
///
/// The file is checked before this answers. If it has faults, the batch has `failed`, and its `errors` give their lines.
#[utoipa::path(post, path = "/v1/batches", tag = "OpenAI",
    request_body(content = CreateBatch, example = json!({
        "input_file_id": "file-abc", "endpoint": "/v1/chat/completions", "completion_window": "24h"
    })), responses(
    (status = 200, description = "The batch, which is in the store", body = BatchObject),
    (status = "default", description = "The request is at fault, or the store is full or failed", body = ErrorBody),
))]
async fn create_file_batch(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<CreateBatch>,
) -> JsonResult<BatchObject> {
    Ok(Json(to_batch_object(new_batch::create(&state, request?).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// From 1 to 100; default 20.
    limit: Option<usize>,
    /// Gives the batches that are older than this one.
    after: Option<String>,
}

/// List batches, newest first.
#[utoipa::path(get, path = "/v1/batches", tag = "OpenAI", params(ListQuery), responses(
    (status = 200, description = "A page", body = Page<BatchObject>),
    (status = "default", description = "The request is at fault, or the store failed", body = ErrorBody),
))]
async fn list_file_batches(State(state): State<Arc<AppState>>, uri: Uri) -> JsonResult<Page<BatchObject>> {
    let ListQuery { limit, after } = http::query(&uri)?;
    let cursor = match after {
        None => Cursor::Start,
        Some(id) => Cursor::After(find_batch(&state, &id).await.map_err(http::blame("after"))?),
    };
    let (page, has_more) =
        state.store.batches(&current_tenant(), BatchKind::File, &cursor, http::page_size(limit)?).await?;
    let page = state.store.with_files(page).await?.into_iter().map(to_batch_object);
    Ok(Json(Page::new(page.map(|batch| (batch.id.clone(), batch)), has_more)))
}

/// Get a batch.
#[utoipa::path(get, path = "/v1/batches/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The batch", body = BatchObject),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn get_file_batch(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<BatchObject> {
    Ok(Json(describe(&state, &id).await?))
}

/// Cancel the requests of a batch that have not started.
#[utoipa::path(post, path = "/v1/batches/{id}/cancel", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The batch, unchanged if it had ended", body = BatchObject),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn cancel_file_batch(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<BatchObject> {
    state.store.cancel_batch(&find_batch(&state, &id).await?).await?;
    Ok(Json(describe(&state, &id).await?))
}

async fn find_batch(state: &AppState, id: &str) -> Result<Batch, ApiError> {
    state.store.batch(&current_tenant(), BatchKind::File, id).await
}

async fn describe(state: &AppState, id: &str) -> Result<BatchObject, ApiError> {
    let batch = state.store.with_files(vec![find_batch(state, id).await?]).await?.pop();
    batch
        .map(to_batch_object)
        .ok_or_else(|| ApiError::new(ErrorKind::NotFound, format!("the batch `{id}` was dropped")))
}

fn status(FileBatch { batch, source, outputs }: &FileBatch) -> &'static str {
    match (outputs, batch.canceled_at, batch.ended_at) {
        _ if !source.errors.is_empty() => "failed",
        (Some(_), Some(_), _) => "cancelled",
        (Some(_), None, _) if batch.counts.expired > 0 => "expired",
        (Some(_), None, _) => "completed",
        (None, Some(_), _) => "cancelling",
        (None, None, Some(_)) => "finalizing",
        (None, None, None) => "in_progress",
    }
}

fn to_batch_object(stored: FileBatch) -> BatchObject {
    let status = status(&stored);
    let FileBatch { batch, source, outputs } = stored;
    let BatchSource { endpoint, input_file_id, model, metadata, errors, .. } = source;
    let RequestCounts { processing, succeeded, errored, canceled, expired } = batch.counts;
    let failed = errored + canceled + expired;

    let seconds = |millis: i64| millis / 1000;
    let created_at = seconds(batch.created_at);
    let finalized_at = outputs.as_ref().map(|outputs| seconds(outputs.finalized_at));
    let finalized_as = |own: &str| finalized_at.filter(|_| status == own);
    let (output_file_id, error_file_id, usage) = match outputs {
        Some(BatchOutputs { output_file_id, error_file_id, usage, .. }) => (output_file_id, error_file_id, Some(usage)),
        None => (None, None, None),
    };
    let has_run = errors.is_empty();
    BatchObject {
        id: batch.id,
        object: "batch",
        endpoint,
        model,
        input_file_id,
        completion_window: COMPLETION_WINDOW,
        status,
        errors: (!has_run).then_some(BatchErrors { object: "list", data: errors }),
        output_file_id,
        error_file_id,
        created_at,
        in_progress_at: has_run.then_some(created_at),
        expires_at: seconds(batch.expires_at),
        finalizing_at: batch.ended_at.filter(|_| has_run).map(seconds),
        completed_at: finalized_as("completed"),
        failed_at: (!has_run).then_some(created_at),
        expired_at: finalized_as("expired"),
        cancelling_at: batch.canceled_at.map(seconds),
        cancelled_at: finalized_as("cancelled"),
        request_counts: BatchRequestCounts { total: processing + succeeded + failed, completed: succeeded, failed },
        usage,
        metadata,
    }
}
