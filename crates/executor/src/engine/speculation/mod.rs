//! Speculative decoding: guessing a sequence's next tokens, so that one step can check several of them.
//!
//! A draft is kept only as far as it equals what the model samples, so no proposer can change any output. The
//! scheduler decides how long drafts may be, and a [`Proposer`] only guesses.

mod acceptance;
mod chain;
mod draft_cache;
mod draft_head;
mod draft_model;
#[cfg(test)]
mod head_tests;
mod ngram;
mod pace;
mod payoff;

use std::ops::Range;

use hilt_kernels::{DeviceError, Draw, Picked};

pub(super) use self::draft_head::HeadProposer;
pub(super) use self::draft_model::{DraftProposer, Vocabs};
pub(super) use self::pace::{Guessing, Pace};
use super::cache::SequenceKv;
use super::draft::Draft;
pub(super) use super::runner::HeadRunner;
use super::step_cost::StepCost;

/// A source of draft tokens.
pub(crate) trait Proposer: Send {
    /// Gives a draft for each sequence, which may be empty. All of a step's sequences come in one call, so that a
    /// proposer with a model of its own can run them as a batch.
    fn propose(
        &mut self,
        sequences: &[DraftInput<'_>],
        load: Load,
        runner: &mut dyn HeadRunner,
    ) -> Result<Vec<Draft>, DeviceError>;

    /// Estimates how many tokens a sequence would gain from a draft in its next step, in which `sequences` sequences
    /// could have drafts. The token that the draft would follow is still in flight, and is not in `input`.
    fn expected_gain(&self, input: &DraftInput<'_>, sequences: usize, load: Load) -> f64;

    /// How its work fits in with the model's steps.
    fn guessing(&self) -> Guessing {
        Guessing::Independent
    }

    /// Returns the results of the step that computes the pending guesses of the latest drafts. It is called right after
    /// each of the model's steps is submitted.
    fn read_pending_guesses(&mut self, _runner: &mut dyn HeadRunner) -> Result<Vec<Option<Picked>>, DeviceError> {
        Ok(Vec::new())
    }

    /// How many positions past a sequence's tokens it may write in the model's KV pool while it guesses.
    fn lookahead(&self) -> usize {
        0
    }

    /// Tells the proposer what the model's step computes. It is called before the model's next step, and before any of
    /// those blocks are copied or released.
    fn observe(&mut self, _computed: &[Computed<'_>], _runner: &mut dyn HeadRunner) {}

    /// Tells it that a sequence has ended.
    fn forget(&mut self, _id: u64) {}
}

/// The load of the step being planned, which sets the cost of a wrong guess.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    /// The step's rows, without drafts.
    pub(crate) rows: usize,
    /// The relative cost of an extra row. It is 1 while the step is memory-bound and rows are almost free, and grows
    /// with the batch size.
    pub(crate) row_cost: usize,
    /// What the model's steps have been seen to take.
    pub(crate) cost: StepCost,
}

/// One sequence to guess for.
pub(crate) struct DraftInput<'a> {
    /// The sequence's unique id, which stays the same in every step.
    pub(crate) id: u64,
    /// The prompt, and the output so far.
    pub(crate) tokens: &'a [u32],
    /// The most tokens that its draft may have. It may be 0.
    pub(crate) max_len: usize,
    /// The most tokens that it may still generate.
    pub(crate) tokens_left: usize,
    pub(crate) cache_salt: Option<&'a str>,
    pub(crate) draws: &'a dyn Draws,
    /// `None` if the sequence has been preempted since its last step, since another sequence may now be using its
    /// blocks.
    pub(crate) cache: Option<ModelCache<'a>>,
}

/// A sequence's part of the model's KV pool.
#[derive(Clone, Copy)]
pub(crate) struct ModelCache<'a> {
    pub(crate) kv: &'a SequenceKv,
    /// The positions that its blocks have room for.
    pub(crate) capacity: usize,
}

/// One sequence's part of a step.
pub(crate) struct Computed<'a> {
    pub(crate) id: u64,
    /// The sequence's tokens, including those that the step added if its results have been read.
    pub(crate) tokens: &'a [u32],
    pub(crate) kv: &'a SequenceKv,
    /// The positions that were computed, without those of guesses that are known to be wrong. There is at least one.
    pub(crate) positions: Range<usize>,
    /// The row of the first position in the step.
    pub(crate) first_row: usize,
    /// Set if the step is still in flight.
    pub(crate) pending: Option<PendingDraws<'a>>,
}

/// The tokens that a step in flight is sampling for one sequence.
pub(crate) struct PendingDraws<'a> {
    /// The indices of the picks that sample the next tokens, one for each of the sequence's last rows.
    pub(crate) picks: Range<usize>,
    /// The draft tokens that those picks verify.
    pub(crate) draft: &'a [u32],
    /// Set if the sequence is to have a draft in its next step.
    pub(crate) next_draft: Option<DraftInput<'a>>,
}

/// How a sequence's next tokens will be drawn.
pub(crate) trait Draws {
    /// The sampling parameters for the token that follows the sequence's tokens and then `guesses`. Guesses that are
    /// still unknown add no penalty.
    fn after(&self, guesses: &[u32]) -> Draw;
    fn is_greedy(&self) -> bool;
    /// Whether this token would end the sequence.
    fn is_stop(&self, token: u32) -> bool;
}

/// A sequence that decodes greedily, and that no token stops.
#[cfg(test)]
fn greedy_input(id: u64, tokens: &[u32]) -> DraftInput<'_> {
    struct Greedy;

    impl Draws for Greedy {
        fn after(&self, _: &[u32]) -> Draw {
            Draw::GREEDY
        }

        fn is_greedy(&self) -> bool {
            true
        }

        fn is_stop(&self, _: u32) -> bool {
            false
        }
    }

    DraftInput { id, tokens, max_len: 3, tokens_left: 9, cache_salt: None, draws: &Greedy, cache: None }
}
