//! `/v1/messages`.

mod batch_item;
mod batches;
mod new_batch;
mod submit;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::sse::KeepAlive;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::stream;
use hilt_executor::Class;
use hilt_protocol::anthropic::{AnthropicErrorBody, Message, MessagePrompt, MessageRequest, TokenCount};
use hilt_protocol::json::WithModel;
use serde_json::json;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::batch_item::MessagesApi;
use self::submit::{submit, to_prompt};
use crate::http::AnthropicError;
use crate::http::{JsonRequest, ServerSentEvent, named_event, named_events};
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(create_message))
        .routes(routes!(count_tokens))
        .routes(routes!(batches::create_batch, batches::list_batches))
        .routes(routes!(batches::get_batch, batches::delete_batch))
        .routes(routes!(batches::cancel_batch))
        .routes(routes!(batches::batch_results))
}

pub(super) fn task(state: Arc<AppState>) -> BoxFuture<'static, ()> {
    Box::pin(crate::batches::run(state, &MessagesApi))
}

/// Generate the assistant's next turn, as Anthropic's API does.
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic",
    request_body(content = MessageRequest, example = json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})), responses(
    (status = 200, description = "The message, or its events", content(
        (Message = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = "4XX", description = "The request is at fault", body = AnthropicErrorBody),
    (status = 500, description = "The engine failed", body = AnthropicErrorBody),
))]
async fn create_message(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<MessageRequest>,
) -> Result<Response, AnthropicError> {
    let request = request?;
    let is_streamed = request.options.stream == Some(true);
    let writer = submit(&state, request, Class::Interactive).await?;
    if !is_streamed {
        return Ok(Json(writer.into_message().await?).into_response());
    }
    let batches = stream::unfold(writer, async |mut writer| {
        let events = writer.next().await?.unwrap_or_else(|error| vec![json!(AnthropicErrorBody::from(error))]);
        Some((events.iter().map(named_event).collect(), writer))
    });
    let ping = KeepAlive::new().interval(state.settings.keep_alive).event(named_event(&json!({"type": "ping"})));
    Ok(named_events(batches).keep_alive(ping).into_response())
}

/// Count the tokens of a prompt.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic",
    request_body(content = MessagePrompt, example = json!({"messages": [{"role": "user", "content": "Hello!"}]})), responses(
    (status = 200, description = "The count", body = TokenCount),
    (status = "4XX", description = "The request is at fault", body = AnthropicErrorBody),
))]
async fn count_tokens(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<WithModel<MessagePrompt>>,
) -> Result<Json<TokenCount>, AnthropicError> {
    let WithModel { model, request } = request?;
    let state = state.for_model(model.as_deref()).await?;
    let tokens = state.pipeline.tokenize(to_prompt(&state, request).await?).await?;
    Ok(Json(TokenCount { input_tokens: tokens.len() }))
}
