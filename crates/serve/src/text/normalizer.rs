//! A tokenizer's normalizer, without the table of offsets that the library keeps for every byte.

use std::borrow::Cow;

use serde_json::Value;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};
use unicode_normalization_alignments::UnicodeNormalization;

pub(super) struct Normalizer(Vec<Step>);

enum Step {
    Nfc,
    Nfkc,
    Prepend(String),
    Replace {
        pattern: String,
        content: String,
    },
    /// One that language models rarely have, which the library runs.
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
                Step::Other(normalizer) => {
                    let mut normalized = NormalizedString::from(text.as_ref());
                    normalizer.normalize(&mut normalized)?;
                    normalized.get().to_owned()
                }
            });
        }
        Ok(text)
    }
}
