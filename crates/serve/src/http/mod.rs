//! What routes share: reading bodies, and each API's way with errors and streams.

pub(crate) mod anthropic;
pub mod openai;

use std::sync::Arc;
use std::task::Poll;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri, header};
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response, Sse};
use axum::{Extension, Json};
use futures_util::{Stream, StreamExt, stream};
use hilt_protocol::json::{Body, FromBody, Shape};
use hilt_protocol::triton::TritonErrorBody;
use hilt_protocol::{ApiError, ErrorKind};
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use self::anthropic::AnthropicError;
use self::openai::OpenAiError;
use crate::AppState;
use crate::config::LimitSettings;
use crate::telemetry::Caller;

/// A larger body takes long enough to parse that it is done on the text workers.
const INLINE_BYTES: usize = 32 << 10;
/// The values of a coding agent's request, with all of its tools, take less than this. They are not counted.
const ORDINARY_PARSED_BYTES: usize = 2 << 20;

/// A request read from a JSON body, whatever the `Content-Type` says.
///
/// It holds a `Result`, so that the route can give a failure its own API's shape.
pub struct JsonRequest<T>(pub Result<T, ApiError>);

impl<T: FromBody + Send + 'static> FromRequest<Arc<AppState>> for JsonRequest<T> {
    type Rejection = std::convert::Infallible;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, Self::Rejection> {
        let limits = state.settings.limits;
        Ok(Self(match Bytes::from_request(request, state).await {
            Ok(bytes) if bytes.len() <= INLINE_BYTES => parse(&bytes, &limits),
            Ok(bytes) => parse_large(bytes, state).await,
            Err(rejection) => Err(ApiError::new(ErrorKind::Invalid, rejection.body_text())),
        }))
    }
}

/// What the body's values will take once they are parsed counts against the limit on memory, besides its bytes.
async fn parse_large<T: FromBody + Send + 'static>(bytes: Bytes, state: &AppState) -> Result<T, ApiError> {
    let limits = state.settings.limits;
    let memory = state.pipeline.memory();
    let caller = Caller::current();
    let size = bytes.len();
    let work = move || {
        let values = check_shape(&bytes, &limits)?;
        // The cap lets any body that is within the other limits be served when the server is idle.
        let room_left = limits.max_buffered_bytes.saturating_sub(2 * bytes.len());
        let parsed_bytes = (values * T::BYTES_PER_VALUE).min(room_left / 2);
        if parsed_bytes > ORDINARY_PARSED_BYTES {
            memory.reserve_spare(&caller, parsed_bytes)?;
        }
        T::from_body(&Body::new(&bytes)?)
    };
    state.pipeline.offload_sized(size, work).await?
}

pub(crate) fn parse<T: FromBody>(bytes: &[u8], limits: &LimitSettings) -> Result<T, ApiError> {
    check_shape(bytes, limits)?;
    T::from_body(&Body::new(bytes)?)
}

/// Gives the number of values. A parsed value takes many times its text, so this is judged first.
fn check_shape(bytes: &[u8], limits: &LimitSettings) -> Result<usize, ApiError> {
    let Shape { depth, values } = Shape::of(bytes);
    let refuse = |cause| ApiError::new(ErrorKind::Invalid, cause);
    // A batch may have as many more values as it has bytes.
    let max_values = limits.max_json_values * bytes.len().div_ceil(limits.max_body_bytes);
    if depth > limits.max_json_depth {
        return Err(
            refuse(format!("the body is nested more than {} deep", limits.max_json_depth)).past("max_json_depth")
        );
    }
    if values > max_values {
        return Err(refuse(format!("the body has more than {max_values} values")).past("max_json_values"));
    }
    Ok(values)
}

/// The one parameter of a path. Bytes that are not text give an id that names nothing.
pub(crate) struct PathId(pub(crate) String);

impl<S: Send + Sync> FromRequestParts<S> for PathId {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Self::Rejection> {
        Ok(Self(Path::from_request_parts(parts, state).await.map_or_else(|_| String::new(), |Path(id)| id)))
    }
}

/// Reads a query string. Unknown keys are ignored.
pub(crate) fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    let query = Query::try_from_uri(uri).map_err(|cause| ApiError::new(ErrorKind::Invalid, cause.body_text()))?;
    Ok(query.0)
}

/// The size of a page of a list.
pub(crate) fn page_size(limit: Option<usize>) -> Result<usize, ApiError> {
    Some(limit.unwrap_or(20))
        .filter(|limit| (1..=100).contains(limit))
        .ok_or_else(|| ApiError::invalid("limit", "must be from 1 to 100"))
}

/// One event of a stream.
#[derive(ToSchema)]
#[allow(dead_code, reason = "it is only described")]
pub(crate) struct ServerSentEvent {
    /// The Responses and Messages APIs name each event by its `type`.
    event: Option<String>,
    /// JSON, but for OpenAI's closing `[DONE]`.
    data: String,
}

/// A server-sent event of JSON.
pub(crate) fn event(data: &impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(data).expect("wire types are plain data"))
}

/// The same under the name that its `type` gives, as the Responses and Messages APIs have it.
pub(crate) fn named_event(data: &serde_json::Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

/// A stream of such events, which come several at a time.
pub(crate) fn named_events(
    batches: impl Stream<Item = Vec<Event>> + Send + 'static,
) -> Sse<impl Stream<Item = Result<Event, std::convert::Infallible>> + Send> {
    Sse::new(batches.flat_map(stream::iter).map(Ok))
}

pub(crate) fn is_event_stream(response: &Response) -> bool {
    response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Sends the events that are ready together as one chunk, which costs both ends less. None waits for another.
pub(crate) async fn coalesce_events(response: Response) -> Response {
    /// A chunk ends once it is this large. One event can be far larger.
    const FULL_CHUNK_BYTES: usize = 32 << 10;
    if !is_event_stream(&response) {
        return response;
    }
    response.map(|body| {
        let mut events = body.into_data_stream().fuse();
        let chunks = stream::poll_fn(move |context| {
            let mut ready: Vec<Bytes> = Vec::new();
            let mut bytes = 0;
            while bytes < FULL_CHUNK_BYTES {
                match events.poll_next_unpin(context) {
                    Poll::Ready(Some(Ok(event))) => {
                        bytes += event.len();
                        ready.push(event);
                    }
                    error @ Poll::Ready(Some(Err(_))) => return error,
                    nothing if ready.is_empty() => return nothing,
                    _ => break,
                }
            }
            let chunk = if ready.len() == 1 { ready.remove(0) } else { ready.concat().into() };
            Poll::Ready(Some(Ok(chunk)))
        });
        axum::body::Body::from_stream(chunks)
    })
}

/// An error's status and headers, with its body in some API's shape.
pub(crate) fn error_response<B: Serialize>(error: ApiError, body: impl FnOnce(ApiError) -> B) -> Response {
    let status = StatusCode::from_u16(error.kind.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let retry_after = (error.kind == ErrorKind::Overloaded).then_some([(header::RETRY_AFTER, "10")]);
    // The extension is for the request's line in the log.
    (status, retry_after, Extension(error.clone()), Json(body(error))).into_response()
}

/// An error in the shape of the API that the path belongs to.
pub(crate) fn refuse(uri: &Uri, kind: ErrorKind, cause: String) -> Response {
    let error = ApiError::new(kind, cause);
    match uri.path() {
        path if path.starts_with("/v1/messages") => AnthropicError::from(error).into_response(),
        path if path.starts_with("/v2") => error_response(error, TritonErrorBody::from),
        _ => OpenAiError::from(error).into_response(),
    }
}
