//! Errors as HTTP responses, in each API's own shape.

use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hilt_protocol::anthropic::AnthropicErrorBody;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::pooling::TeiErrorBody;
use hilt_protocol::triton::TritonErrorBody;
use hilt_protocol::{ApiError, ErrorKind};
use serde::Serialize;

/// An error, as a response in OpenAI's shape.
#[derive(Debug)]
pub struct OpenAiError(ApiError);

impl From<ApiError> for OpenAiError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        error_response(self.0, ErrorBody::from)
    }
}

/// An error, as a response in Anthropic's shape.
#[derive(Debug)]
pub(crate) struct AnthropicError(ApiError);

impl From<ApiError> for AnthropicError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for AnthropicError {
    fn into_response(self) -> Response {
        error_response(self.0, AnthropicErrorBody::from)
    }
}

/// An error, as a response in Triton's shape.
pub(crate) struct TritonError(ApiError);

impl From<ApiError> for TritonError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for TritonError {
    fn into_response(self) -> Response {
        error_response(self.0, TritonErrorBody::from)
    }
}

/// An error, as a response in the shape of Text Embeddings Inference.
pub(crate) struct TeiError(ApiError);

impl From<ApiError> for TeiError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for TeiError {
    fn into_response(self) -> Response {
        error_response(self.0, TeiErrorBody::from)
    }
}

/// An error's status and headers, with its body in some API's shape.
fn error_response<B: Serialize>(error: ApiError, body: impl FnOnce(ApiError) -> B) -> Response {
    let status = StatusCode::from_u16(error.kind.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let retry_after = (error.kind == ErrorKind::Overloaded).then_some([(header::RETRY_AFTER, "10")]);
    // The request log reads the error from this extension.
    (status, retry_after, Extension(error.clone()), Json(body(error))).into_response()
}

/// Sets `param` on a not-found error, to name the field that held the id. Other errors are unchanged.
pub(crate) fn blame(param: &'static str) -> impl Fn(ApiError) -> ApiError + Copy {
    move |error| if error.kind == ErrorKind::NotFound { ApiError { param: Some(param.into()), ..error } } else { error }
}

pub(crate) fn is_anthropic(path: &str) -> bool {
    path.starts_with("/v1/messages")
}

/// An error in the shape of the API that the path belongs to.
pub(crate) fn refuse(uri: &Uri, kind: ErrorKind, cause: String) -> Response {
    let error = ApiError::new(kind, cause);
    match uri.path() {
        path if is_anthropic(path) => AnthropicError::from(error).into_response(),
        "/embed" => TeiError::from(error).into_response(),
        path if path.starts_with("/v2") && path != "/v2/rerank" => error_response(error, TritonErrorBody::from),
        _ => OpenAiError::from(error).into_response(),
    }
}
