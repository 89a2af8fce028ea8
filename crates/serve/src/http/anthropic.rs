//! Anthropic's way with errors.

use axum::response::{IntoResponse, Response};
use hilt_protocol::ApiError;
use hilt_protocol::anthropic::AnthropicErrorBody;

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
        super::error_response(self.0, AnthropicErrorBody::from)
    }
}
