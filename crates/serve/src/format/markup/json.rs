//! Calls whose arguments are JSON, which is passed on as the model wrote it.

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;

use super::call_reader::CallReader;
use super::scanner::{Scanner, Start};
use super::{Ending, Tools};

/// Tracks the nesting depth and string state of streamed JSON, without validating it.
#[derive(Default)]
pub(super) struct Nesting {
    pub(super) depth: usize,
    pub(super) in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    pub(super) fn push(&mut self, character: char) {
        match character {
            _ if std::mem::take(&mut self.is_escaped) => {}
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = character == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

/// `{"name": "f", "arguments": {...}}`, with its keys in any order.
#[derive(Default)]
pub(super) struct JsonCall {
    /// Set if no marker preceded the JSON. It is then a call only if it starts by naming one of these tools.
    expected: Option<Tools>,
    nesting: Nesting,
    /// The raw text read so far, kept until the name confirms that this is a call.
    unclaimed: Option<String>,
    is_call: bool,
    /// The key whose value is being read.
    key: Option<String>,
    /// The text of the value being read, or of the next key if there is no current one.
    field: String,
    /// Arguments that are not yet sent, if there have been any.
    arguments: Option<String>,
    is_streaming: bool,
    /// Object members that are not part of the call format. If the model writes no `arguments`, these are used as the
    /// arguments.
    other_members: Vec<String>,
}

impl JsonCall {
    /// A call that no marker has announced. `before` is markup if it is a call, and text if it is not.
    pub(super) fn bare(expected: Tools, before: String) -> Self {
        Self { expected: Some(expected), unclaimed: Some(before), ..Self::default() }
    }

    fn is_at_arguments(&self) -> bool {
        self.arguments.is_none() && matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    /// Consumes one character. Returns whether the call continues.
    fn push(&mut self, character: char, parts: &mut Vec<Part>) -> bool {
        let is_top = self.nesting.depth <= 1 && !self.nesting.in_string;
        let is_first = self.nesting.depth == 0;
        self.nesting.push(character);
        if !self.is_call {
            self.unclaimed.get_or_insert_default().push(character);
        }
        match character {
            _ if is_first => {}
            _ if self.is_streaming => {
                self.arguments.get_or_insert_default().push(character);
                self.is_streaming = self.nesting.depth > 1;
            }
            '{' if is_top && self.is_call && self.is_at_arguments() => {
                self.arguments = Some("{".into());
                self.is_streaming = true;
            }
            ':' if is_top && self.key.is_none() => {
                let key: String = serde_json::from_str(&std::mem::take(&mut self.field)).unwrap_or_default();
                let could_be_call = self.is_call || self.expected.is_none() || key == "name" || key == "type";
                self.key = Some(key);
                return could_be_call;
            }
            ',' | '}' | ']' if is_top => self.end_field(parts),
            _ => self.field.push(character),
        }
        self.nesting.depth > 0
    }

    fn end_field(&mut self, parts: &mut Vec<Part>) {
        let field = std::mem::take(&mut self.field);
        let string = serde_json::from_str::<String>(&field).ok();
        if self.is_at_arguments() {
            // Some models write their arguments as a JSON string.
            self.arguments =
                string.or_else(|| Some(field.trim().into())).filter(|text| !["", "null"].contains(&text.as_str()));
        } else if let Some(name) =
            string.filter(|name| !self.is_call && !name.is_empty() && self.key.as_deref() == Some("name"))
            && self.expected.as_ref().is_none_or(|tools| tools.contains_key(&name))
        {
            Part::ToolCall { name, arguments: String::new() }.append_to(parts);
            self.is_call = true;
            self.unclaimed = None;
        } else if let Some(key) = self.key.as_deref().filter(|key| !["name", "type", "id"].contains(key)) {
            self.other_members.push(format!("{}: {}", serde_json::Value::from(key), field.trim()));
        }
        self.key = None;
    }

    /// Sends the arguments that have not been sent.
    fn send(&mut self, is_over: bool, parts: &mut Vec<Part>) {
        match &mut self.arguments {
            _ if !self.is_call => {}
            Some(arguments) => Part::Arguments(std::mem::take(arguments)).append_to(parts),
            None if is_over => Part::Arguments(format!("{{{}}}", self.other_members.join(", "))).append_to(parts),
            None => {}
        }
    }
}

impl CallReader for JsonCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        let mut is_open = true;
        while is_open && input.peek().is_some() {
            // Outside a string, `<` starts the closing tag, so the model has left a brace unclosed.
            is_open = match input.next_if(|next| next != '<' || self.nesting.in_string) {
                Some(character) => self.push(character, parts),
                None => {
                    self.end_field(parts);
                    false
                }
            };
        }
        self.send(!is_open, parts);
        (!is_open).then(|| self.unclaimed.take().unwrap_or_default())
    }

    fn end(&mut self, ending: Ending, _: &mut Scanner, parts: &mut Vec<Part>) -> String {
        let is_finished = ending == Ending::Finished;
        if is_finished {
            // The model has left out its last brace.
            self.end_field(parts);
            self.send(true, parts);
        }
        self.unclaimed.take().filter(|_| is_finished || self.expected.is_some()).unwrap_or_default()
    }
}

/// `f[CALL_ID]123456789[ARGS]{...}`. Either marker may be missing, and the id is dropped.
pub(super) struct MarkedJsonCall {
    /// The marker before the id, and the one before the arguments.
    markers: [&'static str; 2],
    name: String,
    is_named: bool,
    arguments: Option<Nesting>,
}

impl MarkedJsonCall {
    pub(super) fn new(markers: [&'static str; 2]) -> Self {
        Self { markers, name: String::new(), is_named: false, arguments: None }
    }
}

impl CallReader for MarkedJsonCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        loop {
            let Some(nesting) = &mut self.arguments else {
                let word = input.take_while(Tool::is_name_character);
                self.name += if self.is_named { "" } else { &word };
                match input.start(&self.markers) {
                    Start::Marker(_) => self.is_named = true,
                    Start::Other('{') => {
                        Part::ToolCall { name: std::mem::take(&mut self.name), arguments: String::new() }
                            .append_to(parts);
                        self.arguments = Some(Nesting::default());
                    }
                    Start::Other(_) if self.is_named && input.next_if(char::is_whitespace).is_some() => {}
                    Start::Other(_) => return Some(std::mem::take(&mut self.name)),
                    Start::Unknown => return None,
                }
                continue;
            };
            let character = input.next_if(|_| true)?;
            nesting.push(character);
            Part::Arguments(character.into()).append_to(parts);
            if nesting.depth == 0 {
                return Some(String::new());
            }
        }
    }

    fn end(&mut self, ending: Ending, _: &mut Scanner, parts: &mut Vec<Part>) -> String {
        let name = std::mem::take(&mut self.name);
        match ending {
            Ending::Finished if self.is_named && self.arguments.is_none() => {
                Part::ToolCall { name, arguments: "{}".into() }.append_to(parts);
                String::new()
            }
            Ending::Finished => name,
            Ending::CutShort => String::new(),
        }
    }
}
