//! OpenAI's API, with trtllm-serve's extensions.

pub mod chat;
pub mod completions;
mod format;
pub mod handoff;
pub(crate) mod options;
mod reply;
pub mod responses;
pub mod tools;

pub use format::{FormatSpec, FormatType};
pub use options::{GenerationOptions, Stop, StreamOptions};
pub use reply::{
    CompletionTokensDetails, Envelope, ErrorBody, ErrorDetail, FinishReason, Model, ModelList, PromptTokensDetails,
    SpeculativeDecoding, StopReason, Usage,
};

/// The most alternatives that a request may have listed for each token.
pub const MAX_TOP_LOGPROBS: usize = 20;
