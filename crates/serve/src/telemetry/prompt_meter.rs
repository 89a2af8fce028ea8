//! Counts a job's prompt tokens as the engine reads them, so that a long prompt does not show as a pause and then a spike.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prometheus_client::metrics::counter::Counter;

/// A shared handle, held by the job's recorder and by the first choice of each prompt.
#[derive(Clone, Default)]
pub(crate) struct PromptMeter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    counters: Vec<Counter>,
    /// The job's prompt tokens that have not been counted yet.
    uncounted: usize,
}

impl PromptMeter {
    /// From now on, up to `prompt_tokens` are added to each of the counters.
    pub(super) fn start(&self, counters: Vec<Counter>, prompt_tokens: usize) {
        *self.lock() = State { counters, uncounted: prompt_tokens };
    }

    pub(crate) fn add(&self, tokens: usize) {
        let mut state = self.lock();
        let tokens = tokens.min(state.uncounted);
        state.uncounted -= tokens;
        for counter in &state.counters {
            counter.inc_by(tokens as u64);
        }
    }

    /// Counts the remaining prompt tokens, which is all of them if the executor reports no progress.
    pub(super) fn finish(&self) {
        self.add(usize::MAX);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
