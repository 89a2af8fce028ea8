//! Which added tokens delimit a template's turns, though the tokenizer does not call them special.
//!
//! As in `transformers`' `sanitize_control_tokens`, they are those that the template writes or the folder lists. The
//! rest, such as runs of spaces, are ordinary text with an id of its own.

/// Whether `token` delimits turns. `written` holds the source of the model's templates and their rendered output, since
/// a template may build a marker from pieces. `declared` lists the tokens that the model's files name as markers.
pub(super) fn is_turn_marker(token: &str, written: &str, declared: &[String]) -> bool {
    let is_space = |character: char| character.is_whitespace() || character == '▁';
    if declared.iter().any(|marker| marker == token) {
        return !token.chars().all(is_space);
    }
    // An ordinary word that is a token and appears in the template's prose is not a marker, nor is a single punctuation
    // character.
    let is_markup =
        token.len() > 1 && token.chars().any(|character| !character.is_alphanumeric() && !is_space(character));
    is_markup && !is_inside_turns(token) && (written.contains(token) || names_role(token))
}

/// Whether the token names a role. A model may have been trained on a role that its template never renders, such as
/// `system`.
fn names_role(token: &str) -> bool {
    let token = token.to_lowercase();
    ["system", "developer", "user", "assistant"].iter().any(|role| token.contains(role))
}

/// Whether the token is a tag used inside a turn. Models generate such tags, clients send them back as text, and
/// templates search that text for them. They cannot open a turn, so they keep the ids that `transformers` gives them.
fn is_inside_turns(token: &str) -> bool {
    const TOOL_TAGS: [&str; 6] =
        ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<code>", "</code>"];
    TOOL_TAGS.contains(&token) || token.ends_with("think>") || token.ends_with("THINK]")
}
