//! Tools for a template that reads them from the system message, as Phi-4-mini's does.

use serde_json::{Value, json};

use super::python::dumps;

/// The marker that the template must write before the tools. A template that reads tools from the system message
/// without it would use a different call syntax.
pub(super) const MARKER: &str = "<|tool|>";
/// The system message of Phi-4-mini's own example, for a conversation that has none.
const DEFAULT_SYSTEM_TEXT: &str = "You are a helpful assistant with some tools.";

/// Attaches the functions to the system message as one JSON string. Inserts a system message first if the conversation
/// does not start with one.
pub(super) fn describe(messages: &mut Vec<Value>, functions: &Value) {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": DEFAULT_SYSTEM_TEXT}));
    }
    messages[0]["tools"] = dumps(functions).into();
}
