//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hilt_protocol::conversation::{Conversation, Role};
use hilt_protocol::openai::chat::{
    AssistantMessage, ChatChoice, ChatChunkChoice, ChatDelta, ChatLogprob, ChatLogprobs, ChatRequest, ChatRole,
    TokenLogprob,
};
use hilt_protocol::openai::{Envelope, ErrorBody};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::AppState;
use crate::http::JsonRequest;
use crate::http::openai::{self, OpenAiError, Responder};
use crate::pipeline::{Delta, Prompt};

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(create_chat_completion))
}

/// Generate the assistant's next turn.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = 200, description = "The reply, or its chunks", content(
        (Envelope<ChatChoice> = "application/json"), (Envelope<ChatChunkChoice> = "text/event-stream"))),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
    (status = 500, description = "The engine failed", body = ErrorBody),
))]
async fn create_chat_completion(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<ChatRequest>,
) -> Result<Response, OpenAiError> {
    let ChatRequest { prompt, fields, options } = request?;
    let add_special_tokens = prompt.add_special_tokens.unwrap_or(false);
    let (prompt, echoed) = match fields.prompt_token_ids {
        Some(tokens) => (Prompt::Tokens(tokens), None),
        None => {
            let conversation = Conversation::try_from(prompt)?;
            let last =
                conversation.messages.last().filter(|last| fields.echo == Some(true) && last.role == Role::Assistant);
            let echoed = last.map(|last| last.content.clone());
            (Prompt::Chat { conversation, add_special_tokens }, echoed)
        }
    };
    let mut job = openai::job(vec![prompt], &options);
    job.logprobs = (fields.logprobs == Some(true)).then(|| fields.top_logprobs.unwrap_or(0));

    let raiser =
        Raiser { state: Arc::clone(&state), logprobs: job.logprobs.is_some(), echoed: echoed.unwrap_or_default() };
    let reply = state.pipeline.submit(job).await?;
    let responder = Responder::new(state, "chatcmpl");
    if options.stream != Some(true) {
        return responder.json("chat.completion", reply, move |whole| raiser.choice(&whole)).await;
    }
    let opening = (0..reply.choices()).map(|index| raiser.opening(index)).collect();
    Ok(responder
        .stream("chat.completion.chunk", options.stream_options, opening, reply, move |delta| raiser.chunk(&delta)))
}

/// Raises deltas to their wire form.
struct Raiser {
    state: Arc<AppState>,
    logprobs: bool,
    /// What every choice's content starts with.
    echoed: String,
}

impl Raiser {
    fn choice(&self, whole: &Delta) -> ChatChoice {
        let (finish_reason, stop_reason) = openai::reasons(whole);
        let content = Some(self.echoed.clone() + &whole.text());
        let message = AssistantMessage { role: ChatRole::Assistant, content, refusal: None, tool_calls: Vec::new() };
        ChatChoice { index: whole.choice, message, logprobs: self.logprobs(whole), finish_reason, stop_reason }
    }

    fn opening(&self, index: usize) -> ChatChunkChoice {
        let delta = ChatDelta { role: Some(ChatRole::Assistant), content: Some(self.echoed.clone()) };
        ChatChunkChoice { index, delta, ..ChatChunkChoice::default() }
    }

    fn chunk(&self, delta: &Delta) -> ChatChunkChoice {
        let (finish_reason, stop_reason) = openai::reasons(delta);
        let content = Some(delta.text()).filter(|text| !text.is_empty());
        let logprobs = self.logprobs(delta).filter(|logprobs| !logprobs.content.is_empty());
        ChatChunkChoice {
            index: delta.choice,
            delta: ChatDelta { role: None, content },
            logprobs,
            finish_reason,
            stop_reason,
        }
    }

    fn logprobs(&self, delta: &Delta) -> Option<ChatLogprobs> {
        let scored = |id: u32, logprob: f32| {
            let bytes = self.state.pipeline.vocabulary().bytes(id);
            TokenLogprob { token: openai::token_label(bytes), logprob: openai::finite(logprob), bytes: bytes.to_vec() }
        };
        let content = delta.tokens.iter().filter_map(|token| {
            let scores = token.logprobs.as_ref()?;
            let top_logprobs = scores.top.iter().map(|&(id, logprob)| scored(id, logprob)).collect();
            Some(ChatLogprob { chosen: scored(token.id, scores.logprob), top_logprobs })
        });
        self.logprobs.then(|| ChatLogprobs { content: content.collect(), refusal: None })
    }
}
