//! A tokenizer's normalizer, without the table of offsets that the library keeps for every byte.

use std::borrow::Cow;

use serde_json::Value;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};
use unicode_normalization_alignments::UnicodeNormalization;

/// The most text that the library is given at once, where it need not see all of it.
const WINDOW_BYTES: usize = 16 << 10;

pub(super) struct Normalizer(Vec<Step>);

enum Step {
    Nfc,
    Nfkc,
    Prepend(String),
    Replace {
        pattern: String,
        content: String,
    },
    /// An encoder model's normalizer that handles each letter and its accents independently. It is delegated to the
    /// library.
    ByLetter(NormalizerWrapper),
    /// A normalizer that language models rarely use. It is delegated to the library.
    Other(NormalizerWrapper),
}

impl Normalizer {
    /// `spec` is the `normalizer` of a `tokenizer.json`.
    pub(super) fn new(spec: &Value) -> serde_json::Result<Self> {
        let mut normalizer = Self(Vec::new());
        normalizer.add(spec)?;
        Ok(normalizer)
    }

    fn add(&mut self, spec: &Value) -> serde_json::Result<()> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let pattern = text(&spec["pattern"]["String"]);
        match spec["type"].as_str() {
            None => {}
            Some("Sequence") => {
                for step in spec["normalizers"].as_array().into_iter().flatten() {
                    self.add(step)?;
                }
            }
            Some("NFC") => self.0.push(Step::Nfc),
            Some("NFKC") => self.0.push(Step::Nfkc),
            Some("Prepend") => self.0.push(Step::Prepend(text(&spec["prepend"]))),
            Some("Replace") if !pattern.is_empty() => {
                self.0.push(Step::Replace { pattern, content: text(&spec["content"]) });
            }
            Some("BertNormalizer" | "Precompiled" | "Lowercase" | "StripAccents") => {
                self.0.push(Step::ByLetter(serde_json::from_str(&spec.to_string())?));
            }
            Some(_) => self.0.push(Step::Other(serde_json::from_str(&spec.to_string())?)),
        }
        Ok(())
    }

    pub(super) fn is_identity(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn normalize<'a>(&self, text: &'a str) -> tokenizers::Result<Cow<'a, str>> {
        let mut text = Cow::Borrowed(text);
        for step in &self.0 {
            text = Cow::Owned(match step {
                Step::Nfc | Step::Nfkc if text.is_ascii() => continue,
                Step::Nfc => text.nfc().map(|(character, _)| character).collect(),
                Step::Nfkc => text.nfkc().map(|(character, _)| character).collect(),
                Step::Prepend(_) if text.is_empty() => continue,
                Step::Prepend(prefix) => format!("{prefix}{text}"),
                Step::Replace { pattern, content } => text.replace(pattern, content),
                // Plain ASCII has no control characters to clean, and no accents or Chinese characters.
                Step::ByLetter(NormalizerWrapper::BertNormalizer(bert)) if text.bytes().all(is_plain_ascii) => {
                    if bert.lowercase { text.to_ascii_lowercase() } else { continue }
                }
                Step::ByLetter(normalizer) => {
                    windows(&text).map(|window| run(normalizer, window)).collect::<Result<_, _>>()?
                }
                Step::Other(normalizer) => run(normalizer, &text)?,
            });
        }
        Ok(text)
    }
}

fn is_plain_ascii(byte: u8) -> bool {
    byte.is_ascii_graphic() || byte == b' '
}

fn run(normalizer: &NormalizerWrapper, text: &str) -> tokenizers::Result<String> {
    let mut normalized = NormalizedString::from(text);
    normalizer.normalize(&mut normalized)?;
    Ok(normalized.get().to_owned())
}

/// Cuts a text before spaces. A whole window that has no space is cut at its end, which at worst parts one letter from its accent.
fn windows(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut end = text.floor_char_boundary(WINDOW_BYTES);
        if end < text.len() {
            end = text[..end].rfind(' ').filter(|&space| space > 0).unwrap_or(end);
        }
        let window;
        (window, text) = text.split_at(end);
        Some(window).filter(|window| !window.is_empty())
    })
}
