//! Runs the items of batches, as many at a time as the engine has slots.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Bytes;
use hilt_executor::Class;
use hilt_protocol::anthropic::{AnthropicErrorBody, Message, MessageRequest};
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use super::writer::Writer;
use crate::store::{self, Item, ItemPlace, ItemResult, ItemState, Verdict};
use crate::{AppState, http};

/// The params that may be parsed and tokenized at once. The text workers are shared with requests that somebody is
/// waiting for, so those queue behind this much, or behind one larger item.
const MAX_PREPARING_BYTES: usize = 32 << 10;

/// It never returns while the server takes work.
pub(super) async fn run(state: Arc<AppState>) {
    let mut last_error = None;
    // Results that the store could not take are kept until it can, so that their items need not run again.
    let mut unrecorded = Vec::new();
    while state.is_ready() {
        if state.store.is_open() {
            let Err(error) = Worker::new(&state).work(&mut unrecorded).await;
            if last_error.replace(error.clone()).as_ref() != Some(&error) {
                tracing::warn!("batches have paused: {error}");
            }
        }
        tokio::time::sleep(state.settings.store.lease / 4).await;
    }
}

struct Worker {
    state: Arc<AppState>,
    id: String,
    /// Whether it holds any items, and so needs its lease.
    has_items: AtomicBool,
    /// A permit for each byte of [`MAX_PREPARING_BYTES`].
    preparing: Semaphore,
}

/// An item whose task has ended.
struct Finished {
    params_bytes: usize,
    /// There is none if another worker took the item.
    result: Option<ItemResult>,
}

impl Worker {
    fn new(state: &Arc<AppState>) -> Arc<Self> {
        Arc::new(Self {
            state: Arc::clone(state),
            id: store::new_id("worker"),
            has_items: AtomicBool::new(false),
            preparing: Semaphore::new(MAX_PREPARING_BYTES),
        })
    }

    /// After a failure it is not known which items the store takes for this worker's. So they are all given up: a new
    /// worker follows, and this one's lease runs out.
    async fn work(self: Arc<Self>, unrecorded: &mut Vec<ItemResult>) -> Result<Infallible, ApiError> {
        self.state.store.record(unrecorded).await?;
        // These run side by side, so that the lease is renewed however long the others take.
        tokio::select! {
            failure = self.run_items(unrecorded) => failure,
            failure = self.renew_lease() => failure,
            failure = self.close_batches() => failure,
        }
    }

    fn poll_interval(&self) -> Duration {
        (self.state.settings.store.lease / 4).max(Duration::from_millis(1))
    }

    fn rounds(&self) -> Interval {
        let mut rounds = tokio::time::interval(self.poll_interval());
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        rounds
    }

    async fn renew_lease(&self) -> Result<Infallible, ApiError> {
        let mut rounds = self.rounds();
        loop {
            rounds.tick().await;
            if self.has_items.load(Ordering::Relaxed) {
                self.state.store.renew_worker(&self.id).await?;
            }
        }
    }

    async fn close_batches(&self) -> Result<Infallible, ApiError> {
        let mut rounds = self.rounds();
        loop {
            rounds.tick().await;
            self.state.store.close_batches().await?;
        }
    }

