//! `POST /v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hilt_protocol::openai::completions::{CompletionChoice, CompletionLogprobs, CompletionRequest, Prompts};
use hilt_protocol::openai::{Envelope, ErrorBody};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::{self, OpenAiError, Responder};
use crate::http::{JsonRequest, ServerSentEvent, is_streamed};
use crate::pipeline::{Delta, Prompt, ReplyToken};
use crate::state::AppState;
use crate::text::Vocabulary;

const OBJECT: &str = "text_completion";

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(create_completion))
}

/// Continue raw prompts.
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI",
    request_body(content = CompletionRequest, example = json!({"prompt": "Once upon a time", "max_tokens": 32})), responses(
    (status = 200, description = "The reply, or events with chunks of the same shape", content(
        (Envelope<CompletionChoice> = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
    (status = 500, description = "The engine failed", body = ErrorBody),
))]
async fn create_completion(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<CompletionRequest>,
) -> Result<Response, OpenAiError> {
    let CompletionRequest { fields, options } = request?;
    let state = state.for_model(options.model.as_deref()).await?;
    // Check the count before building the prompts: a `Prompt` takes a hundred times the memory of an empty string in
    // the body.
    state.pipeline.check_choices(fields.prompt.count(), options.n.unwrap_or(1))?;
    let text = |text| Prompt::Text { text, add_special_tokens: fields.add_special_tokens.unwrap_or(true) };
    let prompts = match fields.prompt {
        Prompts::Text(prompt) => vec![text(prompt)],
        Prompts::Texts(prompts) => prompts.into_iter().map(text).collect(),
        Prompts::Tokens(prompt) => vec![Prompt::Tokens(prompt)],
        Prompts::TokenLists(prompts) => prompts.into_iter().map(Prompt::Tokens).collect(),
    };
    let mut job = openai::job(prompts, &options);
    job.logprobs = fields.logprobs;
    job.echo = fields.echo.unwrap_or(false);

    let reply = state.pipeline.submit(job).await?;
    let responder = Responder::new(Arc::clone(&state), "cmpl");
    let as_ids = fields.detokenize == Some(false);
    let to_choice = move |delta: Delta| {
        let (finish_reason, stop_reason) = openai::reasons(&delta);
        CompletionChoice {
            index: delta.choice,
            text: if as_ids { String::new() } else { delta.text() },
            logprobs: fields.logprobs.map(|_| logprobs(state.pipeline.vocabulary(), &delta.tokens)),
            finish_reason,
            stop_reason,
            speculative_decoding: openai::speculation(&state, &delta),
            token_ids: as_ids.then(|| delta.tokens.iter().map(|token| token.id).collect()),
        }
    };
    if is_streamed(options.stream) {
        return Ok(responder.stream(OBJECT, options.stream_options, Vec::new(), reply, to_choice));
    }
    responder.json(OBJECT, reply, to_choice).await
}

fn logprobs(vocabulary: &Vocabulary, tokens: &[ReplyToken]) -> CompletionLogprobs {
    let label = |id: u32| openai::token_label(vocabulary.bytes(id));
    let mut lists = CompletionLogprobs::default();
    for token in tokens {
        lists.tokens.push(label(token.id));
        lists.text_offset.push(token.text_offset);
        lists.token_logprobs.push(token.logprobs.as_ref().map(|scores| openai::finite(scores.logprob)));
        lists.top_logprobs.push(token.logprobs.as_ref().map(|scores| {
            let listed = scores.top.iter().copied().chain([(token.id, scores.logprob)]);
            listed.map(|(id, logprob)| (label(id), openai::finite(logprob))).collect()
        }));
    }
    lists
}
