//! Calls whose arguments each stand between tags, rewritten as JSON as they arrive. A value is bare text, so its type
//! comes from the schema.

use std::collections::HashSet;

use hilt_protocol::reply::Part;
use serde_json::Value;

use super::call_reader::{CallReader, write_arguments};
use super::scanner::{Scanner, Start};
use super::tagged_value::{QUOTES, TaggedValue, is_in_name, unquoted};
use super::{Ending, Tools};
use crate::grammar::{ArgumentTags, ValueKinds};

/// A call from its name on.
pub(super) struct TaggedCall {
    /// The tag that holds the name, which has been read. Without one, the name stands bare.
    function_tag: Option<&'static str>,
    tags: &'static ArgumentTags,
    tools: Tools,
    /// The name as far as it has been read. Once the call has begun, it has no quotes.
    name: String,
    /// The arguments so far.
    keys: HashSet<String>,
    state: State,
}

enum State {
    Name,
    /// After a name that stands bare, and this whitespace. It is a call only if one of a call's tags comes next.
    AfterBareName(String),
    Between,
    Key(String),
    /// After this key, where the tag that opens its value may come.
    BeforeValue(String),
    Value(TaggedValue),
}

impl TaggedCall {
    pub(super) fn new(function_tag: Option<&'static str>, tags: &'static ArgumentTags, tools: Tools) -> Self {
        Self { function_tag, tags, tools, name: String::new(), keys: HashSet::new(), state: State::Name }
    }

    fn begin(&mut self, parts: &mut Vec<Part>) -> State {
        self.name = unquoted(&self.name, self.tags).into();
        Part::ToolCall { name: self.name.clone(), arguments: "{".into() }.append_to(parts);
        State::Between
    }

    /// The text consumed so far, for when it turns out not to be a call.
    fn as_text(&self) -> String {
        format!("{}{}", self.function_tag.unwrap_or_default(), self.name)
    }

    fn start_value(&mut self, key: &str, parts: &mut Vec<Part>) -> State {
        let parameters = self.tools.get(&self.name).and_then(|tool| tool.parameters.as_ref());
        let kinds = ValueKinds::of_argument(parameters, key);
        let separator = if self.keys.is_empty() { "" } else { ", " };
        self.keys.insert(key.into());
        let quote = if kinds.is_only_text() { "\"" } else { "" };
        write_arguments(&format!("{separator}{}: {quote}", Value::from(key)), parts);
        State::Value(TaggedValue::new(self.tags, kinds))
    }
}

impl CallReader for TaggedCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        let tags = self.tags;
        loop {
            self.state = match &mut self.state {
                State::Name => {
                    self.name += &input.take_while(|character| is_in_name(character, tags));
                    let next = input.peek()?;
                    let name = unquoted(&self.name, tags);
                    if self.function_tag.is_none() {
                        State::AfterBareName(String::new())
                    } else if next == '>' && !name.is_empty() && !name.contains(QUOTES) {
                        input.next_if(|_| true);
                        self.begin(parts)
                    } else {
                        return Some(self.as_text());
                    }
                }
                State::AfterBareName(spaces) => {
                    *spaces += &input.take_while(char::is_whitespace);
                    if !input.starts_with_any(tags.after_close)? {
                        return Some(format!("{}{spaces}", self.name));
                    }
                    self.begin(parts)
                }
                State::Between => {
                    input.take_while(char::is_whitespace);
                    match input.start(&[tags.open, tags.end.unwrap_or(tags.open)]) {
                        Start::Marker(marker) if marker == tags.open => State::Key(String::new()),
                        Start::Unknown => return None,
                        _ => {
                            write_arguments("}", parts);
                            return Some(String::new());
                        }
                    }
                }
                State::Key(key) => {
                    let (text, end) = input.until(&[tags.name_end]);
                    *key += &text;
                    end?;
                    State::BeforeValue(unquoted(key, tags).into())
                }
                State::BeforeValue(key) => {
                    if let Some(value_open) = tags.value_open {
                        input.take_while(char::is_whitespace);
                        if matches!(input.start(&[value_open]), Start::Unknown) {
                            return None;
                        }
                    }
                    let key = std::mem::take(key);
                    self.start_value(&key, parts)
                }
                State::Value(argument) => {
                    // A strict tool's grammar forces the model to close each value, so no recovery is needed for it.
                    let tool = self.tools.get(&self.name).filter(|tool| !tool.strict);
                    let declared = tool.and_then(|tool| tool.parameters.as_ref()?.get("properties"));
                    let is_to_come =
                        |name: &str| declared.is_some_and(|keys| keys.get(name).is_some()) && !self.keys.contains(name);
                    if Some(argument.read(input, parts, is_to_come)?) == tags.abrupt_end {
                        write_arguments("}", parts);
                        return Some(String::new());
                    }
                    State::Between
                }
            };
        }
    }

    fn end(&mut self, ending: Ending, input: &mut Scanner, parts: &mut Vec<Part>) -> String {
        let is_finished = ending == Ending::Finished;
        match &mut self.state {
            State::Name | State::AfterBareName(_) if is_finished => {
                // If the syntax has no function tag, a name at the end of the reply is a call only if it names a
                // declared function.
                if self.function_tag.is_some() || !self.tools.contains_key(&self.name) {
                    return self.as_text();
                }
                self.begin(parts);
            }
            State::Value(argument) if is_finished => argument.end(&input.take_all(), parts),
            // A value that was cut short is passed on as far as it got, like a JSON call's.
            State::Value(argument) => write_arguments(&argument.gathered, parts),
            _ => {}
        }
        if is_finished {
            write_arguments("}", parts);
        }
        String::new()
    }
}
