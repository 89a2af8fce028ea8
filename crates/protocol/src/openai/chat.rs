//! `/v1/chat/completions`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::options::{require, within};
use super::{FinishReason, GenerationOptions, MAX_TOP_LOGPROBS, StopReason};
use crate::ApiError;
use crate::conversation::{Conversation, Message, Role};
use crate::json::{Body, FromBody};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("tools", "tool calling is not supported"),
    ("functions", "tool calling is not supported"),
    ("chat_template", "a request cannot bring its own template"),
    ("continue_final_message", "continuing a message is not supported"),
    ("prompt_token_ids_b64", "use `prompt_token_ids` instead"),
    ("audio", "only text can be generated"),
    ("web_search_options", "there are no hosted tools"),
];

/// A request for the assistant's next turn.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatRequest {
    /// The fields that decide the prompt.
    #[serde(flatten)]
    pub prompt: ChatPrompt,
    /// The other fields of this route alone.
    #[serde(flatten)]
    pub fields: ChatFields,
    /// The fields shared with completions.
    #[serde(flatten)]
    pub options: GenerationOptions,
}

/// The request fields that decide a chat prompt.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatPrompt {
    /// The conversation so far.
    pub messages: Vec<ChatMessage>,
    /// Whether the prompt ends by opening the assistant's turn. Default true.
    pub add_generation_prompt: Option<bool>,
    /// Whether to add the tokenizer's BOS if the template did not. Default false.
    pub add_special_tokens: Option<bool>,
    /// Passed to templates that cite documents.
    pub documents: Option<Vec<Value>>,
    /// Passed to templates that read it.
    pub reasoning_effort: Option<String>,
    /// More variables for the chat template.
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

/// The request fields that only chat has, besides its prompt.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatFields {
    /// The newer name of `max_tokens`, which it overrides.
    pub max_completion_tokens: Option<usize>,
    /// Whether to score each token.
    pub logprobs: Option<bool>,
    /// With `logprobs`, how many of the likeliest tokens to list, up to 20.
    pub top_logprobs: Option<usize>,
    /// Whether the reply starts with the last message, if that is the assistant's.
    pub echo: Option<bool>,
    /// Used as the prompt in place of `messages`.
    pub prompt_token_ids: Option<Vec<u32>>,
    /// Only `["text"]`.
    pub modalities: Option<Vec<String>>,
    /// Only `auto` or `none`.
    pub tool_choice: Option<Value>,
}

/// One turn of the conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatMessage {
    /// Who speaks.
    pub role: ChatRole,
    /// Only the assistant's may be null.
    pub content: Option<Content>,
    /// The speaker's name.
    pub name: Option<String>,
    /// Must be empty.
    pub tool_calls: Option<Vec<Value>>,
}

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ChatRole {
    System,
    Developer,
    User,
    Assistant,
}

/// A message's text, whole or in parts.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of parts such as {\"type\": \"text\", \"text\": \"...\"}")]
pub enum Content {
    /// Whole.
    Text(String),
    /// In parts, which are joined with line breaks.
    Parts(Vec<ContentPart>),
}

/// A part of a message.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ContentPart {
    /// `text`, or `refusal`. Images, audio and files are refused.
    pub r#type: String,
    /// The text.
    #[serde(alias = "refusal")]
    pub text: Option<String>,
}

impl FromBody for ChatPrompt {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.refuse(UNSUPPORTED)?;
        body.read()
    }
}

impl FromBody for ChatRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let (prompt, fields) = (ChatPrompt::from_body(body)?, body.read::<ChatFields>()?);
        let mut options = GenerationOptions::from_body(body)?;
        options.max_tokens = fields.max_completion_tokens.or(options.max_tokens);
        options.validate_lengths()?;
        within("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        require(
            "top_logprobs",
            fields.top_logprobs.unwrap_or(0) == 0 || fields.logprobs == Some(true),
            "needs `logprobs: true`",
        )?;
        require(
            "modalities",
            fields.modalities.iter().flatten().all(|kind| kind == "text"),
            "only text can be generated",
        )?;
        let calls_no_tool = fields.tool_choice.as_ref().is_none_or(|choice| choice == "auto" || choice == "none");
        require("tool_choice", calls_no_tool, "tool calling is not supported")?;
        Ok(Self { prompt, fields, options })
    }
}

impl TryFrom<ChatPrompt> for Conversation {
    type Error = ApiError;

    fn try_from(prompt: ChatPrompt) -> Result<Self, ApiError> {
        require("messages", !prompt.messages.is_empty(), "must not be empty")?;
        let messages = prompt.messages.into_iter().enumerate().map(|(index, message)| message.lower(index));
        let options = [
            ("documents", prompt.documents.map(Value::from)),
            ("reasoning_effort", prompt.reasoning_effort.map(Value::from)),
        ];
        Ok(Self {
            messages: messages.collect::<Result<_, _>>()?,
            add_generation_prompt: prompt.add_generation_prompt.unwrap_or(true),
            template_options: options.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
            template_kwargs: prompt.chat_template_kwargs.unwrap_or_default(),
        })
    }
}

impl ChatMessage {
    fn lower(self, index: usize) -> Result<Message, ApiError> {
        let path = |field: &str| format!("messages[{index}].{field}");
        require(
            &path("tool_calls"),
            self.tool_calls.is_none_or(|calls| calls.is_empty()),
            "tool calling is not supported",
        )?;
        let role = match self.role {
            ChatRole::System => Role::System,
            ChatRole::Developer => Role::Developer,
            ChatRole::User => Role::User,
            ChatRole::Assistant => Role::Assistant,
        };
        let content = match self.content {
            Some(content) => content.into_text(&path("content"))?,
            None if role == Role::Assistant => String::new(),
            None => return Err(ApiError::invalid(&path("content"), "this field is required")),
        };
        Ok(Message { name: self.name, ..Message::new(role, content) })
    }
}

impl Content {
    fn into_text(self, path: &str) -> Result<String, ApiError> {
        let parts = match self {
            Self::Text(text) => return Ok(text),
            Self::Parts(parts) => parts,
        };
        let texts = parts.into_iter().enumerate().map(|(index, part)| match part.r#type.as_str() {
            "text" | "refusal" => {
                part.text.ok_or_else(|| ApiError::invalid(&format!("{path}[{index}].text"), "this field is required"))
            }
            other => Err(ApiError::invalid(
                &format!("{path}[{index}].type"),
                format!("`{other}` parts are not supported, only text"),
            )),
        });
        Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
    }
}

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
}

/// The assistant's turn. It can be sent back as history.
#[derive(Debug, Serialize, ToSchema)]
pub struct AssistantMessage {
    /// `assistant`.
    pub role: ChatRole,
    /// The text.
    pub content: Option<String>,
    /// Always null.
    pub refusal: Option<String>,
    /// Always empty.
    pub tool_calls: Vec<Value>,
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
#[derive(Debug, Serialize, ToSchema)]
pub struct ChatLogprob {
    /// The token's own.
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    /// The likeliest tokens, best first.
    pub top_logprobs: Vec<TokenLogprob>,
}

/// A token's score.
#[derive(Debug, Serialize, ToSchema)]
pub struct TokenLogprob {
    /// Its text, or `bytes:` and its escaped bytes if that is not UTF-8.
    pub token: String,
    /// Its log-probability, no lower than -9999.
    pub logprob: f32,
    /// Its bytes.
    #[schema(value_type = Vec<u32>)]
    pub bytes: Vec<u8>,
}
