//! Speculative decoding: guessing a sequence's next tokens, so that one step can check several of them.
//!
//! A draft is kept only as far as it equals what the model samples, so no proposer can change any output. The
//! scheduler decides how long drafts may be, and a [`Proposer`] only guesses.

mod ngram;

pub use self::ngram::NGram;

/// A source of draft tokens.
pub(crate) trait Proposer: Send {
    /// Gives a draft for each sequence, which may be empty. All of a step's sequences come in one call, so that a
    /// proposer with a model of its own can run them as a batch.
    ///
    /// `row_cost` says how dear a wrong guess is. It is 1 while a step is bound by memory, so that extra rows cost almost
    /// nothing, and it grows with the batch size.
    fn propose(&mut self, sequences: &[DraftInput<'_>], row_cost: usize) -> Vec<Vec<u32>>;
}

/// One sequence to guess for.
pub(crate) struct DraftInput<'a> {
    /// The prompt, and the output so far.
    pub(crate) tokens: &'a [u32],
    /// The most tokens that its draft may have. It may be 0.
    pub(crate) max_len: usize,
}
