//! OpenAI's API, with trtllm-serve's extensions.

#[doc(hidden)]
pub mod batches;
#[doc(hidden)]
pub mod chat;
#[doc(hidden)]
pub mod completions;
pub(crate) mod conversation_options;
#[doc(hidden)]
pub mod conversations;
#[doc(hidden)]
pub mod files;
mod format;
#[doc(hidden)]
pub mod handoff;
#[doc(hidden)]
pub mod lora;
mod metadata;
mod options;
mod reply;
#[doc(hidden)]
pub mod responses;
mod spellings;
#[doc(hidden)]
pub mod structural_tag;
#[doc(hidden)]
pub mod tools;

#[doc(hidden)]
pub use format::{FormatSpec, FormatType, RequestedFormat};
pub use options::{GenerationOptions, Stop, StreamOptions};
#[doc(hidden)]
pub use reply::{
    CompletionTokensDetails, Envelope, FinishReason, Model, ModelList, PromptTokensDetails, SpeculativeDecoding,
    StopReason, Usage,
};
pub use reply::{ErrorBody, ErrorDetail};

/// The most alternatives that a request may have listed for each token.
const MAX_TOP_LOGPROBS: usize = 20;
