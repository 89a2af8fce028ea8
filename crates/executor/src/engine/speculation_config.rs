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
    /// How the draft model's weights are quantized as they load.
    pub quantization: Quantization,
    /// Whether a draft ends when another token would not repay its measured cost. Otherwise drafts are as long as
    /// possible.
    pub adapts_length: bool,
}

impl DraftModel {
    /// A draft model with no quantization on load, and with adaptive draft lengths.
    pub fn new(path: impl Into<PathBuf>, max_draft_len: usize) -> Self {
        Self { path: path.into(), max_draft_len, quantization: Quantization::None, adapts_length: true }
    }
}

/// Speculation by a head that reads the model's hidden states. A draft is kept only as far as it equals what is sampled, so no
/// output changes. The head's weights are rounded as the model's are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftHead {
    /// The folder of an Eagle3 head. If it is `None`, the head is the MTP head in the model's own checkpoint.
    pub eagle3_path: Option<PathBuf>,
    /// The model's layers, counted from 0, whose outputs an Eagle3 head reads. If it is empty, the head's config decides.
    pub eagle3_layers_to_capture: Vec<usize>,
    /// The most tokens in a draft.
    pub max_draft_len: usize,
    /// Whether a draft ends when another token would not repay its measured cost. Otherwise drafts are as long as
    /// possible.
    pub adapts_length: bool,
}

impl DraftHead {
    /// The model's own head for multi-token prediction, with drafts that adapt.
    pub fn mtp(max_draft_len: usize) -> Self {
        Self { eagle3_path: None, eagle3_layers_to_capture: Vec::new(), max_draft_len, adapts_length: true }
    }

    /// The Eagle3 head in the folder at `path`, with drafts that adapt.
    pub fn eagle3(path: impl Into<PathBuf>, max_draft_len: usize) -> Self {
        Self { eagle3_path: Some(path.into()), ..Self::mtp(max_draft_len) }
    }

    /// What trtllm-serve calls its method: `MTP` or `Eagle3`.
    pub fn method(&self) -> &'static str {
        if self.eagle3_path.is_some() { "Eagle3" } else { "MTP" }
    }
}
