//! Renders past tool calls for a template that omits them, by putting them into the assistant's text as the model wrote
//! them.
//!
//! This takes two steps. The calls are first stored in the message under a separate key, so that they are escaped with
//! the rest of the client's text. Their markers are added afterwards.

use hilt_protocol::conversation::ToolCall;
use serde_json::{Map, Value, json};

use super::python::dumps;
use crate::format::markup::CallSyntax;

const CALLS_KEY: &str = "calls_as_text";

/// Whether Hilt can write calls of this syntax into any template's turns.
pub(super) fn can_write(syntax: &CallSyntax) -> bool {
    [CallSyntax::DEEPSEEK_V3, CallSyntax::DEEPSEEK_V31, CallSyntax::LFM2].contains(syntax)
}

/// Stores calls in a message until it has been escaped: as one string, or as a name and arguments for each call if
/// markers separate those.
pub(super) fn hold(message: &mut Value, calls: &[ToolCall], syntax: &CallSyntax) {
    message[CALLS_KEY] = if *syntax == CallSyntax::PHI4_MINI {
        let object = |call: &ToolCall| json!({"name": call.name, "arguments": ToolCall::object(&call.arguments)});
        dumps(&calls.iter().map(object).collect()).into()
    } else if *syntax == CallSyntax::LFM2 {
        format!("[{}]", Vec::from_iter(calls.iter().map(python_call)).join(", ")).into()
    } else {
        calls.iter().map(|call| json!([call.name, call.arguments])).collect()
    };
}

/// Puts a message's calls after its text, between their markers. The message must already be escaped.
pub(super) fn write(message: &mut Map<String, Value>, syntax: &CallSyntax) {
    let markup = match message.remove(CALLS_KEY) {
        Some(Value::String(calls)) => [syntax.open, &calls, syntax.close.unwrap_or_default()].concat(),
        Some(Value::Array(calls)) => {
            syntax.section(calls.iter().filter_map(|call| Some((call[0].as_str()?, call[1].as_str()?))))
        }
        _ => return,
    };
    if let Some(Value::String(content)) = message.get_mut("content") {
        *content += &markup;
    }
}

/// A call as LFM2's later templates write it.
fn python_call(call: &ToolCall) -> String {
    let arguments = ToolCall::object(&call.arguments);
    let members = arguments.as_object().into_iter().flatten();
    let keywords = members.map(|(name, value)| format!("{name}={}", python_value(value)));
    format!("{}({})", call.name, Vec::from_iter(keywords).join(", "))
}

/// Formats an argument as LFM2's later templates do, with lists and dicts as JSON.
fn python_value(value: &Value) -> String {
    match value {
        Value::String(text) => {
            let escaped = text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n").replace('\r', r"\r");
            format!("'{escaped}'")
        }
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        other => dumps(other),
    }
}
