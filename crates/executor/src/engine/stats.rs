//! The figures that the engine's thread shares with the threads that ask for its status.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use super::scheduler::Scheduler;
use crate::{Iteration, Status, StepStats};

/// The lock is never held across a step, so the status can be read even when the engine hangs.
#[derive(Clone)]
pub(crate) struct SharedStats(Arc<Mutex<EngineStats>>);

#[derive(Default)]
pub(crate) struct EngineStats {
    pub(crate) status: Status,
    /// Requests that have been sent to the engine's thread.
    pub(crate) requests_sent: u64,
    /// Requests that have reached the scheduler. The other sent requests are waiting too, though `status` does not
    /// count them.
    requests_received: u64,
    /// The latest steps, oldest first.
    pub(crate) iterations: VecDeque<Iteration>,
    max_iterations: usize,
}

impl SharedStats {
    pub(crate) fn new(status: Status, max_iterations: usize) -> Self {
        Self(Arc::new(Mutex::new(EngineStats { status, max_iterations, ..EngineStats::default() })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, EngineStats> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl EngineStats {
    pub(crate) fn snapshot(&self) -> Status {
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

    /// Sets the load of an engine that has no scheduler. It has taken in `received` inputs in all.
    pub(crate) fn set_load(&mut self, running: usize, waiting: usize, received: u64) {
        self.status.running = running;
        self.status.waiting = waiting;
        self.requests_received = received;
        if running + waiting == 0 {
            self.status.last_step = StepStats::default();
        }
    }

    pub(crate) fn record_step(&mut self, stats: StepStats) {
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
