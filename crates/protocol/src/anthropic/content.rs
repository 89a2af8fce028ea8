//! The messages of a request, and their blocks.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::OutputConfig;
use crate::ApiError;
use crate::content::{MixedContent, omission_note};
use crate::conversation::{Image, Message, Role, ToolCall};
use crate::json::read_at;
use crate::turns::Turns;
use crate::validate::require;

/// Claude Code's first system block. It differs from one request to the next, so it would spoil the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// One turn of the conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct InputMessage {
    /// Who speaks.
    pub role: Speaker,
    /// A string, or `text`, `image`, `thinking`, `tool_use` and `tool_result` blocks. Documents and search results in plain text
    /// are read. Other documents, and images for a model that does not see, become a note that they were left out. Other blocks
    /// are skipped.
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
    Image {
        source: Option<Value>,
    },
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
    /// What the model is shown of the block at `path`.
    fn into_content(self, path: &str) -> Option<MixedContent> {
        match self {
            Self::Text { text } => Some(text.into()),
            Self::ToolReference { tool_name } => Some(format!("The tool `{tool_name}` can be called.").into()),
            Self::Image { source } => Some(Image::from_messages(&source.unwrap_or_default(), path).into()),
            Self::Document { source, title, context } => {
                let body = source.and_then(|source| match source["type"].as_str() {
                    Some("text") => source["data"].as_str().map(|text| text.to_owned().into()),
                    Some("content") => Some(inner_content(&source["content"], &format!("{path}.source.content"))),
                    _ => None,
                });
                Some(with_headings([title, context], body.or_else(|| Some(omission_note("A document").into()))))
            }
            Self::SearchResult { source, title, content } => {
                let body = content.map(|content| inner_content(&content, &format!("{path}.content")));
                Some(with_headings([title, source], body))
            }
            Self::Compaction { content, .. } => content.map(Into::into),
            _ => None,
        }
    }
}

/// Reads a string, or the text and image blocks inside a document or a search result.
fn inner_content(content: &Value, path: &str) -> MixedContent {
    let Some(blocks) = content.as_array() else { return content.as_str().unwrap_or_default().to_owned().into() };
    MixedContent::from_lines(blocks.iter().enumerate().map(|(index, block)| match block["text"].as_str() {
        Some(text) => text.to_owned().into(),
        None if block["type"] == "image" => Image::from_messages(&block["source"], &format!("{path}[{index}]")).into(),
        None => omission_note("An image").into(),
    }))
}

fn with_headings(headings: [Option<String>; 2], body: Option<MixedContent>) -> MixedContent {
    MixedContent::from_lines(headings.into_iter().flatten().map(Into::into).chain(body))
}

/// What the model is shown of each block of a string or a list, if there is one.
fn shown_blocks(content: Option<&Value>, path: &str) -> Result<Vec<MixedContent>, ApiError> {
    let blocks = content.map(|content| blocks(content, path)).transpose()?.into_iter().flatten();
    Ok(blocks.enumerate().filter_map(|(index, block)| block.into_content(&format!("{path}[{index}]"))).collect())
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
    for mut block in shown_blocks(system, "system")? {
        if block.images.is_empty() && block.text.starts_with(BILLING_HEADER) {
            block.text = block.text.split_once('\n').unwrap_or_default().1.into();
        }
        if !block.text.is_empty() {
            turns.add_content(Role::System, block);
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
        // A later system entry stays in place to preserve the prefix cache, but becomes part of the user's turn: a
        // prompt that ends with a system turn derails tool calls.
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
    let mut parts = Vec::new();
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
                let result = MixedContent::from_lines(shown_blocks(content.as_ref(), &format!("{path}.content"))?);
                let is_error = is_error.map(|given| read_at(&format!("{path}.is_error"), &given)).transpose()?;
                let has_failed = is_error == Some(true) || status.as_deref() == Some("failed");
                let result = if has_failed { result.after("Error: ") } else { result };
                turns.add_result(tool_use_id, result, &format!("{path}.tool_use_id"))?;
                has_results = true;
            }
            Block::Compaction { tool_changes: Some(changes), .. } if !changes.is_empty() => {
                return Err(ApiError::invalid(
                    &format!("{path}.tool_changes"),
                    "send the current tools in `tools` instead",
                ));
            }
            block => parts.extend(block.into_content(&path)),
        }
    }
    // Add the other content after the tool results, which must directly follow their calls.
    if !parts.is_empty() || !has_results {
        turns.add_content(role, MixedContent::from_lines(parts));
    }
    Ok(())
}
