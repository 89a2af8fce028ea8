//! Byte-pair encoding of a long word, one window at a time. A run of spaces is one word, and so is the whole text for a
//! SentencePiece model.
//!
//! The result is exact. A token sequence is the encoding of its text if each adjacent pair is the encoding of that
//! pair's text, because a merge across two tokens depends on nothing outside them. Each window starts at a token
//! boundary of the previous window. If both windows agree on that token, every adjacent pair comes from a single
//! window, and so meets that condition.

use tokenizers::models::bpe::BPE;
use tokenizers::{Model, ModelWrapper, Token};

/// Far longer than any token.
pub(super) const WINDOW_BYTES: usize = 16 << 10;

/// Gives the tokens of a word to `take`, a window at a time, with the text that their offsets are in.
///
/// Gives `false` if two windows disagreed. Then the tokens are to be discarded, and a larger window tried.
pub(super) fn tokenize<E: From<tokenizers::Error>>(
    model: &ModelWrapper,
    word: &str,
    window_bytes: usize,
    mut take: impl FnMut(&str, &[Token]) -> Result<(), E>,
) -> Result<bool, E> {
    let bpe = match model {
        ModelWrapper::BPE(bpe) if word.len() > window_bytes && !marks_word_edges(bpe) => bpe,
        _ => return take(word, &model.tokenize(word)?).map(|()| true),
    };
    let mut unread = word;
    let mut window = String::new();
    let mut expected_first = None;
    loop {
        while let Some(character) = unread.chars().next().filter(|next| window.len() + next.len_utf8() <= window_bytes)
        {
            let (character, later) = unread.split_at(character.len_utf8());
            if !is_skipped(bpe, character) {
                window += character;
            }
            unread = later;
        }
        let tokens = model.tokenize(&window)?;
        if expected_first.is_some() && expected_first != tokens.first().map(|token| (token.id, token.offsets)) {
            return Ok(false);
        }
        if unread.is_empty() {
            return take(&window, &tokens).map(|()| true);
        }
        // The tokens near the window's end may change with the text after it.
        let settled_bytes = window_bytes - window_bytes / 8;
        let can_start_window = |token: &Token| {
            let (start, end) = token.offsets;
            start > 0 && end <= settled_bytes && window.is_char_boundary(start)
        };
        let Some(shared) = tokens.iter().rposition(can_start_window) else { return Ok(false) };
        take(&window, &tokens[..shared])?;
        let (start, end) = tokens[shared].offsets;
        expected_first = Some((tokens[shared].id, (0, end - start)));
        window.drain(..start);
    }
}

/// Whether the model marks the edges of words. Such a model would treat each window as a separate word.
fn marks_word_edges(bpe: &BPE) -> bool {
    bpe.continuing_subword_prefix.iter().chain(&bpe.end_of_word_suffix).any(|mark| !mark.is_empty())
}

/// A model with no way to write an unknown character skips it, and leaves it out of the offsets too.
fn is_skipped(bpe: &BPE, character: &str) -> bool {
    !bpe.byte_fallback && bpe.unk_token.is_none() && bpe.token_to_id(character).is_none()
}
