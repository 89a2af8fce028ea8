//! `/v1/chat/completions`.

mod message;
mod reply;

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use self::message::{ChatMessage, ChatRole, Content, ContentPart};
pub use self::reply::{
    AssistantMessage, ChatChoice, ChatChunkChoice, ChatDelta, ChatLogprob, ChatLogprobs, Reasoning, TokenLogprob,
};
use super::tools::{ChatTool, ChatToolChoice, lower_choice, lower_tools};
use super::{FormatSpec, GenerationOptions, MAX_TOP_LOGPROBS};
use crate::ApiError;
use crate::conversation::{Conversation, Message, ReasoningEffort, Role};
use crate::json::{Body, FromBody};
use crate::validate::{require, within};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("functions", "use `tools` instead"),
    ("chat_template", "a request cannot bring its own template"),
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
    /// The functions that the assistant can call.
    pub tools: Option<Vec<ChatTool>>,
    /// Default `auto`.
    pub tool_choice: Option<ChatToolChoice>,
    /// Whether a reply may hold several calls. Default true.
    pub parallel_tool_calls: Option<bool>,
    /// What the text after any reasoning must match.
    pub response_format: Option<FormatSpec>,
    /// Whether the prompt ends by opening the assistant's turn. Default true.
    pub add_generation_prompt: Option<bool>,
    /// Whether the reply goes on from the end of the last message, in place of opening a new turn. Default false.
    pub continue_final_message: Option<bool>,
    /// Whether to add the tokenizer's BOS if the template did not. Default false.
    pub add_special_tokens: Option<bool>,
    /// Passed to templates that cite documents.
    pub documents: Option<Vec<Value>>,
    /// For gpt-oss, whose default is `low`, and for templates that read it.
    pub reasoning_effort: Option<ReasoningEffort>,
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
    /// After this many tokens of reasoning, the model is made to answer.
    pub thinking_token_budget: Option<usize>,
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
        Ok(Self { prompt, fields, options })
    }
}

impl TryFrom<ChatPrompt> for Conversation {
    type Error = ApiError;

    fn try_from(prompt: ChatPrompt) -> Result<Self, ApiError> {
        let messages = prompt.messages.into_iter().enumerate().map(|(index, message)| message.lower(index));
        let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
        name_results(&mut messages)?;
        let tools = lower_tools(prompt.tools.unwrap_or_default())?;
        Ok(Self {
            messages,
            tool_choice: lower_choice(prompt.tool_choice, &tools)?,
            tools,
            parallel_tool_calls: prompt.parallel_tool_calls.unwrap_or(true),
            response_format: FormatSpec::lower(prompt.response_format)?,
            reasoning_effort: prompt.reasoning_effort,
            add_generation_prompt: prompt.add_generation_prompt.unwrap_or(true),
            documents: prompt.documents,
            continue_final_message: prompt.continue_final_message.unwrap_or(false),
            template_kwargs: prompt.chat_template_kwargs.unwrap_or_default(),
            ..Self::new(Vec::new())
        })
    }
}

/// Gives each tool result the name of the function that it answers for.
fn name_results(messages: &mut [Message]) -> Result<(), ApiError> {
    let mut functions = HashMap::new();
    for (index, message) in messages.iter_mut().enumerate() {
        functions.extend(message.tool_calls.iter().map(|call| (call.id.clone(), call.name_for_results())));
        if let (Role::Tool, Some(id)) = (message.role, &message.tool_call_id) {
            message.name = functions.get(id).cloned().or(message.name.take());
            let param = format!("messages[{index}].tool_call_id");
            require(&param, message.name.is_some(), format_args!("no earlier tool call has the id `{id}`"))?;
        }
    }
    Ok(())
}
