//! `/v1/files`: the input and the results of OpenAI's batches.

mod upload;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hilt_protocol::ApiError;
use hilt_protocol::list::Page;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::files::{FileObject, FileUpload};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::http::{self, PathId, current_tenant};
use crate::state::AppState;
use crate::store::{FileFilter, StoredFile};
use crate::telemetry::Caller;

const MAX_PAGE: usize = 10_000;
/// The memory that an upload or download in progress counts against `max_buffered_mib`.
const TRANSFER_BYTES: usize = 2 << 20;

type JsonResult<T> = Result<Json<T>, OpenAiError>;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(create_file, list_files))
        .routes(routes!(get_file, delete_file))
        .routes(routes!(get_file_content))
}

/// Upload a file of requests for a batch.
#[utoipa::path(post, path = "/v1/files", tag = "OpenAI",
    request_body(content = FileUpload, content_type = "multipart/form-data"), responses(
    (status = 200, description = "The file, which is in the store", body = FileObject),
    (status = "default", description = "The request is at fault, or the store is full or failed", body = ErrorBody),
))]
async fn create_file(State(state): State<Arc<AppState>>, request: Request) -> JsonResult<FileObject> {
    reserve_memory(&state)?;
    Ok(Json(to_file_object(upload::store_file(&state, request).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// From 1 to 10,000, which is the default.
    limit: Option<usize>,
    /// `asc`, or the default `desc`.
    order: Option<String>,
    /// The id of the file before the page.
    after: Option<String>,
    /// Gives only the files with this purpose.
    purpose: Option<String>,
}

/// List files, newest first.
#[utoipa::path(get, path = "/v1/files", tag = "OpenAI", params(ListQuery), responses(
    (status = 200, description = "A page", body = Page<FileObject>),
    (status = "default", description = "The request is at fault, or the store failed", body = ErrorBody),
))]
async fn list_files(State(state): State<Arc<AppState>>, uri: Uri) -> JsonResult<Page<FileObject>> {
    let ListQuery { limit, order, after, purpose } = http::query(&uri)?;
    let limit = limit.unwrap_or(MAX_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(ApiError::invalid("limit", format!("must be from 1 to {MAX_PAGE}")).into());
    }
    let is_ascending = http::is_ascending(order.as_deref())?;
    let filter = FileFilter { purpose: purpose.as_deref(), after: after.as_deref(), is_ascending, limit };
    let (files, has_more) = state.store.files(&current_tenant(), filter).await?;
    Ok(Json(Page::new(files.into_iter().map(|file| (file.id.clone(), to_file_object(file))), has_more)))
}

/// Describe a file.
#[utoipa::path(get, path = "/v1/files/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The file", body = FileObject),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn get_file(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<FileObject> {
    Ok(Json(to_file_object(state.store.file(&current_tenant(), &id).await?)))
}

/// Delete a file. A batch that was created from it goes on.
#[utoipa::path(delete, path = "/v1/files/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "It is deleted", body = Object),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn delete_file(State(state): State<Arc<AppState>>, PathId(id): PathId) -> JsonResult<Value> {
    state.store.delete_file(&state.store.file(&current_tenant(), &id).await?).await?;
    Ok(Json(json!({"id": id, "object": "file", "deleted": true})))
}

/// Download a file.
#[utoipa::path(get, path = "/v1/files/{id}/content", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "Its bytes", body = String, content_type = "application/octet-stream"),
    (status = "default", description = "It is not there, or the store failed", body = ErrorBody),
))]
async fn get_file_content(State(state): State<Arc<AppState>>, PathId(id): PathId) -> Result<Response, OpenAiError> {
    let file = state.store.file(&current_tenant(), &id).await?;
    reserve_memory(&state)?;
    // The closure keeps the caller, and so its memory reservation, alive until the last chunk has been sent.
    let caller = Caller::current();
    let content = state.store.file_content(&file).inspect(move |_| _ = &caller);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, file.bytes.to_string()),
        // Force a download, so that a browser never renders an uploaded file as a page of this origin.
        (header::CONTENT_DISPOSITION, "attachment".to_owned()),
    ];
    Ok((headers, Body::from_stream(content)).into_response())
}

fn reserve_memory(state: &AppState) -> Result<(), ApiError> {
    state.reserve_memory(TRANSFER_BYTES.min(state.settings.limits.max_buffered_bytes / 2))
}

fn to_file_object(StoredFile { id, filename, purpose, bytes, created_at, expires_at }: StoredFile) -> FileObject {
    FileObject {
        id,
        object: "file",
        bytes,
        created_at: created_at / 1000,
        expires_at: expires_at / 1000,
        filename,
        purpose,
        status: "processed",
    }
}
