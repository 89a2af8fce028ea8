//! How much work a step may hold.

use std::ops::Range;

/// An amount of work. The unit is the cost of one token with no context to attend to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub(crate) work: f64,
    /// What each position of context adds to the work of a token.
    pub(crate) attention_cost: f64,
    /// The first prompt advances by at least this many tokens, however little budget is left.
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

    /// How many tokens the budget covers, starting at position `start`.
    pub(super) fn tokens_from(self, start: usize) -> usize {
        // This solves `cost(start..start + tokens) = work`, in a form that also holds when attention costs nothing.
        let work = self.work.max(0.0);
        let first_token = 1.0 + self.attention_cost * start as f64;
        let last_token = (first_token * first_token + 2.0 * self.attention_cost * work).sqrt();
        (2.0 * work / (first_token + last_token)) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_pays_for_as_many_tokens_as_fit() {
        for (work, attention_cost, start) in [(100.5, 0.0, 7), (300.0, 0.001, 4000), (4e9, 0.003, 0)] {
            let budget = Budget { work, attention_cost, least_prefill: 0 };
            let end = start + budget.tokens_from(start);
            assert!(budget.cost(&(start..end)) <= work && budget.cost(&(start..end + 1)) > work);
        }
    }
}
