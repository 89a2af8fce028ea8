//! Runs the items of batches, as many at a time as the engine has slots.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hilt_executor::Class;
use hilt_protocol::anthropic::{AnthropicErrorBody, MessageRequest};
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use crate::store::{self, Item, ItemResult, Verdict};
use crate::{AppState, http};

/// It never returns while the server takes work.
pub(super) async fn run(state: Arc<AppState>) {
    let mut last_error = None;
    while state.is_ready() {
        if state.store.is_open() {
            let Err(error) = work(&state).await;
            if last_error.replace(error.clone()).as_ref() != Some(&error) {
                tracing::warn!("batches have paused: {error}");
            }
        }
        tokio::time::sleep(state.settings.store.lease / 4).await;
    }
}

/// After a failure it is not known which items the store takes for this worker's. So they are all given up: the next
/// call is a new worker, and this one's lease runs out.
async fn work(state: &Arc<AppState>) -> Result<Infallible, ApiError> {
    let (store, worker_id, mut running) = (&state.store, store::new_id("worker"), JoinSet::new());
    let slots = state.pipeline.slots();
    let mut rounds = tokio::time::interval((state.settings.store.lease / 4).max(Duration::from_millis(1)));
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut busy = None;
    loop {
        tokio::select! {
            Some(first) = running.join_next() => {
                let results = [first].into_iter().chain(std::iter::from_fn(|| running.try_join_next()));
                let results = results.collect::<Result<_, _>>().map_err(|cause| ApiError::internal(cause.to_string()))?;
                // The errors of a dead engine or of a shutdown are no verdict on its items: another server will run them.
                if state.pipeline.has_stopped() {
                    return Err(ApiError::internal("this server has stopped generating"));
                }
                store.record(results).await?;
            }
            () = store.has_new_batch.notified() => {}
            _ = rounds.tick() => {
                if !running.is_empty() {
                    store.renew_worker(&worker_id).await?;
                }
                store.close_batches().await?;
            }
        }
        if state.is_ready() {
            for item in store.claim(&worker_id, &state.model_name, slots - running.len()).await? {
                running.spawn(answer(Arc::clone(state), item));
            }
        }
        // A drain waits until the items that have started are recorded.
        busy = (!running.is_empty()).then(|| busy.unwrap_or_else(|| state.lifecycle.busy()));
    }
}

async fn answer(state: Arc<AppState>, item: Item) -> ItemResult {
    let (params, limits) = (item.params.clone(), state.settings.limits);
    let message = async {
        if params.len() > limits.max_body_bytes {
            let cause = format!("the item is above {} MiB", limits.max_body_bytes >> 20);
            return Err(ApiError::new(ErrorKind::TooLarge, cause).past("max_body_mib"));
        }
        let request: MessageRequest = state.pipeline.offload(move || http::parse(params.as_bytes(), &limits)).await??;
        let mut writer = super::start(&state, request, Class::Background).await?;
        // An item may wait long for spare capacity, and has started only with its first token.
        tokio::select! {
            first = writer.next() => first.transpose()?,
            () = canceled(&state, &item.batch_id) => return Ok(None),
        };
        writer.finish().await.map(Some)
    };
    let time_left = Duration::from_millis((item.expires_at - store::now()).max(0) as u64);
    let (verdict, mut result) = match tokio::time::timeout(time_left, message).await {
        Ok(Ok(Some(message))) => (Verdict::Succeeded, json!({"message": message})),
        Ok(Ok(None)) => (Verdict::Canceled, json!({})),
        Ok(Err(error)) => (Verdict::Errored, json!({"error": AnthropicErrorBody::from(error)})),
        Err(_) => (Verdict::Expired, json!({})),
    };
    result["type"] = verdict.name().into();
    ItemResult { item, verdict, json: result.to_string() }
}

/// Polls the store, since any replica may have taken the cancellation.
async fn canceled(state: &AppState, batch_id: &str) {
    loop {
        tokio::time::sleep(state.settings.store.lease / 4).await;
        if state.store.batch(batch_id).await.is_ok_and(|batch| batch.canceled_at.is_some()) {
            return;
        }
    }
}
