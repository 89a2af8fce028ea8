//! A GGUF file's list of tokens, and the tokens that its keys give a role.

use hilt_executor::gguf::Metadata;
use serde_json::{Map, Value};

use super::rules::MODEL_KEY;

pub(super) const TOKENS_KEY: &str = "tokenizer.ggml.tokens";
const TYPES_KEY: &str = "tokenizer.ggml.token_type";

/// These are special in Gemma 4's folder. The converter makes them user-defined, so that llama.cpp's parser sees them.
const GEMMA4_MARKERS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenType {
    /// An ordinary token, produced by merges.
    Normal,
    /// A special added token, such as `<|im_end|>`.
    Control,
    /// An added token that is not special, such as `<think>`.
    UserDefined,
    /// SentencePiece's `<0xAB>`.
    Byte,
    /// A filler that pads the list to the size of the model's embedding table. The Hugging Face tokenizer has no such
    /// token.
    Padding,
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) id: u32,
    pub(super) text: &'a str,
    pub(super) token_type: TokenType,
}

/// A special token's role, such as BOS or EOS.
#[derive(Clone, Copy)]
pub(super) struct Role {
    /// The word in its key, `tokenizer.ggml.WORD_token_id`.
    word: &'static str,
    /// The id that SentencePiece gives it, which old files leave out.
    sentencepiece_id: Option<u64>,
}

impl Role {
    pub(super) const UNKNOWN: Self = Self { word: "unknown", sentencepiece_id: Some(0) };
    pub(super) const BOS: Self = Self { word: "bos", sentencepiece_id: Some(1) };
    pub(super) const EOS: Self = Self { word: "eos", sentencepiece_id: Some(2) };

    pub(super) const fn named(word: &'static str) -> Self {
        Self { word, sentencepiece_id: None }
    }

    /// The id that the file gives this role. Some files write -1 or the largest `u32` for none.
    pub(super) fn id(self, metadata: &Metadata) -> Option<u32> {
        let is_sentencepiece = metadata.string(MODEL_KEY) == Ok(Some("llama"));
        let id = match metadata.json(&format!("tokenizer.ggml.{}_token_id", self.word)) {
            Some(id) => id.as_u64(),
            None => self.sentencepiece_id.filter(|_| is_sentencepiece),
        };
        id?.try_into().ok().filter(|&id| id != u32::MAX)
    }

    pub(super) fn token<'a>(self, metadata: &Metadata, tokens: &[Token<'a>]) -> Option<Token<'a>> {
        tokens.get(self.id(metadata)? as usize).copied().filter(|token| token.token_type != TokenType::Padding)
    }
}

/// The roles that templates have variables for. GGUF misspells the separator's key.
const NAMED_ROLES: [(&str, Role); 6] = [
    ("bos_token", Role::BOS),
    ("eos_token", Role::EOS),
    ("unk_token", Role::UNKNOWN),
    ("sep_token", Role::named("seperator")),
    ("pad_token", Role::named("padding")),
    ("mask_token", Role::named("mask")),
];

/// All the tokens, in the order of their ids. A file with no vocabulary has none.
pub(super) fn read_tokens(metadata: &Metadata) -> Result<Vec<Token<'_>>, String> {
    let texts = metadata.strings(TOKENS_KEY)?.unwrap_or_default();
    let type_ids = metadata.integers(TYPES_KEY)?.unwrap_or_else(|| vec![1; texts.len()]);
    if type_ids.len() < texts.len() {
        return Err(format!("{TYPES_KEY} has {} items, but there are {} tokens", type_ids.len(), texts.len()));
    }
    let token = |(id, (text, type_id))| Token { id, text, token_type: TokenType::new(type_id, id, text) };
    let mut tokens = Vec::from_iter((0..).zip(texts.into_iter().zip(type_ids)).map(token));

    // As in `transformers`, a named token is special. But some files assign id 0 to a role that the model lacks, and id
    // 0 is `!` in most vocabularies, so only tokens that look like markup are trusted.
    for id in NAMED_ROLES.iter().filter_map(|(_, role)| role.id(metadata)) {
        let Some(token) = tokens.get_mut(id as usize) else { continue };
        let is_markup = token.text.starts_with(['<', '[']) && token.text.ends_with(['>', ']']);
        if is_markup && matches!(token.token_type, TokenType::Normal | TokenType::UserDefined) {
            token.token_type = TokenType::Control;
        }
    }
    if metadata.string(MODEL_KEY) == Ok(Some("gemma4")) {
        for token in tokens.iter_mut().filter(|token| token.token_type == TokenType::UserDefined) {
            if GEMMA4_MARKERS.contains(&token.text) {
                token.token_type = TokenType::Control;
            }
        }
    }
    Ok(tokens)
}

/// Named special tokens such as `bos_token` and `eos_token`, as template variables.
pub(crate) fn named_tokens(metadata: &Metadata) -> Result<Map<String, Value>, String> {
    let tokens = read_tokens(metadata)?;
    let variable = |(name, role): (&str, Role)| Some((name.into(), role.token(metadata, &tokens)?.text.into()));
    Ok(NAMED_ROLES.into_iter().filter_map(variable).collect())
}

impl TokenType {
    fn new(type_id: u64, id: u32, text: &str) -> Self {
        // Older converters called their padding unknown or user-defined, so it is known by its text too.
        let padding_id = text.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']')?.parse().ok());
        if text.is_empty() || padding_id == Some(id) {
            return Self::Padding;
        }
        match type_id {
            // 2 is the token for unknown characters.
            2 | 3 => Self::Control,
            4 => Self::UserDefined,
            5 => Self::Padding,
            6 => Self::Byte,
            _ => Self::Normal,
        }
    }
}