    async fn run_items(self: &Arc<Self>, unrecorded: &mut Vec<ItemResult>) -> Result<Infallible, ApiError> {
        let AppState { store, pipeline, settings, model_name, lifecycle, .. } = &*self.state;
        let mut running: JoinSet<Finished> = JoinSet::new();
        let mut running_bytes = 0;
        let mut rounds = self.rounds();
        // A drain waits until the items that have started are recorded.
        let mut busy = None;
        loop {
            let first = tokio::select! {
                Some(first) = running.join_next() => Some(first),
                () = store.has_new_batch.notified() => None,
                _ = rounds.tick() => None,
            };
            for finished in first.into_iter().chain(std::iter::from_fn(|| running.try_join_next())) {
                let finished = finished.map_err(|cause| ApiError::internal(cause.to_string()))?;
                running_bytes -= finished.params_bytes;
                // The errors of a dead engine or of a shutdown are no verdict on an item: another server will run it.
                let is_final = |result: &ItemResult| result.verdict != Verdict::Errored || !pipeline.has_stopped();
                unrecorded.extend(finished.result.filter(is_final));
            }
            store.record(unrecorded).await?;
            if pipeline.has_stopped() {
                return Err(ApiError::internal("this server has stopped generating"));
            }

            while self.state.is_ready()
                && running.len() < pipeline.slots()
                && running_bytes < settings.limits.max_batch_body_bytes
            {
                busy.get_or_insert_with(|| lifecycle.busy());
                let items = store.claim(&self.id, model_name, pipeline.slots() - running.len()).await?;
                if items.is_empty() {
                    break;
                }
                self.has_items.store(true, Ordering::Relaxed);
                for item in items {
                    running_bytes += item.params.len();
                    running.spawn(Arc::clone(self).run_item(item));
                }
            }
            if running.is_empty() {
                self.has_items.store(false, Ordering::Relaxed);
                busy = None;
            }
        }
    }

    async fn run_item(self: Arc<Self>, Item { place, params, expires_at }: Item) -> Finished {
        let params_bytes = params.len();
        let time_left = Duration::from_millis((expires_at - store::now()).max(0) as u64);
        let (verdict, mut result) = match tokio::time::timeout(time_left, self.answer(&place, params.into())).await {
            Ok(Ok(Ok(message))) => (Verdict::Succeeded, json!({"message": message})),
            Ok(Ok(Err(error))) => (Verdict::Errored, json!({"error": AnthropicErrorBody::from(error)})),
            Ok(Err(ItemState::Canceled)) => (Verdict::Canceled, json!({})),
            Ok(Err(_)) => return Finished { params_bytes, result: None },
            Err(_) => (Verdict::Expired, json!({})),
        };
        result["type"] = verdict.name().into();
        Finished { params_bytes, result: Some(ItemResult { place, verdict, json: result.to_string() }) }
    }

    /// Gives the item's message or its error, or else the state in the store that stopped it.
    async fn answer(&self, place: &ItemPlace, params: Bytes) -> Result<Result<Message, ApiError>, ItemState> {
        // An item may wait long for spare capacity. It has started, and is past canceling, only with its first token.
        let start = async {
            let mut writer = self.submit(params).await?;
            writer.next().await.transpose()?;
            Ok::<_, ApiError>(writer)
        };
        let started = tokio::select! {
            started = start => started,
            state = self.wait_for(place, |state| state != ItemState::Held) => return Err(state),
        };
        tokio::select! {
            message = async { started?.finish().await } => Ok(message),
            state = self.wait_for(place, |state| state == ItemState::Lost) => Err(state),
        }
    }

    /// An overloaded server is no verdict on an item, so that is waited out.
    async fn submit(&self, params: Bytes) -> Result<Writer, ApiError> {
        loop {
            match self.try_submit(params.clone()).await {
                Err(error) if error.kind == ErrorKind::Overloaded => tokio::time::sleep(self.poll_interval()).await,
                outcome => return outcome,
            }
        }
    }

    async fn try_submit(&self, params: Bytes) -> Result<Writer, ApiError> {
        let limits = self.state.settings.limits;
        // The params of an item that was too large when its batch came were not stored.
        if params.is_empty() || params.len() > limits.max_body_bytes {
            let cause = format!("the item is above {} MiB", limits.max_body_bytes >> 20);
            return Err(ApiError::new(ErrorKind::TooLarge, cause).past("max_body_mib"));
        }
        let _preparing = self.preparing.acquire_many(params.len().min(MAX_PREPARING_BYTES) as u32).await;
        let request: MessageRequest = self.state.pipeline.offload(move || http::parse(&params, &limits)).await??;
        super::start(&self.state, request, Class::Background).await
    }

    /// Polls the store, since any replica may change an item's state.
    async fn wait_for(&self, place: &ItemPlace, is_wanted: fn(ItemState) -> bool) -> ItemState {
        loop {
            tokio::time::sleep(self.poll_interval()).await;
            if let Ok(state) = self.state.store.item_state(place, &self.id).await
                && is_wanted(state)
            {
                return state;
            }
        }
    }
}
