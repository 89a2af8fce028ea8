//! Looks for a request's tools in the text that a template has written.

use hilt_protocol::conversation::{Message, Tool};

use crate::text::ESCAPE;

/// A shorter phrase could be in a template's own prose by chance.
const MIN_PHRASE_BYTES: usize = 16;

/// Whether `text` contains every tool's name. Each search starts at the previous match, so a list of tools is scanned
/// only once.
pub(super) fn names_every_tool(text: &str, tools: &[Tool]) -> bool {
    // A name may have a slash, which is escaped where Hilt describes the tool.
    let text = text.replace(ESCAPE, "");
    let mut from = 0;
    tools.iter().all(|tool| {
        let found = text[from..].find(&tool.name).map(|offset| from + offset).or_else(|| text.find(&tool.name));
        from = found.unwrap_or(0);
        found.is_some()
    })
}

/// Whether `text` contains a phrase from a tool's description that did not come from `messages`. A false result is
/// inconclusive, since the tools may have no suitable phrase.
pub(super) fn surely_describes(text: &str, tools: &[Tool], messages: &[Message]) -> bool {
    // Templates escape quotes, line breaks and the like in many ways, so a phrase has none of those.
    let may_be_escaped = |character: char| !character.is_ascii_alphanumeric() && character != ' ';
    let descriptions = tools.iter().filter_map(|tool| tool.description.as_deref());
    let mut phrases = descriptions.flat_map(|description| description.split(may_be_escaped)).map(str::trim);
    let Some(phrase) = phrases.find(|phrase| phrase.len() >= MIN_PHRASE_BYTES) else { return false };
    let has_phrase = |message: &Message| {
        message.content.contains(phrase)
            || message.reasoning.as_deref().is_some_and(|reasoning| reasoning.contains(phrase))
            || message.tool_calls.iter().any(|call| call.arguments.contains(phrase))
    };
    text.contains(phrase) && !messages.iter().any(has_phrase)
}
