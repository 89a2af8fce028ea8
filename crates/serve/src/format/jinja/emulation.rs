//! Emulates tool support for templates that lack it, by writing tools, past calls and results into plain turns in the
//! Hermes syntax.

use hilt_protocol::conversation::{Message, Role, Tool, ToolCall};
use serde_json::json;

use super::messages::{function, instructs};
use super::python::dumps;
use crate::text::ESCAPE;

/// Rewrites the conversation to use only system, user and assistant turns, and adds a description of any `tools`.
pub(super) fn flatten(messages: &[Message], tools: &[Tool], has_system_role: bool) -> Vec<Message> {
    let mut flat: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for message in messages {
        let mut message = message.clone();
        for call in std::mem::take(&mut message.tool_calls) {
            let call = dumps(&json!({"name": call.name, "arguments": ToolCall::object(&call.arguments)}));
            append(&mut message.content, "\n", &format!("<tool_call>\n{call}\n</tool_call>"));
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        // Many templates insist that roles alternate.
        match flat.last_mut().filter(|_| follows_result && message.role == Role::User) {
            Some(last) => append(&mut last.content, "\n", &message.content),
            None => flat.push(message),
        }
        follows_result = is_result;
    }

    if !tools.is_empty() {
        match flat.first_mut() {
            Some(first) if instructs(first) => append(&mut first.content, "\n\n", &describe(tools)),
            Some(first) if !has_system_role => first.content = format!("{}\n\n{}", describe(tools), first.content),
            _ => flat.insert(0, Message::new(Role::System, describe(tools))),
        }
    }
    flat
}

fn describe(tools: &[Tool]) -> String {
    // Templates search the system message for switches such as `/think` and remove them. The escape hides any such text
    // in a tool definition, and is removed before tokenizing.
    let escaped_slash = format!("/{ESCAPE}");
    let tools: Vec<_> = tools.iter().map(|tool| dumps(&function(tool)).replace('/', &escaped_slash)).collect();
    format!(
        "You have access to these functions:\n<tools>\n{}\n</tools>\n\n\
         To call a function, reply in exactly this format:\n\
         <tool_call>\n{{\"name\": \"function_name\", \"arguments\": {{\"argument_name\": \"value\"}}}}\n</tool_call>\n\n\
         Its result comes back inside <tool_response></tool_response>. Then use it to answer the user in plain words.",
        tools.join("\n")
    )
}

fn append(text: &mut String, separator: &str, more: &str) {
    *text += if text.is_empty() { "" } else { separator };
    *text += more;
}
