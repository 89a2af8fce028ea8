//! Responses that run without their client. Each is leased to its server, and taken over if that goes silent.

use std::sync::Arc;

use axum::response::sse::Event;
use futures_util::{Stream, stream};
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::responses::ResponseRequest;
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::history::parse;
use super::turn::Turn;
use crate::state::AppState;
use crate::store::AbandonedResponse;

/// Runs a stored turn to its end, whether or not its events are read.
pub(super) fn spawn(mut turn: Turn) -> impl Stream<Item = Vec<Event>> {
    let (sender, mut events) = mpsc::unbounded_channel();
    let work_guard = turn.state.lifecycle.start_work();
    let lease = turn.state.store.lease_response(&turn.response().id);
    tokio::spawn(async move {
        let _work_guard = work_guard;
        while let Some(events) = turn.next_unless(lease.ended()).await {
            let _ = sender.send(events);
        }
    });
    stream::poll_fn(move |context| events.poll_recv(context))
}

/// Restarts the background responses of this server's models whose own servers have died. It never returns.
pub(super) async fn adopt(state: Arc<AppState>) {
    loop {
        let models = state.models.generators();
        // A response is stored under the name that it gives, which may be an adapter's.
        for (model, name) in
            models.iter().flat_map(|model| model.served_names().into_iter().map(move |name| (model, name)))
        {
            while state.store.is_open()
                && !state.settings.environment.disable_response_store
                && state.is_ready()
                && !model.has_stopped()
                && let Ok(Some(abandoned)) = state.store.adopt_response(&name).await
            {
                // This server may be overloaded, and should not take the others from a replica that is not.
                if let Err(error) = resume(&state, &name, abandoned).await {
                    tracing::warn!("a background response was not resumed: {error}");
                    break;
                }
            }
        }
        tokio::time::sleep(state.settings.store.lease / 2).await;
    }
}

async fn resume(state: &AppState, model: &str, abandoned: AbandonedResponse) -> Result<(), ApiError> {
    // The lease is kept up while the turn starts, which may take long.
    let AbandonedResponse { request, body, lease: _lease } = abandoned;
    let state = &state.for_model(Some(model)).await?;
    let mut body: Value = state.pipeline.offload(move || parse(&body)).await??;
    let id = body["id"].as_str().unwrap_or("").to_owned();
    let created_at = body["created_at"].as_i64().unwrap_or(0);
    let start = async {
        let read = move || ResponseRequest::from_body(&Body::new(request.as_bytes())?);
        let mut request = state.pipeline.offload(read).await??;
        // Its KV has been claimed, and this server may not even know the ticket's key.
        request.options.disaggregated_params = None;
        request.options.kv_transfer_params = None;
        Turn::start(Arc::clone(state), request, Some((id.clone(), created_at))).await
    };
    match start.await {
        Ok(turn) => drop(spawn(turn)),
        // Its history may have been deleted, say. A fault of this server's leaves it to the next.
        Err(error) if error.kind.status() < 500 && error.kind != ErrorKind::Overloaded => {
            body["status"] = "failed".into();
            body["error"] = json!({"code": "invalid_prompt", "message": error.message});
            state.store.end_response(&id, &body.to_string()).await?;
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
