//! Token counts, which replies, metrics and the log all report.

use std::ops::AddAssign;

/// Token counts. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens in the prompts.
    pub prompt_tokens: usize,
    /// How many of the prompt tokens came from the prefix cache.
    pub cached_tokens: usize,
    /// Tokens generated, up to and including the one that ended each choice.
    pub completion_tokens: usize,
    /// How many of the generated tokens were reasoning.
    pub reasoning_tokens: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.completion_tokens += other.completion_tokens;
        self.reasoning_tokens += other.reasoning_tokens;
    }
}
