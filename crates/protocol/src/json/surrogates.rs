//! Handles lone UTF-16 surrogate escapes, such as `\ud83d` (half of an emoji).
//!
//! JavaScript writes one when it cuts a string inside a character. An agent then resends it with every turn, so
//! rejecting it would end the conversation for good.

use std::borrow::Cow;

const ESCAPE_BYTES: usize = 6;
const REPLACEMENT: &str = "\\ufffd";

/// The JSON text with each lone surrogate replaced by U+FFFD, as JavaScript's `toWellFormed` does.
pub(crate) fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    let mut mended = String::new();
    // The input up to this offset has been copied into `mended`.
    let mut copied = 0;
    let mut position = 0;
    while let Some(offset) = json[position..].find('\\') {
        let start = position + offset;
        let end = start + ESCAPE_BYTES;
        position = match code_unit(json, start) {
            Some(0xd800..=0xdbff) if matches!(code_unit(json, end), Some(0xdc00..=0xdfff)) => end + ESCAPE_BYTES,
            Some(0xd800..=0xdfff) => {
                mended += &json[copied..start];
                mended += REPLACEMENT;
                copied = end;
                end
            }
            // The escaped character is skipped, since it may be a backslash.
            _ => json.ceil_char_boundary(json.len().min(start + 2)),
        };
    }
    if copied == 0 {
        return json.into();
    }
    mended += &json[copied..];
    mended.into()
}

/// The value of the `\uXXXX` escape that starts at this byte, if one does.
fn code_unit(json: &str, start: usize) -> Option<u16> {
    let digits = json.get(start..start + ESCAPE_BYTES)?.strip_prefix("\\u")?;
    u16::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_text_reads_as_the_standard_librarys_lossy_decoding_of_its_code_units() {
        let pieces: [(&str, &[u16]); 6] = [
            ("\\ud83d", &[0xd83d]),
            ("\\uDE00", &[0xde00]),
            ("\\\\", &[0x5c]),
            ("ud83d", &[0x75, 0x64, 0x38, 0x33, 0x64]),
            ("\\u0041", &[0x41]),
            ("é", &[0xe9]),
        ];
        for number in 0..pieces.len().pow(4) {
            let chosen = [0, 1, 2, 3].map(|place| pieces[number / pieces.len().pow(place) % pieces.len()]);
            let json = format!("\"{}\"", chosen.map(|piece| piece.0).concat());
            let text: String = serde_json::from_str(&replace_lone_surrogates(&json)).unwrap();
            assert_eq!(text, String::from_utf16_lossy(&chosen.map(|piece| piece.1).concat()), "{json}");
        }
    }

    #[test]
    fn text_that_is_cut_short_is_left_alone() {
        for json in ["\\", "\\é", "\\ud8", "\\ud83é"] {
            assert_eq!(replace_lone_surrogates(json), json);
        }
    }
}
