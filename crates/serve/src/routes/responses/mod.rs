//! `/v1/responses`.

mod background;
mod history;
mod stored;
mod turn;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::stream;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::responses::{self, ResponseRequest};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::turn::Turn;
use crate::http::openai::OpenAiError;
use crate::http::{JsonRequest, ServerSentEvent, named_events};
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(create_response))
        .routes(routes!(stored::get_response, stored::delete_response))
        .routes(routes!(stored::list_input_items))
        .routes(routes!(stored::cancel_response))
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
    let is_streamed = request.options.stream == Some(true);
    let source = request.source.take();
    let state = state.for_model(request.options.model.as_deref()).await?;
    let mut turn = Turn::start(state, request, None).await?;
    if let Some(source) = source {
        turn.insert(Some(&source)).await?;
        let accepted = Json(turn.response()).into_response();
        let events = background::spawn(turn);
        return Ok(if is_streamed { named_events(events).into_response() } else { accepted });
    }
    if is_streamed {
        return Ok(
            named_events(stream::unfold(turn, async |mut turn| Some((turn.next().await?, turn)))).into_response()
        );
    }
    while turn.next().await.is_some() {}
    if let Some(error) = turn.take_error() {
        return Err(error.into());
    }
    Ok(Json(turn.response()).into_response())
}
