//! The parser for replies that are only text.

use std::sync::Arc;

use hilt_protocol::reply::Part;

use super::{Ending, ReplyParser};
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
            Part::Text(self.detokenizer.push(vocabulary, token)).append_to(parts);
        }
    }

    fn flush(&mut self, _: Ending, parts: &mut Vec<Part>) {
        Part::Text(self.detokenizer.flush()).append_to(parts);
    }
}
