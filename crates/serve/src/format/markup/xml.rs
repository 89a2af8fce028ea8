//! Qwen3-Coder's calls, rewritten as JSON as they arrive. A value is bare text, so its type comes from the schema.

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;
use serde_json::Value;

use super::Tools;
use super::calls::CallReader;
use super::json::ends_in_string;
use super::scanner::{Scanner, Start};

pub(super) const FUNCTION: &str = "<function=";
pub(super) const FUNCTION_END: &str = "</function>";
pub(super) const PARAMETER: &str = "<parameter=";
pub(super) const PARAMETER_END: &str = "</parameter>";

/// Whether any text is a value of this schema, or all its values are listed. Such a value is written bare. Any other
/// is written as JSON when a grammar has a say, which is how a pattern on a string is enforced.
pub(super) fn is_bare_string(schema: &Value) -> bool {
    let is_harmless = |(key, value): (&String, &Value)| match key.as_str() {
        "enum" => value.as_array().is_some_and(|values| values.iter().any(Value::is_string)),
        key => ["type", "title", "description", "default", "examples"].contains(&key),
    };
    schema["type"] == "string" && schema.as_object().into_iter().flatten().all(is_harmless)
}

/// What follows `<function=`.
pub(super) struct XmlCall {
    tools: Tools,
    name: String,
    has_parameters: bool,
    state: State,
}

enum State {
    Name,
    Between,
    Key(String),
    /// The line break after the tag is yet to be passed over.
    ValueStart(Value),
    /// A bare string is streamed, and any other value is gathered here.
    Value(Value, String),
}

impl XmlCall {
    pub(super) fn new(tools: Tools) -> Self {
        Self { tools, name: String::new(), has_parameters: false, state: State::Name }
    }
}

impl CallReader for XmlCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        let write = |json: &str, parts: &mut Vec<Part>| Part::Arguments(json.into()).append_to(parts);
        loop {
            self.state = match &mut self.state {
                State::Name => {
                    self.name += &input.take_while(Tool::is_name_character);
                    if input.peek()? != '>' || self.name.is_empty() {
                        return Some(std::mem::take(&mut self.name));
                    }
                    input.next_if(|_| true);
                    Part::ToolCall { name: self.name.clone(), arguments: "{".into() }.append_to(parts);
                    State::Between
                }
                State::Between => {
                    input.take_while(char::is_whitespace);
                    match input.start(&[PARAMETER, FUNCTION_END]) {
                        Start::Marker(PARAMETER) => State::Key(String::new()),
                        Start::Unknown => return None,
                        _ => {
                            write("}", parts);
                            return Some(String::new());
                        }
                    }
                }
                State::Key(key) => {
                    let (text, end) = input.until(&[">"]);
                    *key += &text;
                    end?;
                    let parameters = self.tools.get(&self.name).and_then(|tool| tool.parameters.as_ref());
                    let schema = parameters.map_or(Value::Null, |schema| schema["properties"][&*key].clone());
                    let separator = if std::mem::replace(&mut self.has_parameters, true) { ", " } else { "" };
                    let quote = if is_bare_string(&schema) { "\"" } else { "" };
                    write(&format!("{separator}{}: {quote}", Value::from(key.as_str())), parts);
                    State::ValueStart(schema)
                }
                State::ValueStart(schema) => {
                    input.peek()?;
                    input.next_if(|next| next == '\n');
                    State::Value(schema.take(), String::new())
                }
                State::Value(schema, gathered) => {
                    let (text, end) = input.until(&["\n</parameter>", PARAMETER_END]);
                    if is_bare_string(schema) {
                        let quoted = Value::from(text).to_string();
                        write(&quoted[1..quoted.len() - usize::from(end.is_none())], parts);
                        end?;
                    } else {
                        *gathered += &text;
                        if end? == PARAMETER_END && ends_in_string(gathered) {
                            *gathered += PARAMETER_END;
                            continue;
                        }
                        write(&to_json(schema, gathered), parts);
                    }
                    State::Between
                }
            };
        }
    }
}

/// The text as the JSON that it spells, unless it spells none or the schema wants a string instead.
fn to_json(schema: &Value, text: &str) -> String {
    let spelled = match text.trim() {
        // The template writes past calls as Python prints them, and the model follows.
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let kinds: &[&str] = match serde_json::from_str(spelled) {
        Ok(Value::Null) => &["null"],
        Ok(Value::Bool(_)) => &["boolean"],
        Ok(Value::Number(_)) => &["number", "integer"],
        Ok(Value::String(_)) => &["string"],
        Ok(Value::Array(_)) => &["array"],
        Ok(Value::Object(_)) => &["object"],
        Err(_) => return Value::from(text).to_string(),
    };
    let may_be = |kinds: &[&str]| may_be(schema, kinds);
    if may_be(kinds) || !may_be(&["string"]) { spelled.into() } else { Value::from(text).to_string() }
}

/// Whether a schema leaves room for a value of one of these types.
fn may_be(schema: &Value, kinds: &[&str]) -> bool {
    let is_one = |name: &Value| kinds.iter().any(|kind| name == kind);
    match (&schema["type"], schema["anyOf"].as_array().or(schema["oneOf"].as_array())) {
        (Value::Array(names), _) => names.iter().any(is_one),
        (name @ Value::String(_), _) => is_one(name),
        (_, variants) => variants.is_none_or(|variants| variants.iter().any(|variant| may_be(variant, kinds))),
    }
}
