//! The messages of a request, and their blocks.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::OutputConfig;
use crate::ApiError;
use crate::conversation::{Message, Role, ToolCall};
use crate::json::read_at;
use crate::turns::{Turns, omission_note};
use crate::validate::require;

/// Claude Code's first system block. It differs from one request to the next, so it would spoil the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// One turn of the conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct InputMessage {
    /// Who speaks.
    pub role: Speaker,
    /// A string, or `text`, `thinking`, `tool_use` and `tool_result` blocks. Documents and search results in plain text
    /// are read. Images and other documents become a note that they were left out, and other blocks are skipped.
    #[schema(value_type = Option<Object>)]
    pub content: Option<Value>,
    /// Until when a system message is shown to the model. Default `never`.
    pub clear_at: Option<ClearAt>,
    /// A system message's `effort` holds from there on, in place of the request's.
    pub output_config: Option<OutputConfig>,
}

/// When a system message stops being shown to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ClearAt {
    NextUserMessage,
    Never,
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
        is_error: Option<Value>,
        status: Option<String>,
    },
    ToolReference {
        tool_name: String,
    },
    Image,
    Document {
        source: Option<Value>,
        title: Option<String>,
        context: Option<String>,
    },
    SearchResult {
        source: Option<String>,
        title: Option<String>,
        content: Option<Value>,
    },
    /// A summary that stands for earlier messages.
    Compaction {
        content: Option<String>,
        tool_changes: Option<Vec<Value>>,
    },
    #[serde(other)]
    Other,
}

impl Block {
    fn text(&self) -> Option<String> {
        match self {
            Self::Text { text } => Some(text.clone()),
            Self::ToolReference { tool_name } => Some(format!("The tool `{tool_name}` can be called.")),
            Self::Image => Some(omission_note("An image")),
            Self::Document { source, title, context } => {
                let text = source.as_ref().and_then(|source| match source["type"].as_str() {
                    Some("text") => source["data"].as_str().map(Into::into),
                    Some("content") => Some(plain_text(&source["content"])),
                    _ => None,
                });
                Some(lines([title, context, &Some(text.unwrap_or_else(|| omission_note("A document")))]))
            }
            Self::SearchResult { source, title, content } => {
                Some(lines([title, source, &content.as_ref().map(plain_text)]))
            }
            Self::Compaction { content, .. } => content.clone(),
            _ => None,
        }
    }
}

/// The text of a string, or of the blocks inside a document or a search result.
fn plain_text(content: &Value) -> String {
    let Some(blocks) = content.as_array() else { return content.as_str().unwrap_or_default().into() };
    let texts = blocks.iter().map(|block| block["text"].as_str().map_or_else(|| omission_note("An image"), Into::into));
    texts.collect::<Vec<_>>().join("\n")
}

fn lines(texts: [&Option<String>; 3]) -> String {
    texts.into_iter().filter_map(Option::as_deref).collect::<Vec<_>>().join("\n")
}

fn blocks(content: &Value, path: &str) -> Result<Vec<Block>, ApiError> {
    match content {
        Value::String(text) => Ok(vec![Block::Text { text: text.clone() }]),
        Value::Array(_) => read_at(path, content),
        _ => Err(ApiError::invalid(path, "expected a string or a list of blocks")),
    }
}

pub(super) fn to_messages(system: Option<&Value>, messages: &[InputMessage]) -> Result<Vec<Message>, ApiError> {
    require("messages", !messages.is_empty(), "must not be empty")?;
    let mut turns = Turns::default();
    for text in system.map(|system| blocks(system, "system")).transpose()?.iter().flatten().filter_map(Block::text) {
        let text = if text.starts_with(BILLING_HEADER) { text.split_once('\n').unwrap_or_default().1 } else { &text };
        if !text.is_empty() {
            turns.add_text(Role::System, text);
        }
    }
    let leading = messages.iter().take_while(|message| message.role == Speaker::System).count();
    let last_user = messages.iter().rposition(|message| message.role == Speaker::User);
    for (index, message) in messages.iter().enumerate() {
        let path = format!("messages[{index}].content");
        let is_cleared = message.clear_at == Some(ClearAt::NextUserMessage) && last_user > Some(index);
        let content = match &message.content {
            Some(_) if is_cleared && message.role == Speaker::System => continue,
            Some(content) => content,
            None if message.output_config.is_some() => continue,
            None => return Err(ApiError::missing(&path)),
        };
        // A later system entry stays in its place, for the prefix cache's sake, but as part of the user's turn: a
        // prompt that ends on a system turn derails tool calls.
        let role = match message.role {
            Speaker::System if index < leading => Role::System,
            Speaker::System | Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        add_blocks(role, content, &path, &mut turns)?;
    }
    Ok(turns.messages)
}

fn add_blocks(role: Role, content: &Value, path: &str, turns: &mut Turns) -> Result<(), ApiError> {
    let mut texts = Vec::new();
    let mut has_results = false;
    for (index, block) in blocks(content, path)?.into_iter().enumerate() {
        let path = format!("{path}[{index}]");
        match block {
            Block::Thinking { thinking } if role == Role::Assistant => turns.add_reasoning(&thinking),
            Block::ToolUse { id, name, input } => {
                require(&path, role == Role::Assistant, "only the assistant calls tools")?;
                turns.add_call(ToolCall { id, name, arguments: input.map_or("{}".into(), |input| input.to_string()) });
            }
            Block::ToolResult { tool_use_id, content, is_error, status } => {
                require(&path, role == Role::User, "only the user gives a tool's result")?;
                let inner = content.map(|content| blocks(&content, &format!("{path}.content"))).transpose()?;
                let text = inner.iter().flatten().filter_map(Block::text).collect::<Vec<_>>().join("\n");
                let is_error = is_error.map(|given| read_at(&format!("{path}.is_error"), &given)).transpose()?;
                let has_failed = is_error == Some(true) || status.as_deref() == Some("failed");
                let text = if has_failed { format!("Error: {text}") } else { text };
                turns.add_result(tool_use_id, text, &format!("{path}.tool_use_id"))?;
                has_results = true;
            }
            Block::Compaction { tool_changes: Some(changes), .. } if !changes.is_empty() => {
                return Err(ApiError::invalid(
                    &format!("{path}.tool_changes"),
                    "send the current tools in `tools` instead",
                ));
            }
            block => texts.extend(block.text()),
        }
    }
    // After the results, which must follow their calls.
    if !texts.is_empty() || !has_results {
        turns.add_text(role, &texts.join("\n"));
    }
    Ok(())
}
