//! Server-sent events.

use axum::http::header;
use axum::response::sse::Event;
use axum::response::{Response, Sse};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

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

/// An event that is named after its `type` field, as in the Responses and Messages APIs.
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
