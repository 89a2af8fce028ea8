//! Qwen3-Coder's calls, rewritten as JSON as they arrive. A value is bare text, so its type comes from the schema.

use std::collections::HashSet;

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;
use serde_json::Value;

use super::call_reader::CallReader;
use super::json::Nesting;
use super::scanner::{Scanner, Start};
use super::{Ending, TOOL_CALL_END, Tools};
use crate::grammar::{ArgumentTags, ValueKinds};

pub(super) const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
/// The line break before the tag is not part of the value.
const PARAMETER_END_ON_NEW_LINE: &str = "\n</parameter>";
/// What a model writes that has forgotten to close a value before the next one.
const PARAMETER_ON_NEW_LINE: &str = "\n<parameter=";
/// What a model writes that has forgotten to close its last value.
const ABRUPT_END: &str = "\n</function>\n</tool_call>";

pub(super) const ARGUMENT_TAGS: ArgumentTags = ArgumentTags {
    open: PARAMETER,
    close: PARAMETER_END,
    end: FUNCTION_END,
    after_close: &[PARAMETER, FUNCTION_END, TOOL_CALL_END],
    abrupt_end: ABRUPT_END,
};

/// What follows `<function=`.
pub(super) struct XmlCall {
    tools: Tools,
    name: String,
    /// The arguments so far.
    keys: HashSet<String>,
    state: State,
}

enum State {
    Name,
    Between,
    Key(String),
    Value(Argument),
}

/// A value that is being read. A string is streamed, and any other value is gathered until its end.
struct Argument {
    kinds: ValueKinds,
    /// Whether the line break after the opening tag has been passed over.
    has_started: bool,
    gathered: String,
    may_nest: bool,
    /// How far into an array or an object `gathered` is, if it starts as one.
    nesting: Nesting,
    /// A closing tag and the whitespace after it. An XML file has such tags too, so it ends the value only if one of
    /// the call's own tags comes next.
    closing: Option<String>,
    /// The name after an opening tag inside the value, as far as it has been read.
    next_name: Option<String>,
}

impl XmlCall {
    pub(super) fn new(tools: Tools) -> Self {
        Self { tools, name: String::new(), keys: HashSet::new(), state: State::Name }
    }
}

fn write(json: &str, parts: &mut Vec<Part>) {
    Part::Arguments(json.into()).append_to(parts);
}

impl CallReader for XmlCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        loop {
            self.state = match &mut self.state {
                State::Name => {
                    self.name += &input.take_while(Tool::is_name_character);
                    if input.peek()? != '>' || self.name.is_empty() {
                        return Some(format!("{FUNCTION}{}", self.name));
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
                    let kinds = ValueKinds::of_argument(parameters, key);
                    let separator = if self.keys.is_empty() { "" } else { ", " };
                    self.keys.insert(key.clone());
                    let quote = if kinds.is_only_text() { "\"" } else { "" };
                    write(&format!("{separator}{}: {quote}", Value::from(key.as_str())), parts);
                    State::Value(Argument::new(kinds))
                }
                State::Value(argument) => {
                    // A strict tool's grammar makes the model close each value.
                    let tool = self.tools.get(&self.name).filter(|tool| !tool.strict);
                    let declared = tool.and_then(|tool| tool.parameters.as_ref()?.get("properties"));
                    let is_to_come =
                        |name: &str| declared.is_some_and(|keys| keys.get(name).is_some()) && !self.keys.contains(name);
                    if argument.read(input, parts, is_to_come)? == ABRUPT_END {
                        write("}", parts);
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
            State::Name if is_finished => return format!("{FUNCTION}{}", self.name),
            State::Value(argument) if is_finished => {
                if let Some(name) = argument.next_name.take() {
                    argument.push(&format!("{PARAMETER_ON_NEW_LINE}{name}"), parts);
                }
                let rest = input.take_all();
                if argument.closing.is_none() {
                    argument.push(rest.strip_suffix(&format!("\n{FUNCTION_END}")).unwrap_or(&rest), parts);
                }
                argument.finish(parts);
            }
            // A value that was cut short is passed on as far as it got, like a JSON call's.
            State::Value(argument) => write(&argument.gathered, parts),
            _ => {}
        }
        if is_finished {
            write("}", parts);
        }
        String::new()
    }
}

impl Argument {
    fn new(kinds: ValueKinds) -> Self {
        Self {
            may_nest: kinds.may_be_array_or_object(),
            kinds,
            has_started: false,
            gathered: String::new(),
            nesting: Nesting::default(),
            closing: None,
            next_name: None,
        }
    }

    /// Reads what it can. Gives `None` until the value is over, and then the marker that ended it.
    ///
    /// `is_to_come` says whether a name is that of a declared argument which has not been written yet.
    fn read(
        &mut self,
        input: &mut Scanner,
        parts: &mut Vec<Part>,
        is_to_come: impl Fn(&str) -> bool,
    ) -> Option<&'static str> {
        if !self.has_started {
            input.peek()?;
            input.next_if(|next| next == '\n');
            self.has_started = true;
        }
        loop {
            if let Some(closing) = &mut self.closing {
                *closing += &input.take_while(char::is_whitespace);
                if input.starts_with_any(ARGUMENT_TAGS.after_close)? {
                    self.finish(parts);
                    return Some(PARAMETER_END);
                }
                // The tag was part of the value. The whitespace after it may lead up to the real one.
                let closing = self.closing.take().unwrap_or_default();
                let tag = closing.trim_end();
                input.put_back(&closing[tag.len()..]);
                self.push(tag, parts);
            }
            if let Some(name) = &mut self.next_name {
                *name += &input.take_while(Tool::is_name_character);
                let is_next_argument = input.peek()? == '>' && is_to_come(name);
                let tag = format!("{PARAMETER_ON_NEW_LINE}{name}");
                self.next_name = None;
                if is_next_argument {
                    input.put_back(&tag);
                    self.finish(parts);
                    return Some(PARAMETER_ON_NEW_LINE);
                }
                self.push(&tag, parts);
            }
            let (text, end) =
                input.until(&[PARAMETER_END_ON_NEW_LINE, PARAMETER_END, PARAMETER_ON_NEW_LINE, ABRUPT_END]);
            self.push(&text, parts);
            match end? {
                PARAMETER_END if self.nesting.in_string => self.push(PARAMETER_END, parts),
                ABRUPT_END => {
                    self.finish(parts);
                    return Some(ABRUPT_END);
                }
                PARAMETER_ON_NEW_LINE => self.next_name = Some(String::new()),
                tag => self.closing = Some(tag.into()),
            }
        }
    }

    fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        if self.kinds.is_only_text() {
            let quoted = Value::from(text).to_string();
            return write(&quoted[1..quoted.len() - 1], parts);
        }
        self.gathered += text;
        if self.gathered.starts_with(['[', '{']) && self.may_nest {
            for character in text.chars() {
                self.nesting.push(character);
            }
        }
    }

    fn finish(&mut self, parts: &mut Vec<Part>) {
        if self.kinds.is_only_text() { write("\"", parts) } else { write(&self.kinds.to_json(&self.gathered), parts) }
    }
}
