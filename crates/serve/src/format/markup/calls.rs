//! Splits the calls out of an answer. Their wrappers never reach the text.

use std::sync::Arc;

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;

use super::json::{JsonCall, MistralCall};
use super::scanner::{Scanner, Start, Trimmer};
use super::xml::{FUNCTION, XmlCall};
use super::{CallSyntax, TOOL_CALL_END, TOOL_CALLS, Tools};

/// Reads the inside of one call.
pub(super) trait CallReader: Send {
    /// Reads what it can. Gives `None` until the call is over, and then any text that turned out to be no call.
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String>;

    /// The reply has ended first: gives any text that may well have been no call.
    fn abandon(&mut self) -> String {
        String::new()
    }
}

pub(super) struct CallParser {
    syntax: CallSyntax,
    tools: Tools,
    /// Whether the answer is either calls or text that must match a format, in which markers mean nothing.
    has_format: bool,
    /// Whether the answer can only be calls.
    is_forced: bool,
    input: Scanner,
    trimmer: Trimmer,
    state: State,
}

enum State {
    /// Before the first text, where only the start of the answer can be a call.
    Start,
    /// Text that may have calls in it.
    Text,
    /// Text that has none.
    Plain,
    /// Between calls, after this marker.
    Wrapper(&'static str),
    Call(Box<dyn CallReader>),
}

impl CallParser {
    pub(super) fn new(syntax: CallSyntax, tools: Tools, has_format: bool, is_forced: bool) -> Self {
        let state = if has_format || syntax == CallSyntax::Llama3 { State::Start } else { State::Text };
        Self { syntax, tools, has_format, is_forced, input: Scanner::default(), trimmer: Trimmer::default(), state }
    }

    pub(super) fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        self.input.push(text);
        while let Some(state) = self.step(parts) {
            self.state = state;
        }
    }

    pub(super) fn flush(&mut self, parts: &mut Vec<Part>) {
        let rest = match &mut self.state {
            // What is held could begin a marker, and where a call is due, it does.
            State::Start | State::Text if self.is_forced || self.trimmer.trims_start => return,
            State::Start | State::Text | State::Plain => self.input.take_all(),
            State::Wrapper(_) => return,
            State::Call(call) => call.abandon(),
        };
        self.write(&rest, parts);
        // After a call, trailing whitespace is markup.
        if !self.trimmer.trims_start {
            Part::Text(self.trimmer.take_held()).append_to(parts);
        }
    }

    /// Gives the next state, or `None` to wait for more input.
    fn step(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        let wrappers = self.syntax.wrappers();
        Some(match &mut self.state {
            State::Start => {
                self.trimmer.push(&self.input.take_while(char::is_whitespace));
                match self.input.start(wrappers) {
                    Start::Marker(marker) => self.after(marker),
                    Start::Other('{') if !self.has_format => {
                        State::Call(Box::new(JsonCall::bare(Arc::clone(&self.tools))))
                    }
                    Start::Other(_) if self.has_format => State::Plain,
                    Start::Other(_) => State::Text,
                    Start::Unknown => return None,
                }
            }
            State::Text => {
                let (text, marker) = self.input.until(wrappers);
                self.write(&text, parts);
                self.after(marker?)
            }
            State::Plain => {
                let text = self.input.take_all();
                self.write(&text, parts);
                return None;
            }
            State::Wrapper(last) => match self.input.start(wrappers) {
                Start::Marker(marker) => self.after(marker),
                Start::Other('{') => State::Call(Box::new(JsonCall::default())),
                Start::Other(first) if *last == TOOL_CALLS && Tool::is_name_character(first) => {
                    State::Call(Box::<MistralCall>::default())
                }
                // Calls may come as a list.
                Start::Other(_) => match self.input.next_if(|next| next.is_whitespace() || "[],;".contains(next)) {
                    Some(_) => State::Wrapper(last),
                    None => State::Text,
                },
                Start::Unknown => return None,
            },
            State::Call(call) => match call.read(&mut self.input, parts)? {
                text if text.is_empty() => {
                    self.forget_spaces();
                    State::Wrapper("")
                }
                text => {
                    self.write(&text, parts);
                    State::Text
                }
            },
        })
    }

    fn after(&mut self, marker: &'static str) -> State {
        self.forget_spaces();
        match marker {
            TOOL_CALL_END => State::Text,
            FUNCTION => State::Call(Box::new(XmlCall::new(Arc::clone(&self.tools)))),
            _ => State::Wrapper(marker),
        }
    }

    fn forget_spaces(&mut self) {
        self.trimmer.take_held();
        self.trimmer.trims_start = true;
    }

    fn write(&mut self, text: &str, parts: &mut Vec<Part>) {
        Part::Text(self.trimmer.push(text)).append_to(parts);
    }
}
