//! The adapters that one executor has in memory, up to `max_cpu_loras`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::ensure;
use hashlink::LruCache;
use hilt_executor::{Adapter, Executor};

use super::source::{AdapterSource, WeightsKey};

/// An LRU cache of adapter weights. A running request keeps its adapter even if it is evicted.
pub(crate) struct AdapterCache {
    weights: Mutex<LruCache<WeightsKey, Adapter>>,
    /// Held while an adapter is read, so that requests which want the same one read it once.
    reading: Arc<tokio::sync::Mutex<()>>,
}

impl AdapterCache {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { weights: Mutex::new(LruCache::new(capacity)), reading: Arc::default() }
    }

    /// Reads the adapter unless it is in memory. That may evict the one which was used least recently.
    pub(crate) async fn get(
        self: &Arc<Self>,
        source: &Arc<AdapterSource>,
        executor: Arc<dyn Executor>,
    ) -> anyhow::Result<Adapter> {
        if let Some(adapter) = self.cached(&source.weights) {
            return Ok(adapter);
        }
        let reading = Arc::clone(&self.reading).lock_owned().await;
        let cache = Arc::clone(self);
        let source = Arc::clone(source);
        let read = move || {
            let _reading = reading;
            if let Some(adapter) = cache.cached(&source.weights) {
                return Ok(adapter);
            }
            let adapter = executor.load_adapter(&source.weights.folder)?;
            let is_unchanged = *source.digest.get_or_init(|| adapter.digest()) == adapter.digest();
            ensure!(is_unchanged, "its files have changed since it was loaded; load it again with `load_inplace`");
            cache.weights().insert(source.weights.clone(), adapter.clone());
            Ok(adapter)
        };
        tokio::task::spawn_blocking(read).await?
    }

    pub(crate) fn remove(&self, source: &AdapterSource) {
        self.weights().remove(&source.weights);
    }

    pub(crate) fn clear(&self) {
        self.weights().clear();
    }

    fn cached(&self, key: &WeightsKey) -> Option<Adapter> {
        self.weights().get(key).cloned()
    }

    fn weights(&self) -> MutexGuard<'_, LruCache<WeightsKey, Adapter>> {
        self.weights.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
