//! Calls in Python's syntax, as LFM2 writes them. They are rewritten as JSON as they arrive, and that JSON is valid
//! whatever the model writes.

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;
use serde::de::IgnoredAny;
use serde_json::{Number, Value};

use super::Ending;
use super::call_reader::{CallReader, write_arguments, write_string_piece};
use super::python_string::{Place, PythonString};
use super::scanner::{Scanner, Start};

/// The letters that may stand before a string's quote.
const STRING_PREFIXES: [&str; 5] = ["", "r", "b", "f", "u"];

/// `f(a='text', b=[1, True])`
pub(super) struct PythonCall {
    /// The marker that ends the call, even if a bracket is missing.
    close: Option<&'static str>,
    /// What came before the name. It is markup if this is a call, and text if it is not.
    before: String,
    name: String,
    /// The brackets that are open, outermost first. It is empty until the name has been read.
    containers: Vec<Container>,
    /// The key whose value is to come.
    key: Option<String>,
    /// A string found where a key is expected. The text after it shows whether it is a key.
    quoted: Option<String>,
    /// The text since the last punctuation or string, without the whitespace before it.
    word: String,
    /// How many brackets are open inside `word`, as in `max(1, 2)`.
    word_depth: usize,
    string: Option<PythonString>,
}

struct Container {
    kind: Kind,
    /// How many items have been written.
    items: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Call,
    Dict,
    /// A list or a tuple.
    List,
}

impl PythonCall {
    pub(super) fn new(before: String, close: Option<&'static str>) -> Self {
        Self {
            close,
            before,
            name: String::new(),
            containers: Vec::new(),
            key: None,
            quoted: None,
            word: String::new(),
            word_depth: 0,
            string: None,
        }
    }

    /// The text consumed so far, for when it turns out not to be a call.
    fn as_text(&self) -> String {
        format!("{}{}", self.before, self.name)
    }

    fn kind(&self) -> Option<Kind> {
        self.containers.last().map(|container| container.kind)
    }

    fn is_key_due(&self) -> bool {
        self.kind() != Some(Kind::List) && self.key.is_none()
    }

