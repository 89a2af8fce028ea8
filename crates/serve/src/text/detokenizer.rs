//! Token ids to text, one token at a time.

use super::Vocabulary;

/// Gives text in whole characters. However the tokens are cut up, the pieces join to the lossy UTF-8
/// decoding of all their bytes.
#[derive(Default)]
pub struct Detokenizer {
    /// The start of a character.
    pending: Vec<u8>,
    at_start: bool,
}

impl Detokenizer {
    /// For tokens that begin a text. The default is for tokens that continue one.
    pub fn at_start() -> Self {
        Self { pending: Vec::new(), at_start: true }
    }

    /// Appends to `text` the characters that this token completes.
    pub fn push(&mut self, vocabulary: &Vocabulary, token: u32, text: &mut String) {
        let mut bytes = vocabulary.bytes(token);
        if std::mem::take(&mut self.at_start) && vocabulary.pads_start {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if may_complete { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.pending[..ready]));
        self.pending.drain(..ready);
    }

    /// Appends U+FFFD if the last character was left unfinished.
    pub fn flush(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.pending)));
    }
}
