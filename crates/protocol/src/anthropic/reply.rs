//! A message, and an error.

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::too_long::anthropic_wording;
use crate::{ApiError, ErrorKind};

/// The assistant's turn. Its content can be sent back as history.
#[derive(Debug, Serialize, ToSchema)]
pub struct Message {
    /// `msg_` and then anything.
    pub id: String,
    /// `message`.
    pub r#type: &'static str,
    /// `assistant`.
    pub role: &'static str,
    /// The served model's name.
    pub model: String,
    /// Never empty once it has ended.
    pub content: Vec<ContentBlock>,
    /// Null until it has ended.
    pub stop_reason: Option<MessageStopReason>,
    /// Null unless one of `stop_sequences` ended it.
    pub stop_sequence: Option<String>,
    /// Token counts.
    pub usage: MessageUsage,
}

/// A part of a message.
#[derive(Debug, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ContentBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        /// It proves nothing, and is not checked when it comes back.
        signature: &'static str,
    },
    ToolUse {
        id: String,
        name: String,
        #[schema(value_type = Object)]
        input: Value,
    },
}

/// Why a message ended.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum MessageStopReason {
    EndTurn,
    MaxTokens,
    StopSequence,
    ToolUse,
}

/// Token counts. The first three add up to what `count_tokens` gives.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct MessageUsage {
    /// Tokens of the prompt that were computed.
    pub input_tokens: usize,
    /// The prompt tokens that came from the KV cache.
    pub cache_read_input_tokens: usize,
    /// 0, since caching costs nothing.
    pub cache_creation_input_tokens: usize,
    /// Tokens generated.
    pub output_tokens: usize,
}

/// The size of a prompt.
#[derive(Debug, Serialize, ToSchema)]
pub struct TokenCount {
    /// With its system text and its tools.
    pub input_tokens: usize,
}

/// An error reply, or a failing stream's last event.
#[derive(Debug, Serialize, ToSchema)]
pub struct AnthropicErrorBody {
    r#type: &'static str,
    error: AnthropicErrorDetail,
}

#[derive(Debug, Serialize, ToSchema)]
struct AnthropicErrorDetail {
    r#type: &'static str,
    message: String,
}

impl From<ApiError> for AnthropicErrorBody {
    fn from(ApiError { kind, message, .. }: ApiError) -> Self {
        let r#type = match kind {
            ErrorKind::Unauthorized => "authentication_error",
            ErrorKind::Forbidden => "permission_error",
            ErrorKind::NotFound => "not_found_error",
            ErrorKind::TooLarge => "request_too_large",
            ErrorKind::Overloaded => "rate_limit_error",
            ErrorKind::Internal | ErrorKind::Unavailable => "api_error",
            _ => "invalid_request_error",
        };
        let message = if kind == ErrorKind::ContextLength { anthropic_wording(&message) } else { message };
        Self { r#type: "error", error: AnthropicErrorDetail { r#type, message } }
    }
}
