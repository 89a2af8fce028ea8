//! The bound on what piles up for a client that reads more slowly than its choices are generated.
//!
//! The engine never waits for a reader. One choice can leave at most a context of tokens unread, but a job may have
//! thousands of choices. So their deltas are read as they come, and the unread ones are counted.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use hilt_protocol::ApiError;
use tokio::sync::mpsc;

use super::Delta;

/// An estimate for a delta of one token.
const BYTES_PER_TOKEN: usize = 512;

/// Forwards the deltas through a buffer. If about `max_bytes` are unread, the job is aborted and the stream ends with
/// an error.
pub(super) fn read_ahead(
    mut deltas: impl Stream<Item = Result<Delta, ApiError>> + Send + Unpin + 'static,
    max_bytes: usize,
) -> BoxStream<'static, Result<Delta, ApiError>> {
    let max_tokens = max_bytes / BYTES_PER_TOKEN;
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let unread_tokens = Arc::new(AtomicUsize::new(0));

    let unread = Arc::clone(&unread_tokens);
    tokio::spawn(async move {
        let forward = async {
            while let Some(delta) = deltas.next().await {
                let has_failed = delta.is_err();
                let is_too_far_ahead = unread.fetch_add(tokens(&delta), Ordering::Relaxed) > max_tokens;
                let _ = sender.send(delta);
                if has_failed {
                    return;
                }
                if is_too_far_ahead {
                    let cause = format!("the client has left more than {max_tokens} tokens unread");
                    let _ = sender.send(Err(ApiError::overloaded(&cause, "max_buffered_mib")));
                    return;
                }
            }
        };
        // Either way `deltas` is dropped, which aborts the choices that are still running.
        tokio::select! {
            () = forward => {}
            () = sender.closed() => {}
        }
    });

    let received = stream::poll_fn(move |context| receiver.poll_recv(context));
    received.inspect(move |delta| _ = unread_tokens.fetch_sub(tokens(delta), Ordering::Relaxed)).boxed()
}

/// Echoed tokens do not count, since `max_scores` bounds them before the job starts.
fn tokens(delta: &Result<Delta, ApiError>) -> usize {
    delta.as_ref().map_or(0, |delta| delta.usage.completion_tokens)
}
