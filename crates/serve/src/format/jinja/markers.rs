//! Which added tokens delimit a template's turns, though the tokenizer does not call them special.
//!
//! As in `transformers`' `sanitize_control_tokens`, they are those that the template writes or the folder lists. The
//! rest, such as runs of spaces, are ordinary text with an id of its own.

/// `written` has the text of the model's templates, and what they make of a conversation, since a template may put a
/// marker together from pieces. `declared` are the tokens that the model's files name as markers.
pub(super) fn is_turn_marker(token: &str, written: &str, declared: &[String]) -> bool {
    let is_space = |character: char| character.is_whitespace() || character == '▁';
    if declared.iter().any(|marker| marker == token) {
        return !token.chars().all(is_space);
    }
    // A word that happens to be a token, and to be in the template's prose, delimits nothing. Nor does a lone sign.
    let is_markup =
        token.len() > 1 && token.chars().any(|character| !character.is_alphanumeric() && !is_space(character));
    is_markup && !is_inside_turns(token) && (written.contains(token) || names_role(token))
}

/// A model may have been trained on a turn that its template never writes, such as the system's.
fn names_role(token: &str) -> bool {
    let token = token.to_lowercase();
    ["system", "developer", "user", "assistant"].iter().any(|role| token.contains(role))
}

/// Models write these within a turn, clients send them back as text, and templates look for them in that text. They
/// cannot open a turn, so they keep the ids that `transformers` gives them.
fn is_inside_turns(token: &str) -> bool {
    const TOOL_TAGS: [&str; 6] =
        ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<code>", "</code>"];
    TOOL_TAGS.contains(&token) || token.ends_with("think>") || token.ends_with("THINK]")
}
