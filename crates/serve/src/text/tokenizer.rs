//! Text to token ids. No other module touches the `tokenizers` crate's types but `vocabulary`.

use std::borrow::Cow;

use aho_corasick::AhoCorasick;
use hilt_protocol::ApiError;
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::Vocabulary;

/// Put inside a control token's text, it keeps the tokenizer from recognising it. It is made of Unicode
/// noncharacters, which text does not carry, and is removed once control tokens have been picked out. A
/// client that types it gains nothing: it is only removed.
pub(crate) const ESCAPE: &str = "\u{fdd0}\u{fde7}\u{fdd9}";

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    control_texts: Vec<String>,
    control_finder: AhoCorasick,
    /// The punctuation that control tokens open with, such as `<` and `|`.
    openers: Vec<char>,
    /// What the tokenizer puts before and after a raw prompt, such as BOS.
    affixes: [Vec<u32>; 2],
}

impl Tokenizer {
    /// Reads the contents of a `tokenizer.json`.
    pub fn from_json(json: &str) -> Result<Self, tokenizers::Error> {
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        // Some files keep the settings that they were trained with.
        inner.with_padding(None).with_truncation(None)?;

        let added = inner.get_added_tokens_decoder().into_values();
        let control_texts: Vec<String> = added.filter(|token| token.special).map(|token| token.content).collect();
        let openers = control_texts.iter().flat_map(|text| text.chars().take(2));
        let mut openers: Vec<char> =
            openers.filter(|&opener| !opener.is_alphanumeric() && !"_/".contains(opener)).collect();
        openers.sort_unstable();
        openers.dedup();
        let probe = inner.encode_fast("a", true)?;
        let marked = || probe.get_ids().iter().zip(probe.get_special_tokens_mask());
        let prefix: Vec<u32> = marked().take_while(|(_, added)| **added == 1).map(|(&id, _)| id).collect();
        let suffix = marked().skip(prefix.len()).filter(|(_, added)| **added == 1).map(|(&id, _)| id).collect();
        Ok(Self {
            vocabulary: Vocabulary::new(&inner)?,
            control_finder: AhoCorasick::new(&control_texts)?,
            openers,
            control_texts,
            affixes: [prefix, suffix],
            inner,
        })
    }

    /// What each token stands for.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The id of the token that is spelled so in `tokenizer.json`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The same, if that is a control token.
    pub fn control_id(&self, token: &str) -> Option<u32> {
        self.token_id(token).filter(|&id| self.vocabulary.is_control(id))
    }

    /// Marks a client's text so that [`encode`](Self::encode) reads no control token in it, even after a
    /// template has put other text around it.
    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let whole = self.control_finder.find_overlapping_iter(text).map(|found| found.start());
        // The start of a control token could be completed by whatever comes next, once trimmed.
        let trimmed = text.trim_end();
        let cut_off = self.control_texts.iter().flat_map(|control| {
            let prefixes = control.char_indices().skip(1).map(|(end, _)| &control[..end]);
            prefixes.filter_map(|prefix| trimmed.strip_suffix(prefix).map(str::len))
        });
        let mut breaks: Vec<usize> = whole.chain(cut_off).map(|start| text.ceil_char_boundary(start + 1)).collect();
        if breaks.is_empty() {
            return text.into();
        }
        breaks.sort_unstable();
        breaks.dedup();
        let (starts, ends) = ([0].into_iter().chain(breaks.clone()), breaks.into_iter().chain([text.len()]));
        starts.zip(ends).map(|(start, end)| &text[start..end]).collect::<Vec<_>>().join(ESCAPE).into()
    }

    /// A blunter [`escape`](Self::escape), after which no cutting and joining of the text makes a control token. It
    /// also hides what templates look for, such as `</think>`.
    pub(crate) fn escape_all<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let marked = text
            .split_inclusive(&self.openers[..])
            .flat_map(|piece| [piece, if piece.ends_with(&self.openers[..]) { ESCAPE } else { "" }]);
        self.escape(&marked.collect::<String>()).into_owned().into()
    }

    /// The control tokens that are spelled in `text`.
    pub(crate) fn controls_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.control_finder.find_iter(text).map(|found| &text[found.range()])
    }

    /// Tokenizes, adding nothing. Control tokens are recognised unless they were escaped.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        let ids = || {
            // The library's own steps, with the escapes removed after the first.
            let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
            if text.contains(ESCAPE) {
                pieces.normalize(|piece| piece.replace(ESCAPE, ""))?;
            }
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
            Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
        };
        ids()
            .map_err(|cause: tokenizers::Error| ApiError::invalid("prompt", format!("it cannot be tokenized: {cause}")))
    }

    /// Whether these texts are sure to come to more than `limit` tokens. Tokenizing takes two hundred times a text's
    /// memory, so this goes piece by piece and stops once it knows.
    pub(crate) fn is_far_above(&self, limit: usize, texts: &[&str]) -> Result<bool, ApiError> {
        /// Prose has about 4. Counting a text that fits would only double its cost.
        const BYTES_PER_TOKEN: usize = 6;
        const MAX_UNCOUNTED_BYTES: usize = 1 << 20;
        const PIECE_BYTES: usize = 32 << 10;
        /// More tokens than cutting a word or a control token in two can add.
        const TOKENS_PER_CUT: usize = 64;

        // A client is better served by an exact count, where that is cheap.
        if texts.iter().map(|text| text.len()).sum::<usize>()
            <= PIECE_BYTES + limit.saturating_mul(BYTES_PER_TOKEN).min(MAX_UNCOUNTED_BYTES)
        {
            return Ok(false);
        }
        let mut tokens = 0;
        for mut rest in texts.iter().copied() {
            while !rest.is_empty() && tokens <= limit {
                let (piece, later) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                tokens += self.encode(piece)?.len().saturating_sub(if later.is_empty() { 0 } else { TOKENS_PER_CUT });
                rest = later;
            }
        }
        Ok(tokens > limit)
    }

    /// Adds what the tokenizer puts around a raw prompt, but never a second BOS. Gives how many tokens went in front.
    pub fn add_special_tokens(&self, ids: &mut Vec<u32>) -> usize {
        let [prefix, suffix] = &self.affixes;
        let prefix = if ids.starts_with(prefix) { &[] } else { prefix.as_slice() };
        ids.splice(..0, prefix.iter().copied());
        ids.extend(suffix);
        prefix.len()
    }
}
