//! Reading a message's header, however garbled.

use hilt_protocol::conversation::Tool;

use crate::Marker;

const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];

/// The text of a header so far, cut at its markers.
pub(crate) struct Header {
    segments: Vec<(Option<Marker>, String)>,
    /// Whether the header starts with an author. The first message's does not, since its author is in the prompt.
    has_author: bool,
    /// Bytes and markers so far.
    pub(crate) len: usize,
}

/// What a header says.
#[derive(Default)]
pub(crate) struct Fields {
    /// Whether the header names an author other than the assistant.
    pub(crate) is_foreign: bool,
    pub(crate) channel: Option<String>,
    pub(crate) recipient: Option<String>,
    /// Text that is no part of a header: the content, if the model left out `<|message|>`.
    pub(crate) leftover: String,
}

impl Header {
    pub(crate) fn new(has_author: bool) -> Self {
        Self { segments: vec![(None, String::new())], has_author, len: 0 }
    }

    pub(crate) fn push_marker(&mut self, marker: Marker) {
        self.segments.push((Some(marker), String::new()));
        self.len += 1;
    }

    pub(crate) fn push_text(&mut self, text: &str) {
        self.segments.last_mut().expect("there is always a segment").1.push_str(text);
        self.len += text.len();
    }

    /// Parses the header. If a field is repeated, the first value wins, except that a known channel overrides an
    /// unknown one.
    pub(crate) fn read(&self) -> Fields {
        let mut fields = Fields::default();
        for (marker, text) in &self.segments {
            let mut rest = text.as_str();
            match marker {
                None if self.has_author => {
                    let author = rest.trim_start();
                    fields.is_foreign = !author.is_empty() && strip_word(author, "assistant").is_none();
                    rest = strip_word(author, "assistant").unwrap_or(rest);
                }
                None => {}
                Some(Marker::Channel) => {
                    rest = rest.trim_start();
                    let known = CHANNELS.into_iter().find(|channel| rest.starts_with(channel));
                    let name =
                        known.or(rest.split_whitespace().next().filter(|word| !word.starts_with("to="))).unwrap_or("");
                    if fields.channel.as_deref().is_none_or(|first| !CHANNELS.contains(&first)) && !name.is_empty() {
                        fields.channel = Some(name.into());
                    }
                    rest = &rest[name.len()..];
                }
                Some(_) => rest = strip_word(rest.trim_start(), "json").unwrap_or(rest),
            }
            // Without a marker or an author before it, text is a header only if it starts with a space.
            let mut is_header = marker.is_some() || self.has_author || rest.starts_with(' ');
            while is_header {
                if let Some(address) = strip_word(rest.trim_start(), "to=") {
                    let end = address.find(|character| !Tool::is_name_character(character)).unwrap_or(address.len());
                    fields.recipient =
                        fields.recipient.or(Some(address[..end].to_owned()).filter(|name| !name.is_empty()));
                    is_header = !address.is_empty();
                    rest = &address[end..];
                } else {
                    let typed = || ["json", "code"].into_iter().find_map(|kind| strip_word(rest.trim_start(), kind));
                    is_header = false;
                    rest = fields.recipient.as_ref().and_then(|_| typed()).unwrap_or(rest).trim_start();
                }
            }
            fields.leftover += rest;
        }
        fields
    }
}

/// What follows `word`, which may have been cut off by the end of the text.
fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.strip_prefix(word).or(word.starts_with(text).then_some(""))
}
