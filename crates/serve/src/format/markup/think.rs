//! Splits `<think>…</think>` off the start of a reply.

use hilt_protocol::reply::Part;

use super::scanner::{Scanner, Start, Trimmer};

pub(crate) const THINK: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
/// What models write between their reasoning and their answer.
pub(super) const GAP: &str = "\n\n";

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thinking {
    Never,
    /// If the model opens it.
    Optional,
    /// The prompt has opened it.
    Open,
}

pub(super) struct ThinkParser {
    input: Scanner,
    state: State,
}

enum State {
    /// Nothing but these spaces so far.
    Start {
        spaces: String,
        is_open: bool,
    },
    Reasoning(Trimmer),
    /// Up to this many line breaks are still markup.
    Gap(usize),
    Answer,
}

impl ThinkParser {
    pub(super) fn new(thinking: Thinking) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answer,
            _ => State::Start { spaces: String::new(), is_open: thinking == Thinking::Open },
        };
        Self { input: Scanner::default(), state }
    }

    pub(super) fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Start { is_open: true, .. } | State::Reasoning(_))
    }

    /// Appends reasoning to `parts`, and gives the text that belongs to the answer.
    pub(super) fn push(&mut self, text: &str, parts: &mut Vec<Part>) -> String {
        self.input.push(text);
        let mut answer = String::new();
        loop {
            self.state = match &mut self.state {
                State::Start { spaces, is_open } => {
                    *spaces += &self.input.take_while(char::is_whitespace);
                    match self.input.start(&[THINK]) {
                        Start::Unknown => return answer,
                        Start::Other(_) if !*is_open => {
                            answer = std::mem::take(spaces);
                            State::Answer
                        }
                        _ => State::Reasoning(Trimmer::trimming_start()),
                    }
                }
                State::Reasoning(trimmer) => {
                    let (text, end) = self.input.until(&[THINK_END]);
                    Part::Reasoning(trimmer.push(&text)).append_to(parts);
                    if end.is_none() {
                        return answer;
                    }
                    State::Gap(GAP.len())
                }
                State::Gap(_) if self.input.peek().is_none() => return answer,
                State::Gap(left @ 1..) if self.input.next_if(|character| character == '\n').is_some() => {
                    State::Gap(*left - 1)
                }
                State::Gap(_) => State::Answer,
                State::Answer => return answer + &self.input.take_all(),
            };
        }
    }

    /// The same for what was held back.
    pub(super) fn flush(&mut self, parts: &mut Vec<Part>) -> String {
        let rest = self.input.take_all();
        match &mut self.state {
            State::Start { spaces, is_open: false } => return std::mem::take(spaces) + &rest,
            State::Reasoning(trimmer) => Part::Reasoning(trimmer.push(&rest)).append_to(parts),
            _ => Part::Reasoning(rest).append_to(parts),
        }
        String::new()
    }
}
