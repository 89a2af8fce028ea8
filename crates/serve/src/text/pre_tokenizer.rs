//! A tokenizer's pre-tokenizer, which splits text into the words that the model tokenizes one by one.
//!
//! The library first builds a list of all words, which takes a hundred times the text's memory. This version streams
//! each word as it is found.

use serde_json::Value;
use tokenizers::utils::SysRegex;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, PreTokenizerWrapper};
use unicode_categories::UnicodeCategories;

use super::vocabulary::byte_level_alphabet;

/// The pattern that is built into `ByteLevel`.
pub(super) const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(super) const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub(super) const KIMI_WORDS: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// Nearly every model's pattern has this branch. The regex engine keeps a stack entry for each space that it takes, and
/// silently stops splitting at a million.
const SPACES: &str = r"|\s+(?!\S)";
/// Equivalent to `SPACES`, but consumes most spaces 64 at a time, with one stack entry for each group.
const SPACES_IN_STRIDES: &str = r"|(?:\s{64}(?=\s\s))*\s+(?!\S)";

pub(super) struct PreTokenizer(Vec<Step>);

enum Step {
    /// Each match is a word, and so is each stretch between matches.
    Split(SysRegex),
    /// Each stretch between white space is a word.
    SplitAtWhitespace,
    /// Each punctuation mark is a word, and so is each stretch between those.
    IsolatePunctuation,
    /// Replaces each space with this.
    ReplaceSpaces(String),
    /// Puts this in front of a word that does not start with it.
    Prefix { prefix: String, only_at_start: bool },
    /// Spells each byte as the character at its index.
    SpellBytes(Vec<char>),
    /// A pre-tokenizer that language models rarely use. It is delegated to the library.
    Other(Box<PreTokenizerWrapper>),
}

impl PreTokenizer {
    /// `spec` is the `pre_tokenizer` of a `tokenizer.json`, as the library writes it.
    pub(super) fn new(spec: &Value) -> tokenizers::Result<Self> {
        let mut pre_tokenizer = Self(Vec::new());
        pre_tokenizer.add(spec)?;
        Ok(pre_tokenizer)
    }

    fn add(&mut self, spec: &Value) -> tokenizers::Result<()> {
        let isolates = spec["behavior"] == "Isolated" && spec["invert"] == false;
        match (spec["type"].as_str(), spec["pattern"]["Regex"].as_str()) {
            (None, _) => {}
            (Some("Sequence"), _) => {
                for step in spec["pretokenizers"].as_array().into_iter().flatten() {
                    self.add(step)?;
                }
            }
            (Some("Split"), Some(pattern)) if isolates => self.add_split(pattern)?,
            (Some("Digits"), _) if spec["individual_digits"] == true => self.add_split(r"\p{N}")?,
            (Some("WhitespaceSplit"), _) => self.0.push(Step::SplitAtWhitespace),
            (Some("BertPreTokenizer"), _) => self.0.extend([Step::SplitAtWhitespace, Step::IsolatePunctuation]),
            (Some("ByteLevel"), _) => {
                if spec["add_prefix_space"] == true {
                    self.0.push(Step::Prefix { prefix: " ".into(), only_at_start: false });
                }
                if spec["use_regex"] == true {
                    self.add_split(GPT2_WORDS)?;
                }
                self.0.push(Step::SpellBytes(byte_level_alphabet()));
            }
            (Some("Metaspace"), _) => {
                let space = spec["replacement"].as_str().unwrap_or("▁");
                self.0.push(Step::ReplaceSpaces(space.into()));
                if spec["prepend_scheme"] != "never" {
                    let only_at_start = spec["prepend_scheme"] == "first";
                    self.0.push(Step::Prefix { prefix: space.into(), only_at_start });
                }
                if spec["split"] == true {
                    self.add_split(&format!("{0}[^{0}]*", regex_syntax::escape(space)))?;
                }
            }
            _ => self.0.push(Step::Other(serde_json::from_str(&spec.to_string())?)),
        }
        Ok(())
    }

    fn add_split(&mut self, pattern: &str) -> tokenizers::Result<()> {
        self.0.push(Step::Split(SysRegex::new(&pattern.replace(SPACES, SPACES_IN_STRIDES))?));
        Ok(())
    }

    /// Visits the words of `text` in order. `at_start` is whether the whole prompt starts with this text.
    pub(super) fn split<E: From<tokenizers::Error>>(
        &self,
        text: &str,
        at_start: bool,
        visit: &mut impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        run(&self.0, text, at_start, visit)
    }
}

fn run<E: From<tokenizers::Error>>(
    steps: &[Step],
    text: &str,
    at_start: bool,
    visit: &mut impl FnMut(&str) -> Result<(), E>,
) -> Result<(), E> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((step, later_steps)) = steps.split_first() else { return visit(text) };
    let mut pass_on = |word: &str, offset: usize| run(later_steps, word, at_start && offset == 0, visit);
    match step {
        Step::Split(pattern) => {
            let mut visited = 0;
            for (start, end) in pattern.find_iter(text) {
                pass_on(&text[visited..start], visited)?;
                pass_on(&text[start..end], start)?;
                visited = end;
            }
            pass_on(&text[visited..], visited)
        }
        Step::SplitAtWhitespace => {
            let mut visited = 0;
            for (start, space) in text.match_indices(char::is_whitespace) {
                pass_on(&text[visited..start], visited)?;
                visited = start + space.len();
            }
            pass_on(&text[visited..], visited)
        }
        Step::IsolatePunctuation => {
            let mut visited = 0;
            for (start, mark) in text.match_indices(is_punctuation) {
                pass_on(&text[visited..start], visited)?;
                pass_on(mark, start)?;
                visited = start + mark.len();
            }
            pass_on(&text[visited..], visited)
        }
        Step::ReplaceSpaces(space) => pass_on(&text.replace(' ', space), 0),
        Step::Prefix { prefix, only_at_start } if (at_start || !only_at_start) && !text.starts_with(prefix) => {
            pass_on(&format!("{prefix}{text}"), 0)
        }
        Step::Prefix { .. } => pass_on(text, 0),
        Step::SpellBytes(alphabet) => {
            pass_on(&text.bytes().map(|byte| alphabet[usize::from(byte)]).collect::<String>(), 0)
        }
        Step::Other(pre_tokenizer) => {
            let mut words = PreTokenizedString::from(text);
            pre_tokenizer.pre_tokenize(&mut words)?;
            for (word, (offset, _), _) in words.get_splits(OffsetReferential::Original, OffsetType::Byte) {
                pass_on(word, offset)?;
            }
            Ok(())
        }
    }
}

/// BERT counts ASCII's symbols too, such as `$`. The table for the rest is the one that the library has.
fn is_punctuation(character: char) -> bool {
    if character.is_ascii() { character.is_ascii_punctuation() } else { character.is_punctuation() }
}
