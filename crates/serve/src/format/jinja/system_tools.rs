//! Tools for a template that reads them from the system message, as Phi-4-mini's does.
//!
//! Such a template writes no calls, so Hilt puts past ones into the assistant's text, as the model wrote them.

use hilt_protocol::conversation::ToolCall;
use serde_json::{Map, Value, json};

use super::python::dumps;
use crate::format::markup::CallSyntax;

/// What the template writes before the tools. Another template that reads them there would be for another kind of call.
pub(super) const MARKER: &str = "<|tool|>";
/// The system message of Phi-4-mini's own example, for a conversation that has none.
const DEFAULT_SYSTEM_TEXT: &str = "You are a helpful assistant with some tools.";
/// The key under which a message holds its calls as text, until [`write_calls`] moves them.
const CALLS_KEY: &str = "calls_as_text";

/// Gives the first message the list of functions, as one string of JSON. If it is not the system's, one is put before it.
pub(super) fn describe(messages: &mut Vec<Value>, functions: &Value) {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": DEFAULT_SYSTEM_TEXT}));
    }
    messages[0]["tools"] = dumps(functions).into();
}

/// Gives a message its calls as a list in JSON. They get their markers once they have been escaped.
pub(super) fn hold_calls(message: &mut Value, calls: &[ToolCall]) {
    let call = |call: &ToolCall| json!({"name": call.name, "arguments": ToolCall::object(&call.arguments)});
    if !calls.is_empty() {
        message[CALLS_KEY] = dumps(&calls.iter().map(call).collect()).into();
    }
}

/// Puts each message's calls after its text, between their markers. `variables` must already be escaped.
pub(super) fn write_calls(variables: &mut Map<String, Value>) {
    let CallSyntax { open, close, .. } = CallSyntax::PHI4_MINI;
    let messages = variables.get_mut("messages").and_then(Value::as_array_mut);
    for message in messages.into_iter().flatten().filter_map(Value::as_object_mut) {
        if let Some(Value::String(calls)) = message.remove(CALLS_KEY)
            && let Some(Value::String(content)) = message.get_mut("content")
        {
            content.extend([open, &calls, close.unwrap_or_default()]);
        }
    }
}
