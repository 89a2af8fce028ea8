//! Sizes steps from their measured cost, so that streams, probes and cancellations stay responsive
//! on any model and processor.

use std::time::Duration;

use super::scheduler::Budget;

/// The work that the next step may hold.
pub(crate) struct StepBudget {
    budget: Budget,
    /// How long a step should take. Without it, work has no limit.
    step_time: Option<Duration>,
}

impl StepBudget {
    /// The budget before any step has been timed. It is small, so that a large model starts with a short step.
    const FIRST_WORK: f64 = 64.0;

    pub(crate) fn new(step_time: Option<Duration>, attention_cost: f64) -> Self {
        let work = if step_time.is_some() { Self::FIRST_WORK } else { f64::from(u32::MAX) };
        Self { budget: Budget { work, attention_cost }, step_time }
    }

    pub(crate) fn current(&self) -> Budget {
        self.budget
    }

    /// Adjusts the budget after a step that did `work` in `elapsed`.
    pub(crate) fn observe(&mut self, work: f64, elapsed: Duration) {
        let Some(step_time) = self.step_time else { return };
        let affordable = work * step_time.as_secs_f64() / elapsed.as_secs_f64().max(1e-6);
        // A small step is bound by memory and understates what a full one can do, so it may only raise the budget.
        if affordable > self.budget.work {
            self.budget.work = affordable;
        } else if work > self.budget.work / 2.0 || elapsed > step_time {
            self.budget.work = (self.budget.work + affordable) / 2.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_follows_full_steps_and_ignores_decoding() {
        let mut budget = StepBudget::new(Some(Duration::from_secs(1)), 0.0);
        for work_per_second in [300.0, 40.0] {
            for _ in 0..10 {
                let work = budget.current().work;
                budget.observe(work, Duration::from_secs_f64(work / work_per_second));
                budget.observe(1.0, Duration::from_millis(100));
            }
            assert!((budget.current().work - work_per_second).abs() < 1.0);
        }
    }
}
