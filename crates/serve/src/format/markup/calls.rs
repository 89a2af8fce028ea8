//! Splits the calls out of an answer. Their wrappers never reach the text.

use std::sync::Arc;

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;

use super::call_reader::CallReader;
use super::json::{JsonCall, MistralCall};
use super::scanner::{Scanner, Start, Trimmer};
use super::xml::{FUNCTION, XmlCall};
use super::{CallSyntax, Ending, TOOL_CALL_END, TOOL_CALLS, Tools};

const MAX_PIECE_BYTES: usize = 64;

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
    /// Between calls.
    Wrapper {
        last_marker: &'static str,
        /// What has been passed over since a `[`. It opens a list of calls, or else it is text.
        bracketed: String,
    },
    Call(Box<dyn CallReader>),
}

impl CallParser {
    pub(super) fn new(syntax: CallSyntax, tools: Tools, has_format: bool, is_forced: bool) -> Self {
        let state = if has_format || syntax == CallSyntax::Llama3 { State::Start } else { State::Text };
        Self { syntax, tools, has_format, is_forced, input: Scanner::default(), trimmer: Trimmer::default(), state }
    }

    pub(super) fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        // The scanner moves its unread text at each step, so it is given a long text a piece at a time.
        let mut rest = text;
        while !rest.is_empty() {
            let (piece, later) = rest.split_at(rest.ceil_char_boundary(MAX_PIECE_BYTES));
            self.input.push(piece);
            while let Some(state) = self.step(parts) {
                self.state = state;
            }
            rest = later;
        }
    }

    pub(super) fn flush(&mut self, ending: Ending, parts: &mut Vec<Part>) {
        let is_call_due = self.is_forced || self.trimmer.trims_start;
        let rest = match &mut self.state {
            // What is held could begin a marker, and where a call is due, it does.
            State::Start | State::Text if is_call_due && ending == Ending::CutShort => return,
            State::Start | State::Text | State::Plain => self.input.take_all(),
            State::Wrapper { .. } => return,
            State::Call(call) => call.end(ending, &mut self.input, parts),
        };
        self.write(&rest, parts);
        // After a call, trailing whitespace is markup.
        if !self.trimmer.trims_start {
            Part::Text(self.trimmer.take_held()).append_to(parts);
        }
    }

    /// Whether the first thing in `text`, read as a whole answer, is a call.
    pub(super) fn starts_with_call(&self, text: &str) -> bool {
        let mut parser = Self::new(self.syntax, Arc::clone(&self.tools), self.has_format, self.is_forced);
        let mut parts = Vec::new();
        parser.push(text, &mut parts);
        parser.flush(Ending::Finished, &mut parts);
        matches!(parts.first(), Some(Part::ToolCall { .. }))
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
            State::Wrapper { last_marker, bracketed } => match self.input.start(wrappers) {
                Start::Marker(marker) => self.after(marker),
                Start::Other('{') => State::Call(Box::new(JsonCall::default())),
                Start::Other(first)
                    if *last_marker == TOOL_CALLS && bracketed.is_empty() && Tool::is_name_character(first) =>
                {
                    State::Call(Box::<MistralCall>::default())
                }
                // Calls may come as a list.
                Start::Other(next) if next.is_whitespace() || "[],;".contains(next) => {
                    self.input.next_if(|_| true);
                    if next == '[' || !bracketed.is_empty() {
                        bracketed.push(next);
                    }
                    State::Wrapper { last_marker, bracketed: std::mem::take(bracketed) }
                }
                Start::Other(_) => {
                    let text = std::mem::take(bracketed);
                    self.write(&text, parts);
                    State::Text
                }
                Start::Unknown => return None,
            },
            State::Call(call) => match call.read(&mut self.input, parts)? {
                text if text.is_empty() => {
                    self.forget_spaces();
                    State::Wrapper { last_marker: "", bracketed: String::new() }
                }
                text => {
                    self.write(&text, parts);
                    State::Text
                }
            },
        })
    }

    fn after(&mut self, marker: &'static str) -> State {
        // This tag may yet turn out to be text, which keeps the spaces before it.
        if marker == FUNCTION {
            return State::Call(Box::new(XmlCall::new(Arc::clone(&self.tools))));
        }
        self.forget_spaces();
        match marker {
            TOOL_CALL_END => State::Text,
            _ => State::Wrapper { last_marker: marker, bracketed: String::new() },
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
