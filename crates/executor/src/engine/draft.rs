//! Guesses at a sequence's next tokens, which one step checks.

use hilt_kernels::{Input, Picked};

/// The placeholder for a draft token that the host has not read yet, or whose sampling failed. Sampling never produces
/// it, so it is never accepted.
pub(crate) const UNKNOWN_TOKEN: u32 = u32::MAX;

#[derive(Clone, Debug, Default)]
pub(crate) struct Draft {
    pub(crate) tokens: Vec<u32>,
    /// If set, the last of `tokens` is a placeholder for the result of this pick in the draft head's in-flight step.
    pub(crate) pending_pick: Option<usize>,
}

impl From<Vec<u32>> for Draft {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, pending_pick: None }
    }
}

impl Draft {
    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        if len < self.len() {
            self.tokens.truncate(len);
            self.pending_pick = None;
        }
    }

    /// Appends a placeholder for the draft token that this pick will produce. All earlier draft tokens must be known.
    pub(crate) fn push_pending(&mut self, pick: usize) {
        self.tokens.push(UNKNOWN_TOKEN);
        self.pending_pick = Some(pick);
    }

    /// Replaces the pending placeholder, if any, with its token from the step's results.
    pub(crate) fn resolve(&mut self, picks: &[Option<Picked>]) {
        if let Some(pick) = self.pending_pick.take() {
            self.tokens.pop();
            self.tokens.push(picks[pick].as_ref().map_or(UNKNOWN_TOKEN, |picked| picked.token));
        }
    }

    /// Its tokens, as a device takes them.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = Input> {
        let known = &self.tokens[..self.len() - usize::from(self.pending_pick.is_some())];
        known.iter().copied().map(Input::Token).chain(self.pending_pick.map(Input::Picked))
    }
}
