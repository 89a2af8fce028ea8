//! What every format needs for a reply that continues the last message.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Message, Role};

use super::MakeParser;

/// The part of the last message that a reply continues.
#[derive(Clone, Copy)]
pub(super) enum Continuation<'a> {
    Text(&'a Message),
    /// The assistant's message has only this reasoning, so its answer is still to come.
    Reasoning(&'a str),
}

impl<'a> Continuation<'a> {
    pub(super) fn of(conversation: &'a Conversation) -> Option<Self> {
        let last = conversation.messages.last().filter(|_| conversation.continue_final_message)?;
        Some(match &last.reasoning {
            Some(reasoning) if last.role == Role::Assistant && last.content.is_empty() => Self::Reasoning(reasoning),
            _ => Self::Text(last),
        })
    }
}

/// Rejects options that can only apply to a whole answer, when the reply continues a partial one.
pub(super) fn check_text_may_go_on(conversation: &Conversation) -> Result<(), ApiError> {
    let cause = "it cannot apply to a reply that continues the text of the last message; end with the user's turn";
    if conversation.tool_choice.is_forced() {
        return Err(ApiError::invalid("tool_choice", cause));
    }
    if conversation.response_format.is_some() {
        return Err(ApiError::invalid("response_format", cause));
    }
    Ok(())
}

/// Wraps a parser factory so that each new parser has already consumed `tokens`.
pub(super) fn after_reading(make_parser: MakeParser, tokens: Vec<u32>) -> MakeParser {
    Arc::new(move |skip_control_tokens| {
        let mut parser = make_parser(skip_control_tokens);
        for &token in &tokens {
            parser.push(token, &mut Vec::new());
        }
        parser
    })
}
