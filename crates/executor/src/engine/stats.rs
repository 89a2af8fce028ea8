//! The figures that the engine's thread shares with the threads that ask for its status.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use super::scheduler::Scheduler;
use crate::{Iteration, Status, StepStats};

/// The lock is never held across a step, so the status can be read even when the engine hangs.
#[derive(Clone)]
pub(super) struct SharedStats(Arc<Mutex<EngineStats>>);

#[derive(Default)]
pub(super) struct EngineStats {
    pub(super) status: Status,
    /// Requests that have been sent to the engine's thread.
    pub(super) requests_sent: u64,
    /// Those that the scheduler has. The rest are waiting too, though `status` does not count them.
    requests_received: u64,
    /// The latest steps, oldest first.
    pub(super) iterations: VecDeque<Iteration>,
    max_iterations: usize,
}

impl SharedStats {
    pub(super) fn new(status: Status, max_iterations: usize) -> Self {
        Self(Arc::new(Mutex::new(EngineStats { status, max_iterations, ..EngineStats::default() })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, EngineStats> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl EngineStats {
    pub(super) fn snapshot(&self) -> Status {
        let in_transit = (self.requests_sent - self.requests_received) as usize;
        Status { waiting: self.status.waiting + in_transit, ..self.status.clone() }
    }

    /// Copies the scheduler's load.
    pub(super) fn record_load<T>(&mut self, scheduler: &Scheduler<T>) {
        scheduler.report(&mut self.status);
        self.requests_received = scheduler.arrivals();
        if scheduler.is_idle() {
            self.status.last_step = StepStats::default();
        }
    }

    pub(super) fn record_step(&mut self, stats: StepStats) {
        self.status.steps += 1;
        self.status.last_step = stats;
        if self.max_iterations == 0 {
            return;
        }
        if self.iterations.len() == self.max_iterations {
            self.iterations.pop_front();
        }
        self.iterations.push_back(Iteration { at: SystemTime::now(), status: self.snapshot() });
    }
}
