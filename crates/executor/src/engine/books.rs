//! What the engine's thread tells the others.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use super::scheduler::Scheduler;
use super::task::Task;
use crate::{Iteration, Status, StepStats};

/// The lock is never held across a step.
pub(super) struct Shared(Mutex<Books>);

#[derive(Default)]
pub(super) struct Books {
    pub(super) status: Status,
    /// Requests put in the inbox. Those not yet `received` are waiting too, though `status` lacks them.
    pub(super) sent: u64,
    received: u64,
    pub(super) iterations: VecDeque<Iteration>,
    max_iterations: usize,
}

impl Shared {
    pub(super) fn new(status: Status, max_iterations: usize) -> Self {
        Self(Mutex::new(Books { status, max_iterations, ..Books::default() }))
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Copies the scheduler's load, and gives how many steps have finished.
    pub(super) fn report(&self, scheduler: &Scheduler<Task>) -> u64 {
        let mut books = self.books();
        scheduler.report(&mut books.status);
        books.received = scheduler.arrivals();
        if scheduler.is_idle() {
            books.status.last_step = StepStats::default();
        }
        books.status.steps
    }
}

impl Books {
    pub(super) fn status(&self) -> Status {
        Status { waiting: self.status.waiting + (self.sent - self.received) as usize, ..self.status.clone() }
    }

    pub(super) fn count_step(&mut self, stats: StepStats) {
        self.status.steps += 1;
        self.status.last_step = stats;
        if self.max_iterations > 0 {
            if self.iterations.len() == self.max_iterations {
                self.iterations.pop_front();
            }
            self.iterations.push_back(Iteration { at: SystemTime::now(), status: self.status() });
        }
    }
}
