//! Writes the rules for keys and strings where keys are bare and strings stand between markers, as Gemma 4's do.
//!
//! The rest of such a value is JSON, which `json` writes.

use super::pattern::Spelling;
use super::text::TextRule;
use super::writer::Writer;
use crate::grammar::{ANY_BYTES, TEXT, literal};

/// The keys that a model may make up without quoting them. They have no punctuation, and no space at either end.
const PLAIN_KEY: &str = r#"/[^\s:,<"{}\[\]](?:[^\n:,<"{}\[\]]*[^\s:,<"{}\[\]])?/"#;

pub(super) struct BareKeys {
    /// The marker on both sides of a string.
    pub(super) quote: &'static str,
}

impl BareKeys {
    pub(super) fn string(&self, writer: &mut Writer<'_>, rule: &TextRule) -> Result<String, String> {
        writer.enclosed(self.quote, &self.without_quote(rule), self.quote)
    }

    /// Any one of `texts`, of which there is at least one.
    pub(super) fn listed_strings(&self, writer: &mut Writer<'_>, texts: &[&str]) -> Result<String, String> {
        writer.enclosed(self.quote, &self.one_of(texts)?, self.quote)
    }

    /// A key and its colon. They are one lexeme, so that the key `a:b` does not keep the key `a` from ending.
    ///
    /// A key that a reader would mistake for punctuation or a value is written as a string.
    pub(super) fn listed_key(&self, writer: &mut Writer<'_>, name: &str) -> Result<String, String> {
        let could_open_array = name.contains(':') && name.contains('[');
        if name.is_empty() || name.trim() != name || name.contains(['{', '}', ',', '<', '"']) || could_open_array {
            return self.quoted_key(writer, &self.one_of(&[name])?);
        }
        Ok(literal(&format!("{name}:")))
    }

    /// Like `listed_key`, for any key that `names` allows.
    pub(super) fn unlisted_key(&self, writer: &mut Writer<'_>, names: &TextRule) -> Result<String, String> {
        let bare = writer.terminal(&format!(r#"({} & {PLAIN_KEY}) ":""#, names.terminal(Spelling::Raw)))?;
        let quoted = self.quoted_key(writer, &self.without_quote(names))?;
        writer.choice(&[bare, quoted])
    }

    fn quoted_key(&self, writer: &mut Writer<'_>, terminal: &str) -> Result<String, String> {
        writer.enclosed(self.quote, terminal, &format!("{}:", self.quote))
    }

    /// A terminal for the texts of `rule` that can stand between the markers.
    fn without_quote(&self, rule: &TextRule) -> String {
        format!("({} & ~({TEXT} {} {ANY_BYTES}))", rule.terminal(Spelling::Raw), literal(self.quote))
    }

    /// A terminal for `texts`. It is an error if one cannot stand between the markers.
    fn one_of(&self, texts: &[&str]) -> Result<String, String> {
        if let Some(text) = texts.iter().find(|text| text.contains(self.quote)) {
            return Err(format!("this model ends a string with {}, so {text:?} cannot be one", self.quote));
        }
        Ok(format!("({})", Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | ")))
    }
}
