//! Runs the items of batches, as many at a time as the engine has slots.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Bytes;
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use super::api::{BatchApi, ItemReply};
use crate::lifecycle::Phase;
use crate::state::AppState;
use crate::store::{self, Item, ItemKey, ItemOutcome, ItemResult, ItemState};

/// The most bytes of requests that are parsed and tokenized at once. Interactive requests share the text workers, and
/// so wait behind at most this much, or behind one larger item.
const MAX_PREPARING_BYTES: usize = 32 << 10;

/// Runs for as long as the server accepts work.
///
/// Start it for one API only. It claims any stored item of this server's models, so a worker for a second API would take the
/// first one's items.
pub(crate) async fn run(state: Arc<AppState>, api: &'static dyn BatchApi) {
    let mut last_error = None;
    // Results that the store could not take are kept until it can, so that their items need not run again.
    let mut unrecorded = Vec::new();
    while state.lifecycle.phase() == Phase::Serving {
        if state.is_ready() && state.store.is_open() {
            let Err(error) = Worker::new(&state, api).work(&mut unrecorded).await;
            if last_error.as_ref() != Some(&error) {
                tracing::warn!("batches have paused: {error}");
                last_error = Some(error);
            }
        }
        tokio::time::sleep(state.settings.store.lease / 4).await;
    }
}

struct Worker {
    state: Arc<AppState>,
    api: &'static dyn BatchApi,
    id: String,
    /// Whether it holds any items, and so needs its lease.
    has_items: AtomicBool,
    /// A permit for each byte of [`MAX_PREPARING_BYTES`].
    preparing: Semaphore,
}

/// An item whose task has ended.
struct FinishedItem {
    params_bytes: usize,
    /// There is none if another worker took the item.
    result: Option<ItemResult>,
}

enum ItemEnd {
    /// The item ran, and gave a result or an error.
    Replied(Result<Value, ApiError>),
    /// The item was aborted, because the store has it in this state.
    Interrupted(ItemState),
}

impl Worker {
    fn new(state: &Arc<AppState>, api: &'static dyn BatchApi) -> Arc<Self> {
        Arc::new(Self {
            state: Arc::clone(state),
            api,
            id: store::new_id("worker"),
            has_items: AtomicBool::new(false),
            preparing: Semaphore::new(MAX_PREPARING_BYTES),
        })
    }

    /// Runs until something fails. After that it is unknown which items the store still assigns to this worker, so all
    /// are given up: a new worker takes over under a new id, and this one's lease expires.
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

    fn ticker(&self) -> Interval {
        let mut ticker = tokio::time::interval(self.poll_interval());
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticker
    }

    async fn renew_lease(&self) -> Result<Infallible, ApiError> {
        let mut ticker = self.ticker();
        loop {
            ticker.tick().await;
            if self.has_items.load(Ordering::Relaxed) {
                self.state.store.renew_worker(&self.id).await?;
            }
        }
    }

    async fn close_batches(&self) -> Result<Infallible, ApiError> {
        let mut ticker = self.ticker();
        loop {
            ticker.tick().await;
            self.state.store.close_batches().await?;
        }
    }

    async fn run_items(self: &Arc<Self>, unrecorded: &mut Vec<ItemResult>) -> Result<Infallible, ApiError> {
        let AppState { store, models, settings, lifecycle, .. } = &*self.state;
        // Each comes with the name of its batch's model.
        let mut running: JoinSet<(String, FinishedItem)> = JoinSet::new();
        let mut running_bytes = 0;
        let mut ticker = self.ticker();
        // A drain waits until the items that have started are recorded.
        let mut work_guard = None;
        loop {
            let first = tokio::select! {
                Some(first) = running.join_next() => Some(first),
                () = store.has_new_batch.notified() => None,
                _ = ticker.tick() => None,
            };
            let (stopped, serving): (Vec<_>, Vec<_>) =
                models.generators().into_iter().partition(|model| model.has_stopped());
            let mut gives_up = serving.is_empty() && !stopped.is_empty();
            for finished in first.into_iter().chain(std::iter::from_fn(|| running.try_join_next())) {
                let (model, finished) = finished.map_err(|cause| ApiError::internal(cause.to_string()))?;
                running_bytes -= finished.params_bytes;
                let Some(result) = finished.result else { continue };
                // An error from a dead engine, an unloaded model or a shutdown is not the item's fault, so another server will run it.
                let is_served = models.find(&model).is_ok_and(|model| !model.has_stopped());
                if result.outcome != ItemOutcome::Errored || is_served {
                    unrecorded.push(result);
                } else {
                    gives_up = true;
                }
            }
            store.record(unrecorded).await?;
            if gives_up {
                return Err(ApiError::internal("a model has stopped generating"));
            }

            for model in serving {
                let slots = model.pipeline().map_or(model.settings.engine.max_batch_size, |pipeline| pipeline.slots());
                while self.state.is_ready()
                    && running.len() < slots
                    && running_bytes < settings.limits.max_batch_body_bytes
                {
                    work_guard.get_or_insert_with(|| lifecycle.start_work());
                    let items = store.claim(&self.id, &model.name, slots - running.len()).await?;
                    if items.is_empty() {
                        break;
                    }
                    self.has_items.store(true, Ordering::Relaxed);
                    for item in items {
                        running_bytes += item.params.len();
                        let (model, run) = (model.name.clone(), Arc::clone(self).run_item(item));
                        running.spawn(async move { (model, run.await) });
                    }
                }
            }
            if running.is_empty() {
                self.has_items.store(false, Ordering::Relaxed);
                work_guard = None;
            }
        }
    }

