//! The reply shapes that OpenAI's routes share.

use serde::Serialize;
use utoipa::ToSchema;

use crate::{ApiError, ErrorKind};

/// A whole reply, or one chunk of a streamed one.
#[derive(Debug, Serialize, ToSchema)]
pub struct Envelope<'a, Choice> {
    /// The same in all chunks of a stream.
    pub id: &'a str,
    /// `chat.completion`, `chat.completion.chunk` or `text_completion`.
    pub object: &'a str,
    /// Unix time in seconds.
    pub created: i64,
    /// The served model's name.
    pub model: &'a str,
    /// Empty in a stream's usage chunk.
    pub choices: Vec<Choice>,
    /// In a stream, only where `stream_options` asks for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// Token counts. A prompt counts once, however many choices it has.
#[derive(Debug, Serialize, ToSchema)]
pub struct Usage {
    /// Tokens in the prompts.
    pub prompt_tokens: usize,
    /// Tokens generated, stop tokens included.
    pub completion_tokens: usize,
    /// The sum of the two.
    pub total_tokens: usize,
    /// More about the prompts.
    pub prompt_tokens_details: PromptTokensDetails,
    /// More about the output. Only if there was reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_tokens_details: Option<CompletionTokensDetails>,
}

/// More about a request's output.
#[derive(Debug, Serialize, ToSchema)]
pub struct CompletionTokensDetails {
    /// Tokens spent on reasoning.
    pub reasoning_tokens: usize,
}

/// More about a request's prompts.
#[derive(Debug, Serialize, ToSchema)]
pub struct PromptTokensDetails {
    /// Prompt tokens that came from the KV cache.
    pub cached_tokens: usize,
}

/// Why a choice ended.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// The model ended it, or a stop condition did.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
    /// The model ended it, and called tools.
    ToolCalls,
}

/// The stop condition that matched.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum StopReason {
    /// One of `stop`.
    String(String),
    /// One of `stop_token_ids`.
    Token(u32),
}

/// How a choice's drafts fared.
#[derive(Debug, Serialize, ToSchema)]
pub struct SpeculativeDecoding {
    /// The share of the drafted tokens that were right.
    pub acceptance_rate: f64,
    /// How many were right.
    pub total_accepted_draft_tokens: usize,
    /// How many were drafted.
    pub total_draft_tokens: usize,
    /// Steps that had a draft.
    pub num_spec_steps: usize,
    /// Entry `i` counts the drafts of which exactly `i` tokens were right.
    pub acceptance_histogram: Vec<usize>,
    /// The most tokens in a draft.
    pub num_spec_tokens: usize,
}

/// The models that a server has.
#[derive(Debug, Serialize, ToSchema)]
pub struct ModelList {
    /// `list`.
    pub object: &'static str,
    /// One model.
    pub data: Vec<Model>,
}

/// A served model, or a LoRA adapter.
#[derive(Debug, Serialize, ToSchema)]
pub struct Model {
    /// Its name.
    pub id: String,
    /// `model`.
    pub object: &'static str,
    /// Unix time in seconds.
    pub created: i64,
    /// `hilt`.
    pub owned_by: &'static str,
    /// The most tokens that a prompt and its output may have together.
    pub max_model_len: usize,
    /// `embed` or `rerank`. It is left out for a model that generates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<&'static str>,
    /// `unloaded` for a model that loads at its next request, or `failed`. It is left out for a model that is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<&'static str>,
    /// For a LoRA adapter, the name of its base model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// `text` and `image` for a model that sees. It is left out for one that reads only text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_modalities: Option<Vec<&'static str>>,
}

/// An error reply, or a failing stream's last event.
#[derive(Debug, Serialize, ToSchema)]
pub struct ErrorBody {
    /// What went wrong.
    pub error: ErrorDetail,
}

/// What went wrong.
#[derive(Debug, Serialize, ToSchema)]
pub struct ErrorDetail {
    /// The cause, for people.
    pub message: String,
    /// `invalid_request_error` or `server_error`.
    pub r#type: &'static str,
    /// The request field at fault.
    #[schema(required)]
    pub param: Option<String>,
    /// `context_length_exceeded`, `invalid_api_key`, `rate_limit_exceeded`, or null.
    #[schema(required)]
    pub code: Option<&'static str>,
}

impl From<ApiError> for ErrorBody {
    fn from(ApiError { kind, message, param }: ApiError) -> Self {
        let r#type = if kind.status() >= 500 { "server_error" } else { "invalid_request_error" };
        let code = match kind {
            ErrorKind::ContextLength => Some("context_length_exceeded"),
            ErrorKind::Unauthorized => Some("invalid_api_key"),
            ErrorKind::Overloaded => Some("rate_limit_exceeded"),
            _ => None,
        };
        Self { error: ErrorDetail { message, r#type, param, code } }
    }
}
