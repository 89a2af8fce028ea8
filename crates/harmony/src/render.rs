//! A conversation, written as Harmony messages.

use hilt_protocol::conversation::{Conversation, Message, ReasoningEffort, ResponseFormat, Role, Tool};

use crate::{Marker, typescript};

/// A prompt whose text is not yet tokenized.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt(pub(crate) Vec<Piece>);

/// A piece of a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Piece {
    /// A control token.
    Marker(Marker),
    /// Plain text, whatever it looks like.
    Text(String),
}

/// The contents of the system message, which the server controls. A client's instructions go in the developer message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SystemMessage {
    /// The first line of the system message.
    pub identity: String,
    /// Today, as `YYYY-MM-DD`.
    pub date: Option<String>,
}

impl Default for SystemMessage {
    /// The system message that the model was trained with.
    fn default() -> Self {
        Self { identity: "You are ChatGPT, a large language model trained by OpenAI.".into(), date: None }
    }
}

/// Writes the prompt. Reasoning is kept only after the last final answer, which is the turn in progress.
///
/// With `continue_final_message`, the last message is left open.
pub fn render(conversation: &Conversation, system: &SystemMessage) -> Prompt {
    write(conversation, system, usize::MAX)
}

/// Like `render`, but returns `None` if the text exceeds `max_bytes`. Tool schemas can expand to far more than their
/// own size, so rendering stops at that limit.
pub fn render_within(conversation: &Conversation, system: &SystemMessage, max_bytes: usize) -> Option<Prompt> {
    let prompt = write(conversation, system, max_bytes);
    (prompt.texts().map(str::len).sum::<usize>() <= max_bytes).then_some(prompt)
}

fn write(conversation: &Conversation, system: &SystemMessage, max_bytes: usize) -> Prompt {
    let messages = &conversation.messages;
    let leading = messages.iter().take_while(|message| matches!(message.role, Role::System | Role::Developer)).count();
    let finished = messages.len().saturating_sub(conversation.continue_final_message.into());
    let last_answer = messages[..finished].iter().rposition(is_answer);

    let mut prompt = Prompt::default();
    prompt.message("system", None, system_text(conversation, system));
    let developer = developer_text(&messages[..leading], conversation, max_bytes);
    if !developer.is_empty() {
        prompt.message("developer", None, developer);
    }
    for (index, message) in messages.iter().enumerate().skip(leading) {
        let content = message.content.as_str();
        let name = message.name.as_deref().map(clean_name);
        match message.role {
            // Keep a later instruction in place, since moving it to the front would invalidate the prefix cache.
            Role::System | Role::Developer => prompt.message("developer", None, instructions(content)),
            Role::User => prompt.message(&name.map_or("user".into(), |name| format!("user:{name}")), None, content),
            Role::Assistant => prompt.assistant(message, Some(index) > last_answer),
            Role::Tool => {
                prompt.message(
                    &format!("functions.{} to=assistant", name.unwrap_or_default()),
                    Some("commentary"),
                    content,
                );
            }
        }
    }
    if conversation.continue_final_message {
        prompt.0.pop_if(|last| *last == Piece::Marker(Marker::End));
    } else if conversation.add_generation_prompt {
        prompt.0.extend([Piece::Marker(Marker::Start), Piece::Text("assistant".into())]);
    }
    prompt
}

/// Whether the message is a final answer. A reply that was cut short during its reasoning is not.
fn is_answer(message: &Message) -> bool {
    message.role == Role::Assistant
        && message.tool_calls.is_empty()
        && !(message.content.is_empty() && message.reasoning.is_some())
}

/// Truncates a name at any marker that another server let into it, and replaces whitespace so that it is one word in
/// the header.
fn clean_name(name: &str) -> String {
    name.split("<|").next().unwrap_or_default().replace(char::is_whitespace, "_")
}

fn system_text(conversation: &Conversation, system: &SystemMessage) -> String {
    let mut text = format!("{}\nKnowledge cutoff: 2024-06", system.identity);
    text.extend(system.date.iter().map(|date| format!("\nCurrent date: {date}")));
    text += match conversation.reasoning_effort.unwrap_or(ReasoningEffort::Low) {
        ReasoningEffort::None => "",
        ReasoningEffort::Minimal | ReasoningEffort::Low => "\n\nReasoning: low",
        ReasoningEffort::Medium => "\n\nReasoning: medium",
        ReasoningEffort::High | ReasoningEffort::XHigh | ReasoningEffort::Max => "\n\nReasoning: high",
    };
    text += "\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.";
    if !conversation.tools.is_empty() {
        text += "\nCalls to these tools must go to the commentary channel: 'functions'.";
    }
    text
}

fn developer_text(leading: &[Message], conversation: &Conversation, max_bytes: usize) -> String {
    let given: Vec<&str> =
        leading.iter().map(|message| message.content.as_str()).filter(|text| !text.is_empty()).collect();
    let mut sections = Vec::new();
    if !given.is_empty() {
        sections.push(instructions(&given.join("\n\n")));
    }
    if !conversation.tools.is_empty() {
        sections.push(tools_section(&conversation.tools, max_bytes));
    }
    if let Some(ResponseFormat::JsonSchema { name, description, schema }) = &conversation.response_format {
        let name = name.as_deref().unwrap_or("response");
        let comment = comment(description.as_deref());
        sections.push(format!("# Response Formats\n\n## {name}\n\n{comment}{schema}"));
    }
    sections.join("\n\n")
}

fn instructions(text: &str) -> String {
    format!("# Instructions\n\n{text}")
}

fn tools_section(tools: &[Tool], max_bytes: usize) -> String {
    let mut budget = typescript::Budget::new(max_bytes);
    let mut text = String::from("# Tools\n\n## functions\n\nnamespace functions {\n\n");
    for Tool { name, description, parameters, .. } in tools {
        text += &format!("{}type {name} = (", comment(description.as_deref()));
        if let Some(schema) = parameters {
            text += "_: ";
            typescript::write(schema, &mut budget, &mut text);
        }
        text += ") => any;\n\n";
    }
    text + "} // namespace functions"
}

fn comment(text: Option<&str>) -> String {
    text.unwrap_or_default().lines().map(|line| format!("// {line}\n")).collect()
}

impl Prompt {
    /// The text between its markers.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|piece| if let Piece::Text(text) = piece { Some(text.as_str()) } else { None })
    }

    fn message(&mut self, author: &str, channel: Option<&str>, content: impl Into<String>) {
        self.push(Marker::Start, author);
        if let Some(channel) = channel {
            self.push(Marker::Channel, channel);
        }
        self.push(Marker::Message, content);
        self.0.push(Piece::Marker(Marker::End));
    }

    fn assistant(&mut self, message: &Message, keeps_reasoning: bool) {
        if let Some(reasoning) = message.reasoning.as_ref().filter(|_| keeps_reasoning) {
            self.message("assistant", Some("analysis"), reasoning);
        }
        if is_answer(message) {
            self.message("assistant", Some("final"), &message.content);
        } else if !message.content.is_empty() {
            self.message("assistant", Some("commentary"), &message.content);
        }
        for call in &message.tool_calls {
            self.push(Marker::Start, format!("assistant to=functions.{}", clean_name(&call.name)));
            self.push(Marker::Channel, "commentary ");
            self.push(Marker::Constrain, "json");
            self.push(Marker::Message, &call.arguments);
            self.0.push(Piece::Marker(Marker::Call));
        }
    }

    fn push(&mut self, marker: Marker, text: impl Into<String>) {
        self.0.extend([Piece::Marker(marker), Piece::Text(text.into())]);
    }
}
