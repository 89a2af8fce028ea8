//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Role};
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::chat::{
    AssistantMessage, ChatChoice, ChatChunkChoice, ChatDelta, ChatFields, ChatLogprobs, ChatRequest, ChatRole,
};
use hilt_protocol::openai::tools::{ChatToolCall, FunctionCall, FunctionDelta, ToolCallDelta, ToolType};
use hilt_protocol::openai::{Envelope, ErrorBody, GenerationOptions};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::{self, OpenAiError, Responder};
use crate::http::{JsonRequest, ServerSentEvent, is_streamed};
use crate::pipeline::{Delta, Part, Prompt};
use crate::state::AppState;

#[derive(OpenApi)]
#[openapi(components(schemas(Envelope<ChatChunkChoice>)))]
struct ChunkSchemas;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::with_openapi(ChunkSchemas::openapi()).routes(routes!(create_chat_completion))
}

/// A request with its messages converted to a conversation. That is done while parsing, so for a large request it runs
/// on the text workers.
struct ParsedRequest {
    conversation: Conversation,
    add_special_tokens: bool,
    thinking_budget: Option<usize>,
    fields: ChatFields,
    options: GenerationOptions,
}

impl FromBody for ParsedRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let ChatRequest { prompt, fields, options } = ChatRequest::from_body(body)?;
        let add_special_tokens = prompt.add_special_tokens.unwrap_or(false);
        let thinking_budget = prompt.options.thinking_budget();
        Ok(Self { conversation: prompt.try_into()?, add_special_tokens, thinking_budget, fields, options })
    }
}

/// Generate the assistant's next turn.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI",
    request_body(content = ChatRequest, example = json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})), responses(
    (status = 200, description = "The reply, or events that each hold an `Envelope_ChatChunkChoice`", content(
        (Envelope<ChatChoice> = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
    (status = 500, description = "The engine failed", body = ErrorBody),
))]
async fn create_chat_completion(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<ParsedRequest>,
) -> Result<Response, OpenAiError> {
    let ParsedRequest { conversation, add_special_tokens, thinking_budget, fields, options } = request?;
    let state = state.for_model(options.model.as_deref()).await?;
    let last = conversation.messages.last().filter(|last| fields.echo == Some(true) && last.role == Role::Assistant);
    let echoed = last.map(|last| last.content.clone());
    let is_rendered = fields.prompt_token_ids.is_some();
    let prompt = match fields.prompt_token_ids {
        Some(tokens) => Prompt::Rendered { conversation, tokens },
        None => Prompt::Chat { conversation, add_special_tokens },
    };
    let mut job = openai::job(vec![prompt], &options);
    let max_bytes = state.settings.limits.max_body_bytes;
    if echoed.as_ref().is_some_and(|text| text.len().saturating_mul(job.choices) > max_bytes) {
        let cause = format!("the message times n is above {} MiB", max_bytes >> 20);
        return Err(ApiError::invalid("echo", cause).past("max_body_mib").into());
    }
    job.thinking_budget = thinking_budget;
    job.logprobs = (fields.logprobs == Some(true)).then(|| fields.top_logprobs.unwrap_or(0));

    let builder = ChoiceBuilder {
        state: Arc::clone(&state),
        logprobs: job.logprobs.is_some(),
        echoed: echoed.unwrap_or_default(),
    };
    let reply = state.pipeline.submit(job).await.map_err(|error| match error.param.as_deref() {
        Some("prompt" | "messages") if is_rendered => ApiError { param: Some("prompt_token_ids".into()), ..error },
        _ => error,
    })?;
    let responder = Responder::new(state, "chatcmpl");
    if !is_streamed(options.stream) {
        return responder.json("chat.completion", reply, move |whole| builder.choice(&whole)).await;
    }
    let opening = (0..reply.choices()).map(|index| builder.opening(index)).collect();
    let mut calls = vec![0; reply.choices()];
    let to_chunk = move |delta: Delta| builder.chunk(&delta, &mut calls[delta.choice]);
    Ok(responder.stream("chat.completion.chunk", options.stream_options, opening, reply, to_chunk))
}

fn call_id() -> String {
    format!("chatcmpl-tool-{:032x}", fastrand::u128(..))
}

/// Turns deltas into the choices of a chat completion, or of its chunks.
struct ChoiceBuilder {
    state: Arc<AppState>,
    logprobs: bool,
    /// What every choice's content starts with.
    echoed: String,
}

impl ChoiceBuilder {
    fn choice(&self, whole: &Delta) -> ChatChoice {
        let (finish_reason, stop_reason) = openai::reasons(whole);
        let tool_calls = whole.parts.iter().filter_map(|part| {
            let Part::ToolCall { name, arguments } = part else { return None };
            let function = FunctionCall { name: name.clone(), arguments: arguments.as_str().into() };
            Some(ChatToolCall { id: call_id(), r#type: Some(ToolType::Function), function })
        });
        let message = AssistantMessage {
            role: ChatRole::Assistant,
            content: Some(self.echoed.clone() + &whole.text())
                .filter(|text| !text.is_empty() || whole.parts.is_empty()),
            reasoning: whole.reasoning().into(),
            refusal: None,
            tool_calls: tool_calls.collect(),
        };
        let logprobs = self.logprobs(whole);
        let speculative_decoding = openai::speculation(&self.state, whole);
        ChatChoice { index: whole.choice, message, logprobs, finish_reason, stop_reason, speculative_decoding }
    }

    fn opening(&self, index: usize) -> ChatChunkChoice {
        let delta =
            ChatDelta { role: Some(ChatRole::Assistant), content: Some(self.echoed.clone()), ..ChatDelta::default() };
        ChatChunkChoice { index, delta, ..ChatChunkChoice::default() }
    }

    /// `calls` counts the choice's calls so far.
    fn chunk(&self, delta: &Delta, calls: &mut usize) -> ChatChunkChoice {
        let tool_calls = delta.parts.iter().filter_map(|part| {
            let (name, arguments) = match part {
                Part::ToolCall { name, arguments } => (Some(name.clone()), arguments.clone()),
                Part::Arguments(arguments) => (None, arguments.clone()),
                Part::Text(_) | Part::Reasoning(_) => return None,
            };
            let is_new = name.is_some();
            *calls += usize::from(is_new);
            let id = is_new.then(call_id);
            let r#type = is_new.then_some(ToolType::Function);
            Some(ToolCallDelta {
                index: calls.saturating_sub(1),
                id,
                r#type,
                function: FunctionDelta { name, arguments },
            })
        });
        let (finish_reason, stop_reason) = openai::reasons(delta);
        let content = Some(delta.text()).filter(|text| !text.is_empty());
        let logprobs = self.logprobs(delta).filter(|logprobs| !logprobs.content.is_empty());
        ChatChunkChoice {
            index: delta.choice,
            delta: ChatDelta {
                role: None,
                content,
                reasoning: delta.reasoning().into(),
                tool_calls: tool_calls.collect(),
            },
            logprobs,
            finish_reason,
            stop_reason,
            speculative_decoding: openai::speculation(&self.state, delta),
        }
    }

    fn logprobs(&self, delta: &Delta) -> Option<ChatLogprobs> {
        let content = || openai::logprobs(self.state.pipeline.vocabulary(), &delta.tokens);
        self.logprobs.then(|| ChatLogprobs { content: content(), refusal: None })
    }
}
