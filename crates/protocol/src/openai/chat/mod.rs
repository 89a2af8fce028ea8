//! `/v1/chat/completions`.

mod message;
mod reply;

use std::collections::HashMap;

use serde::Deserialize;
use utoipa::ToSchema;

pub use self::message::{ChatMessage, ChatRole, Content, ContentPart};
pub use self::reply::{
    AssistantMessage, ChatChoice, ChatChunkChoice, ChatDelta, ChatLogprob, ChatLogprobs, Reasoning, TokenLogprob,
};
use super::tools::{ChatTool, ChatToolChoice, apply_tool_choice, to_tool_list};
use super::{GenerationOptions, MAX_TOP_LOGPROBS};
use crate::conversation::{Conversation, Message, Role};
use crate::fields::{Api, refuse_unread};
use crate::json::{Body, FromBody};
use crate::validate::{require, within};
use crate::{ApiError, ConversationOptions};

/// A request for the assistant's next turn.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatRequest {
    /// The fields that decide the prompt.
    #[serde(flatten)]
    pub prompt: ChatPrompt,
    /// The other fields of this route alone.
    #[serde(flatten)]
    pub fields: ChatFields,
    /// The fields shared with every route.
    #[serde(flatten)]
    pub options: GenerationOptions,
}

/// The request fields that decide a chat prompt.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatPrompt {
    /// The messages and tools.
    #[serde(flatten)]
    pub turns: ChatTurns,
    /// The fields shared with Responses and Messages.
    #[serde(flatten)]
    pub options: ConversationOptions,
    /// Whether to add the tokenizer's BOS if the template did not. Default false.
    pub add_special_tokens: Option<bool>,
}

/// A chat's messages and tools.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatTurns {
    /// The conversation so far.
    pub messages: Vec<ChatMessage>,
    /// The functions that the assistant can call.
    pub tools: Option<Vec<ChatTool>>,
    /// Default `auto`.
    pub tool_choice: Option<ChatToolChoice>,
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
}

impl FromBody for ChatPrompt {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let turns = body.read()?;
        refuse_unread(body, Api::Chat)?;
        let options = ConversationOptions::from_body(body)?;
        Ok(Self { turns, options, add_special_tokens: body.field("add_special_tokens")? })
    }
}

impl FromBody for ChatRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let prompt = ChatPrompt::from_body(body)?;
        let fields: ChatFields = body.read()?;
        let options = GenerationOptions::for_conversation(body, prompt.options.format.as_ref())?;
        within("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        require(
            "top_logprobs",
            fields.top_logprobs.unwrap_or(0) == 0 || fields.logprobs == Some(true),
            "needs `logprobs: true`",
        )?;
        Ok(Self { prompt, fields, options })
    }
}

impl TryFrom<ChatPrompt> for Conversation {
    type Error = ApiError;

    fn try_from(ChatPrompt { turns, options, .. }: ChatPrompt) -> Result<Self, ApiError> {
        let ends_in_prefix = turns.messages.last().is_some_and(|last| last.prefix == Some(true));
        let messages = turns.messages.into_iter().enumerate().map(|(index, message)| message.into_message(index));
        let mut conversation = Self::new(messages.collect::<Result<_, _>>()?);
        name_results(&mut conversation.messages)?;
        conversation.tools = to_tool_list(turns.tools.unwrap_or_default())?;
        apply_tool_choice(turns.tool_choice, &mut conversation)?;
        options.apply_to(&mut conversation)?;
        conversation.continue_final_message |= ends_in_prefix;
        Ok(conversation)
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
