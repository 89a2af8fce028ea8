//! A LoRA adapter, as a request names it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// An adapter that [`Executor::load_adapter`](crate::Executor::load_adapter) has read. Only that executor can use it.
///
/// Its weights are freed when the last clone is dropped, so unloading one never disturbs a request that has begun.
#[derive(Clone)]
pub struct Adapter {
    digest: [u8; 32],
    weights: Arc<dyn Any + Send + Sync>,
}

impl Adapter {
    /// For an executor to make. `digest` must differ between any two adapters that compute differently, since the prefix cache goes by it.
    pub fn new(digest: [u8; 32], weights: Arc<dyn Any + Send + Sync>) -> Self {
        Self { digest, weights }
    }

    /// Identifies its weights and its settings, whatever name it is served under.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// What its executor made it with, if that is a `T`.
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
