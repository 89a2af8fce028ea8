//! The text of a custom tool's call. The model writes it as the string `input` of a JSON object.

use super::string::valid_run;
use crate::conversation::Tool;
use crate::openai::responses::Callee;

/// The string must start within this many bytes, or its text waits for the end of the call.
const MAX_OPENING_BYTES: usize = 64;

/// Gives a custom tool's text in pieces, as its arguments come.
#[derive(Default)]
pub struct TextPieces {
    arguments: String,
    /// How far the arguments have been decoded, once the string has begun.
    decoded_to: Option<usize>,
    sent: String,
}

impl TextPieces {
    /// Appends argument text, and returns the tool text that can now be sent, which may be empty.
    pub fn push(&mut self, arguments: &str) -> String {
        self.arguments += arguments;
        let Some(start) = self.decoded_to.or_else(|| self.start_of_string()) else { return String::new() };
        let end = start + valid_run(&self.arguments[start..]).0;
        self.decoded_to = Some(end);
        let piece: String = serde_json::from_str(&format!("\"{}\"", &self.arguments[start..end])).unwrap_or_default();
        self.sent += &piece;
        piece
    }

    /// Returns the rest of the text. If the JSON became invalid after some text was sent, the rest is returned as the
    /// model wrote it.
    pub fn finish(self) -> String {
        let whole = Callee::input(&self.arguments);
        let is_read = whole != self.arguments || self.sent.is_empty();
        match whole.strip_prefix(&self.sent).filter(|_| is_read) {
            Some(rest) => rest.into(),
            None => self.arguments[self.decoded_to.unwrap_or(0)..].into(),
        }
    }

    fn start_of_string(&self) -> Option<usize> {
        let opening = &self.arguments[..self.arguments.floor_char_boundary(MAX_OPENING_BYTES)];
        let key = format!("\"{}\"", Tool::INPUT);
        let rest = ["{", &key, ":", "\""]
            .into_iter()
            .try_fold(opening, |rest, token| rest.trim_start().strip_prefix(token))?;
        Some(opening.len() - rest.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(arguments: &str) -> Vec<String> {
        let mut text = TextPieces::default();
        let mut pieces: Vec<String> = arguments.chars().map(|character| text.push(&character.to_string())).collect();
        pieces.push(text.finish());
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }

    #[test]
    fn each_character_is_sent_once_its_escape_is_whole() {
        assert_eq!(pieces(r#"{ "input": "é\n\"\ud83e\udd80\u00e9"}"#), ["é", "\n", "\"", "🦀", "é"]);
    }

    #[test]
    fn nothing_is_lost_of_arguments_that_are_odd_cut_or_broken() {
        let cases = [
            (r#"{"other": 1, "input": "late"}"#, "late"),
            ("plain text", "plain text"),
            (r#"{"input": "cut"#, "cut"),
            (r#"{"input": "half \ud83d of it"}"#, "half \u{fffd} of it"),
            (r#"{"input": "say "hi""}"#, r#"say "hi""}"#),
        ];
        for (arguments, text) in cases {
            assert_eq!(pieces(arguments).concat(), text);
        }
    }
}
