//! Loading and unloading models while the server runs.

use std::sync::Arc;

use hilt_protocol::{ApiError, ErrorKind};

use super::adapters::{check_adapter_names, check_base_models};
use super::budget::in_mib;
use super::entry::{Entry, Lease};
use super::{Models, detached};
use crate::config::Settings;

impl Models {
    /// Loads a model that is on demand, unless another request has done so meanwhile.
    pub(super) async fn load_on_demand(self: &Arc<Self>, entry: Arc<Entry>) -> Result<Lease, ApiError> {
        let models = Arc::clone(self);
        detached(async move {
            let _loading = models.loading.lock().await;
            let was_removed =
                || ApiError::new(ErrorKind::Unavailable, format!("the model `{}` has been unloaded", entry.name));
            if !models.entries().iter().any(|listed| Arc::ptr_eq(listed, &entry)) {
                return Err(was_removed());
            }
            if entry.loaded().is_none() {
                // Report the failure as a server error, since nothing in the request caused it.
                let as_servers = |error: ApiError| {
                    if error.kind == ErrorKind::Invalid {
                        ApiError { kind: ErrorKind::Unavailable, ..error }
                    } else {
                        error
                    }
                };
                models.make_room_and_load(&entry).await.map_err(as_servers)?;
            }
            // Take the lease before the next load starts, which could otherwise unload this model again.
            entry.lease().ok_or_else(was_removed)
        })
        .await
    }

    /// Adds a model, and loads it unless it is on demand. If that fails, the server is as it was.
    pub(crate) async fn add(self: &Arc<Self>, settings: Settings) -> Result<Arc<Entry>, ApiError> {
        let models = Arc::clone(self);
        detached(async move {
            let entry = Arc::new(models.loader.locate(settings).await.map_err(load_error)?);
            let _loading = models.loading.lock().await;
            if models.find(&entry.name).is_ok() {
                let cause =
                    format!("a model named `{}` is served already; unload it, or give another name", entry.name);
                return Err(ApiError::invalid("served_model_name", cause));
            }
            let others = models.entries();
            check_adapter_names(&entry, &others)
                .and_then(|()| check_base_models(&entry, &others))
                .map_err(|cause| ApiError::new(ErrorKind::Invalid, cause))?;
            if entry.settings.on_demand {
                models.check_fits(&entry, 0)?;
            } else {
                // Each model that is on demand must still be able to load, as it had to at start-up.
                let on_demand = models.entries().into_iter().filter(|other| other.settings.on_demand);
                let largest = on_demand.map(|other| models.loader.need(&other).bytes()).max();
                models.check_fits(&entry, largest.unwrap_or(0))?;
                models.make_room_and_load(&entry).await?;
            }
            models.insert(Arc::clone(&entry));
            Ok(entry)
        })
        .await
    }

    /// Takes a model off the list at once, and returns when its requests have ended and its memory is free.
    pub(crate) async fn remove(self: &Arc<Self>, name: String) -> Result<(), ApiError> {
        let models = Arc::clone(self);
        detached(async move {
            let (entry, loaded) = {
                let _loading = models.loading.lock().await;
                let entry = models.find(&name)?;
                models.change_entries(|entries| entries.retain(|listed| !Arc::ptr_eq(listed, &entry)));
                let loaded = entry.loaded().take();
                (entry, loaded)
            };
            if let Some(loaded) = loaded {
                let pipeline = loaded.pipeline.clone();
                let drain = loaded.drain(entry.settings.shutdown_timeout);
                tokio::pin!(drain);
                // The model is already off the list, but a shutdown must still be able to abort its requests.
                tokio::select! {
                    () = &mut drain => {}
                    () = models.aborted() => {
                        pipeline.abort_all();
                        drain.await;
                    }
                }
            }
            tracing::info!("unloaded {name}");
            Ok(())
        })
        .await
    }

    /// Rejects a model that would not fit even with every on-demand model unloaded. `kept` bytes are reserved and
    /// unavailable to it.
    fn check_fits(&self, entry: &Entry, kept: usize) -> Result<(), ApiError> {
        let on_demand = self.entries().into_iter().filter(|other| other.settings.on_demand);
        let freed: usize = on_demand.filter_map(|other| Some(other.loaded().as_ref()?.reservation.bytes)).sum();
        let room = self.loader.budget.left().saturating_add(freed).saturating_sub(kept);
        let need = self.loader.need(entry).bytes();
        if need <= room {
            return Ok(());
        }
        let cause = format!(
            "`{}` needs about {}, and the other models leave {} of the memory budget of {}; unload one, lower their \
             kv_cache_config.max_tokens, quantize, or raise --memory-budget-gib",
            entry.name,
            in_mib(need),
            in_mib(room),
            in_mib(self.loader.budget.total),
        );
        Err(ApiError::new(ErrorKind::Invalid, cause))
    }

    /// Unloads idle models, least recently used first, until `entry` fits, and then loads it. Nothing is unloaded
    /// unless that frees enough memory.
    async fn make_room_and_load(&self, entry: &Arc<Entry>) -> Result<(), ApiError> {
        self.check_fits(entry, 0)?;
        let need = self.loader.need(entry).bytes();
        let mut room = self.loader.budget.left().min(self.loader.free_bytes(entry).await);
        let mut candidates = self.entries();
        candidates.retain(|other| other.settings.on_demand);
        candidates.sort_by_cached_key(|other| other.last_used());

        let evicted = {
            // Holding these stops requests from leasing an idle model while the rest are being chosen.
            let mut idle = Vec::new();
            for other in &candidates {
                let loaded = other.loaded();
                if let Some(model) = loaded.as_ref().filter(|model| room < need && model.is_idle()) {
                    room += model.reservation.bytes;
                    idle.push((&other.name, loaded));
                }
            }
            if room < need {
                let cause = format!(
                    "`{}` needs about {}, and only {} can be freed now; try again shortly",
                    entry.name,
                    in_mib(need),
                    in_mib(room)
                );
                return Err(ApiError::new(ErrorKind::Overloaded, cause));
            }
            Vec::from_iter(idle.into_iter().filter_map(|(name, mut loaded)| Some((name, loaded.take()?))))
        };
        for (name, model) in evicted {
            tracing::info!("unloading {name} to make room for {}", entry.name);
            model.drain(entry.settings.shutdown_timeout).await;
        }
        // Size the KV pool to leave room for the other on-demand models, which may be requested later.
        let unloaded = candidates.iter().filter(|other| !Arc::ptr_eq(other, entry) && other.loaded().is_none());
        let others: Vec<_> = unloaded.map(|other| self.loader.need(other)).collect();
        self.loader.load(entry, &others).await.map_err(load_error)?;
        tracing::info!("loaded {}", entry.name);
        Ok(())
    }
}

fn load_error(error: anyhow::Error) -> ApiError {
    tracing::warn!("a model could not be loaded: {error:#}");
    ApiError::invalid("model", format!("it could not be loaded: {error:#}"))
}
