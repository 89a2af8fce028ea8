//! The memory budget shared by all of a server's models.
//!
//! It counts each model's expected size rather than its resident memory, since a KV pool on the CPU only commits memory
//! as it fills.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hilt_executor::{EngineConfig, Footprint};

/// A generative model needs KV cache for at least this many tokens, or for its whole context if that is shorter.
pub(crate) const LEAST_KV_TOKENS: usize = 2048;
/// Extra tokens to allow for the KV block reserved for health probes, and for rounding the pool to whole blocks.
const SPARE_KV_TOKENS: usize = 128;

pub(super) struct Budget {
    pub(super) total: usize,
    reserved: Arc<AtomicUsize>,
}

/// A loaded model's part of the budget, which is given back when this is dropped.
pub(super) struct Reservation {
    pub(super) bytes: usize,
    reserved: Arc<AtomicUsize>,
}

impl Budget {
    pub(super) fn new(total: usize) -> Self {
        Self { total, reserved: Arc::default() }
    }

    pub(super) fn left(&self) -> usize {
        self.total.saturating_sub(self.reserved.load(Ordering::Relaxed))
    }

    pub(super) fn reserve(&self, bytes: usize) -> Reservation {
        self.reserved.fetch_add(bytes, Ordering::Relaxed);
        Reservation { bytes, reserved: Arc::clone(&self.reserved) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.reserved.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A model's minimum memory requirement.
#[derive(Clone, Copy, Default)]
pub(super) struct Need {
    /// The bytes for weights and activations.
    pub(super) fixed: usize,
    pub(super) cache: usize,
    /// Whether the model's KV pool grows to use spare memory.
    pub(super) can_grow: bool,
}

impl Need {
    pub(super) fn new(footprint: Footprint, config: &EngineConfig) -> Self {
        let tokens = config.kv_max_tokens.unwrap_or(footprint.context.min(LEAST_KV_TOKENS));
        Self {
            fixed: footprint.fixed,
            cache: tokens.saturating_add(SPARE_KV_TOKENS).saturating_mul(footprint.kv_per_token),
            can_grow: footprint.kv_per_token > 0 && config.kv_max_tokens.is_none(),
        }
    }

    pub(super) fn bytes(self) -> usize {
        self.fixed.saturating_add(self.cache)
    }

    /// The most that this model's KV pool may take of the `left` bytes, or `None` if its size is fixed. Memory beyond
    /// the minimum needs of the `others` is shared evenly with those that can grow.
    pub(super) fn cache_limit(self, left: usize, others: &[Self]) -> Option<usize> {
        let spare =
            others.iter().fold(left.saturating_sub(self.bytes()), |spare, other| spare.saturating_sub(other.bytes()));
        let shares = 1 + others.iter().filter(|other| other.can_grow).count();
        self.can_grow.then(|| self.cache + spare / shares)
    }
}

/// Formats a byte count in MiB for a message.
pub(super) fn in_mib(bytes: usize) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_models_do_not_need_is_shared_between_their_kv_pools() {
        let chat = Need { fixed: 100, cache: 10, can_grow: true };
        let embedder = Need { fixed: 30, cache: 0, can_grow: false };
        assert_eq!(chat.cache_limit(1000, &[]), Some(900));
        assert_eq!(chat.cache_limit(1000, &[embedder, chat]), Some(10 + (1000 - 110 - 30 - 110) / 2));
        assert_eq!(chat.cache_limit(120, &[chat]), Some(10));
        assert_eq!(embedder.cache_limit(1000, &[]), None);
    }
}
