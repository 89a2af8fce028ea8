//! One model that the server knows of, whether or not it is loaded.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hilt_executor::{Executor, Footprint, Task};
use tokio::sync::watch;
use tokio::time::timeout;

use super::budget::Reservation;
use crate::config::Settings;
use crate::hub::ModelFiles;
use crate::lora::{AdapterSource, ServedAdapters};
use crate::pipeline::Pipeline;

/// After a drain has run out of time, aborted requests get this long to send their errors.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an engine has to write its disk cache and free its memory. A hung engine never finishes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) task: Task,
    pub(crate) settings: Settings,
    pub(super) files: ModelFiles,
    /// Set if the model supports LoRA. The adapters stay registered while the model is unloaded to free memory.
    pub(super) adapters: Option<Arc<ServedAdapters>>,
    /// `None` if the server does not track memory use.
    pub(super) footprint: Option<Footprint>,
    pub(super) loaded: Mutex<Option<LoadedModel>>,
    /// When the model's latest request began or ended.
    pub(super) last_used: Mutex<Instant>,
}

/// A model that is in memory.
pub(super) struct LoadedModel {
    pub(super) pipeline: Pipeline,
    /// Only this and the calls in progress keep the executor alive.
    pub(super) executor: Arc<dyn Executor>,
    pub(super) reservation: Reservation,
    /// Each lease holds a receiver.
    pub(super) leases: watch::Sender<()>,
}

/// Keeps a model loaded for a request.
pub(crate) struct Lease {
    pub(crate) entry: Arc<Entry>,
    pub(crate) pipeline: Pipeline,
    _held: watch::Receiver<()>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.entry.touch();
    }
}

impl Entry {
    pub(super) fn loaded(&self) -> MutexGuard<'_, Option<LoadedModel>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` while it is not loaded.
    pub(crate) fn pipeline(&self) -> Option<Pipeline> {
        self.loaded().as_ref().map(|model| model.pipeline.clone())
    }

    /// Why its engine has died or hung, if it has.
    pub(crate) fn failure(&self) -> Option<String> {
        self.pipeline()?.status().failure
    }

    /// Whether its engine has failed, or a shutdown has aborted its replies.
    pub(crate) fn has_stopped(&self) -> bool {
        self.pipeline().is_some_and(|pipeline| pipeline.has_stopped())
    }

    /// The maximum sequence length. Until the model is loaded, this is an estimate from its files and settings.
    pub(crate) fn max_seq_len(&self) -> usize {
        let stated = self.footprint.map(|footprint| footprint.context).or(self.settings.engine.max_seq_len);
        self.pipeline().map(|pipeline| pipeline.limits().max_seq_len).or(stated).unwrap_or(0)
    }

    /// How many sequences or inputs the model runs at once. Until it is loaded, this is taken from its settings.
    pub(crate) fn slots(&self) -> usize {
        self.pipeline().map_or(self.settings.engine.max_batch_size, |pipeline| pipeline.slots())
    }

    pub(super) fn expects_named_adapters(&self) -> bool {
        self.settings.lora.as_ref().is_some_and(|lora| lora.expects_names)
    }

    pub(crate) fn served_adapters(&self) -> Vec<Arc<AdapterSource>> {
        self.adapters.as_ref().map(|served| served.all()).unwrap_or_default()
    }

    pub(crate) fn adapter(&self, name: &str) -> Option<Arc<AdapterSource>> {
        self.adapters.as_ref()?.find(name)
    }

    /// The model's own name, followed by its adapters' names.
    pub(crate) fn served_names(&self) -> Vec<String> {
        let adapters = self.served_adapters().into_iter().map(|adapter| adapter.name.clone());
        [self.name.clone()].into_iter().chain(adapters).collect()
    }

    /// Takes an adapter that is no longer served out of memory.
    pub(super) fn free_weights(&self, adapter: &AdapterSource) {
        if let Some(adapters) = self.pipeline().and_then(|pipeline| pipeline.adapters) {
            adapters.cache.remove(adapter);
        }
    }

    /// Whether the model accepts images. Until it is loaded, this is inferred from its files and settings.
    pub(crate) fn can_see(&self) -> bool {
        self.pipeline().map_or(self.settings.engine.vision.is_some(), |pipeline| pipeline.can_see())
    }

    /// Takes a lease on the model, or returns `None` if it is not loaded.
    pub(super) fn lease(self: &Arc<Self>) -> Option<Lease> {
        self.touch();
        let loaded = self.loaded();
        let model = loaded.as_ref()?;
        Some(Lease { entry: Arc::clone(self), pipeline: model.pipeline.clone(), _held: model.leases.subscribe() })
    }

    fn touch(&self) {
        *self.last_used.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    pub(super) fn last_used(&self) -> Instant {
        *self.last_used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LoadedModel {
    pub(super) fn is_idle(&self) -> bool {
        self.leases.receiver_count() == 0
    }

    /// Waits for the model's requests to finish and its memory to be freed. Requests still running after `allowed` end
    /// with an error.
    pub(super) async fn drain(self, allowed: Option<Duration>) {
        let Self { pipeline, executor, reservation, leases } = self;
        let requests_ended = async || {
            leases.closed().await;
            // A plugin's route may have submitted jobs without a lease.
            while Some(pipeline.status())
                .is_some_and(|status| status.running + status.waiting > 0 && status.failure.is_none())
            {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        if timeout(allowed.unwrap_or(Duration::MAX), requests_ended()).await.is_err() {
            tracing::warn!("the shutdown timeout has passed with requests in flight");
            pipeline.abort_all();
            let _ = timeout(ABORT_TIMEOUT, requests_ended()).await;
        }
        // Clear the adapters explicitly, since a route may hold the pipeline indefinitely.
        if let Some(adapters) = &pipeline.adapters {
            adapters.cache.clear();
        }
        let liveness = executor.liveness();
        drop(executor);
        let exited = async {
            while liveness.strong_count() > 0 {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        if timeout(EXIT_TIMEOUT, exited).await.is_err() {
            tracing::warn!("the engine has not ended, so its memory may not be free");
        }
        drop(reservation);
    }
}
