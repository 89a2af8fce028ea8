//! Which of a model's files are needed from a repository or folder.

/// With `--tokenizer`, the weights and the tokenizer come from different places.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NeededFiles {
    Weights,
    Tokenizer,
    Both,
    /// The config and the weights of an Eagle3 head.
    DraftHead,
}

impl NeededFiles {
    pub(super) fn has_weights(self) -> bool {
        self != Self::Tokenizer
    }

    /// Whether to look for GGUF files where there are no safetensors.
    pub(super) fn may_be_gguf(self) -> bool {
        matches!(self, Self::Weights | Self::Both)
    }

    pub(super) fn has_tokenizer(self) -> bool {
        matches!(self, Self::Tokenizer | Self::Both)
    }
}