    async fn run_item(self: Arc<Self>, Item { item_key, params, expires_at }: Item) -> FinishedItem {
        let params_bytes = params.len();
        let time_left = Duration::from_millis((expires_at - store::now()).max(0) as u64);
        let ended = tokio::time::timeout(time_left, self.generate_result(&item_key, params.into())).await;
        let (outcome, mut result) = match ended {
            Ok(ItemEnd::Replied(Ok(result))) => (ItemOutcome::Succeeded, result),
            Ok(ItemEnd::Replied(Err(error))) => (ItemOutcome::Errored, self.api.error_result(error)),
            Ok(ItemEnd::Interrupted(ItemState::Canceled)) => (ItemOutcome::Canceled, json!({})),
            Ok(ItemEnd::Interrupted(_)) => return FinishedItem { params_bytes, result: None },
            Err(_) => (ItemOutcome::Expired, json!({})),
        };
        result["type"] = outcome.name().into();
        FinishedItem { params_bytes, result: Some(ItemResult { item_key, outcome, json: result.to_string() }) }
    }

    async fn generate_result(&self, item_key: &ItemKey, params: Bytes) -> ItemEnd {
        // An item may wait long for spare capacity, so it can be canceled until its first token.
        let start = async {
            let mut reply = self.submit(params).await?;
            reply.wait_for_first_token().await?;
            Ok::<_, ApiError>(reply)
        };
        let started = tokio::select! {
            started = start => started,
            state = self.wait_for(item_key, |state| state != ItemState::Held) => return ItemEnd::Interrupted(state),
        };
        tokio::select! {
            result = async { started?.finish().await } => ItemEnd::Replied(result),
            state = self.wait_for(item_key, |state| state == ItemState::Lost) => ItemEnd::Interrupted(state),
        }
    }

    /// Retries while the server is overloaded, since that is not the item's fault.
    async fn submit(&self, params: Bytes) -> Result<Box<dyn ItemReply>, ApiError> {
        loop {
            match self.try_submit(params.clone()).await {
                Err(error) if error.kind == ErrorKind::Overloaded => tokio::time::sleep(self.poll_interval()).await,
                outcome => return outcome,
            }
        }
    }

    async fn try_submit(&self, params: Bytes) -> Result<Box<dyn ItemReply>, ApiError> {
        let limits = self.state.settings.limits;
        // The params of an item that was too large when its batch came were not stored.
        if params.is_empty() || params.len() > limits.max_body_bytes {
            let cause = format!("the item is above {} MiB", limits.max_body_bytes >> 20);
            return Err(ApiError::new(ErrorKind::TooLarge, cause).past("max_body_mib"));
        }
        let _preparing = self.preparing.acquire_many(params.len().min(MAX_PREPARING_BYTES) as u32).await;
        self.api.submit(&self.state, params).await
    }

    /// Polls the store, since any replica may change an item's state.
    async fn wait_for(&self, item_key: &ItemKey, is_wanted: fn(ItemState) -> bool) -> ItemState {
        loop {
            tokio::time::sleep(self.poll_interval()).await;
            if let Ok(state) = self.state.store.item_state(item_key, &self.id).await
                && is_wanted(state)
            {
                return state;
            }
        }
    }
}
