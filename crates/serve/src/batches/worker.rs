//! Runs the items of stored batches. A queue holds one tenant's batches for one model, and runs as many items at once
//! as that model has sequence slots. The engine then shares its spare capacity between tenants by weight.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hilt_protocol::ApiError;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use super::dispatch::{Answer, Dispatcher};
use super::{finalize, results};
use crate::lifecycle::Phase;
use crate::models::Entry;
use crate::state::AppState;
use crate::store::{self, BatchQueue, Item, ItemKey, ItemOutcome, ItemResult, ItemState};
use crate::telemetry::Progress;
use crate::tenants::Tenant;

const MESSAGES: &str = "/v1/messages";
/// No more items are taken from a queue while those of its items that wait to be tokenized have this many bytes.
const MAX_UNSUBMITTED_BYTES: usize = 4 << 20;

/// The task that runs for as long as the server accepts work.
pub(crate) fn run(state: Arc<AppState>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let mut last_error = None;
        // Results that could not be written to the store are kept for a retry, so that their items need not run again.
        let mut unrecorded = Vec::new();
        while state.lifecycle.phase() == Phase::Serving {
            if state.is_ready() && state.store.is_open() {
                let Err(error) = Worker::new(&state).work(&mut unrecorded).await;
                if last_error.as_ref() != Some(&error) {
                    tracing::warn!("batches have paused: {error}");
                    last_error = Some(error);
                }
            }
            tokio::time::sleep(poll_interval(&state)).await;
        }
    })
}

fn poll_interval(state: &AppState) -> Duration {
    (state.settings.store.lease / 4).max(Duration::from_millis(1))
}

fn stopped() -> ApiError {
    ApiError::internal("a model has stopped generating")
}

async fn refuse_item(item: Item, error: ApiError) -> Result<Option<ItemResult>, ApiError> {
    let answer = Answer::refusal(item.endpoint.as_deref().unwrap_or(MESSAGES), error).await;
    let (outcome, json) = results::answered(&answer, item.endpoint.is_none());
    Ok(Some(ItemResult { item_key: item.item_key, outcome, json }))
}

struct Worker {
    state: Arc<AppState>,
    dispatcher: Dispatcher,
    id: String,
    /// Whether the worker holds any items, and so must renew its lease.
    has_items: AtomicBool,
    has_submitted: Notify,
}

/// The items that a worker is running.
#[derive(Default)]
struct Running {
    tasks: JoinSet<FinishedItem>,
    loads: HashMap<BatchQueue, Load>,
}

/// The items of one queue that are running, and the bytes of their params.
#[derive(Default)]
struct Load {
    items: usize,
    bytes: usize,
    /// The part of those bytes that waits to be tokenized.
    unsubmitted_bytes: Arc<AtomicUsize>,
}

/// An item whose task has ended.
struct FinishedItem {
    queue: BatchQueue,
    params_bytes: usize,
    /// `Ok(None)` if another worker took over the item, and `Err` if a store operation failed.
    result: Result<Option<ItemResult>, ApiError>,
}

enum ItemEnd {
    Answered(Answer),
    /// The item was aborted, because the store has it in this state.
    Interrupted(ItemState),
}

/// Counts an item's bytes as waiting to be tokenized, until it is dropped.
struct Unsubmitted {
    worker: Arc<Worker>,
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Unsubmitted {
    fn new(worker: &Arc<Worker>, load: &Load, bytes: usize) -> Self {
        load.unsubmitted_bytes.fetch_add(bytes, Ordering::Relaxed);
        Self { worker: Arc::clone(worker), total: Arc::clone(&load.unsubmitted_bytes), bytes }
    }
}

impl Drop for Unsubmitted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
        self.worker.has_submitted.notify_one();
    }
}

