//! The parser for replies that are only text.

use std::sync::Arc;

use super::{Part, ReplyParser};
use crate::text::{Detokenizer, Tokenizer};

pub(crate) struct PlainParser {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) detokenizer: Detokenizer,
    pub(crate) skip_control_tokens: bool,
}

impl ReplyParser for PlainParser {
    fn push(&mut self, token: u32, parts: &mut Vec<Part>) {
        let vocabulary = self.tokenizer.vocabulary();
        if !(self.skip_control_tokens && vocabulary.is_control(token)) {
            let mut text = String::new();
            self.detokenizer.push(vocabulary, token, &mut text);
            Part::Text(text).append_to(parts);
        }
    }

    fn flush(&mut self, parts: &mut Vec<Part>) {
        let mut text = String::new();
        self.detokenizer.flush(&mut text);
        Part::Text(text).append_to(parts);
    }
}
