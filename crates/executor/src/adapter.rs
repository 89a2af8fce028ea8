//! A LoRA adapter, as a request names it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// An adapter that [`Executor::load_adapter`](crate::Executor::load_adapter) has read. Only that executor can use it.
///
/// The weights are freed when the last clone is dropped, so unloading an adapter never disturbs a running request.
#[derive(Clone)]
pub struct Adapter {
    digest: [u8; 32],
    weights: Arc<dyn Any + Send + Sync>,
}

impl Adapter {
    /// Called by executors. `digest` is part of the prefix cache's keys, so it must differ between any two adapters
    /// that compute different results.
    pub fn new(digest: [u8; 32], weights: Arc<dyn Any + Send + Sync>) -> Self {
        Self { digest, weights }
    }

    /// A hash of the adapter's weights and settings. It does not depend on the name that the adapter is served under.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// Downcasts the weights that the executor passed to `new`. Returns `None` if they are not a `T`.
    pub fn weights<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.weights.clone().downcast().ok()
    }
}

impl PartialEq for Adapter {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, ..] = self.digest;
        write!(formatter, "Adapter({:08x})", u32::from_be_bytes([a, b, c, d]))
    }
}
