//! How much work a step may hold.

use std::ops::Range;

/// An amount of work, counted in tokens that have no context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub(crate) work: f64,
    /// What each position of context adds to the work of a token.
    pub(crate) attention_cost: f64,
    /// However little work is left, the first prompt moves by this many tokens.
    pub(crate) least_prefill: usize,
}

impl Budget {
    /// The work of computing these positions of one sequence.
    pub(crate) fn cost(self, positions: &Range<usize>) -> f64 {
        let mean_context = (positions.start + positions.end) as f64 / 2.0;
        positions.len() as f64 * (1.0 + self.attention_cost * mean_context)
    }

    pub(super) fn spend(&mut self, positions: &Range<usize>) {
        self.work -= self.cost(positions);
    }

    /// About how many tokens it pays for, from position `start` on.
    pub(super) fn tokens_from(self, start: usize) -> usize {
        let tokens_at = |context: f64| self.work.max(0.0) / (1.0 + self.attention_cost * context);
        // The first estimate prices every token as the first one. The second prices them as the middle one.
        let first_estimate = tokens_at(start as f64);
        tokens_at(start as f64 + first_estimate / 2.0) as usize
    }
}
