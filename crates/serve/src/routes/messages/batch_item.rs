//! Runs one item of a Message Batch, for the batch worker.

use axum::body::Bytes;
use hilt_executor::{Class, async_trait};
use hilt_protocol::ApiError;
use hilt_protocol::anthropic::{AnthropicErrorBody, MessageRequest};
use serde_json::{Value, json};

use super::submit::submit;
use super::writer::EventWriter;
use crate::batches::{BatchApi, ItemReply};
use crate::http;
use crate::state::AppState;

pub(super) struct MessagesApi;

#[async_trait]
impl BatchApi for MessagesApi {
    async fn submit(&self, state: &AppState, params: Bytes) -> Result<Box<dyn ItemReply>, ApiError> {
        let limits = state.settings.limits;
        let request: MessageRequest = state.pipeline.offload(move || http::parse(&params, &limits)).await??;
        Ok(Box::new(submit(state, request, Class::Background).await?))
    }

    fn error_result(&self, error: ApiError) -> Value {
        json!({"error": AnthropicErrorBody::from(error)})
    }
}

#[async_trait]
impl ItemReply for EventWriter {
    async fn wait_for_first_token(&mut self) -> Result<(), ApiError> {
        self.next().await.transpose()?;
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<Value, ApiError> {
        Ok(json!({"message": self.into_message().await?}))
    }
}
