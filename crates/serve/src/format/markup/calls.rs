//! Extracts tool calls from an answer. The markers around calls never appear in the text output.

use std::sync::Arc;

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;

use super::bare_keys::BareKeysCall;
use super::call_reader::CallReader;
use super::delimited::DelimitedCall;
use super::json::{JsonCall, MarkedJsonCall};
use super::python::PythonCall;
use super::scanner::{Scanner, Start, Trimmer};
use super::syntax::{BareCalls, Body};
use super::tags::TaggedCall;
use super::{CallSyntax, Ending, Tools};

pub(super) struct CallParser {
    syntax: &'static CallSyntax,
    wrappers: Vec<&'static str>,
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
    /// Text that cannot contain calls.
    Plain,
    /// Between calls, inside the markup that wraps them.
    Wrapper {
        /// Whether the opening marker came last, so that a name may follow.
        is_opened: bool,
        /// The text skipped since a `[`. It either opens a list of calls or turns out to be plain text.
        bracketed: String,
    },
    /// After a `[` that may open an unmarked list of calls. Holds the text read so far.
    BareList(String),
    Call(Box<dyn CallReader>),
}

impl CallParser {
    pub(super) fn new(syntax: &'static CallSyntax, tools: Tools, has_format: bool, is_forced: bool) -> Self {
        Self {
            syntax,
            wrappers: syntax.wrappers(),
            tools,
            has_format,
            is_forced,
            input: Scanner::default(),
            trimmer: Trimmer::default(),
            state: if has_format || syntax.bare_calls != BareCalls::Never { State::Start } else { State::Text },
        }
    }

    pub(super) fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        for piece in Scanner::pieces(text) {
            self.input.push(piece);
            while let Some(state) = self.step(parts) {
                self.state = state;
            }
        }
    }

    pub(super) fn flush(&mut self, ending: Ending, parts: &mut Vec<Part>) {
        let is_call_due = self.is_forced || self.trimmer.trims_start;
        let rest = match &mut self.state {
            // The held text could be the start of a marker. Where a call is expected, assume that it is and drop it.
            State::Start | State::Text | State::BareList(_) if is_call_due && ending == Ending::CutShort => return,
            State::Start | State::Text | State::Plain => self.input.take_all(),
            State::BareList(held) => std::mem::take(held),
            State::Wrapper { .. } => return,
            State::Call(call) => call.end(ending, &mut self.input, parts),
        };
        self.write(&rest, parts);
        // After a call, trailing whitespace is markup.
        if !self.trimmer.trims_start {
            Part::Text(self.trimmer.take_held()).append_to(parts);
        }
    }

    pub(super) fn is_in_call(&self) -> bool {
        matches!(self.state, State::Call(_))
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
        let wrappers = &self.wrappers;
        Some(match &mut self.state {
            State::Start => {
                self.trimmer.push(&self.input.take_while(char::is_whitespace));
                match self.input.start(wrappers) {
                    Start::Marker(marker) => self.after(marker),
                    Start::Other('{') if !self.has_format => {
                        State::Call(Box::new(JsonCall::bare(Arc::clone(&self.tools), String::new())))
                    }
                    Start::Other('[') if !self.has_format && self.syntax.bare_calls != BareCalls::Object => {
                        self.input.next_if(|_| true);
                        State::BareList("[".into())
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
            State::BareList(held) => {
                *held += &self.input.take_while(char::is_whitespace);
                let is_object_next = self.input.peek()? == '{';
                let held = std::mem::take(held);
                if is_object_next {
                    State::Call(Box::new(JsonCall::bare(Arc::clone(&self.tools), held)))
                } else {
                    self.write(&held, parts);
                    State::Text
                }
            }
            State::Wrapper { is_opened, bracketed } => match self.input.start(wrappers) {
                Start::Marker(marker) => self.after(marker),
                Start::Other('{') => State::Call(Box::new(JsonCall::default())),
                // Python's calls stand in a list, so a name may come anywhere before the closing marker.
                Start::Other(first) if matches!(self.syntax.body, Body::Python) && Tool::is_name_character(first) => {
                    State::Call(Box::new(PythonCall::new(std::mem::take(bracketed), self.syntax.close)))
                }
                Start::Other(first) if *is_opened && bracketed.is_empty() && Tool::is_name_character(first) => {
                    Self::named_call(self.syntax, &self.tools).map_or(State::Text, State::Call)
                }
                // Calls may come as a list.
                Start::Other(next) if next.is_whitespace() || "[],;".contains(next) => {
                    self.input.next_if(|_| true);
                    if next == '[' || !bracketed.is_empty() {
                        bracketed.push(next);
                    }
                    State::Wrapper { is_opened: *is_opened, bracketed: std::mem::take(bracketed) }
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
                    State::Wrapper { is_opened: false, bracketed: String::new() }
                }
                text => {
                    self.write(&text, parts);
                    State::Text
                }
            },
        })
    }

    fn after(&mut self, marker: &'static str) -> State {
        let syntax = self.syntax;
        // These two kinds of call may still turn out to be plain text, which must keep its leading whitespace.
        if let Body::Tags { function_tag, tags } = syntax.body
            && function_tag == Some(marker)
        {
            return State::Call(Box::new(TaggedCall::new(function_tag, tags, Arc::clone(&self.tools))));
        }
        if syntax.bare_calls == (BareCalls::List { prefix: marker }) {
            return State::BareList(marker.into());
        }
        self.forget_spaces();
        if syntax.close == Some(marker) {
            return State::Text;
        }
        match syntax.call_markers() {
            Some(markers) if markers.open == marker => State::Call(Box::new(DelimitedCall::new(markers))),
            Some(markers) if markers.close == marker => State::Wrapper { is_opened: false, bracketed: String::new() },
            _ => State::Wrapper { is_opened: true, bracketed: String::new() },
        }
    }

    /// The reader of a call whose name follows the opening marker, if the syntax has such calls.
    fn named_call(syntax: &CallSyntax, tools: &Tools) -> Option<Box<dyn CallReader>> {
        Some(match syntax.body_to_read() {
            Body::MarkedJson { id_marker, arguments_marker } => {
                Box::new(MarkedJsonCall::new([id_marker, arguments_marker]))
            }
            Body::Tags { function_tag: None, tags } => Box::new(TaggedCall::new(None, tags, Arc::clone(tools))),
            Body::BareKeys { quote } => Box::new(BareKeysCall::new(syntax.before_name[0], quote, syntax.close)),
            Body::Delimited(markers) => Box::new(DelimitedCall::new(markers)),
            Body::Json { .. } | Body::Tags { .. } | Body::Python => return None,
        })
    }

    fn forget_spaces(&mut self) {
        self.trimmer.take_held();
        self.trimmer.trims_start = true;
    }

    fn write(&mut self, text: &str, parts: &mut Vec<Part>) {
        Part::Text(self.trimmer.push(text)).append_to(parts);
    }
}
