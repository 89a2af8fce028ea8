//! What the worker needs from an API in order to run its items.

use axum::body::Bytes;
use hilt_executor::async_trait;
use hilt_protocol::ApiError;
use serde_json::Value;

use crate::state::AppState;

/// Translates between one API's requests and results, and the pipeline.
///
/// A result is a JSON object. The worker adds the item's outcome to it, under `type`, and stores it.
#[async_trait]
pub(crate) trait BatchApi: Sync {
    /// Parses an item's request, and submits it as background work.
    async fn submit(&self, state: &AppState, params: Bytes) -> Result<Box<dyn ItemReply>, ApiError>;

    /// The result of an item that failed.
    fn error_result(&self, error: ApiError) -> Value;
}

/// The reply to an item that has been submitted. Dropping it aborts the item.
#[async_trait]
pub(crate) trait ItemReply: Send {
    async fn wait_for_first_token(&mut self) -> Result<(), ApiError>;

    /// Reads the rest of the reply, and gives the item's result.
    async fn finish(self: Box<Self>) -> Result<Value, ApiError>;
}
