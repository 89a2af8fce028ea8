//! Writing markup in Lark, where some of its markers are control tokens.
//!
//! A control token is named by its id, and it cannot be part of a terminal.

use serde::Serialize;

use super::literal;
use crate::text::Tokenizer;

/// The markers, out of a given set, that are control tokens in the tokenizer, with their ids.
#[derive(Clone, Default, Serialize)]
pub(super) struct ControlTokens(Vec<(&'static str, u32)>);

impl ControlTokens {
    pub(super) fn among(markers: &[&'static str], tokenizer: &Tokenizer) -> Self {
        Self(markers.iter().filter_map(|&marker| Some((marker, tokenizer.control_id(marker)?))).collect())
    }

    pub(super) fn are_in(&self, markup: &str) -> bool {
        self.0.iter().any(|(marker, _)| markup.contains(marker))
    }

    /// An expression for exactly this markup.
    pub(super) fn spell(&self, markup: &str) -> String {
        let mut pieces = Vec::new();
        let mut rest = markup;
        while let Some((start, marker, id)) = self.first_in(rest) {
            if start > 0 {
                pieces.push(literal(&rest[..start]));
            }
            pieces.push(format!("<[{id}]>"));
            rest = &rest[start + marker.len()..];
        }
        if !rest.is_empty() || pieces.is_empty() {
            pieces.push(literal(rest));
        }
        pieces.join(" ")
    }

    /// Cuts `markup` before its first control token.
    pub(super) fn split_before_first<'a>(&self, markup: &'a str) -> (&'a str, &'a str) {
        markup.split_at(self.first_in(markup).map_or(markup.len(), |(start, ..)| start))
    }

    /// Cuts `markup` after its last control token.
    pub(super) fn split_after_last<'a>(&self, markup: &'a str) -> (&'a str, &'a str) {
        let ends = self.0.iter().filter_map(|(marker, _)| Some(markup.rfind(marker)? + marker.len()));
        markup.split_at(ends.max().unwrap_or(0))
    }

    /// Where the first control token starts, with its text and its id.
    fn first_in(&self, markup: &str) -> Option<(usize, &'static str, u32)> {
        self.0.iter().filter_map(|&(marker, id)| Some((markup.find(marker)?, marker, id))).min()
    }
}