impl Worker {
    fn new(state: &Arc<AppState>) -> Arc<Self> {
        Arc::new(Self {
            state: Arc::clone(state),
            dispatcher: Dispatcher::new(state, poll_interval(state)),
            id: store::new_id("worker"),
            has_items: AtomicBool::new(false),
            has_submitted: Notify::new(),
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
            never = finalize::run(&self.state, poll_interval(&self.state)) => Ok(never),
        }
    }

    fn ticker(&self) -> Interval {
        let mut ticker = tokio::time::interval(poll_interval(&self.state));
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
        let AppState { store, lifecycle, .. } = &*self.state;
        let mut running = Running::default();
        // The queues that may have items to claim.
        let mut queues = Vec::new();
        let mut ticker = self.ticker();
        // Holding this guard makes a graceful shutdown wait until the results of started items are recorded.
        let mut work_guard = None;
        loop {
            let (first, has_news) = tokio::select! {
                Some(first) = running.tasks.join_next() => (Some(first), false),
                () = self.has_submitted.notified() => (None, false),
                () = store.has_new_batch.notified() => (None, true),
                _ = ticker.tick() => (None, true),
            };
            let mut failure = None;
            for finished in first.into_iter().chain(std::iter::from_fn(|| running.tasks.try_join_next())) {
                let finished = finished.map_err(|cause| ApiError::internal(cause.to_string()))?;
                if let Some(load) = running.loads.get_mut(&finished.queue) {
                    load.items -= 1;
                    load.bytes -= finished.params_bytes;
                }
                match self.result_to_keep(finished) {
                    Ok(result) => unrecorded.extend(result),
                    Err(error) => failure = Some(error),
                }
            }
            store.record(unrecorded).await?;
            let models = self.state.models.entries();
            let have_all_stopped = !models.is_empty() && models.iter().all(|model| model.has_stopped());
            if let Some(error) = failure.or(have_all_stopped.then(stopped)) {
                return Err(error);
            }

            if has_news {
                queues = store.open_queues().await?;
            }
            for queue in std::mem::take(&mut queues) {
                work_guard.get_or_insert_with(|| lifecycle.start_work());
                if self.take_items(&queue, &mut running).await? {
                    queues.push(queue);
                }
            }
            if running.tasks.is_empty() {
                self.has_items.store(false, Ordering::Relaxed);
                running.loads.clear();
                work_guard = None;
            }
        }
    }

    /// Discards an error caused by a dead engine, an unloaded model or a shutdown. That is not the item's fault, so
    /// another server will run the item.
    fn result_to_keep(&self, finished: FinishedItem) -> Result<Option<ItemResult>, ApiError> {
        let result = finished.result?;
        let has_errored = result.as_ref().is_some_and(|result| result.outcome == ItemOutcome::Errored);
        if has_errored && self.model_of(&finished.queue).is_none() { Err(stopped()) } else { Ok(result) }
    }

    /// The queue's model, or `None` if this server does not serve it or it has stopped.
    fn model_of(&self, queue: &BatchQueue) -> Option<Arc<Entry>> {
        self.state.models.find(&queue.model).ok().filter(|model| !model.has_stopped())
    }

    /// Starts as many of a queue's items as there is room for. Returns false if the queue has no more items, or this
    /// server cannot run them.
    async fn take_items(self: &Arc<Self>, queue: &BatchQueue, running: &mut Running) -> Result<bool, ApiError> {
        let AppState { store, settings, tenants, .. } = &*self.state;
        let Some((model, tenant)) = self.model_of(queue).zip(tenants.owner(&queue.tenant)) else { return Ok(false) };
        let slots = model.slots();
        let load = running.loads.entry(queue.clone()).or_default();
        while self.state.is_ready()
            && load.items < slots
            && load.bytes < settings.limits.max_batch_body_bytes
            && load.unsubmitted_bytes.load(Ordering::Relaxed) < MAX_UNSUBMITTED_BYTES
        {
            let items = store.claim(&self.id, queue, slots - load.items).await?;
            if items.is_empty() {
                return Ok(false);
            }
            self.has_items.store(true, Ordering::Relaxed);
            // The results of a Message Batch are bounded by `max_tokens`, so its estimate is never far off.
            let refusal = match items[0].endpoint {
                Some(_) => store.overflow(&tenant, &items[0].item_key.batch_id).await?,
                None => None,
            };
            for item in items {
                let params_bytes = item.params.len();
                load.items += 1;
                load.bytes += params_bytes;
                let queue = queue.clone();
                let run = match refusal.clone() {
                    Some(error) => refuse_item(item, error).boxed(),
                    None => {
                        let unsubmitted = Unsubmitted::new(self, load, params_bytes);
                        Arc::clone(self).run_item(Arc::clone(&tenant), item, unsubmitted).boxed()
                    }
                };
                running.tasks.spawn(async move { FinishedItem { queue, params_bytes, result: run.await } });
            }
        }
        Ok(true)
    }

    async fn run_item(
        self: Arc<Self>,
        tenant: Arc<Tenant>,
        item: Item,
        unsubmitted: Unsubmitted,
    ) -> Result<Option<ItemResult>, ApiError> {
        let Item { item_key, endpoint, params, expires_at } = item;
        // An item may wait long for spare capacity, so it can be canceled until its first token.
        let start = async {
            let mut item =
                self.dispatcher.submit(&tenant, endpoint.as_deref().unwrap_or(MESSAGES), params.into()).await;
            drop(unsubmitted);
            item.wait_for(Progress::Generating).await;
            item
        };
        let run = async {
            let item = tokio::select! {
                item = start => item,
                state = self.wait_for(&item_key, |state| state != ItemState::Held) => return ItemEnd::Interrupted(state),
            };
            tokio::select! {
                answer = item.finish() => ItemEnd::Answered(answer),
                state = self.wait_for(&item_key, |state| state == ItemState::Lost) => ItemEnd::Interrupted(state),
            }
        };
        let time_left = Duration::from_millis((expires_at - store::now()).max(0) as u64);
        let (outcome, json) = match tokio::time::timeout(time_left, run).await {
            Ok(ItemEnd::Answered(Answer { error: Some(error), .. })) if store::is_failure(&error) => return Err(error),
            Ok(ItemEnd::Answered(answer)) => results::answered(&answer, endpoint.is_none()),
            Ok(ItemEnd::Interrupted(ItemState::Canceled)) => results::unanswered(ItemOutcome::Canceled),
            Ok(ItemEnd::Interrupted(_)) => return Ok(None),
            Err(_) => results::unanswered(ItemOutcome::Expired),
        };
        Ok(Some(ItemResult { item_key, outcome, json }))
    }

    /// Polls the store, since any replica may change an item's state.
    async fn wait_for(&self, item_key: &ItemKey, is_wanted: fn(ItemState) -> bool) -> ItemState {
        loop {
            tokio::time::sleep(poll_interval(&self.state)).await;
            if let Ok(state) = self.state.store.item_state(item_key, &self.id).await
                && is_wanted(state)
            {
                return state;
            }
        }
    }
}