    /// Consumes the available input. Returns `None` until the arguments are complete.
    fn read_arguments(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<()> {
        while !self.containers.is_empty() {
            if let Some(string) = &mut self.string {
                let (text, is_over) = string.read(input);
                self.push_to_string(&text, parts);
                if !is_over {
                    return None;
                }
                self.end_string(parts);
                continue;
            }
            match input.start(self.close.as_slice()) {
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

    /// Reads a character that is not in a string.
    fn push(&mut self, character: char, parts: &mut Vec<Part>) {
        let is_blank = self.word.is_empty();
        let is_in_call = self.kind() == Some(Kind::Call);
        let key_end = if is_in_call { '=' } else { ':' };
        // Templates write any key bare, even one such as `ids[]`.
        let is_in_keyword = is_in_call && self.is_key_due() && !is_blank;
        match character {
            _ if is_blank && character.is_whitespace() => {}
            _ if character == key_end && self.is_key_due() => {
                let word = self.take_word();
                self.key = Some(self.quoted.take().unwrap_or(word));
            }
            '\'' | '"' if STRING_PREFIXES.contains(&self.word.as_str()) => self.start_string(character, parts),
            '{' | '[' | '(' if is_blank => {
                self.write_key(parts);
                let kind = if character == '{' { Kind::Dict } else { Kind::List };
                write_arguments(if kind == Kind::Dict { "{" } else { "[" }, parts);
                self.containers.push(Container { kind, items: 0 });
            }
            '[' | ']' if is_in_keyword => self.word.push(character),
            '{' | '[' | '(' => {
                self.word_depth += 1;
                self.word.push(character);
            }
            '}' | ']' | ')' if self.word_depth > 0 => {
                self.word_depth -= 1;
                self.word.push(character);
            }
            '}' | ']' | ')' => self.close_container(parts),
            ',' if self.word_depth == 0 => self.end_item(parts),
            _ => self.word.push(character),
        }
    }

    fn take_word(&mut self) -> String {
        self.word_depth = 0;
        std::mem::take(&mut self.word).trim_end().into()
    }

    fn start_string(&mut self, quote: char, parts: &mut Vec<Part>) {
        let place = match self.kind() {
            Some(Kind::Call) if self.is_key_due() => Place::Keyword,
            Some(Kind::Call) => Place::Argument,
            _ => Place::Nested,
        };
        self.string = Some(PythonString::new(quote, place, self.take_word() == "r"));
        self.quoted = self.is_key_due().then(String::new);
        if self.quoted.is_none() {
            self.write_key(parts);
            write_arguments("\"", parts);
        }
    }

    fn push_to_string(&mut self, text: &str, parts: &mut Vec<Part>) {
        match &mut self.quoted {
            Some(quoted) => *quoted += text,
            None => write_string_piece(text, parts),
        }
    }

    fn end_string(&mut self, parts: &mut Vec<Part>) {
        self.string = None;
        if self.quoted.is_none() {
            write_arguments("\"", parts);
        }
    }

    /// Writes all that comes before a value. A value that lacks its key, as a positional argument does, gets its index.
    fn write_key(&mut self, parts: &mut Vec<Part>) {
        let Some(container) = self.containers.last_mut() else { return };
        if container.items > 0 {
            write_arguments(", ", parts);
        }
        if container.kind != Kind::List {
            let key = self.key.take().unwrap_or_else(|| container.items.to_string());
            write_arguments(&format!("{}: ", Value::from(key)), parts);
        }
        container.items += 1;
    }

    /// Writes the value that is held, if there is one.
    fn end_item(&mut self, parts: &mut Vec<Part>) {
        let word = self.take_word();
        let quoted = self.quoted.take().map(|text| Value::from(text).to_string());
        if let Some(json) = quoted.or_else(|| (!word.is_empty()).then(|| as_json(&word))) {
            self.write_key(parts);
            write_arguments(&json, parts);
        }
        self.key = None;
    }

    fn close_container(&mut self, parts: &mut Vec<Part>) {
        self.end_item(parts);
        if let Some(container) = self.containers.pop() {
            write_arguments(if container.kind == Kind::List { "]" } else { "}" }, parts);
        }
    }

    fn close_all(&mut self, parts: &mut Vec<Part>) {
        while !self.containers.is_empty() {
            self.close_container(parts);
        }
    }
}

/// The JSON for a value that has no quotes. One that is neither a constant nor a number becomes a string.
fn as_json(word: &str) -> String {
    match word {
        "True" => "true".into(),
        "False" => "false".into(),
        "None" => "null".into(),
        _ if serde_json::from_str::<IgnoredAny>(word).is_ok() => word.into(),
        _ => python_number(word).map_or_else(|| Value::from(word).to_string(), |number| number.to_string()),
    }
}

/// A number in a spelling that JSON lacks, such as `1_000`, `+1` or `.5`.
fn python_number(word: &str) -> Option<Number> {
    let digits = word.replace('_', "");
    // Python refuses an integer with a leading zero, so `007` is likely to be a string that lacks its quotes.
    if word.starts_with('_') || (word.starts_with('0') && !word.contains('.')) {
        return None;
    }
    digits.parse::<i64>().ok().map(Number::from).or_else(|| Number::from_f64(digits.parse().ok()?))
}

impl CallReader for PythonCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        if self.containers.is_empty() {
            self.name += &input.take_while(Tool::is_name_character);
            if input.peek()? != '(' {
                return Some(self.as_text());
            }
            input.next_if(|_| true);
            Part::ToolCall { name: std::mem::take(&mut self.name), arguments: "{".into() }.append_to(parts);
            self.containers.push(Container { kind: Kind::Call, items: 0 });
        }
        self.read_arguments(input, parts).map(|()| String::new())
    }

    fn end(&mut self, ending: Ending, _: &mut Scanner, parts: &mut Vec<Part>) -> String {
        if ending == Ending::CutShort {
            return String::new();
        }
        if self.containers.is_empty() {
            return self.as_text();
        }
        if let Some(string) = self.string.take() {
            self.push_to_string(&string.end(), parts);
            self.end_string(parts);
        }
        self.close_all(parts);
        String::new()
    }
}
