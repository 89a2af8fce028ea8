//! `/tokenize` and `/detokenize`, in the shapes that vLLM made common.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ApiError;
use crate::json::{Body, FromBody};
use crate::openai::chat::ChatPrompt;

/// Either a raw prompt, or a chat exactly as `/v1/chat/completions` would render it.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum TokenizeRequest {
    /// A raw prompt.
    Text(TokenizeText),
    /// A conversation.
    Chat(Box<ChatPrompt>),
}

/// A raw prompt to tokenize.
#[derive(Debug, Deserialize, ToSchema)]
pub struct TokenizeText {
    /// The text. Control tokens in it are read as such.
    pub prompt: String,
    /// Whether to add the tokenizer's BOS. Default true.
    pub add_special_tokens: Option<bool>,
}

impl FromBody for TokenizeRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        match (body.has("prompt"), body.has("messages")) {
            (true, false) => body.read().map(Self::Text),
            (false, true) => ChatPrompt::from_body(body).map(Box::new).map(Self::Chat),
            _ => Err(ApiError::invalid("prompt", "give exactly one of `prompt` and `messages`")),
        }
    }
}

/// A prompt's tokens.
#[derive(Debug, Serialize, ToSchema)]
pub struct TokenizeResponse {
    /// How many there are.
    pub count: usize,
    /// The most tokens that a prompt and its output may have together.
    pub max_model_len: usize,
    /// Their ids.
    pub tokens: Vec<u32>,
}

/// Tokens to turn into text.
#[derive(Debug, Deserialize, ToSchema)]
pub struct DetokenizeRequest {
    /// Their ids.
    pub tokens: Vec<u32>,
}

impl FromBody for DetokenizeRequest {
    const BYTES_PER_VALUE: usize = 16;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.read()
    }
}

/// The text of some tokens.
#[derive(Debug, Serialize, ToSchema)]
pub struct DetokenizeResponse {
    /// The text, with control tokens spelled out.
    pub prompt: String,
}

/// What a client needs to know in order to build prompts itself. The keys are those of `tokenizer_config.json`.
#[derive(Debug, Serialize, ToSchema)]
pub struct TokenizerInfo {
    /// `PreTrainedTokenizerFast`, which is the class of `transformers` that tokenizes as the server does.
    pub tokenizer_class: &'static str,
    /// The most tokens that a prompt and its output may have together.
    pub model_max_length: usize,
    /// The model's Jinja template, unless it has none or is served without it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// The text of `eos_token`, `bos_token`, `pad_token` and their kind.
    #[serde(flatten)]
    #[schema(value_type = std::collections::HashMap<String, String>)]
    pub named_tokens: serde_json::Map<String, serde_json::Value>,
}
