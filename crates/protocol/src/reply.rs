//! The assistant's reply, independent of any API's wire format. Chat formats parse token ids into it.

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Text for the user.
    Text(String),
    /// What the model thinks before it answers.
    Reasoning(String),
    /// A new call.
    ToolCall {
        /// The function.
        name: String,
        /// The call's arguments so far.
        arguments: String,
    },
    /// More of the arguments of the call before it. No other part comes between the two.
    Arguments(String),
}

impl Part {
    /// Appends this part to `parts`. It is merged into the last part if it continues that part, and dropped if it is
    /// empty.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (_, Self::Text(more) | Self::Reasoning(more) | Self::Arguments(more)) if more.is_empty() => {}
            (Some(Self::Text(last)), Self::Text(more))
            | (Some(Self::Reasoning(last)), Self::Reasoning(more))
            | (Some(Self::Arguments(last) | Self::ToolCall { arguments: last, .. }), Self::Arguments(more)) => {
                last.push_str(&more);
            }
            (_, part) => parts.push(part),
        }
    }
}

/// A streaming UTF-8 decoder. However the input is split, the concatenated output equals its lossy decoding.
#[derive(Debug, Default)]
pub struct Utf8Decoder {
    /// The bytes of an incomplete character.
    pending: Vec<u8>,
}

impl Utf8Decoder {
    /// The characters that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if may_complete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into()
    }

    /// U+FFFD if the last character was left unfinished, and otherwise nothing.
    pub fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into()
    }
}
