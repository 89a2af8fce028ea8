//! The choices of a reply, whole and streamed.

use serde::Serialize;
use utoipa::ToSchema;

use super::ChatRole;
use crate::openai::tools::{ChatToolCall, ToolCallDelta};
use crate::openai::{FinishReason, SpeculativeDecoding, StopReason};

/// A whole choice.
#[derive(Debug, Serialize, ToSchema)]
pub struct ChatChoice {
    /// Which choice this is.
    pub index: usize,
    /// The assistant's turn.
    pub message: AssistantMessage,
    /// Null unless asked for.
    pub logprobs: Option<ChatLogprobs>,
    /// Why it ended.
    pub finish_reason: Option<FinishReason>,
    /// Null unless one of the request's stop conditions ended it.
    pub stop_reason: Option<StopReason>,
    /// Only under `per_request_spec_decode_stats`, once a choice that had drafts has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculative_decoding: Option<SpeculativeDecoding>,
}

/// The assistant's turn. It can be sent back as history.
#[derive(Debug, Serialize, ToSchema)]
pub struct AssistantMessage {
    /// `assistant`.
    pub role: ChatRole,
    /// The text. Null if there is only reasoning or calls.
    pub content: Option<String>,
    /// The reasoning, if any.
    #[serde(flatten)]
    pub reasoning: Reasoning,
    /// Always null.
    pub refusal: Option<String>,
    /// The calls.
    pub tool_calls: Vec<ChatToolCall>,
}

/// Reasoning, under both of the names that clients look for.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Reasoning {
    /// The reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// A copy of `reasoning`, for clients that read this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
}

impl From<String> for Reasoning {
    fn from(text: String) -> Self {
        let text = Some(text).filter(|text| !text.is_empty());
        Self { reasoning: text.clone(), reasoning_content: text }
    }
}

/// The next piece of a streamed choice.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct ChatChunkChoice {
    /// Which choice this is.
    pub index: usize,
    /// What is new.
    pub delta: ChatDelta,
    /// The scores of the tokens since the last chunk, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<ChatLogprobs>,
    /// Null until the choice ends.
    pub finish_reason: Option<FinishReason>,
    /// Only if one of the request's stop conditions ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<StopReason>,
    /// Only under `per_request_spec_decode_stats`, once a choice that had drafts has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculative_decoding: Option<SpeculativeDecoding>,
}

/// What is new in the assistant's turn.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct ChatDelta {
    /// Only in a choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<ChatRole>,
    /// More text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    /// More reasoning.
    #[serde(flatten)]
    pub reasoning: Reasoning,
    /// New calls, or more of the last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCallDelta>,
}

/// The scores of generated tokens.
#[derive(Debug, Serialize, ToSchema)]
pub struct ChatLogprobs {
    /// One entry per token.
    pub content: Vec<ChatLogprob>,
    /// Always null.
    pub refusal: Option<Vec<ChatLogprob>>,
}

/// A generated token's score, and its rivals'.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ChatLogprob {
    /// The token's own.
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    /// The likeliest tokens, best first.
    pub top_logprobs: Vec<TokenLogprob>,
}

/// A token's score.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct TokenLogprob {
    /// Its text, or `bytes:` and its escaped bytes if that is not UTF-8.
    pub token: String,
    /// Its log-probability, no lower than -9999.
    pub logprob: f32,
    /// Its bytes.
    #[schema(value_type = Vec<u32>)]
    pub bytes: Vec<u8>,
}
