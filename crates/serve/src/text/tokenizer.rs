//! Text to token ids.
//!
//! The steps and the ids are those of the `tokenizers` crate, which reads the file and runs the model on each word. The
//! steps before that are run here, a piece at a time, so that a long text takes little memory and can be given up.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use hilt_executor::gguf::Metadata;
use hilt_executor::model::read_text;
use hilt_protocol::ApiError;
use tokenizers::{Encoding, Model, Token};

use super::added_tokens::{AddedTokens, Piece};
use super::files::TIKTOKEN_FILE;
use super::markers::is_escaped;
use super::normalizer::Normalizer;
use super::pre_tokenizer::PreTokenizer;
use super::{ESCAPE, Markers, TextLimits, TokenizerConfig, Vocabulary, gguf, long_words, tiktoken};

/// A noncharacter that shows where a marker ended before the text was normalized.
const MARKER_END: char = '\u{fdd1}';

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    control_tokens: Markers,
    /// The added tokens that are matched in the raw text.
    raw_tokens: AddedTokens,
    normalizer: Normalizer,
    /// The added tokens that are matched in the normalized text.
    normalized_tokens: AddedTokens,
    pre_tokenizer: PreTokenizer,
    /// What the tokenizer puts before and after a raw prompt, such as BOS.
    affixes: [Vec<u32>; 2],
}

impl Tokenizer {
    /// Reads the contents of a `tokenizer.json`.
    pub fn from_json(json: &str) -> Result<Self, tokenizers::Error> {
        Self::new(json.parse()?)
    }

    /// Like `from_json`, with the folder's other tokenizer files applied.
    pub(crate) fn with_config(json: &str, config: &TokenizerConfig) -> Result<Self, tokenizers::Error> {
        let mut inner = json.parse()?;
        config.apply(&mut inner)?;
        Self::new(inner)
    }

    /// Reads the contents of a `tiktoken.model`, with the added tokens that the other files of its folder list.
    pub(crate) fn from_tiktoken(file: &str, config: &TokenizerConfig) -> Result<Self, tokenizers::Error> {
        let mut inner = tiktoken::build(file, config)?;
        config.apply(&mut inner)?;
        Self::new(inner)
    }

    /// Like `from_tiktoken`, reading the files from `folder`.
    #[doc(hidden)]
    pub fn from_tiktoken_folder(folder: &Path) -> Result<Self, tokenizers::Error> {
        Self::from_tiktoken(&read_text(&folder.join(TIKTOKEN_FILE))?, &TokenizerConfig::read(folder, "")?)
    }

    /// Builds the tokenizer that a GGUF file describes. The added tokens in `forced_special` become control tokens.
    #[doc(hidden)]
    pub fn from_gguf(metadata: &Metadata, forced_special: &[&str]) -> Result<Self, tokenizers::Error> {
        Self::new(gguf::build(metadata, forced_special)?)
    }

    fn new(mut inner: tokenizers::Tokenizer) -> Result<Self, tokenizers::Error> {
        // Some files keep the padding and truncation settings from training, so turn those off.
        inner.with_padding(None).with_truncation(None)?;

        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let special = added.iter().filter(|(_, token)| token.special);
        let control_tokens = Markers::new(special.map(|(&id, token)| (id, token.content.as_str())))?;

        let normalizer = Normalizer::new(&serde_json::to_value(inner.get_normalizer())?)?;
        let (mut normalized_tokens, raw_tokens): (Vec<_>, Vec<_>) =
            inner.get_added_tokens_decoder().into_iter().partition(|(_, token)| token.normalized);
        for (_, token) in &mut normalized_tokens {
            token.content = normalizer.normalize(&token.content)?.into_owned();
        }

        let probe = inner.encode_fast("a", true)?;
        let marked = || probe.get_ids().iter().zip(probe.get_special_tokens_mask());
        let prefix: Vec<u32> = marked().take_while(|(_, added)| **added == 1).map(|(&id, _)| id).collect();
        let suffix = marked().skip(prefix.len()).filter(|(_, added)| **added == 1).map(|(&id, _)| id).collect();
        Ok(Self {
            vocabulary: Vocabulary::new(&inner)?,
            control_tokens,
            raw_tokens: AddedTokens::new(raw_tokens)?,
            normalizer,
            normalized_tokens: AddedTokens::new(normalized_tokens)?,
            pre_tokenizer: PreTokenizer::new(&serde_json::to_value(inner.get_pre_tokenizer())?)?,
            affixes: [prefix, suffix],
            inner,
        })
    }

