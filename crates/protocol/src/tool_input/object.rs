//! Streams the input of a `tool_use` block. Clients fail unless the pieces join into a JSON object, but a model may
//! write anything.
//!
//! So a piece ends only where the JSON sent so far is valid and can still be closed: inside a string value, or before a
//! comma.

use serde_json::Value;

use super::string::{RunEnd, valid_run};
use crate::conversation::ToolCall;
use crate::json::replace_lone_surrogates;

/// Beyond either of these limits, the rest of the input is buffered until the call ends.
const MAX_DEPTH: usize = 64;
const MAX_SCALAR_BYTES: usize = 64;

/// Gives a call's input in pieces, as its arguments come.
#[derive(Default)]
pub struct ObjectPieces {
    arguments: String,
    /// The arguments are valid up to here.
    scanned: usize,
    expected: Expected,
    /// The bracket that closes each open object and list, outermost first.
    closers: Vec<char>,
    /// Where the outermost object's latest key is, with its quotes.
    outer_key: std::ops::Range<usize>,
    /// Where the last piece ended.
    sent: Cut,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Expected {
    #[default]
    Object,
    KeyOrCloser,
    Key,
    RestOfKey,
    Colon,
    ValueOrCloser,
    Value,
    RestOfString,
    CommaOrCloser,
    /// The object has ended, or is broken.
    Nothing,
}

/// A place where a piece may end.
#[derive(Default)]
struct Cut {
    offset: usize,
    /// The characters that would close everything open at this point, except the outermost object.
    closing: String,
    /// The key of the outermost object's member that it is in.
    outer_key: std::ops::Range<usize>,
}

impl ObjectPieces {
    /// Appends argument text, and returns the JSON that can now be sent, which may be empty.
    pub fn push(&mut self, arguments: &str) -> &str {
        self.arguments += arguments;
        let start = self.sent.offset;
        while self.expected != Expected::Nothing && self.scan() {}
        &self.arguments[start..self.sent.offset]
    }

