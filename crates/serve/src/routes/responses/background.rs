//! Background responses, which run without a connected client. Each is leased to its server, and another server takes
//! over if the lease expires.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::responses::{ResponseRequest, Status};
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::event::StreamEvent;
use super::history::parse;
use super::turn::{Resumed, Turn};
use crate::models::Entry;
use crate::state::AppState;
use crate::store::{AbandonedResponse, EventsStored, ResponseKey, Store, StoredEvents};
use crate::telemetry::Caller;

/// A stream's events are written in batches at most this often, so that the store's load does not grow with the model's
/// speed.
const STORE_INTERVAL: Duration = Duration::from_millis(50);

/// Runs a stored turn to its end.
pub(super) fn spawn(mut turn: Turn) {
    let work_guard = turn.state.lifecycle.start_work();
    let lease = turn.state.store.lease_response(&turn.key);
    tokio::spawn(async move {
        let _work_guard = work_guard;
        while turn.next_unless(lease.ended(), None).await.is_some() {}
    });
}

/// Runs a streamed background turn to its end, whether or not its events are read.
///
/// Each event is stored before it is sent, so a client can resume after any event that it has seen, even if this server
/// is killed.
pub(super) fn spawn_streamed(mut turn: Turn) -> impl Stream<Item = Vec<StreamEvent>> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let work_guard = turn.state.lifecycle.start_work();
    let lease = turn.state.store.lease_response(&turn.key);
    tokio::spawn(async move {
        let _work_guard = work_guard;
        let mut log = EventLog { store: Arc::clone(&turn.state.store), key: turn.key.clone(), unstored: None };
        let mut unsent = Vec::new();
        let mut due = Instant::now();
        while let Some(events) = turn.next_unless(lease.ended(), (!unsent.is_empty()).then_some(due)).await {
            unsent.extend(events);
            if turn.response().status == Status::InProgress && Instant::now() < due {
                continue;
            }
            // If another server will retry the response, the stream continues there, so this server's failure is not
            // stored as an event.
            if !turn.is_left_to_retry && matches!(log.append(&unsent).await, Ok(EventsStored::Taken)) {
                return;
            }
            due = Instant::now() + STORE_INTERVAL;
            let _ = sender.send(std::mem::take(&mut unsent));
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

struct EventLog {
    store: Arc<Store>,
    key: ResponseKey,
    /// Events that could not be stored. They are sent anyway, and stored with the next batch of events.
    unstored: Option<StoredEvents>,
}

impl EventLog {
    async fn append(&mut self, events: &[StreamEvent]) -> Result<EventsStored, ApiError> {
        for event in events {
            let first_sequence = event.sequence_number;
            let unstored =
                self.unstored.get_or_insert(StoredEvents { first_sequence, last_sequence: 0, lines: String::new() });
            unstored.last_sequence = event.sequence_number;
            event.write_line(&mut unstored.lines);
        }
        let Some(unstored) = &self.unstored else { return Ok(EventsStored::Yes) };
        let stored = self.store.append_events(&self.key, unstored).await?;
        self.unstored = None;
        Ok(stored)
    }
}

/// Restarts the background responses of this server's models whose own servers have died. It never returns.
pub(super) async fn adopt(state: Arc<AppState>) {
    loop {
        for model in state.models.generators() {
            // A response is stored under the name that it gives, which may be an adapter's.
            for name in model.served_names() {
                if let Err(error) = adopt_all(&state, &model, &name).await {
                    tracing::warn!("a background response was not resumed: {error}");
                }
            }
        }
        tokio::time::sleep(state.settings.store.lease / 2).await;
    }
}

/// Takes over the abandoned responses stored under `name`. Stops at the first failure, since this server may be
/// overloaded and should leave the rest to a healthier replica.
async fn adopt_all(state: &AppState, model: &Entry, name: &str) -> Result<(), ApiError> {
    let can_adopt = || state.is_ready() && !model.has_stopped();
    if !state.store.is_open() || state.settings.environment.disable_response_store || !can_adopt() {
        return Ok(());
    }
    for key in state.store.abandoned_responses(name).await.unwrap_or_default() {
        // If the tenant is unknown here, leave the response to a replica that knows it.
        let Some(tenant) = state.tenants.owner(key.tenant()).filter(|_| can_adopt()) else { continue };
        if let Some(abandoned) = state.store.adopt_response(key).await? {
            Caller::of_tenant(tenant).scope(resume(state, name, abandoned)).await?;
        }
    }
    Ok(())
}

async fn resume(state: &AppState, model: &str, abandoned: AbandonedResponse) -> Result<(), ApiError> {
    // Hold the lease while the turn starts, which may take a long time.
    let AbandonedResponse { key, request, body, lease: _lease } = abandoned;
    let mut body: Value = state.pipeline.offload(move || parse(&body)).await??;
    let resumed = Resumed {
        id: body["id"].as_str().unwrap_or("").to_owned(),
        created_at: body["created_at"].as_i64().unwrap_or(0),
        next_sequence_number: state.store.last_events(&key).await?.map_or(0, |events| events.last_sequence + 1),
    };
    let start = async {
        let state = state.for_model(Some(model)).await?;
        let read = move || ResponseRequest::from_body(&Body::new(request.as_bytes())?);
        let mut request = state.pipeline.offload(read).await??;
        // Drop the hand-off fields: the KV has already been claimed, and this server may not have the ticket's key.
        request.options.disaggregated_params = None;
        request.options.kv_transfer_params = None;
        let is_streamed = request.options.stream == Some(true);
        Ok::<_, ApiError>((Turn::start(state, request, Some(resumed)).await?, is_streamed))
    };
    match start.await {
        Ok((turn, true)) => drop(spawn_streamed(turn)),
        Ok((turn, false)) => spawn(turn),
        // A client error, such as deleted history, fails the response. A server error leaves it for another server to
        // retry.
        Err(error) if error.kind.status() < 500 && error.kind != ErrorKind::Overloaded => {
            body["status"] = "failed".into();
            body["error"] = json!({"code": "invalid_prompt", "message": error.message});
            state.store.end_response(&key, &body.to_string(), None).await?;
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
