//! The inside of a JSON string that may not be complete yet.

/// Why a run of a string's characters has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RunEnd {
    /// The closing quote is next.
    Quote,
    /// The text ends here, or inside an escape.
    Incomplete,
    /// What is next cannot be in a string, or is half of a surrogate pair.
    Invalid,
}

/// The length of the whole, valid characters and escapes that `text` starts with, and what follows them.
pub(super) fn valid_run(text: &str) -> (usize, RunEnd) {
    let bytes = text.as_bytes();
    let mut len = 0;
    loop {
        match bytes.get(len) {
            None => return (len, RunEnd::Incomplete),
            Some(b'"') => return (len, RunEnd::Quote),
            Some(0..0x20) => return (len, RunEnd::Invalid),
            Some(b'\\') => match escape_len(&bytes[len..]) {
                Ok(escape) => len += escape,
                Err(end) => return (len, end),
            },
            Some(_) => len += 1,
        }
    }
}

/// The two escapes of a surrogate pair count as one.
fn escape_len(bytes: &[u8]) -> Result<usize, RunEnd> {
    let len = match bytes {
        [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
        [_, b'u', ..] => 6,
        _ => 2,
    };
    let escape = bytes.get(..len).ok_or(RunEnd::Incomplete)?;
    let quoted = [b"\"", escape, b"\""].concat();
    serde_json::from_slice::<String>(&quoted).map(|_| len).map_err(|_| RunEnd::Invalid)
}
