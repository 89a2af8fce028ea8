//! Calls whose keys are bare and whose strings stand between markers, as Gemma 4's do. They are rewritten as JSON as
//! they arrive, and that JSON is valid whatever the model writes.

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Ending;
use super::call_reader::{CallReader, write_arguments, write_string_piece};
use super::json::Nesting;
use super::scanner::{Scanner, Start};

/// `call:f{a:<|"|>text<|"|>,b:[1,2]}`
pub(super) struct BareKeysCall {
    /// What comes before the name. A model may leave it out.
    prefix: &'static str,
    quote: &'static str,
    /// The marker that ends the call, even if a bracket is missing.
    close: Option<&'static str>,
    /// The prefix and the name.
    head: String,
    /// The arrays and objects that are open, outermost first. It is empty until the name has been read.
    containers: Vec<Container>,
    /// A key that was written between quote markers, held until its value arrives.
    quoted_key: Option<String>,
    unmarked: Unmarked,
    state: State,
}

struct Container {
    is_object: bool,
    is_empty: bool,
}

#[derive(PartialEq)]
enum State {
    OutsideStrings,
    InKey,
    InValue,
}

/// The text since the last punctuation or string. In an object it is a key and its colon, and perhaps a value too.
#[derive(Default)]
struct Unmarked {
    text: String,
    has_colon: bool,
    /// Its last character that is not whitespace.
    last: Option<char>,
    /// A model sometimes writes a string as JSON does. Punctuation means nothing inside one.
    json_string: Nesting,
}

impl Unmarked {
    fn push(&mut self, character: char) {
        let may_open_string = self.last.is_none_or(|last| last == ':');
        if self.json_string.in_string || (character == '"' && may_open_string) {
            self.json_string.push(character);
        } else {
            self.has_colon |= character == ':';
        }
        self.text.push(character);
        if !character.is_whitespace() {
            self.last = Some(character);
        }
    }
}

impl BareKeysCall {
    pub(super) fn new(prefix: &'static str, quote: &'static str, close: Option<&'static str>) -> Self {
        Self {
            prefix,
            quote,
            close,
            head: String::new(),
            containers: Vec::new(),
            quoted_key: None,
            unmarked: Unmarked::default(),
            state: State::OutsideStrings,
        }
    }

    fn name(&self) -> &str {
        self.head.strip_prefix(self.prefix).unwrap_or(&self.head)
    }

    fn is_in_object(&self) -> bool {
        self.containers.last().is_some_and(|container| container.is_object)
    }

