//! Joining server-sent events into fewer HTTP chunks.

use std::task::Poll;

use axum::body::{Body, Bytes};
use axum::response::Response;
use futures_util::{StreamExt, stream};

use crate::http::is_event_stream;

/// Sends the events that are ready together as one chunk, which costs both ends less. No event is delayed.
pub(super) async fn coalesce_events(response: Response) -> Response {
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
        Body::from_stream(chunks)
    })
}
