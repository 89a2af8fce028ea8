//! Splits off reasoning that a model opens in the middle of its answer, or after a prompt that closed the reasoning.
//!
//! It is looked for only in the text that the calls leave, so that an argument may hold the tags.

use hilt_protocol::reply::Part;

use super::scanner::{Scanner, Start, Trimmer};
use super::think::ThinkTags;

pub(super) struct LaterReasoning {
    tags: ThinkTags,
    input: Scanner,
    state: State,
}

enum State {
    Text,
    /// After the opening tag, where its label may come.
    Label,
    Reasoning(Trimmer),
}

impl LaterReasoning {
    pub(super) fn new(tags: ThinkTags) -> Self {
        Self { tags, input: Scanner::default(), state: State::Text }
    }

    /// Appends `part` to `parts`, with any reasoning in its text split off.
    pub(super) fn push(&mut self, part: Part, parts: &mut Vec<Part>) {
        let Part::Text(text) = part else {
            self.flush(parts);
            return part.append_to(parts);
        };
        for piece in Scanner::pieces(&text) {
            self.input.push(piece);
            while let Some(state) = self.step(parts) {
                self.state = state;
            }
        }
    }

    /// Appends what was held back. Reasoning that is still open ends here.
    pub(super) fn flush(&mut self, parts: &mut Vec<Part>) {
        let rest = self.input.take_all();
        match std::mem::replace(&mut self.state, State::Text) {
            State::Text => Part::Text(rest).append_to(parts),
            State::Label => {}
            State::Reasoning(mut trimmer) => Part::Reasoning(trimmer.push(&rest)).append_to(parts),
        }
    }

    /// Gives the next state, or `None` to wait for more input.
    fn step(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        let ThinkTags { open, label, close, .. } = self.tags;
        Some(match &mut self.state {
            State::Text => {
                let (text, marker) = self.input.until(&[open, close]);
                Part::Text(text).append_to(parts);
                // A closing tag that closes nothing is dropped.
                if marker? == open { State::Label } else { State::Text }
            }
            State::Label => match self.input.start(&[label]) {
                Start::Unknown => return None,
                _ => State::Reasoning(Trimmer::trimming_start()),
            },
            State::Reasoning(trimmer) => {
                let (text, marker) = self.input.until(&[close]);
                Part::Reasoning(trimmer.push(&text)).append_to(parts);
                marker.map(|_| State::Text)?
            }
        })
    }
}
