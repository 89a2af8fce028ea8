//! Tools for a template that reads them from the system message, as Phi-4-mini's does.

use serde_json::{Value, json};

use super::python::dumps;

/// What the template writes before the tools. Another template that reads them there would be for another kind of call.
pub(super) const MARKER: &str = "<|tool|>";
/// The system message of Phi-4-mini's own example, for a conversation that has none.
const DEFAULT_SYSTEM_TEXT: &str = "You are a helpful assistant with some tools.";

/// Gives the first message the list of functions, as one string of JSON. If it is not the system's, one is put before it.
pub(super) fn describe(messages: &mut Vec<Value>, functions: &Value) {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": DEFAULT_SYSTEM_TEXT}));
    }
    messages[0]["tools"] = dumps(functions).into();
}
