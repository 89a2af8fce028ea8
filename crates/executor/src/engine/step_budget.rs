//! Sizes steps from their measured cost, so that streams, probes and cancellations stay responsive
//! on any model and processor.

use std::time::Duration;

use super::scheduler::Budget;
use super::step_cost::{FEW_ROWS, StepCost, StepSize};

/// A step computes at least this many prompt tokens, however slow the device is.
const LEAST_PREFILL: usize = 32;
/// The minimum while a stream is waiting for a token. Such a step is short, so it also measures the time to read the
/// weights.
const LEAST_PREFILL_BESIDE_A_STREAM: usize = FEW_ROWS;
/// A prefill step reads nearly every expert's weights. With this many tokens per expert, that reading is a small part
/// of the step's time.
const TOKENS_PER_EXPERT: f64 = 64.0;
/// To give each expert enough tokens, a step may take this many times its usual time, but no longer than
/// [`LONGEST_STRETCHED_STEP`].
const EXPERTS_STRETCH: u32 = 4;
const LONGEST_STRETCHED_STEP: Duration = Duration::from_secs(4);

/// The work that the next step may hold.
pub(crate) struct StepBudget {
    /// The work that the device does in a second, as far as is known.
    rate: f64,
    attention_cost: f64,
    /// The work that gives each expert [`TOKENS_PER_EXPERT`]. It is 0 for a dense model.
    work_for_experts: f64,
    cost: StepCost,
    /// How long a step should take. Without it, work has no limit.
    step_time: Option<Duration>,
    /// The target step time while a stream is waiting for its next token.
    streaming_step_time: Option<Duration>,
}

impl StepBudget {
    /// The rate before any step has been timed. It is low, so that a large model starts with a short step.
    const FIRST_RATE: f64 = 64.0;

    pub(crate) fn new(step_time: Option<Duration>, streaming_step_time: Option<Duration>, attention_cost: f64) -> Self {
        let streaming_step_time = step_time.into_iter().chain(streaming_step_time).min();
        Self {
            rate: Self::FIRST_RATE,
            attention_cost,
            work_for_experts: 0.0,
            cost: StepCost::default(),
            step_time,
            streaming_step_time,
        }
    }

    /// `usage` is the share of a step's tokens that each expert gets, if the model has experts.
    pub(crate) fn with_expert_usage(self, usage: Option<f64>) -> Self {
        Self { work_for_experts: usage.map_or(0.0, |usage| TOKENS_PER_EXPERT / usage), ..self }
    }

    pub(crate) fn current(&self, is_streaming: bool) -> Budget {
        let work = self.time(is_streaming).map_or(f64::from(u32::MAX), |time| self.rate * time.as_secs_f64());
        // If reading the weights alone exceeds the time limit, still allow the rows that are nearly free. Fewer would
        // only slow down prefill.
        let work = work.max(self.cost.free_rows());
        let work = if is_streaming { work } else { work.max(self.stretched_work()) };
        let least_prefill = if is_streaming { LEAST_PREFILL_BESIDE_A_STREAM } else { LEAST_PREFILL };
        Budget { work, attention_cost: self.attention_cost, least_prefill }
    }

    /// The work needed to give each expert enough tokens, capped at what fits in a stretched step.
    fn stretched_work(&self) -> f64 {
        let Some(step_time) = self.step_time else { return self.work_for_experts };
        let time = step_time.saturating_mul(EXPERTS_STRETCH).min(LONGEST_STRETCHED_STEP);
        self.work_for_experts.min(self.rate * time.as_secs_f64())
    }

    /// What steps have been seen to take.
    pub(crate) fn cost(&self) -> StepCost {
        self.cost
    }

    /// How long a step should take, if that is limited.
    pub(crate) fn time(&self, is_streaming: bool) -> Option<Duration> {
        if is_streaming { self.streaming_step_time } else { self.step_time }
    }

    /// Adjusts the rate after a step of this `size` that did `work` in `elapsed`.
    pub(crate) fn observe(&mut self, size: StepSize, work: f64, elapsed: Duration, is_streaming: bool) {
        self.cost.observe(size, elapsed);
        let rate = work / elapsed.as_secs_f64().max(1e-6);
        // A small step is memory-bound and understates the throughput of a full step, so it may only raise the rate.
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

    /// The tokens in a step without a stream and with one, once the budget knows a device with these costs in seconds.
    fn settled(usage: Option<f64>, reading_weights: f64, per_token: f64) -> [f64; 2] {
        let mut budget = StepBudget::new(Some(SECOND), Some(SECOND / 4), 0.0).with_expert_usage(usage);
        for _ in 0..40 {
            let work = budget.current(false).work.max(LEAST_PREFILL as f64);
            let elapsed = Duration::from_secs_f64(reading_weights + per_token * work);
            budget.observe(rows(work as usize), work, elapsed, false);
        }
        [false, true].map(|is_streaming| budget.current(is_streaming).work.round())
    }

    #[test]
    fn experts_get_enough_tokens_unless_a_stream_waits_or_the_step_would_take_over_four_seconds() {
        let one_in_sixteen = Some(1.0 / 16.0);
        assert_eq!(settled(None, 0.0, 0.0025), [400.0, 100.0]);
        assert_eq!(settled(one_in_sixteen, 0.0, 0.0025), [1024.0, 100.0]);
        assert_eq!(settled(one_in_sixteen, 1.5, 0.01)[0], 250.0);
        assert_eq!(settled(one_in_sixteen, 0.0, 0.0005), [2000.0, 500.0]);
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
