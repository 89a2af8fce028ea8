//! The tokens that end a reply.
//!
//! A folder lists them all in `generation_config.json`, but a GGUF file often keeps only one. So, as in llama.cpp, the
//! others are known by their text.

use hilt_executor::gguf::Metadata;

use super::tokens::{Role, Token, TokenType, read_tokens};

/// The last three end a file or a repository in code completion.
const STOP_ROLES: [Role; 6] = [
    Role::EOS,
    Role::named("eot"),
    Role::named("eom"),
    Role::named("fim_pad"),
    Role::named("fim_rep"),
    Role::named("fim_sep"),
];

const STOP_TEXTS: &[&str] = &[
    // These end a text.
    "</s>",
    "<eos>",
    "[EOS]",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    // These end a turn.
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<|return|>",
    "<|flush|>",
    // These end a turn with a tool call.
    "<|eom_id|>",
    "<|call|>",
    "<|calls|>",
    "<|tool_response>",
    // These end a file or a repository in code completion.
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
];

/// In a vocabulary with one of these pairs, such as gpt-oss's, `<|end|>` ends a message and the turn goes on.
const HARMONY_STOPS: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]];

/// The ids that end a reply, possibly with repeats. The file's tokenizer need not be one that Hilt can build.
pub(crate) fn stop_tokens(metadata: &Metadata) -> Result<Vec<u32>, String> {
    let tokens = read_tokens(metadata)?;
    let known_by_text = Vec::from_iter(tokens.iter().filter(|token| stops_by_text(token)));
    let id_of = |text: &str| known_by_text.iter().find(|token| token.text == text).map(|token| token.id);

    let mut ids = Vec::from_iter(STOP_ROLES.iter().filter_map(|role| role.id(metadata)));
    ids.extend(known_by_text.iter().map(|token| token.id));
    let is_harmony = HARMONY_STOPS.iter().any(|pair| pair.iter().all(|text| id_of(text).is_some()));
    if is_harmony && let Some(message_end) = id_of("<|end|>") {
        ids.retain(|&id| id != message_end);
    }
    Ok(ids)
}

/// `</s>` is also an HTML tag. Qwen has it as a normal token and Gemma as a user-defined one, and neither stops there.
fn stops_by_text(token: &Token<'_>) -> bool {
    match token.token_type {
        TokenType::Control => STOP_TEXTS.contains(&token.text),
        TokenType::UserDefined => token.text != "</s>" && STOP_TEXTS.contains(&token.text),
        TokenType::Normal | TokenType::Byte | TokenType::Padding => false,
    }
}
