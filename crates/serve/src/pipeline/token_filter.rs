//! `bad_words` and `allowed_token_ids`, as token masks that are laid over those of any grammar.
//!
//! Words are matched in the bytes of the output. Banning only each word's usual tokens would not do, since a model that
//! wants a word then spells it in other pieces.

use std::collections::HashSet;
use std::sync::Arc;

use aho_corasick::Anchored;
use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::nfa::contiguous::NFA;
use hilt_executor::{Constraint, Guide, Refusal, TokenMask};
use hilt_protocol::ApiError;

use super::prompt::refusal_error;
use crate::text::Tokenizer;

pub(super) const MAX_BAD_WORDS: usize = 4096;

/// What all the choices of a job share.
pub(super) struct TokenFilter {
    tokenizer: Arc<Tokenizer>,
    /// An automaton over the banned words. Its state tracks which word prefixes the output currently ends with.
    words: NFA,
    start: StateID,
    /// The tokens allowed when the output does not end with a prefix of a banned word.
    base: TokenMask,
}

impl TokenFilter {
    /// This scans the whole vocabulary, so it should run on the text workers.
    pub(super) fn new(
        tokenizer: Arc<Tokenizer>,
        vocab_size: usize,
        bad_words: &[String],
        allowed_tokens: &[u32],
    ) -> Result<Self, ApiError> {
        if let Some(&token) = allowed_tokens.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(refusal_error(Refusal::UnknownToken { field: "allowed_token_ids", token, vocab_size }, false));
        }
        let words = NFA::builder().prefilter(false).build(bad_words);
        let words = words.map_err(|cause| ApiError::invalid("bad_words", cause))?;
        let start = words.start_state(Anchored::No).map_err(|cause| ApiError::invalid("bad_words", cause))?;
        let candidates: TokenMask = match allowed_tokens {
            [] => (0..vocab_size as u32).collect(),
            listed => listed.iter().copied().collect(),
        };
        let mut filter = Self { tokenizer, words, start, base: TokenMask::from_iter([]) };

        // A control token is not text, so only a word that spells all of it bans it.
        let spellings: HashSet<&[u8]> = bad_words.iter().map(String::as_bytes).collect();
        let vocabulary = filter.tokenizer.vocabulary();
        let is_allowed = |&token: &u32| match vocabulary.is_control(token) {
            true => !spellings.contains(vocabulary.bytes(token)),
            false => filter.state_after(start, token).is_some(),
        };
        filter.base = candidates.tokens().filter(is_allowed).collect();
        Ok(filter)
    }

    /// Allows what both this and `inner` allow.
    pub(super) fn constrain(self: &Arc<Self>, inner: Option<Constraint>) -> Constraint {
        let filter = Arc::clone(self);
        Constraint::new(move || FilterGuide {
            filter: Arc::clone(&filter),
            state: filter.start,
            inner: inner.as_ref().map(Constraint::start),
        })
    }

    /// `None` if the token would complete a word.
    fn state_after(&self, state: StateID, token: u32) -> Option<StateID> {
        let vocabulary = self.tokenizer.vocabulary();
        if vocabulary.is_control(token) {
            return Some(state);
        }
        vocabulary.bytes(token).iter().try_fold(state, |state, &byte| {
            Some(self.words.next_state(Anchored::No, state, byte)).filter(|&next| !self.words.is_match(next))
        })
    }

    /// Takes out of the mask the tokens that would complete a word which the output has begun.
    fn ban_completions(&self, state: StateID, mask: &mut [u32]) {
        // A token whose first byte continues no partial match behaves as it does in the start state, which `base`
        // already covers.
        let continues_word: [bool; 256] = std::array::from_fn(|byte| {
            let next = |state| self.words.next_state(Anchored::No, state, byte as u8);
            next(state) != next(self.start)
        });
        for token in self.base.tokens() {
            let first_byte = self.tokenizer.vocabulary().bytes(token).first();
            if first_byte.is_some_and(|&byte| continues_word[usize::from(byte)])
                && self.state_after(state, token).is_none()
                && let Some(word) = mask.get_mut(token as usize / 32)
            {
                *word &= !(1 << (token % 32));
            }
        }
    }
}

struct FilterGuide {
    filter: Arc<TokenFilter>,
    state: StateID,
    inner: Option<Box<dyn Guide>>,
}

impl Guide for FilterGuide {
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String> {
        let filter = &self.filter;
        if let Some(token) = token {
            self.state = filter.state_after(self.state, token).unwrap_or(filter.start);
        }
        let mut mask = filter.base.0.to_vec();
        if let Some(inner) = &mut self.inner {
            let TokenMask(inner) = inner.next_mask(token)?;
            mask = mask.iter().zip(inner.iter()).map(|(own, other)| own & other).collect();
        }
        if self.state != filter.start {
            filter.ban_completions(self.state, &mut mask);
        }
        if mask.iter().all(|&word| word == 0) {
            return Err("`bad_words` or `allowed_token_ids` rules out every token that could come next".into());
        }
        Ok(TokenMask(mask.into()))
    }
}
