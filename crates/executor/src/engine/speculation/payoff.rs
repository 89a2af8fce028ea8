//! Decides how likely a draft token must be to pay for itself.
//!
//! An accepted token saves the time that the model takes per token. It costs a row in the model's step, and a share of
//! a step of the draft model. While a step is memory-bound, a row is nearly free. In a full step a row costs as much as
//! it could save, so drafting stops by itself as the load rises.

use super::Load;
use crate::engine::step_cost::StepCost;

/// Corrects for the speedup from speculation: tokens already come faster than with plain steps, so each accepted token
/// saves less time.
const SPEEDUP: f64 = 1.3;
/// A request often allows far more tokens than it will generate, so no more than this many are counted on.
const LIKELY_TOKENS_LEFT: usize = 256;

pub(super) struct Payoff {
    pub(super) load: Load,
    pub(super) draft_cost: StepCost,
}

impl Payoff {
    /// A payoff in which all costs are zero, so that every token is worth guessing.
    pub(super) fn free(load: Load) -> Self {
        Self { load: Load { cost: StepCost::default(), ..load }, draft_cost: StepCost::default() }
    }

    /// The minimum chance of acceptance at which a draft token is worth verifying, in a step that already has
    /// `draft_rows` draft rows.
    pub(super) fn to_check(&self, draft_rows: usize) -> f64 {
        let rows = self.load.rows + draft_rows;
        self.in_tokens(self.load.cost.seconds(rows + 1) - self.load.cost.seconds(rows))
    }

    /// Like `to_check`, for a token that still has to be guessed by a draft model step with this many sequences.
    pub(super) fn to_guess(&self, draft_rows: usize, sequences: usize) -> f64 {
        let draft_step = self.draft_cost.seconds(sequences);
        self.to_check(draft_rows + sequences / 2) + self.in_tokens(draft_step / sequences as f64)
    }

    /// Whether it pays for the draft model to catch up on `behind` tokens of a sequence that has at most `tokens_left`
    /// to generate.
    pub(super) fn should_catch_up(&self, behind: usize, tokens_left: usize) -> bool {
        let per_row = self.draft_cost.per_row();
        self.in_tokens(behind as f64 * per_row) <= tokens_left.min(LIKELY_TOKENS_LEFT) as f64 * (1.0 - 1.0 / SPEEDUP)
    }

    /// How many tokens the draft model can read in the time of one of the model's steps.
    pub(super) fn rows_in_a_step(&self) -> usize {
        let per_row = self.draft_cost.per_row();
        if per_row > 0.0 { (self.load.cost.seconds(self.load.rows) / per_row) as usize } else { 0 }
    }

    /// How many accepted tokens it takes to make up for this much time.
    fn in_tokens(&self, seconds: f64) -> f64 {
        let per_token = self.load.cost.seconds(self.load.rows) / self.load.rows as f64 / SPEEDUP;
        if per_token > 0.0 { seconds / per_token } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::step_cost::StepSize;

    fn observe(cost: &mut StepCost, rows: usize, milliseconds: f64) {
        cost.observe(StepSize { sequences: 1, rows }, Duration::from_secs_f64(milliseconds / 1e3));
    }

    /// Steps take this many milliseconds at least, and this many for each row of a prompt.
    fn cost(step: f64, per_row: f64) -> StepCost {
        let mut cost = StepCost::default();
        for _ in 0..10 {
            observe(&mut cost, 1, step);
        }
        observe(&mut cost, 1000, 1000.0 * per_row);
        cost
    }

    fn payoff(sequences: usize, cost: StepCost, draft_cost: StepCost) -> Payoff {
        Payoff { load: Load { rows: sequences, row_cost: 1, cost }, draft_cost }
    }

    #[test]
    fn a_busy_processor_drafts_nothing_where_a_gpu_still_does() {
        let on_cpu = |sequences| payoff(sequences, cost(80.0, 12.0), cost(5.0, 0.8)).to_guess(0, sequences);
        let on_gpu = |sequences| payoff(sequences, cost(5.0, 0.04), cost(1.0, 0.005)).to_guess(0, sequences);
        assert!(on_cpu(1) < 0.2 && on_cpu(8) > 0.9, "{} {}", on_cpu(1), on_cpu(8));
        assert!(on_gpu(8) < 0.3 && on_gpu(256) > 1.0, "{} {}", on_gpu(8), on_gpu(256));
    }

    #[test]
    fn a_draft_model_as_slow_as_the_model_is_not_used() {
        assert!(payoff(1, cost(80.0, 12.0), cost(80.0, 12.0)).to_guess(0, 1) > 1.0);
    }

    #[test]
    fn a_draft_model_is_not_judged_by_reading_a_prompt_or_by_one_slow_step() {
        for steps in [[(65, 60.0); 6].as_slice(), &[(1, 200.0), (1, 5.0), (2, 6.0), (1, 5.0), (1, 5.0)]] {
            let mut draft_cost = StepCost::default();
            for &(rows, milliseconds) in steps {
                observe(&mut draft_cost, rows, milliseconds);
                assert!(payoff(1, cost(80.0, 12.0), draft_cost).to_guess(0, 1) < 0.2);
            }
        }
    }

    #[test]
    fn a_long_prompt_is_not_read_for_a_short_reply() {
        let payoff = payoff(1, cost(80.0, 12.0), cost(5.0, 0.8));
        assert!(!payoff.should_catch_up(4000, 16) && payoff.should_catch_up(4000, 1000));
        assert!(!payoff.should_catch_up(30_000, 100_000));
        assert!(payoff.should_catch_up(1, 2));
    }
}
