//! Describes tools for DeepSeek's models, whose templates write calls and never read `tools`.
//!
//! The description ends the system message, and has the layout that DeepSeek V3.1's model card gives. Like past calls, it
//! is first held under a key of its own, since its example of a call has markers that must not be escaped.

use std::fmt::Write;

use hilt_protocol::conversation::Tool;
use serde_json::{Map, Value, json};

use super::python::dumps;
use crate::format::markup::CallSyntax;

const TOOLS_KEY: &str = "tools_as_text";

/// Whether Hilt can ask for calls of this syntax.
pub(super) fn can_write(syntax: &CallSyntax) -> bool {
    [CallSyntax::DEEPSEEK_V3, CallSyntax::DEEPSEEK_V31].contains(syntax)
}

/// Attaches the tool descriptions to the last leading system or developer message, or else to the first message.
///
/// If there is no such instruction, an empty system message is inserted first, provided that the template has that
/// role.
pub(super) fn hold(messages: &mut Vec<Value>, tools: &[Tool], has_system_role: bool) {
    let instructs = |message: &&Value| message["role"] == "system" || message["role"] == "developer";
    let instructions = messages.iter().take_while(instructs).count();
    if messages.is_empty() || (instructions == 0 && has_system_role) {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    let mut text = String::new();
    for tool in tools {
        let description = tool.description.as_deref().unwrap_or_default();
        let parameters = tool.parameters.as_ref().map_or("{}".into(), dumps);
        let _ = write!(text, "### {}\nDescription: {description}\n\nParameters: {parameters}\n\n", tool.name);
    }
    messages[instructions.saturating_sub(1)][TOOLS_KEY] = text.into();
}

/// Appends a message's stored tool descriptions to its text, with instructions on how to call them. The message must
/// already be escaped.
pub(super) fn write(message: &mut Map<String, Value>, syntax: &CallSyntax) {
    if let Some(Value::String(tools)) = message.remove(TOOLS_KEY)
        && let Some(Value::String(content)) = message.get_mut("content")
    {
        let example = syntax.section([("tool_name", "tool_arguments"), ("next_tool_name", "next_tool_arguments")]);
        let _ = write!(
            content,
            "\n\n## Tools\nYou can call these tools:\n\n{tools}\
             To call one or more tools, write exactly this format:\n{example}\n\n\
             Each name must be that of a tool above. Its arguments must be a JSON object that matches its Parameters."
        );
    }
}