    /// Returns the last piece, and the complete input for a non-streaming reply.
    ///
    /// If the arguments turn out to be invalid or truncated after some were sent, the object is closed with the key
    /// `invalid_json`. A partly sent member is repeated as null, so that no tool acts on half of a command.
    pub fn finish(self) -> (String, Value) {
        let input = ToolCall::object(&self.arguments);
        let Cut { offset, closing, outer_key } = self.sent;
        if offset == 0 {
            return (input.to_string(), input);
        }
        if input["invalid_json"] != self.arguments.as_str() {
            return (replace_lone_surrogates(&self.arguments[offset..]).into(), input);
        }
        let voided = if closing.is_empty() { String::new() } else { format!(",{}:null", &self.arguments[outer_key]) };
        (format!(r#"{closing}{voided},"invalid_json":{}}}"#, input["invalid_json"]), input)
    }

    /// Reads one token, or a run of a string. False if it has to wait for more.
    fn scan(&mut self) -> bool {
        use Expected::*;
        if matches!(self.expected, RestOfKey | RestOfString) {
            return self.scan_string();
        }
        let Some(&byte) = self.arguments.as_bytes().get(self.scanned) else { return false };
        let is_closer = self.closers.last() == Some(&char::from(byte));
        self.expected = match (self.expected, byte) {
            (expected, b' ' | b'\t' | b'\n' | b'\r') => expected,
            (KeyOrCloser | ValueOrCloser | CommaOrCloser, _) if is_closer => {
                self.closers.pop();
                if self.closers.is_empty() { Nothing } else { CommaOrCloser }
            }
            (_, b'{' | b'[') if self.closers.len() == MAX_DEPTH => Nothing,
            (Object | Value | ValueOrCloser, b'{') => {
                self.closers.push('}');
                KeyOrCloser
            }
            (Value | ValueOrCloser, b'[') => {
                self.closers.push(']');
                ValueOrCloser
            }
            (Key | KeyOrCloser, b'"') => {
                if self.closers.len() == 1 {
                    self.outer_key.start = self.scanned;
                }
                RestOfKey
            }
            (Colon, b':') => Value,
            (Value | ValueOrCloser, b'"') => RestOfString,
            (Value | ValueOrCloser, _) => return self.scan_scalar(),
            (CommaOrCloser, b',') => {
                self.cut_here("");
                if self.closers.last() == Some(&'}') { Key } else { Value }
            }
            _ => Nothing,
        };
        self.scanned += 1;
        true
    }

    fn scan_string(&mut self) -> bool {
        let is_key = self.expected == Expected::RestOfKey;
        let (len, end) = valid_run(&self.arguments[self.scanned..]);
        self.scanned += len;
        if !is_key && len > 0 {
            self.cut_here("\"");
        }
        match end {
            RunEnd::Incomplete => return false,
            RunEnd::Invalid => self.expected = Expected::Nothing,
            RunEnd::Quote => {
                self.scanned += 1;
                if is_key && self.closers.len() == 1 {
                    self.outer_key.end = self.scanned;
                }
                self.expected = if is_key { Expected::Colon } else { Expected::CommaOrCloser };
            }
        }
        true
    }

    /// A number, `true`, `false` or `null`. It is whole only once something follows it.
    fn scan_scalar(&mut self) -> bool {
        let rest = &self.arguments[self.scanned..];
        let len = rest
            .bytes()
            .take(MAX_SCALAR_BYTES)
            .position(|byte| !(byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)));
        match len {
            None if rest.len() < MAX_SCALAR_BYTES => return false,
            Some(len) if serde_json::from_str::<Value>(&rest[..len]).is_ok() => {
                self.scanned += len;
                self.expected = Expected::CommaOrCloser;
            }
            _ => self.expected = Expected::Nothing,
        }
        true
    }

    /// `quote` closes the string that is open, if one is.
    fn cut_here(&mut self, quote: &str) {
        let closing = quote.chars().chain(self.closers[1..].iter().rev().copied()).collect();
        self.sent = Cut { offset: self.scanned, closing, outer_key: self.outer_key.clone() };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const WHOLE: &str =
        r#" {"path": "a\u00e9\ud83e\udd80\n", "n": -1.5e3, "list": [true, {"k": "世界"}, []], "last": null}"#;

    /// The pieces, with the arguments coming a character at a time, and the input of a reply that is not streamed.
    fn pieces(arguments: &str) -> (Vec<String>, Value) {
        let mut object = ObjectPieces::default();
        let mut pieces: Vec<String> =
            arguments.chars().map(|character| object.push(&character.to_string()).into()).collect();
        let (last, input) = object.finish();
        pieces.push(last);
        pieces.retain(|piece| !piece.is_empty());
        (pieces, input)
    }

    fn joined(arguments: &str) -> Value {
        serde_json::from_str(&pieces(arguments).0.concat()).unwrap_or_else(|cause| panic!("{cause}: {arguments}"))
    }

    #[test]
    fn valid_arguments_come_as_they_are_written() {
        let (pieces, input) = pieces(WHOLE);
        assert_eq!(pieces[..4], [r#" {"path": "a"#, r"\u00e9", r"\ud83e\udd80", r"\n"]);
        assert_eq!(pieces.concat(), WHOLE);
        assert_eq!(joined(WHOLE), input);
        assert_eq!(joined(r#"{"a": "half \ud83d of it"}"#), json!({"a": "half \u{fffd} of it"}));
    }

    #[test]
    fn a_member_that_was_cut_off_is_null() {
        let cut = r#"{"force": true, "command": "rm -r /tmp/"#;
        assert_eq!(joined(cut), json!({"force": true, "command": null, "invalid_json": cut}));
    }

    #[test]
    fn whatever_the_model_writes_the_pieces_join_into_an_object() {
        let offsets = || WHOLE.char_indices().map(|(offset, _)| offset);
        let cut = offsets().map(|offset| WHOLE[..offset].to_owned());
        let junk = ["\"", "\\", "}", "]", ",", "\n", "é", "0", "{", "[", ":", r"\ud83d"];
        let damaged = offsets().flat_map(|offset| junk.map(|junk| [&WHOLE[..offset], junk, &WHOLE[offset..]].concat()));
        for arguments in cut.chain(damaged) {
            let (streamed, input) = (joined(&arguments), pieces(&arguments).1);
            match input.get("invalid_json") {
                Some(text) => assert_eq!(&streamed["invalid_json"], text),
                None => assert_eq!(streamed, input),
            }
        }
    }
}
