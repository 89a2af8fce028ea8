//! Splits reasoning, such as `<think>…</think>`, off the start of a reply, and wherever the model opens it again.

use hilt_protocol::reply::Part;

use super::scanner::{Scanner, Start, Trimmer};

/// The markers around a model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThinkTags {
    /// What the model writes before `open`, and before its answer if the prompt closed the reasoning. It is a line
    /// break, or empty.
    pub(super) lead: &'static str,
    pub(crate) open: &'static str,
    /// A word that follows `open`, and ends its line. It may be empty.
    pub(crate) label: &'static str,
    pub(crate) close: &'static str,
    /// What the model may write between its reasoning and its answer, as a terminal of a Lark grammar.
    pub(super) gap: &'static str,
    /// Whether the model also opens reasoning in the middle of its answer, or after a prompt that closed it.
    pub(super) may_reopen: bool,
}

impl ThinkTags {
    /// Qwen3 writes two line breaks after its reasoning. SmolLM3 writes one, and goes astray if it is made to write two.
    pub(crate) const THINK: Self =
        Self { lead: "", open: "<think>", label: "", close: "</think>", gap: r"/\n\n?/", may_reopen: false };
    /// For a model whose answer may follow its reasoning with no line break.
    pub(crate) const UNSPACED: Self = Self { gap: r"/\n{0,2}/", ..Self::THINK };
    pub(crate) const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]", gap: "\"\"", ..Self::THINK };
    pub(crate) const GEMMA4: Self =
        Self { open: "<|channel>", label: "thought", close: "<channel|>", may_reopen: true, ..Self::MISTRAL };
    pub(crate) const ALL: [Self; 3] = [Self::THINK, Self::MISTRAL, Self::GEMMA4];

    /// All that opens the reasoning, but for its line break.
    pub(crate) fn opening(&self) -> String {
        format!("{}{}", self.open, self.label)
    }
}

/// Up to this many line breaks after the reasoning are markup rather than answer text.
const MAX_GAP: usize = 2;
/// The most call markers in unclosed reasoning that are tried as the start of a call. Each attempt parses the rest of
/// the reply.
const MAX_MENTIONS: usize = 32;

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thinking {
    Never,
    /// The model reasons, but the prompt has closed the reasoning.
    Closed,
    /// The reply has reasoning only if the model opens it.
    Optional,
    /// The prompt has already opened the reasoning.
    Open,
}

pub(super) struct ThinkParser {
    tags: ThinkTags,
    /// The tag that closes the reasoning, and then the markers that can open a call.
    markers: Vec<&'static str>,
    /// How many line breaks after the reasoning are markup.
    max_gap: usize,
    input: Scanner,
    state: State,
}

enum State {
    /// The reply has had only these spaces so far.
    Start {
        spaces: String,
        is_open: bool,
    },
    /// After the opening tag, where its label may come.
    Label,
    Reasoning(Trimmer),
    /// Reasoning from the first marker of a call on. It is held back, since the call is real if the reasoning never closes.
    MaybeCalls(Trimmer, String),
    /// Up to this many more line breaks are skipped as markup.
    Gap(usize),
    Answer,
}

impl ThinkParser {
    pub(super) fn new(thinking: Thinking, tags: ThinkTags, call_openers: &[&'static str]) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answer,
            Thinking::Closed => State::Gap(tags.lead.len()),
            _ => State::Start { spaces: String::new(), is_open: thinking == Thinking::Open },
        };
        Self {
            tags,
            markers: [&[tags.close], call_openers].concat(),
            max_gap: MAX_GAP,
            input: Scanner::default(),
            state,
        }
    }

    pub(super) fn tags(&self) -> ThinkTags {
        self.tags
    }

    /// Reads what follows as reasoning, since the model has written the opening tag in its answer.
    pub(super) fn reopen(&mut self) {
        // Line breaks in the middle of an answer belong to it.
        self.max_gap = 0;
        self.state = State::Label;
    }

    pub(super) fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Start { is_open: true, .. } | State::Reasoning(_) | State::MaybeCalls(..))
    }

    /// Appends reasoning to `parts`, and gives the text that belongs to the answer.
    pub(super) fn push(&mut self, text: &str, parts: &mut Vec<Part>) -> String {
        self.input.push(text);
        let mut answer = String::new();
        loop {
            self.state = match &mut self.state {
                State::Start { spaces, is_open } => {
                    *spaces += &self.input.take_while(char::is_whitespace);
                    match self.input.start(&[self.tags.open]) {
                        Start::Unknown => return answer,
                        Start::Other(_) if !*is_open => {
                            answer = std::mem::take(spaces);
                            State::Answer
                        }
                        Start::Marker(_) if !self.tags.label.is_empty() => State::Label,
                        _ => State::Reasoning(Trimmer::trimming_start()),
                    }
                }
                State::Label => match self.input.start(&[self.tags.label]) {
                    Start::Unknown => return answer,
                    _ => State::Reasoning(Trimmer::trimming_start()),
                },
                State::Reasoning(trimmer) => {
                    let (text, marker) = self.input.until(&self.markers);
                    Part::Reasoning(trimmer.push(&text)).append_to(parts);
                    match marker {
                        None => return answer,
                        Some(marker) if marker == self.tags.close => State::Gap(self.max_gap),
                        Some(opener) => State::MaybeCalls(std::mem::take(trimmer), opener.into()),
                    }
                }
                State::MaybeCalls(trimmer, held) => {
                    let (text, close) = self.input.until(&[self.tags.close]);
                    *held += &text;
                    if close.is_none() {
                        return answer;
                    }
                    Part::Reasoning(trimmer.push(held)).append_to(parts);
                    State::Gap(self.max_gap)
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

    /// Like `push`, for the text that was held back. `starts_with_call` says whether text that begins at a call marker
    /// is a real call.
    pub(super) fn flush(&mut self, starts_with_call: impl Fn(&str) -> bool, parts: &mut Vec<Part>) -> String {
        let rest = self.input.take_all();
        match &mut self.state {
            State::Start { spaces, is_open: false } => return std::mem::take(spaces) + &rest,
            State::Reasoning(trimmer) => Part::Reasoning(trimmer.push(&rest)).append_to(parts),
            State::MaybeCalls(trimmer, held) => {
                let mut text = std::mem::take(held) + &rest;
                // Reasoning may mention a marker before it comes to the call.
                let is_opener = |at: &usize| self.markers[1..].iter().any(|opener| text[*at..].starts_with(opener));
                let openers = text.char_indices().map(|(at, _)| at).filter(is_opener);
                let start = openers.take(MAX_MENTIONS).find(|&at| starts_with_call(&text[at..]));
                let calls = text.split_off(start.unwrap_or(text.len()));
                Part::Reasoning(trimmer.push(&text)).append_to(parts);
                return calls;
            }
            State::Label => {}
            _ => Part::Reasoning(rest).append_to(parts),
        }
        String::new()
    }
}
