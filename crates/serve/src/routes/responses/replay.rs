//! Resumes the stream of a background response from the store, on any replica.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use hilt_protocol::ApiError;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::event::StreamEvent;
use super::history::parse;
use crate::lifecycle::Phase;
use crate::state::AppState;
use crate::store::{ResponseKey, RunState, StoredEvents};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A response's last events are stored just after it ends, or once its server notices a cancellation. If they are still
/// missing after this long, that server is assumed dead.
const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(3);

struct Replay {
    state: Arc<AppState>,
    key: ResponseKey,
    /// The number of the last event that the client has.
    seen: i64,
    /// When the response was first found to have ended.
    ended_at: Option<Instant>,
}

/// The events after the one numbered `starting_after`, or else all of them, as they come.
pub(super) async fn start(
    state: Arc<AppState>,
    key: ResponseKey,
    starting_after: Option<i64>,
) -> Result<impl Stream<Item = Vec<StreamEvent>>, ApiError> {
    state.store.run_state(&key).await?;
    if state.store.last_events(&key).await?.is_none() {
        let cause =
            "only a response that was created with `background` and `stream` can be streamed again; poll for this one";
        return Err(ApiError::invalid("stream", cause));
    }
    let replay = Replay { state, key, seen: starting_after.unwrap_or(-1).max(-1), ended_at: None };
    Ok(stream::unfold(Some(replay), async |replay| {
        let mut replay = replay?;
        match replay.next().await {
            Ok(events) => {
                let has_more = !events.last()?.is_last();
                Some((events, has_more.then_some(replay)))
            }
            Err(error) => {
                let fields = json!({"code": "server_error", "message": error.message, "param": null});
                Some((vec![replay.own_event("error", fields)], None))
            }
        }
    }))
}

impl Replay {
    /// Waits for more events. There are none if the stream is over.
    async fn next(&mut self) -> Result<Vec<StreamEvent>, ApiError> {
        let store = Arc::clone(&self.state.store);
        loop {
            // Read the state before the events, so that no event stored before the end is missed.
            let run_state = store.run_state(&self.key).await?;
            let rows = store.events_after(&self.key, self.seen).await?;
            let events: Vec<_> =
                rows.iter().flat_map(events_of).filter(|event| event.sequence_number > self.seen).collect();
            if let Some(last) = events.last() {
                self.seen = last.sequence_number;
                return Ok(events);
            }
            match run_state {
                RunState::Ended if self.is_past_last_event().await? => return Ok(Vec::new()),
                RunState::Ended if self.ended_at.get_or_insert_with(Instant::now).elapsed() > LAST_EVENT_TIMEOUT => {
                    return Ok(vec![self.last_event_from_response().await?]);
                }
                // End the stream so that it does not delay shutdown. The client can resume from another replica.
                RunState::RunningElsewhere if self.state.lifecycle.phase() == Phase::Draining => return Ok(Vec::new()),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }

    async fn is_past_last_event(&self) -> Result<bool, ApiError> {
        let last = self.state.store.last_events(&self.key).await?.and_then(|row| events_of(&row).last());
        Ok(last.is_some_and(|last| last.is_last() && last.sequence_number <= self.seen))
    }

    async fn last_event_from_response(&self) -> Result<StreamEvent, ApiError> {
        let json = self.state.store.response(&self.key).await?;
        let response: Value = self.state.pipeline.offload(move || parse(&json)).await??;
        let kind = StreamEvent::last_kind(response["status"].as_str().unwrap_or_default());
        Ok(self.own_event(kind, json!({"response": response})))
    }

    /// An event that is not in the store.
    fn own_event(&self, kind: &str, mut fields: Value) -> StreamEvent {
        let sequence_number = self.seen.saturating_add(1);
        fields["type"] = kind.into();
        fields["sequence_number"] = sequence_number.into();
        StreamEvent { kind: kind.into(), sequence_number, data: fields.to_string() }
    }
}

fn events_of(row: &StoredEvents) -> impl Iterator<Item = StreamEvent> {
    StreamEvent::read_lines(&row.lines, row.first_sequence)
}
