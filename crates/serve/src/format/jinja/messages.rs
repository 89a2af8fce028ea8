//! The `messages` and `tools` variables, in the shape that one template wants.

use std::borrow::Cow;

use hilt_protocol::conversation::{Message, Role, Tool, ToolCall};
use serde_json::{Map, Value, json};

use super::call_ids::{short_id, with_indexed_ids};
use super::dialect::Dialect;
use super::{past_calls, system_tools, tool_guide};

/// As in `transformers`, `tools` and `documents` are `None` where there are none.
pub(super) fn variables(messages: &[Message], tools: &[Tool], dialect: Dialect) -> Map<String, Value> {
    let messages = if dialect.wants_single_calls { Cow::Owned(one_call_at_a_time(messages)) } else { messages.into() };
    let messages = if dialect.wants_reply_to_results { Cow::Owned(with_replies(&messages)) } else { messages };
    let messages = match dialect.call_index {
        Some(call_index) => Cow::Owned(with_indexed_ids(&messages, call_index)),
        None => messages,
    };
    let mut variables = Map::new();
    let mut messages: Vec<Value> = messages.iter().map(|each| message(each, dialect)).collect();
    if dialect.wants_system_tools && !tools.is_empty() {
        system_tools::describe(&mut messages, &tools.iter().map(function).collect());
    }
    if dialect.tools_in_text.is_some() && !tools.is_empty() {
        tool_guide::hold(&mut messages, tools, dialect.has_system_role);
    }
    variables.insert("messages".into(), messages.into());
    let wrapped: Vec<Value> =
        tools.iter().map(|tool| json!({"type": "function", "function": function(tool)})).collect();
    variables.insert("tools".into(), if wrapped.is_empty() { Value::Null } else { wrapped.into() });
    if dialect.wants_xml_tools && !tools.is_empty() {
        variables.insert("xml_tools".into(), tools.iter().map(function).collect());
    }
    variables.insert("documents".into(), Value::Null);
    variables
}

/// Adds what Hilt writes in the model's own markup to the messages' text. `variables` must already be escaped.
pub(super) fn write_markup(variables: &mut Map<String, Value>, dialect: Dialect) {
    let messages = variables.get_mut("messages").and_then(Value::as_array_mut);
    for message in messages.into_iter().flatten().filter_map(Value::as_object_mut) {
        if let Some(syntax) = dialect.tools_in_text {
            tool_guide::write(message, syntax);
        }
        if let Some(syntax) = dialect.calls_in_text {
            past_calls::write(message, syntax);
        }
    }
}

/// Wraps each message's text in a one-part list, if the template requires parts.
pub(super) fn wrap_in_parts(variables: &mut Map<String, Value>, dialect: Dialect) {
    let messages = variables.get_mut("messages").and_then(Value::as_array_mut).filter(|_| dialect.wants_parts);
    for message in messages.into_iter().flatten().filter(|message| message["content"].is_string()) {
        message["content"] = json!([{"type": "text", "text": message["content"]}]);
    }
}

/// Whether the message is the system's or the developer's.
pub(super) fn instructs(message: &Message) -> bool {
    matches!(message.role, Role::System | Role::Developer)
}

/// For a template that allows only one system turn, joins the leading system and developer messages, and merges later
/// ones into the adjacent user turn. If the template has no system role, the leading ones are merged too.
pub(super) fn with_one_system_turn(messages: &[Message], dialect: Dialect) -> Cow<'_, [Message]> {
    if !dialect.wants_one_system_turn || !messages.iter().skip(dialect.has_system_role.into()).any(instructs) {
        return messages.into();
    }
    let mut folded = Vec::<Message>::new();
    let mut follows_instruction = false;
    for message in messages {
        let joins = |last: &Message| match last.role {
            Role::User => instructs(message) || (follows_instruction && message.role == Role::User),
            _ => instructs(last) && instructs(message),
        };
        match folded.last_mut() {
            Some(last) if joins(last) => last.content += &format!("\n\n{}", message.content),
            None if dialect.has_system_role => folded.push(message.clone()),
            _ if instructs(message) => folded.push(Message::new(Role::User, &message.content)),
            _ => folded.push(message.clone()),
        }
        follows_instruction = instructs(message);
    }
    folded.into()
}

pub(super) fn function(tool: &Tool) -> Value {
    without_nulls(json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters}))
}

fn message(message: &Message, dialect: Dialect) -> Value {
    let role = match message.role {
        Role::Developer if dialect.has_developer_role => "developer",
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let id = |id: &String| if dialect.wants_short_ids { short_id(id) } else { id.clone() };
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = if dialect.wants_text_arguments {
            call.arguments.as_str().into()
        } else {
            ToolCall::object(&call.arguments)
        };
        json!({"id": id(&call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}})
    });
    let is_empty_reply = message.role == Role::Assistant && message.content.is_empty() && message.tool_calls.is_empty();
    // Omit null keys, since templates test whether a key is defined rather than whether it is empty.
    let mut keys = without_nulls(json!({
        "role": role,
        "content": if is_empty_reply && dialect.wants_text_in_replies { " " } else { &message.content },
        "name": message.name,
        "reasoning_content": message.reasoning,
        "reasoning": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": Some(calls.collect::<Vec<_>>()).filter(|calls| !calls.is_empty()),
        "tool_call_id": message.tool_call_id.as_ref().map(id),
    }));
    if let Some(reasoning) = message.reasoning.as_ref().filter(|text| dialect.wants_thinking_chunks && !text.is_empty())
    {
        keys["content"] =
            json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message.content}]);
    }
    if let Some(syntax) = dialect.calls_in_text.filter(|_| !message.tool_calls.is_empty()) {
        past_calls::hold(&mut keys, &message.tool_calls, syntax);
    }
    keys
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(keys) = object.as_object_mut() {
        keys.retain(|_, value| !value.is_null());
    }
    object
}

/// Inserts an empty assistant turn wherever a user turn directly follows a tool result.
fn with_replies(messages: &[Message]) -> Vec<Message> {
    let runs = messages.chunk_by(|last, next| (last.role, next.role) != (Role::Tool, Role::User));
    runs.collect::<Vec<_>>().join(&Message::new(Role::Assistant, ""))
}

/// Rewrites a turn of several calls as turns of one, each followed by its result. Results come in the calls' order.
fn one_call_at_a_time(messages: &[Message]) -> Vec<Message> {
    let mut rewritten = Vec::new();
    for group in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let mut turn = group[0].clone();
        let mut results = group[1..].iter().cloned();
        let calls = std::mem::take(&mut turn.tool_calls);
        if calls.is_empty() {
            rewritten.push(turn.clone());
        }
        for call in calls {
            turn.tool_calls.push(call);
            rewritten.push(std::mem::replace(&mut turn, Message::new(Role::Assistant, "")));
            rewritten.extend(results.next());
        }
        rewritten.extend(results);
    }
    rewritten
}
