//! Prefill: ends a template's prompt inside its last message. As in `transformers`, a tag is appended to that message
//! and the rendered prompt is cut at the tag.

use hilt_protocol::conversation::{Message, Role};

pub(super) struct Tag(String);

impl Tag {
    /// Creates a random tag, so that a client cannot forge it. Its trailing space reveals whether the template trims
    /// the message.
    pub(super) fn new() -> Self {
        Self(format!("CONTINUE_{:016X}_HERE ", fastrand::u64(..)))
    }

    /// The messages with the tag after the last one's text.
    pub(super) fn after_text(&self, messages: &[Message]) -> Vec<Message> {
        let mut messages = messages.to_vec();
        if let Some(last) = messages.last_mut() {
            last.content += &self.0;
        }
        messages
    }

    /// The messages with the tag appended to the last one's reasoning.
    pub(super) fn after_reasoning(&self, messages: &[Message]) -> Vec<Message> {
        let mut messages = messages.to_vec();
        if let Some(last) = messages.last_mut() {
            *last.reasoning.get_or_insert_default() += &self.0;
        }
        messages
    }

    /// Returns the text before the tag, or `None` if the template dropped the tag.
    pub(super) fn cut(&self, mut text: String) -> Option<String> {
        let start = text.rfind(self.0.trim_end())?;
        let end = if text[start..].starts_with(&self.0) { start } else { text[..start].trim_end().len() };
        text.truncate(end);
        Some(text)
    }
}

/// The reasoning so far, if the message is the assistant's and its text opens reasoning without closing it.
pub(super) fn open_reasoning<'a>(message: &'a Message, opener: &str, closer: &str) -> Option<&'a str> {
    let reasoning = message.content.trim_start().strip_prefix(opener)?;
    (message.role == Role::Assistant && !reasoning.contains(closer)).then_some(reasoning)
}
