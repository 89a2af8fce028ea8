//! What a repository or a folder is wanted for.

/// With `--tokenizer`, the weights and the tokenizer come from different places.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NeededFiles {
    Weights,
    Tokenizer,
    Both,
}

impl NeededFiles {
    pub(super) fn has_weights(self) -> bool {
        self != Self::Tokenizer
    }

    pub(super) fn has_tokenizer(self) -> bool {
        self != Self::Weights
    }
}
