//! A conversation as no API in particular spells it. Chat formats render it to token ids.

use serde_json::{Map, Value};

/// Everything that decides a chat prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// Variables that any chat template is offered, such as `documents`.
    pub template_options: Map<String, Value>,
    /// Variables that the client made up for the chat template, which is expected to read them.
    pub template_kwargs: Map<String, Value>,
}

impl Conversation {
    /// A conversation that waits for the assistant's reply.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, add_generation_prompt: true, template_options: Map::new(), template_kwargs: Map::new() }
    }
}

/// One turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say. It is always plain text, whatever it looks like.
    pub content: String,
    /// The speaker's name.
    pub name: Option<String>,
}

impl Message {
    /// A turn that is only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), name: None }
    }
}

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The platform's instructions.
    System,
    /// The application's instructions. Formats without this role take it as `System`.
    Developer,
    /// The person.
    User,
    /// The model.
    Assistant,
}
