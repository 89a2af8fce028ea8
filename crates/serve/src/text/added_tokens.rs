//! The first step of tokenizing: picking the added tokens out of a text, by the rules of the `tokenizers` crate.

use std::ops::Range;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use tokenizers::AddedToken;

pub(super) enum Piece {
    Token(u32),
    /// A stretch between tokens. It is never empty.
    Text(Range<usize>),
}

pub(super) struct AddedTokens {
    /// In the order of the finder's patterns.
    tokens: Vec<(u32, AddedToken)>,
    finder: AhoCorasick,
}

impl AddedTokens {
    pub(super) fn new(mut tokens: Vec<(u32, AddedToken)>) -> Result<Self, BuildError> {
        tokens.retain(|(_, token)| !token.content.is_empty());
        let patterns = tokens.iter().map(|(_, token)| &token.content);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns)?;
        Ok(Self { tokens, finder })
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = u32> {
        self.tokens.iter().map(|(id, _)| *id)
    }

    /// Visits the pieces of `text` in order. An occurrence of a token that `accepts` rejects is left as text.
    pub(super) fn split<E>(
        &self,
        text: &str,
        accepts: impl Fn(u32, &Range<usize>) -> bool,
        mut visit: impl FnMut(Piece) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut visited = 0;
        for found in self.finder.find_iter(text) {
            let (id, token) = &self.tokens[found.pattern()];
            let Range { mut start, mut end } = found.range();
            let touches_word = || text[..start].ends_with(is_word) || text[end..].starts_with(is_word);
            if !accepts(*id, &found.range()) || (token.single_word && touches_word()) {
                continue;
            }
            if token.lstrip && visited < start {
                start = visited + text[visited..start].trim_end().len();
            }
            if token.rstrip {
                end = text.len() - text[end..].trim_start().len();
            }
            if visited < start {
                visit(Piece::Text(visited..start))?;
            }
            visit(Piece::Token(*id))?;
            visited = end;
        }
        if visited < text.len() {
            visit(Piece::Text(visited..text.len()))?;
        }
        Ok(())
    }
}

fn is_word(character: char) -> bool {
    regex_syntax::try_is_word_character(character).unwrap_or(character.is_alphanumeric())
}