    /// The table from token ids to bytes.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The id of the token that is spelled so in `tokenizer.json`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The id of `token`, if it is a control token.
    pub fn control_id(&self, token: &str) -> Option<u32> {
        self.token_id(token).filter(|&id| self.vocabulary.is_control(id))
    }

    /// The id of `token`, if it is an added token.
    pub(crate) fn added_token_id(&self, token: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(token).copied()
    }

    pub(crate) fn control_tokens(&self) -> &Markers {
        &self.control_tokens
    }

    /// The control tokens, and the other added tokens whose text `is_marker` picks.
    pub(crate) fn markers(&self, is_marker: impl Fn(&str) -> bool) -> Result<Markers, tokenizers::Error> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let picked = added.iter().filter(|(_, token)| token.special || is_marker(&token.content));
        Ok(Markers::new(picked.map(|(&id, token)| (id, token.content.as_str())))?)
    }

    /// Marks a client's text so that [`encode`](Self::encode) reads no control token in it, even after a
    /// template has put other text around it.
    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.control_tokens.escape(text)
    }

    /// Tokenizes, adding nothing. Control tokens are recognised unless they were escaped.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        let mut ids = Vec::new();
        self.encode_into(text, &self.control_tokens, &TextLimits::NONE, &mut ids)?;
        Ok(ids)
    }

    /// Appends the ids of `text`, until `ids` has more than the limit.
    ///
    /// A marker's id is given only where the text spells it exactly and it is not escaped.
    pub(crate) fn encode_into(
        &self,
        text: &str,
        markers: &Markers,
        limits: &TextLimits<'_>,
        ids: &mut Vec<u32>,
    ) -> Result<(), ApiError> {
        match (Encoder { tokenizer: self, markers, limits, ids }).encode(text) {
            Ok(()) | Err(Stop::Full) => Ok(()),
            Err(Stop::Cancelled(error)) => Err(error),
            Err(Stop::Failed(cause)) => {
                Err(ApiError::invalid(limits.param, format!("it cannot be tokenized: {cause}")))
            }
        }
    }

    /// What the tokenizer puts before and after a single text.
    pub(crate) fn affixes(&self) -> [&[u32]; 2] {
        [&self.affixes[0], &self.affixes[1]]
    }

    /// How the tokenizer joins two texts, such as `[CLS] A [SEP] B [SEP]`.
    pub(crate) fn pair_layout(&self) -> Result<PairLayout, tokenizers::Error> {
        // No vocabulary has these two ids.
        const TEXT_IDS: [u32; 2] = [u32::MAX - 1, u32::MAX];
        let text = |index: usize| {
            Encoding::from_tokens(vec![Token::new(TEXT_IDS[index], String::new(), (0, 0))], index as u32)
        };
        let joined = self.inner.post_process(text(0), Some(text(1)), true)?;
        let part = |(&id, &token_type): (&u32, &u32)| match TEXT_IDS.iter().position(|&text| text == id) {
            Some(index) => (PairPart::Text(index), token_type),
            None => (PairPart::Token(id), token_type),
        };
        Ok(joined.get_ids().iter().zip(joined.get_type_ids()).map(part).collect())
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

/// The parts of a pair of texts in order, each with its token type.
pub(crate) type PairLayout = Vec<(PairPart, u32)>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PairPart {
    Token(u32),
    /// The tokens of the first text or of the second.
    Text(usize),
}

/// Why tokenizing ended early.
enum Stop {
    Full,
    Cancelled(ApiError),
    Failed(tokenizers::Error),
}

impl From<tokenizers::Error> for Stop {
    fn from(cause: tokenizers::Error) -> Self {
        Self::Failed(cause)
    }
}

/// One run of the tokenizer over one text.
struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    markers: &'a Markers,
    limits: &'a TextLimits<'a>,
    ids: &'a mut Vec<u32>,
}