    /// Consumes the available input. Returns `None` until the arguments are complete.
    fn read_arguments(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<()> {
        let markers: Vec<&'static str> = [self.quote].into_iter().chain(self.close).collect();
        while !self.containers.is_empty() {
            if self.state != State::OutsideStrings {
                let (text, end) = input.until(&[self.quote]);
                self.push_to_string(&text, parts);
                end?;
                self.end_string(parts);
                continue;
            }
            match input.start(&markers) {
                Start::Marker(marker) if marker == self.quote => self.start_string(parts),
                Start::Marker(close) => {
                    input.put_back(close);
                    self.close_all(parts);
                }
                Start::Other(character) => {
                    input.next_if(|_| true);
                    self.push(character, parts);
                }
                Start::Unknown => return None,
            }
        }
        Some(())
    }

    /// Keys such as `ids[]` are bare too, so a bracket is punctuation only where a value can start or end.
    fn push(&mut self, character: char, parts: &mut Vec<Part>) {
        let is_in_object = self.is_in_object();
        let is_blank = self.unmarked.last.is_none();
        let value_may_start = if is_in_object { self.unmarked.last == Some(':') } else { is_blank };
        let value_may_end = !is_in_object || is_blank || self.unmarked.has_colon;
        match character {
            _ if self.unmarked.json_string.in_string => self.unmarked.push(character),
            '{' | '[' if value_may_start => {
                self.start_value(parts);
                write_arguments(character.encode_utf8(&mut [0; 4]), parts);
                self.containers.push(Container { is_object: character == '{', is_empty: true });
            }
            ',' if value_may_end => self.end_unmarked(parts),
            ']' if !is_in_object => self.close_container(parts),
            '}' if value_may_end => {
                // The brace also closes any array that the model has left open.
                while !self.is_in_object() {
                    self.close_container(parts);
                }
                self.close_container(parts);
            }
            _ => self.unmarked.push(character),
        }
    }

    fn start_string(&mut self, parts: &mut Vec<Part>) {
        if self.is_in_object() && self.quoted_key.is_none() && self.unmarked.last.is_none() {
            self.quoted_key = Some(String::new());
            self.state = State::InKey;
            return;
        }
        self.start_value(parts);
        write_arguments("\"", parts);
        self.state = State::InValue;
    }

    fn push_to_string(&mut self, text: &str, parts: &mut Vec<Part>) {
        match &mut self.quoted_key {
            Some(key) => *key += text,
            None => write_string_piece(text, parts),
        }
    }

    fn end_string(&mut self, parts: &mut Vec<Part>) {
        if self.state == State::InValue {
            write_arguments("\"", parts);
        }
        self.state = State::OutsideStrings;
    }

    /// Called when a string, array or object starts. The pending unmarked text is then its key.
    fn start_value(&mut self, parts: &mut Vec<Part>) {
        let text = std::mem::take(&mut self.unmarked).text;
        let key = text.trim_end();
        self.write_key(key.strip_suffix(':').unwrap_or(key), parts);
    }

    /// Writes all that comes before a value. An array's items have no key.
    fn write_key(&mut self, bare_key: &str, parts: &mut Vec<Part>) {
        let Some(container) = self.containers.last_mut() else { return };
        if !std::mem::take(&mut container.is_empty) {
            write_arguments(", ", parts);
        }
        if container.is_object {
            let bare_key = bare_key.trim();
            let key = self.quoted_key.take().or_else(|| serde_json::from_str(bare_key).ok());
            write_arguments(&format!("{}: ", Value::from(key.as_deref().unwrap_or(bare_key))), parts);
        }
    }

    /// Writes the value at the end of the unmarked text, if there is one.
    fn end_unmarked(&mut self, parts: &mut Vec<Part>) {
        let Unmarked { text, has_colon, last, .. } = std::mem::take(&mut self.unmarked);
        let member = if self.is_in_object() {
            // A key may have colons, as `dc:year` does. So may a string whose markers the model has left out.
            let before_scalar = text.rsplit_once(':').filter(|(_, value)| as_json(value).is_some());
            before_scalar.or(text.split_once(':')).filter(|_| has_colon)
        } else {
            last.map(|_| ("", text.as_str()))
        };
        if let Some((key, value)) = member {
            self.write_key(key, parts);
            let json = as_json(value).map_or_else(|| Value::from(value.trim()).to_string(), str::to_owned);
            write_arguments(&json, parts);
        }
        self.quoted_key = None;
    }

    fn close_container(&mut self, parts: &mut Vec<Part>) {
        self.end_unmarked(parts);
        if let Some(container) = self.containers.pop() {
            write_arguments(if container.is_object { "}" } else { "]" }, parts);
        }
    }

    fn close_all(&mut self, parts: &mut Vec<Part>) {
        while !self.containers.is_empty() {
            self.close_container(parts);
        }
    }
}

/// The JSON that unmarked text spells, if any.
fn as_json(text: &str) -> Option<&str> {
    let json = match text.trim() {
        // Gemma 4's first templates render null as Python's `None`, and the model imitates them.
        "None" => "null",
        other => other,
    };
    serde_json::from_str::<IgnoredAny>(json).is_ok().then_some(json)
}

impl CallReader for BareKeysCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        if self.containers.is_empty() {
            self.head += &input.take_while(Tool::is_name_character);
            if input.peek()? != '{' || self.name().is_empty() {
                return Some(std::mem::take(&mut self.head));
            }
            input.next_if(|_| true);
            Part::ToolCall { name: self.name().into(), arguments: "{".into() }.append_to(parts);
            self.containers.push(Container { is_object: true, is_empty: true });
        }
        self.read_arguments(input, parts).map(|()| String::new())
    }

    fn end(&mut self, ending: Ending, input: &mut Scanner, parts: &mut Vec<Part>) -> String {
        if ending == Ending::CutShort {
            return String::new();
        }
        if self.containers.is_empty() {
            return std::mem::take(&mut self.head);
        }
        if self.state != State::OutsideStrings {
            self.push_to_string(&input.take_all(), parts);
            self.end_string(parts);
        }
        self.close_all(parts);
        String::new()
    }
}
