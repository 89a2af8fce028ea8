//! Token ids to the parts of a reply, one token at a time.

use std::collections::HashSet;
use std::sync::Arc;

use hilt_protocol::reply::{Part, Utf8Decoder};

use crate::header::{Fields, Header};
use crate::{Encoding, Marker};

/// No real header is this long, so a longer one means that the model omitted `<|message|>`.
const MAX_HEADER_BYTES: usize = 256;

/// Parses the tokens that follow a prompt's `<|start|>assistant`.
///
/// Models garble this format, so nothing is an error: each message is classified by the best reading of its header.
/// Control tokens never appear in a part. The work per token is bounded, so a reply takes linear time.
pub struct Parser {
    encoding: Encoding,
    functions: Arc<HashSet<String>>,
    decoder: Utf8Decoder,
    state: State,
    /// Whether there has been any text, and any reasoning. Messages of one kind are joined by a line break.
    has_written: [bool; 2],
}

enum State {
    Header(Header),
    Body { kind: Kind, is_empty: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Text,
    Reasoning,
    Call,
}

impl Parser {
    /// Only messages addressed to one of `functions` are calls. A message to any other recipient is reasoning, or text
    /// if it is on the `final` channel.
    pub fn new(encoding: Encoding, functions: Arc<HashSet<String>>) -> Self {
        let state = State::Header(Header::new(false));
        Self { encoding, functions, decoder: Utf8Decoder::default(), state, has_written: [false; 2] }
    }

    /// Appends the parts that this token completes.
    pub fn push(&mut self, token: u32, parts: &mut Vec<Part>) {
        let marker = self.encoding.marker(token);
        let text = match marker {
            Some(_) => self.decoder.flush(),
            None => self.decoder.push(self.encoding.vocabulary.text_bytes(token)),
        };
        self.write(text, parts);
        match (marker, &mut self.state) {
            (None, _) | (Some(Marker::Message | Marker::Constrain), State::Body { .. }) => {}
            (Some(Marker::Start | Marker::End | Marker::Call | Marker::Return), _) => self.end_message(parts),
            (Some(Marker::Channel), State::Body { .. }) => {
                self.end_message(parts);
                self.push(token, parts);
            }
            (Some(marker @ (Marker::Channel | Marker::Constrain)), State::Header(header)) => header.push_marker(marker),
            (Some(Marker::Message), State::Header(header)) => {
                let fields = header.read();
                self.begin_body(&fields, parts);
            }
        }
        if matches!(&self.state, State::Header(header) if header.len > MAX_HEADER_BYTES) {
            self.salvage_header(parts);
        }
    }

    /// The reply is over: appends whatever was held back.
    pub fn flush(&mut self, parts: &mut Vec<Part>) {
        let text = self.decoder.flush();
        self.write(text, parts);
        self.end_message(parts);
    }

    /// Whether the next token would be reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Body { kind: Kind::Reasoning, .. })
    }

    fn end_message(&mut self, parts: &mut Vec<Part>) {
        self.salvage_header(parts);
        self.state = State::Header(Header::new(true));
    }

    /// Recovers content from a header that was never closed by `<|message|>`.
    fn salvage_header(&mut self, parts: &mut Vec<Part>) {
        let State::Header(header) = &self.state else { return };
        let fields = header.read();
        if fields.leftover.is_empty() {
            self.state = State::Header(Header::new(true));
        } else {
            self.begin_body(&fields, parts);
            self.write(fields.leftover, parts);
        }
    }

    fn begin_body(&mut self, fields: &Fields, parts: &mut Vec<Part>) {
        let recipient = fields.recipient.as_deref().filter(|name| !["assistant", "user", "all"].contains(name));
        let function = recipient.map(|name| name.strip_prefix("functions.").unwrap_or(name));
        let kind = match (function, fields.channel.as_deref()) {
            (Some(name), _) if self.functions.contains(name) => {
                Part::ToolCall { name: name.into(), arguments: String::new() }.append_to(parts);
                Kind::Call
            }
            (_, Some("final")) => Kind::Text,
            // Commentary with no recipient is a preamble, which the user is meant to see.
            (None, Some("commentary") | None) if !fields.is_foreign => Kind::Text,
            _ => Kind::Reasoning,
        };
        self.state = State::Body { kind, is_empty: true };
    }

    fn write(&mut self, mut text: String, parts: &mut Vec<Part>) {
        match &mut self.state {
            _ if text.is_empty() => {}
            State::Header(header) => header.push_text(&text),
            State::Body { kind: Kind::Call, .. } => Part::Arguments(text).append_to(parts),
            State::Body { kind, is_empty } => {
                let has_written = std::mem::replace(&mut self.has_written[*kind as usize], true);
                if std::mem::take(is_empty) && has_written {
                    text.insert(0, '\n');
                }
                if *kind == Kind::Text { Part::Text(text) } else { Part::Reasoning(text) }.append_to(parts);
            }
        }
    }
}
