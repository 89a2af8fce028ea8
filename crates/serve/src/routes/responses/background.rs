//! Responses that run without their client. Each is leased to its server, and taken over if that goes silent.

use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::Event;
use futures_util::{Stream, stream};
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::responses::ResponseRequest;
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::history::parse;
use super::turn::Turn;
use crate::AppState;

/// Renewing a lease is also how a server hears of a cancellation.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs a stored turn to its end, whether or not its events are read.
pub(super) fn spawn(mut turn: Turn) -> impl Stream<Item = Vec<Event>> {
    let (sender, mut events) = mpsc::unbounded_channel();
    let busy = turn.state.lifecycle.busy();
    tokio::spawn(async move {
        let _busy = busy;
        let (state, id) = (Arc::clone(&turn.state), turn.response().id.clone());
        let hold = async {
            loop {
                tokio::time::sleep(MAX_RENEWAL_INTERVAL.min(state.settings.store.lease / 4)).await;
                if state.store.renew_response(&id).await == Ok(false) {
                    break;
                }
            }
        };
        let run = async {
            while let Some(events) = turn.next().await {
                let _ = sender.send(events);
            }
        };
        let is_cancelled = tokio::select! { biased; () = run => false, () = hold => true };
        if is_cancelled {
            let _ = sender.send(turn.cancel());
        }
    });
    stream::poll_fn(move |context| events.poll_recv(context))
}

/// Runs again, from their start, the responses for this model whose servers have gone. It never returns.
pub(super) async fn adopt(state: Arc<AppState>) {
    loop {
        while state.store.is_open()
            && !state.settings.environment.disable_response_store
            && state.is_ready()
            && let Ok(Some((request, body))) = state.store.adopt_response(&state.model_name).await
        {
            if let Err(error) = resume(&state, &request, &body).await {
                tracing::warn!("a background response was not resumed: {error}");
            }
        }
        tokio::time::sleep(state.settings.store.lease / 2).await;
    }
}

async fn resume(state: &Arc<AppState>, request: &str, body: &str) -> Result<(), ApiError> {
    let mut body: Value = parse(body)?;
    let (id, created_at) = (body["id"].as_str().unwrap_or("").to_owned(), body["created_at"].as_i64().unwrap_or(0));
    let start = async {
        let mut request = ResponseRequest::from_body(&Body::new(request.as_bytes())?)?;
        // Its KV has been claimed, and this server may not even know the ticket's key.
        (request.options.disaggregated_params, request.options.kv_transfer_params) = (None, None);
        Turn::start(Arc::clone(state), request, Some((id.clone(), created_at))).await
    };
    match start.await {
        Ok(turn) => drop(spawn(turn)),
        // Its history may have been deleted, say. A fault of this server's leaves it to the next.
        Err(error) if error.kind.status() < 500 && error.kind != ErrorKind::Overloaded => {
            (body["status"], body["error"]) =
                ("failed".into(), json!({"code": "invalid_prompt", "message": error.message}));
            state.store.end_response(&id, &body.to_string()).await?;
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
