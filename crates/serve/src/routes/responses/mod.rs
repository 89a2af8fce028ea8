//! `/v1/responses`, and `/v1/conversations`, which holds the same items.

mod background;
mod context;
mod conversations;
mod event;
mod history;
mod replay;
mod stored;
mod turn;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use hilt_protocol::ApiError;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::responses::{self, InputTokenCount, ResponseFields, ResponseRequest};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::context::{Context, Writes, apply_store_switch};
use self::event::to_sse;
use self::turn::{Turn, in_own_words};
use crate::http::openai::OpenAiError;
use crate::http::{JsonRequest, ServerSentEvent, is_streamed, named_events};
use crate::pipeline::Prompt;
use crate::state::AppState;
use crate::telemetry::Caller;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(create_response))
        .routes(routes!(stored::get_response, stored::delete_response))
        .routes(routes!(stored::list_input_items))
        .routes(routes!(stored::cancel_response))
        .routes(routes!(count_input_tokens))
        .merge(conversations::route())
}

pub(super) fn task(state: Arc<AppState>) -> BoxFuture<'static, ()> {
    Box::pin(background::adopt(state))
}

/// Generate a response.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI",
    request_body(content = ResponseRequest, example = json!({"input": "Hello!", "max_output_tokens": 64})), responses(
    (status = 200, description = "The response, or its events", content(
        (responses::Response = "application/json"), (ServerSentEvent = "text/event-stream"))),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
    (status = "5XX", description = "The engine or the store failed", body = ErrorBody),
))]
async fn create_response(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<ResponseRequest>,
) -> Result<Response, OpenAiError> {
    let mut request = request?;
    let is_streamed = is_streamed(request.options.stream);
    if Caller::current().is_batch_item() {
        // A batch item already runs in the background, and its result must be the complete response.
        request.fields.background = None;
        request.source = None;
        check_repeatable(&request.fields)?;
    }
    let source = request.source.take();
    let state = state.for_model(request.options.model.as_deref()).await?;
    let mut turn = Turn::start(state, request, None).await?;
    if let Some(source) = source {
        turn.insert(Some(&source), None).await?;
        if is_streamed {
            return Ok(named_events(background::spawn_streamed(turn).map(to_sse)).into_response());
        }
        let accepted = Json(turn.response()).into_response();
        background::spawn(turn);
        return Ok(accepted);
    }
    if is_streamed {
        let events = stream::unfold(turn, async |mut turn| Some((turn.next().await?, turn)));
        return Ok(named_events(events.map(to_sse)).into_response());
    }
    while turn.next().await.is_some() {}
    if let Some(error) = turn.take_error() {
        return Err(error.into());
    }
    Ok(Json(turn.response()).into_response())
}

/// After a crash, a batch item may run a second time. It must then not add its turn twice, or find its own id taken.
fn check_repeatable(fields: &ResponseFields) -> Result<(), ApiError> {
    let param = match fields {
        _ if fields.conversation_id().is_some() => "conversation",
        ResponseFields { request_id: Some(_), store: None | Some(true), .. } => "request_id",
        _ => return Ok(()),
    };
    Err(ApiError::invalid(
        param,
        "a request in a batch cannot have this field, since it may be run again after a crash",
    ))
}

/// Count the tokens of the prompt that a request for a response would have.
#[utoipa::path(post, path = "/v1/responses/input_tokens", tag = "OpenAI",
    request_body(content = ResponseRequest, example = json!({"input": "Hello!"})), responses(
    (status = 200, description = "The count", body = InputTokenCount),
    (status = "default", description = "The request is at fault, or the store failed", body = ErrorBody),
))]
async fn count_input_tokens(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<ResponseRequest>,
) -> Result<Json<InputTokenCount>, OpenAiError> {
    let mut request = request?;
    let state = state.for_model(request.options.model.as_deref()).await?;
    apply_store_switch(&state, &mut request.fields)?;
    let (truncates, max_tokens) = (request.options.truncates_history, request.options.max_tokens);
    let (context, _) = Context::load(&state, request, Writes::default()).await?;
    let (conversation, _) = state.pipeline.offload(move || context.to_conversation()).await??;
    let prompt = Prompt::Chat { conversation, add_special_tokens: false };
    let count = match truncates {
        true => state.pipeline.count_truncated(prompt, max_tokens).await,
        false => state.pipeline.tokenize(prompt).await.map(|tokens| tokens.len()),
    };
    Ok(Json(InputTokenCount { object: "response.input_tokens", input_tokens: count.map_err(in_own_words)? }))
}
