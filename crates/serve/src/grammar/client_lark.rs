//! Prepares a Lark grammar that a client wrote, so that llguidance can compile it in bounded memory.
//!
//! It becomes a nested grammar of its own, so it cannot reach into the rules around it.

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::schema::{self, Strictness, Style};
use super::translation::Translation;
use super::work::WorkLimit;

const INLINE_SCHEMA: &str = "%json";

/// Defines `rule` as the language of `source`.
///
/// An inline schema is translated by Hilt like any other, since llguidance's own translation has no bound on its size.
pub(super) fn translate(source: &str, rule: &str, work: &WorkLimit<'_>) -> Result<Translation, String> {
    let mut translation = Translation { text: format!("{rule}: @{rule}\n"), ..Translation::default() };
    let mut rewritten = String::with_capacity(source.len());
    let mut regexes = String::new();
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        if let Some((schema, after)) = rest.strip_prefix(INLINE_SCHEMA).map(leading_json).transpose()? {
            let name = format!("{rule}-json{}", translation.nested.len());
            let inner = schema::translate(&schema, "start", Strictness::Strict, &Style::Answer, work)?;
            let text = inner.text + schema::TERMINALS;
            work.spend_bytes(text.len())?;
            rewritten += &format!(" @{name} ");
            translation.nested.push(named(name, text));
            translation.rules += inner.rules;
            rest = after;
            continue;
        }
        let (piece, after) = rest.split_at(piece_len(rest, first));
        match first {
            ':' | '(' | '[' | '~' => translation.rules += 1,
            '/' if !piece.starts_with("//") => regexes += piece,
            _ => {}
        }
        rewritten += piece;
        rest = after;
    }

    // A safeguard in case llguidance delimits a quote or a comment differently from `piece_len`.
    if rewritten.split(INLINE_SCHEMA).skip(1).any(|after| after.trim_start().starts_with('{')) {
        return Err(format!("`{INLINE_SCHEMA} {{` is not supported inside a string, a regex or a comment"));
    }
    schema::count_costly_classes(&regexes)?;
    translation.nested.push(named(rule.into(), rewritten));
    Ok(translation)
}

fn named(name: String, text: String) -> GrammarWithLexer {
    GrammarWithLexer { name: Some(name), ..GrammarWithLexer::from_lark(text) }
}

/// The JSON value that `text` starts with, and what follows it.
fn leading_json(text: &str) -> Result<(Value, &str), String> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok((value, &text[values.byte_offset()..])),
        Some(Err(cause)) => Err(format!("the schema after `{INLINE_SCHEMA}` is not JSON: {cause}")),
        None => Err(format!("a schema must follow `{INLINE_SCHEMA}`")),
    }
}

/// The length of the comment, string, regex with its flags, or special token that `text` starts with, or else of its
/// first character.
fn piece_len(text: &str, first: char) -> usize {
    let inside = &text[first.len_utf8()..];
    let end = match first {
        '#' => text.find('\n'),
        '/' if inside.starts_with('/') => text.find('\n'),
        '"' => closed_at(inside, '"').map(|end| end + 2),
        '/' => closed_at(inside, '/').map(|end| {
            let flags = text[end + 2..].bytes().take_while(|flag| b"imslux".contains(flag));
            end + 2 + flags.count()
        }),
        '<' => match inside.find(|next: char| next.is_whitespace() || "<>".contains(next)) {
            Some(end) if inside[end..].starts_with('>') => Some(end + 2),
            _ => Some(1),
        },
        _ => Some(first.len_utf8()),
    };
    end.unwrap_or(text.len())
}

/// Where the first `quote` is that no backslash escapes.
pub(super) fn closed_at(text: &str, quote: char) -> Option<usize> {
    let mut is_escaped = false;
    text.find(|character| {
        let is_end = character == quote && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_end
    })
}
