//! The bytes that each token stands for.

/// A table from token id to bytes. Ids past its end, which padded models can produce, stand for nothing.
pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `id` is `bytes[offsets[id]..offsets[id + 1]]`.
    offsets: Vec<usize>,
    control: Vec<bool>,
    /// SentencePiece puts a space before a text, which decoding takes off again.
    pub(crate) pads_start: bool,
}

/// How a tokenizer spells bytes in its tokens.
enum Spelling {
    /// GPT-2's way: a printable character for each byte.
    ByteLevel,
    /// SentencePiece's way: `▁` for a space, and `<0xAB>` for a byte that has no token.
    SentencePiece,
    /// BERT's way: a token that continues a word has this prefix, and any other follows a space.
    WordPiece(String),
}

impl Vocabulary {
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self, tokenizers::Error> {
        let decoder = serde_json::to_value(tokenizer.get_decoder())?;
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        let step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
        let spelling = if step("ByteLevel").is_some() {
            Spelling::ByteLevel
        } else if step("ByteFallback").or(step("Metaspace")).is_some() {
            Spelling::SentencePiece
        } else if let Some(word_piece) = step("WordPiece") {
            Spelling::WordPiece(word_piece["prefix"].as_str().unwrap_or_default().into())
        } else {
            return Err(format!(
                "the decoder {} is not supported; supported: ByteLevel, ByteFallback, Metaspace, WordPiece",
                decoder["type"]
            )
            .into());
        };
        let pads_start = step("Strip").is_some_and(|strip| strip["start"].as_u64() > Some(0))
            || step("Metaspace").is_some_and(|metaspace| metaspace["prepend_scheme"] != "never")
            || matches!(spelling, Spelling::WordPiece(_));

        let added = tokenizer.get_added_tokens_decoder();
        let len = tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last + 1);
        let mut table = Self { bytes: Vec::new(), offsets: vec![0], control: Vec::new(), pads_start };
        for id in 0..len {
            let bytes = match (added.get(&id), &spelling) {
                (Some(token), Spelling::ByteLevel) => token.content.clone().into_bytes(),
                _ => spelling.bytes(&tokenizer.id_to_token(id).unwrap_or_default()),
            };
            table.bytes.extend(bytes);
            table.offsets.push(table.bytes.len());
            table.control.push(added.get(&id).is_some_and(|token| token.special));
        }
        Ok(table)
    }

    /// One more than the highest id.
    pub(crate) fn len(&self) -> usize {
        self.control.len()
    }

    /// The token's bytes, which need not be whole characters.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.offsets.get(id as usize..id as usize + 2).map_or(&[], |bounds| &self.bytes[bounds[0]..bounds[1]])
    }

    /// Whether the token marks structure, as `<|im_end|>` does, rather than spelling text.
    pub fn is_control(&self, id: u32) -> bool {
        self.control.get(id as usize) == Some(&true)
    }
}

impl Spelling {
    fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => token.chars().map(byte_level).collect::<Option<_>>().unwrap_or_else(|| token.into()),
            Self::SentencePiece => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                hex.and_then(|hex| u8::from_str_radix(hex, 16).ok())
                    .map_or_else(|| token.replace('▁', " ").into(), |byte| vec![byte])
            }
            Self::WordPiece(prefix) => token.strip_prefix(prefix).map_or_else(|| format!(" {token}").into(), Vec::from),
        }
    }
}

/// The character that stands for each byte.
pub(super) fn byte_level_alphabet() -> Vec<char> {
    let mut alphabet = vec!['\0'; 256];
    for character in '\0'..'\u{200}' {
        if let Some(byte) = byte_level(character) {
            alphabet[usize::from(byte)] = character;
        }
    }
    alphabet
}

/// Printable Latin-1 stands for itself, and the other bytes are numbered in order from U+0100.
fn byte_level(character: char) -> Option<u8> {
    match character as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100.. => (0..=0x20).chain(0x7f..=0xa0).chain([0xad]).nth(code as usize - 0x100),
        _ => None,
    }
}
