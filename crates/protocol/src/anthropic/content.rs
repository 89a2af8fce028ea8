//! The messages of a request, and their blocks.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::ApiError;
use crate::conversation::{Message, Role, ToolCall};
use crate::json::read_at;
use crate::turns::{Turns, left_out};
use crate::validate::require;

/// Claude Code's first system block. It differs from one request to the next, so it would spoil the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// One turn of the conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct InputMessage {
    /// Who speaks.
    pub role: Speaker,
    /// A string, or `text`, `thinking`, `tool_use` and `tool_result` blocks. Images and documents become a note that
    /// they were left out, and other blocks are skipped.
    #[schema(value_type = Object)]
    pub content: Value,
}

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Speaker {
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a block such as {\"type\": \"text\", \"text\": \"...\"}")]
enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    ToolUse {
        id: String,
        name: String,
        input: Option<Value>,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Value>,
        is_error: Option<bool>,
    },
    ToolReference {
        tool_name: String,
    },
    Image,
    #[serde(alias = "search_result")]
    Document,
    #[serde(other)]
    Other,
}

impl Block {
    fn text(&self) -> Option<String> {
        match self {
            Self::Text { text } => Some(text.clone()),
            Self::ToolReference { tool_name } => Some(format!("The tool `{tool_name}` can be called.")),
            Self::Image => Some(left_out("An image")),
            Self::Document => Some(left_out("A document")),
            _ => None,
        }
    }
}

fn blocks(content: &Value, path: &str) -> Result<Vec<Block>, ApiError> {
    match content {
        Value::String(text) => Ok(vec![Block::Text { text: text.clone() }]),
        Value::Array(_) => read_at(path, content),
        _ => Err(ApiError::invalid(path, "expected a string or a list of blocks")),
    }
}

pub(super) fn lower(system: Option<&Value>, messages: &[InputMessage]) -> Result<Vec<Message>, ApiError> {
    require("messages", !messages.is_empty(), "must not be empty")?;
    let mut turns = Turns::default();
    for text in system.map(|system| blocks(system, "system")).transpose()?.iter().flatten().filter_map(Block::text) {
        let text = if text.starts_with(BILLING_HEADER) { text.split_once('\n').unwrap_or_default().1 } else { &text };
        if !text.is_empty() {
            turns.say(Role::System, text);
        }
    }
    let leading = messages.iter().take_while(|message| message.role == Speaker::System).count();
    for (index, message) in messages.iter().enumerate() {
        // A later system entry stays in its place, for the prefix cache's sake, but as part of the user's turn: a
        // prompt that ends on a system turn derails tool calls.
        let role = match message.role {
            Speaker::System if index < leading => Role::System,
            Speaker::System | Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        lower_blocks(role, &message.content, &format!("messages[{index}].content"), &mut turns)?;
    }
    Ok(turns.messages)
}

fn lower_blocks(role: Role, content: &Value, path: &str, turns: &mut Turns) -> Result<(), ApiError> {
    let (mut texts, mut has_results) = (Vec::new(), false);
    for (index, block) in blocks(content, path)?.into_iter().enumerate() {
        let path = format!("{path}[{index}]");
        match block {
            Block::Thinking { thinking } if role == Role::Assistant => turns.think(&thinking),
            Block::ToolUse { id, name, input } => {
                require(&path, role == Role::Assistant, "only the assistant calls tools")?;
                turns.call(ToolCall { id, name, arguments: input.map_or("{}".into(), |input| input.to_string()) });
            }
            Block::ToolResult { tool_use_id, content, is_error } => {
                require(&path, role == Role::User, "only the user gives a tool's result")?;
                let inner = content.map(|content| blocks(&content, &format!("{path}.content"))).transpose()?;
                let text = inner.iter().flatten().filter_map(Block::text).collect::<Vec<_>>().join("\n");
                let text = if is_error == Some(true) { format!("Error: {text}") } else { text };
                turns.answer(tool_use_id, text, &format!("{path}.tool_use_id"))?;
                has_results = true;
            }
            block => texts.extend(block.text()),
        }
    }
    // After the results, which must follow their calls.
    if !texts.is_empty() || !has_results {
        turns.say(role, &texts.join("\n"));
    }
    Ok(())
}
