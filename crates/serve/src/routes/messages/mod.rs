//! `/v1/messages`.

mod batches;
mod new_batch;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::sse::KeepAlive;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use hilt_protocol::ApiError;
use hilt_protocol::anthropic::{AnthropicErrorBody, Message, MessagePrompt, MessageRequest, TokenCount};
use hilt_protocol::json::WithModel;
use serde_json::json;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::writer::EventWriter;
use crate::http::AnthropicError;
use crate::http::{JsonRequest, ServerSentEvent, is_streamed, named_event, named_events, openai};
use crate::pipeline::Prompt;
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
    let MessageRequest { prompt, options } = request?;
    let state = state.for_model(options.model.as_deref()).await?;
    let thinking_budget = prompt.options.thinking_budget();
    let mut job = openai::job(vec![to_prompt(&state, prompt).await?], &options);
    job.thinking_budget = thinking_budget;
    let reply =
        state.pipeline.submit(job).await.map_err(|error| error.renamed(".function.parameters", ".input_schema"))?;
    let writer = EventWriter::new(reply, Arc::clone(&state));
    if !is_streamed(options.stream) {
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

async fn to_prompt(state: &AppState, prompt: MessagePrompt) -> Result<Prompt, ApiError> {
    let conversation = state.pipeline.offload(move || prompt.try_into()).await??;
    Ok(Prompt::Chat { conversation, add_special_tokens: false })
}