impl Encoder<'_> {
    fn encode(&mut self, text: &str) -> Result<(), Stop> {
        self.check_limits()?;
        let accepts = |_, found: &Range<usize>| !is_escaped(text, found);
        self.tokenizer.raw_tokens.split(text, accepts, |piece| match piece {
            Piece::Token(id) => self.push(id),
            Piece::Text(range) => self.encode_between_raw_tokens(&text[range.clone()], range.start == 0),
        })
    }

    fn encode_between_raw_tokens(&mut self, text: &str, at_start: bool) -> Result<(), Stop> {
        let Self { tokenizer, markers, .. } = *self;
        let (text, marker_ends) = self.normalize(text)?;
        let was_spelled = |end: usize| marker_ends.as_ref().is_none_or(|ends| ends.binary_search(&end).is_ok());
        let accepts =
            |id, found: &Range<usize>| !is_escaped(&text, found) && (!markers.contains(id) || was_spelled(found.end));
        tokenizer.normalized_tokens.split(&text, accepts, |piece| match piece {
            Piece::Token(id) => self.push(id),
            Piece::Text(range) => {
                let at_start = at_start && range.start == 0;
                let plain = text[range].replace(ESCAPE, "");
                tokenizer.pre_tokenizer.split(&plain, at_start, &mut |word| self.encode_word(word))
            }
        })
    }

    /// Normalizes a text. A normalizer can create a marker from other text, as NFKC turns `＜` into `<`. If such a
    /// marker would be recognized, this also returns the end offsets, in the result, of the markers that were in the
    /// original text.
    fn normalize<'t>(&self, text: &'t str) -> Result<(Cow<'t, str>, Option<Vec<usize>>), Stop> {
        let Tokenizer { normalizer, normalized_tokens, .. } = self.tokenizer;
        if normalizer.is_identity() || !normalized_tokens.ids().any(|id| self.markers.contains(id)) {
            return Ok((normalizer.normalize(text)?, None));
        }
        let mut tagged = String::with_capacity(text.len());
        let mut copied = 0;
        for found in self.markers.locate(text) {
            tagged.extend(text[copied..found.end].split(MARKER_END));
            tagged.push(MARKER_END);
            copied = found.end;
        }
        tagged.extend(text[copied..].split(MARKER_END));

        let mut normalized = String::with_capacity(text.len());
        let mut ends = Vec::new();
        for piece in normalizer.normalize(&tagged)?.split(MARKER_END) {
            normalized += piece;
            ends.push(normalized.len());
        }
        // The last piece ends with the text, and not at a marker.
        ends.pop();
        Ok((normalized.into(), Some(ends)))
    }

    fn encode_word(&mut self, word: &str) -> Result<(), Stop> {
        let model = self.tokenizer.inner.get_model();
        let ids_before = self.ids.len();
        let mut window_bytes = long_words::WINDOW_BYTES;
        while !long_words::tokenize(model, word, window_bytes, |text, tokens| self.push_text_tokens(text, tokens))? {
            self.ids.truncate(ids_before);
            window_bytes *= 4;
        }
        Ok(())
    }

    fn push_text_tokens(&mut self, text: &str, tokens: &[Token]) -> Result<(), Stop> {
        for token in tokens {
            // Some models also have their markers in the base vocabulary, so merges could produce one. Tokenize such a
            // marker one character at a time. The unknown token is exempt, since it stands for text other than its own
            // spelling.
            let own_text = || self.tokenizer.inner.id_to_token(token.id);
            if self.markers.contains(token.id) && text.get(token.offsets.0..token.offsets.1) == own_text().as_deref() {
                for character in token.value.chars() {
                    let tokens = self.tokenizer.inner.get_model().tokenize(character.encode_utf8(&mut [0; 4]))?;
                    self.ids.extend(tokens.iter().map(|token| token.id));
                }
            } else {
                self.ids.push(token.id);
            }
        }
        self.check_limits()
    }

    fn push(&mut self, id: u32) -> Result<(), Stop> {
        self.ids.push(id);
        self.check_limits()
    }

    fn check_limits(&self) -> Result<(), Stop> {
        self.limits.check_cancelled().map_err(Stop::Cancelled)?;
        if self.ids.len() > self.limits.max_tokens { Err(Stop::Full) } else { Ok(()) }
    }
}
