//! Token ids to text, one token at a time.

use hilt_protocol::reply::Utf8Decoder;

use super::Vocabulary;

/// Decodes tokens into whole characters. The concatenated output always equals the lossy UTF-8 decoding of all the
/// tokens' bytes.
#[derive(Default)]
pub(crate) struct Detokenizer {
    decoder: Utf8Decoder,
    at_start: bool,
}

impl Detokenizer {
    /// For tokens that begin a text. The default is for tokens that continue one.
    pub(crate) fn at_start() -> Self {
        Self { decoder: Utf8Decoder::default(), at_start: true }
    }

    /// The characters that this token completes.
    pub(crate) fn push(&mut self, vocabulary: &Vocabulary, token: u32) -> String {
        let mut bytes = vocabulary.bytes(token);
        if std::mem::take(&mut self.at_start) && vocabulary.pads_start {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.decoder.push(bytes)
    }

    /// U+FFFD if the last character was left unfinished, and otherwise nothing.
    pub(crate) fn flush(&mut self) -> String {
        self.decoder.flush()
    }
}
