//! The memory that all requests in flight may take together: `max_buffered_mib`.

use std::sync::Arc;

use hilt_protocol::ApiError;
use tokio::sync::Semaphore;

use super::delta::Delta;
use crate::telemetry::Caller;

/// A handle to the memory budget. Clones share the same budget.
#[derive(Clone)]
pub(crate) struct MemoryBudget {
    /// A permit for each byte.
    permits: Arc<Semaphore>,
    total_bytes: usize,
}

impl MemoryBudget {
    pub(super) fn new(bytes: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(bytes)), total_bytes: bytes }
    }

    /// Reserves bytes for the caller's request, until its reply and its job have both ended.
    ///
    /// The last quarter of the budget is available only to tenants that hold less than half of their share.
    pub(crate) fn reserve(&self, caller: &Caller, bytes: usize) -> Result<(), ApiError> {
        let tenant = caller.tenant();
        let is_over_share =
            tenant.has_neighbours() && tenant.buffered_bytes() + bytes > tenant.share_of(self.total_bytes / 2);
        if is_over_share && self.permits.available_permits() < bytes + self.total_bytes / 4 {
            return Err(full());
        }
        let permits = Arc::clone(&self.permits).try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        caller.hold_memory(permits.map_err(|_| full())?);
        Ok(())
    }

    /// Like [`reserve`](Self::reserve), but it fails if less than an eighth of the budget would be left. It is for requests
    /// whose small body asks for much memory, since a few of those could otherwise take the whole budget.
    pub(crate) fn reserve_spare(&self, caller: &Caller, bytes: usize) -> Result<(), ApiError> {
        if self.permits.available_permits() < bytes + self.total_bytes / 8 {
            return Err(full());
        }
        self.reserve(caller, bytes)
    }
}

fn full() -> ApiError {
    ApiError::overloaded("too many large requests are in flight", "max_buffered_mib")
}

/// Counts a reply that is kept whole in memory against the budget, as it grows.
pub(super) struct ReplyMemory {
    budget: MemoryBudget,
    caller: Caller,
    /// What is left of [`Self::FREE_BYTES`].
    free_bytes: usize,
}

impl ReplyMemory {
    /// This much of each reply is not counted. An ordinary reply is smaller, so other clients' large requests cannot
    /// make it fail midway.
    const FREE_BYTES: usize = 4 << 20;
    /// The estimated memory for a token, including its JSON encoding.
    const BYTES_PER_TOKEN: usize = 96;
    const BYTES_PER_SCORE: usize = 256;

    pub(super) fn new(budget: MemoryBudget, caller: Caller) -> Self {
        Self { budget, caller, free_bytes: Self::FREE_BYTES }
    }

    pub(super) fn add(&mut self, delta: &Delta) -> Result<(), ApiError> {
        let logprobs = delta.tokens.iter().filter_map(|token| token.logprobs.as_ref());
        let scores: usize = logprobs.map(|logprobs| 1 + logprobs.top.len()).sum();
        let bytes = delta.tokens.len() * Self::BYTES_PER_TOKEN + scores * Self::BYTES_PER_SCORE;
        if bytes <= self.free_bytes {
            self.free_bytes -= bytes;
            return Ok(());
        }
        let cause = "there is no room to keep so large a reply; ask for fewer tokens, choices or logprobs";
        self.budget.reserve_spare(&self.caller, bytes).map_err(|_| ApiError::overloaded(cause, "max_buffered_mib"))
    }
}
