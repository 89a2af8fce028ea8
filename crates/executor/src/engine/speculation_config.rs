//! The settings of each kind of speculative decoding.

use std::path::PathBuf;

use hilt_kernels::Quantization;

/// Speculation by prompt lookup. A draft is kept only as far as it equals what is sampled, so no output changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NGram {
    /// The most tokens in a draft.
    pub max_draft_len: usize,
    /// A shorter match than this drafts a single token.
    pub max_matching_ngram_size: usize,
    /// Whether the oldest of equally long matches is followed, or else the latest.
    pub is_use_oldest: bool,
}

/// Speculation by a draft model. A draft is kept only as far as it equals what is sampled, so no output changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftModel {
    /// Its folder, or its GGUF file. It must have the model's tokenizer.
    pub path: PathBuf,
    /// The most tokens in a draft.
    pub max_draft_len: usize,
    /// What its weights are rounded to as they load.
    pub quantization: Quantization,
    /// Whether drafts end where another token would not repay its measured time. If not, they are as long as they can be.
    pub adapts_length: bool,
}

impl DraftModel {
    /// One whose weights are not rounded, and whose drafts adapt.
    pub fn new(path: impl Into<PathBuf>, max_draft_len: usize) -> Self {
        Self { path: path.into(), max_draft_len, quantization: Quantization::None, adapts_length: true }
    }
}
