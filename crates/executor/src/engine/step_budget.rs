//! Sizes steps from their measured cost, so that streams, probes and cancellations stay responsive
//! on any model and processor.

use std::time::Duration;

use super::scheduler::Budget;
use super::step_cost::{FEW_ROWS, StepCost, StepSize};

/// However slow the device, a step reads this many tokens of a prompt.
const LEAST_PREFILL: usize = 32;
/// The same while a stream is waiting. Such a step is short, and so shows what reading the weights takes.
const LEAST_PREFILL_BESIDE_A_STREAM: usize = FEW_ROWS;

/// The work that the next step may hold.
pub(crate) struct StepBudget {
    /// The work that the device does in a second, as far as is known.
    rate: f64,
    attention_cost: f64,
    cost: StepCost,
    /// How long a step should take. Without it, work has no limit.
    step_time: Option<Duration>,
    /// The same while a stream is waiting for its next token.
    streaming_step_time: Option<Duration>,
}

impl StepBudget {
    /// The rate before any step has been timed. It is low, so that a large model starts with a short step.
    const FIRST_RATE: f64 = 64.0;

    pub(crate) fn new(step_time: Option<Duration>, streaming_step_time: Option<Duration>, attention_cost: f64) -> Self {
        let streaming_step_time = step_time.into_iter().chain(streaming_step_time).min();
        Self { rate: Self::FIRST_RATE, attention_cost, cost: StepCost::default(), step_time, streaming_step_time }
    }

    pub(crate) fn current(&self, is_streaming: bool) -> Budget {
        let work = self.time(is_streaming).map_or(f64::from(u32::MAX), |time| self.rate * time.as_secs_f64());
        // Where reading the weights alone takes too long, fewer rows than are nearly free would only slow prompts down.
        let work = work.max(self.cost.free_rows());
        let least_prefill = if is_streaming { LEAST_PREFILL_BESIDE_A_STREAM } else { LEAST_PREFILL };
        Budget { work, attention_cost: self.attention_cost, least_prefill }
    }

    /// What steps have been seen to take.
    pub(crate) fn cost(&self) -> StepCost {
        self.cost
    }

    fn time(&self, is_streaming: bool) -> Option<Duration> {
        if is_streaming { self.streaming_step_time } else { self.step_time }
    }

    /// Adjusts the rate after a step of this `size` that did `work` in `elapsed`.
    pub(crate) fn observe(&mut self, size: StepSize, work: f64, elapsed: Duration, is_streaming: bool) {
        self.cost.observe(size, elapsed);
        let rate = work / elapsed.as_secs_f64().max(1e-6);
        // A small step is bound by memory and understates what a full one can do, so it may only raise the rate.
        let was_full = work > self.current(is_streaming).work / 2.0;
        let was_too_long = self.step_time.is_some_and(|time| elapsed > time);
        if rate > self.rate {
            self.rate = rate;
        } else if was_full || was_too_long {
            self.rate = (self.rate + rate) / 2.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn rows(rows: usize) -> StepSize {
        StepSize { sequences: 1, rows }
    }

    #[test]
    fn the_budget_follows_full_steps_and_ignores_decoding() {
        for is_streaming in [false, true] {
            let mut budget = StepBudget::new(Some(SECOND), Some(SECOND / 4), 0.0);
            for work_per_second in [300.0, 200.0] {
                for _ in 0..10 {
                    let work = budget.current(is_streaming).work;
                    let elapsed = Duration::from_secs_f64(work / work_per_second);
                    budget.observe(rows(work as usize), work, elapsed, is_streaming);
                    budget.observe(rows(1), 1.0, Duration::from_millis(100), true);
                }
                assert!((budget.current(false).work - work_per_second).abs() < 1.0);
                assert!((budget.current(true).work - work_per_second / 4.0).abs() < 1.0);
            }
        }
    }

    #[test]
    fn a_step_that_is_too_long_anyway_still_gets_the_rows_that_are_nearly_free() {
        let mut budget = StepBudget::new(Some(SECOND), Some(SECOND / 4), 0.0);
        budget.observe(rows(100), 100.0, Duration::from_millis(1500), false);
        for _ in 0..10 {
            budget.observe(rows(1), 1.0, SECOND / 2, true);
        }
        assert_eq!(budget.current(true).work.round(), 33.0);
    }

    #[test]
    fn a_first_stream_gets_short_steps_although_only_prompts_have_run() {
        let mut budget = StepBudget::new(Some(SECOND), Some(SECOND / 4), 0.0);
        for _ in 0..10 {
            budget.observe(rows(64), 64.0, SECOND, false);
        }
        let Budget { work, least_prefill, .. } = budget.current(true);
        assert_eq!((work, least_prefill), (16.0, 8));
    }

    #[test]
    fn a_stream_never_makes_steps_longer() {
        let work = |times: [Option<Duration>; 2]| {
            [false, true].map(|is_streaming| StepBudget::new(times[0], times[1], 0.0).current(is_streaming).work)
        };
        assert_eq!(work([Some(SECOND / 8), Some(SECOND)]), [8.0, 8.0]);
        assert_eq!(work([None, Some(SECOND)]), [f64::from(u32::MAX), 64.0]);
    }
}
