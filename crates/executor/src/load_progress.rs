//! How far an engine has come with loading its weights.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Put a clone in [`EngineConfig::load_progress`](crate::EngineConfig::load_progress), and read it from another thread while the engine
/// starts. It counts bytes as the checkpoint stores them.
#[derive(Clone, Debug, Default)]
pub struct LoadProgress(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    done: AtomicU64,
    total: AtomicU64,
}

impl LoadProgress {
    /// The size of the tensors that the engine has begun to load.
    pub fn done_bytes(&self) -> u64 {
        self.0.done.load(Ordering::Relaxed)
    }

    /// The size of all the model's tensors. `None` until its checkpoint is open.
    pub fn total_bytes(&self) -> Option<u64> {
        Some(self.0.total.load(Ordering::Relaxed)).filter(|&total| total > 0)
    }

    /// Resets the progress to zero, for example when a backend falls back to another device.
    pub(crate) fn begin(&self, total_bytes: usize) {
        self.0.done.store(0, Ordering::Relaxed);
        self.0.total.store(total_bytes as u64, Ordering::Relaxed);
    }

    pub(crate) fn advance(&self, bytes: usize) {
        self.0.done.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

impl PartialEq for LoadProgress {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
