//! Input items.

use serde::Deserialize;
use serde_json::{Value, json};

use super::TextOptions;
use super::tools::{Toolbox, full_name};
use crate::ApiError;
use crate::content::{MixedContent, omission_note};
use crate::conversation::{Image, ReasoningEffort, Role, Tool, ToolCall};
use crate::json::read_at;
use crate::turns::Turns;
use crate::validate::require;

/// The type of the item that ends the stored input of a turn with `continue_final_message`. It is never listed.
pub const CONTINUATION: &str = "hilt_continuation";

#[derive(Deserialize)]
#[serde(expecting = "an item such as {\"role\": \"user\", \"content\": \"...\"}")]
struct Kind {
    r#type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Speaker {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize)]
struct Spoken {
    role: Speaker,
}

#[derive(Deserialize)]
struct Call {
    call_id: String,
    name: String,
    namespace: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
}

#[derive(Deserialize)]
struct Output {
    call_id: String,
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

/// Settings that hold from this item on, in place of the request's.
#[derive(Deserialize)]
struct ConfigurationUpdate {
    reasoning: Option<EffortUpdate>,
    text: Option<TextOptions>,
}

#[derive(Deserialize)]
struct EffortUpdate {
    effort: Option<ReasoningEffort>,
}

/// Builds a conversation from input items, one at a time.
pub(super) struct ConversationBuilder {
    pub(super) turns: Turns,
    pub(super) toolbox: Toolbox,
    /// The reasoning effort from the latest `configuration_update` that sets it.
    pub(super) effort: Option<ReasoningEffort>,
    /// The text options from the latest `configuration_update` that sets them.
    pub(super) text: Option<TextOptions>,
}

impl ConversationBuilder {
    pub(super) fn new(toolbox: Toolbox) -> Self {
        Self { turns: Turns::default(), toolbox, effort: None, text: None }
    }

    /// Adds the item at `path`. Items of hosted tools and of unknown types are skipped.
    pub(super) fn add(&mut self, item: &Value, path: &str) -> Result<(), ApiError> {
        let Self { turns, toolbox, .. } = self;
        let content = |key: &str| read_content(&item[key], &format!("{path}.{key}"));
        let text = |key: &str| content(key).map(|content| content.text);
        match read_at::<Kind>(path, item)?.r#type.as_deref().unwrap_or("message") {
            "message" => {
                let role = match read_at::<Spoken>(path, item)?.role {
                    Speaker::System => Role::System,
                    Speaker::Developer => Role::Developer,
                    Speaker::User => Role::User,
                    Speaker::Assistant => Role::Assistant,
                };
                if item["content"].is_null() && role != Role::Assistant {
                    return Err(ApiError::missing(&format!("{path}.content")));
                }
                turns.add_content(role, content("content")?);
            }
            CONTINUATION => turns.continue_last(),
            "agent_message" => turns.add_content(Role::User, content("content")?),
            "reasoning" => {
                let whole = text("content")?;
                turns.add_reasoning(&if whole.is_empty() { text("summary")? } else { whole });
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let Call { call_id, name, namespace, arguments, input } = read_at(path, item)?;
                let arguments = match kind {
                    "function_call" => arguments.unwrap_or_else(|| "{}".into()),
                    _ => json!({Tool::INPUT: input.unwrap_or_default()}).to_string(),
                };
                turns.add_call(ToolCall { id: call_id, name: full_name(namespace.as_deref(), &name), arguments });
            }
            "function_call_output" | "custom_tool_call_output" => {
                turns.add_result(
                    read_at::<Output>(path, item)?.call_id,
                    content("output")?,
                    &format!("{path}.call_id"),
                )?;
            }
            "additional_tools" | "tool_search_output" => toolbox.extend(&item["tools"], &format!("{path}.tools"))?,
            "configuration_update" => {
                require(
                    &format!("{path}.tools"),
                    item["tools"].is_null(),
                    "send the current tools in `tools` instead",
                )?;
                let is_ordinary = item["reasoning"]["experimental"]["persistent"].is_null();
                require(
                    &format!("{path}.reasoning.experimental"),
                    is_ordinary,
                    "persistent reasoning is not supported",
                )?;
                let update: ConfigurationUpdate = read_at(path, item)?;
                self.effort = update.reasoning.and_then(|reasoning| reasoning.effort).or(self.effort);
                self.text = update.text.filter(|text| text.format.is_some()).or(self.text.take());
            }
            _ => {
                if let Some(id) = item["call_id"].as_str() {
                    turns.skip_call(id);
                }
            }
        }
        Ok(())
    }
}

/// Rejects an item that no response could read, so that it cannot break the conversation that it is added to.
///
/// A tool output's call is not looked up, since it may already be stored.
pub fn check_item(item: &Value, path: &str) -> Result<(), ApiError> {
    let mut builder = ConversationBuilder::new(Toolbox::new(&[])?);
    if let Some(call_id) =
        item["call_id"].as_str().filter(|_| item["type"].as_str().is_some_and(|kind| kind.ends_with("_output")))
    {
        builder.turns.add_call(ToolCall { id: call_id.into(), name: String::new(), arguments: String::new() });
    }
    require(path, item.is_object() && item["type"] != CONTINUATION, "expected an item such as a message")?;
    builder.add(item, path)
}

/// Reads a string, or a list of parts.
fn read_content(content: &Value, path: &str) -> Result<MixedContent, ApiError> {
    let parts: Vec<Part> = match content {
        Value::Null => return Ok(MixedContent::default()),
        Value::String(text) => return Ok(text.clone().into()),
        Value::Array(_) => read_at(path, content)?,
        _ => return Err(ApiError::invalid(path, "expected a string or a list of parts")),
    };
    let parts =
        parts.into_iter().enumerate().map(|(index, part)| match (part.r#type.as_str(), part.text.or(part.refusal)) {
            ("input_image", _) => Ok(Image::from_responses(&content[index], &format!("{path}[{index}]")).into()),
            ("input_audio", _) => Ok(omission_note("Audio").into()),
            (_, Some(text)) => Ok(text.into()),
            (kind, None) if kind.ends_with("text") => Err(ApiError::missing(&format!("{path}[{index}].text"))),
            _ => Ok(omission_note("A file").into()),
        });
    Ok(MixedContent::from_lines(parts.collect::<Result<Vec<_>, _>>()?))
}

/// Fills in the fields that an input item may omit but that a listed item must have.
pub fn as_resource(mut item: Value, id: impl FnOnce() -> String) -> Value {
    let default = |object: &mut Value, key: &str, value: Value| {
        if let Some(keys) = object.as_object_mut() {
            keys.entry(key).or_insert(value);
        }
    };
    if let Some(keys) = item.as_object_mut() {
        keys.retain(|_, value| !value.is_null());
    }
    default(&mut item, "type", "message".into());
    default(&mut item, "id", id().into());
    default(&mut item, "status", "completed".into());
    match item["type"].as_str() {
        Some("reasoning") => default(&mut item, "summary", json!([])),
        Some("message") => {
            let kind = if item["role"] == "assistant" { "output_text" } else { "input_text" };
            if !item["content"].is_array() {
                item["content"] = json!([{"type": kind, "text": item["content"].as_str().unwrap_or("")}]);
            }
            for part in item["content"].as_array_mut().into_iter().flatten() {
                if part["type"] == "input_image" {
                    default(part, "detail", "auto".into());
                } else if part["type"] == "output_text" {
                    default(part, "annotations", json!([]));
                    default(part, "logprobs", json!([]));
                }
            }
        }
        _ => {}
    }
    item
}
