//! Finds markers in streamed text. The result does not depend on how the text is split into chunks.

const MAX_PIECE_BYTES: usize = 64;

/// Text that has arrived and is not yet read. It holds little more than one token.
#[derive(Default)]
pub(super) struct Scanner(String);

/// What the unread text starts with.
pub(super) enum Start {
    /// A marker, which has been consumed.
    Marker(&'static str),
    /// A character that starts no marker. It has not been consumed.
    Other(char),
    /// More input is needed to tell.
    Unknown,
}

impl Scanner {
    /// Splits a long text into small pieces for a scanner, which shifts its whole buffer on every read.
    pub(super) fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
        std::iter::from_fn(move || {
            let (piece, rest) = text.split_at(text.ceil_char_boundary(MAX_PIECE_BYTES));
            text = rest;
            (!piece.is_empty()).then_some(piece)
        })
    }

    pub(super) fn push(&mut self, text: &str) {
        self.0.push_str(text);
    }

    /// Makes `text` unread again.
    pub(super) fn put_back(&mut self, text: &str) {
        self.0.insert_str(0, text);
    }

    pub(super) fn peek(&self) -> Option<char> {
        self.0.chars().next()
    }

    pub(super) fn next_if(&mut self, accept: impl FnOnce(char) -> bool) -> Option<char> {
        self.peek().is_some_and(accept).then(|| self.0.remove(0))
    }

    pub(super) fn take_while(&mut self, accept: impl Fn(char) -> bool) -> String {
        let end = self.0.find(|character| !accept(character)).unwrap_or(self.0.len());
        self.0.drain(..end).collect()
    }

    pub(super) fn take_all(&mut self) -> String {
        std::mem::take(&mut self.0)
    }

    pub(super) fn start(&mut self, markers: &[&'static str]) -> Start {
        if let Some(marker) = markers.iter().find(|marker| self.0.starts_with(**marker)) {
            self.0.drain(..marker.len());
            return Start::Marker(marker);
        }
        let could_be_one = markers.iter().any(|marker| marker.starts_with(&self.0));
        self.peek().filter(|_| !could_be_one).map_or(Start::Unknown, Start::Other)
    }

    /// Whether the unread text starts with a marker, or `None` if it is too early to tell. It reads nothing.
    pub(super) fn starts_with_any(&self, markers: &[&str]) -> Option<bool> {
        let starts = markers.iter().any(|marker| self.0.starts_with(marker));
        (starts || !markers.iter().any(|marker| marker.starts_with(&self.0))).then_some(starts)
    }

    /// Consumes text up to and including the first marker. If there is none, any suffix that could start a marker stays
    /// unread.
    pub(super) fn until(&mut self, markers: &[&'static str]) -> (String, Option<&'static str>) {
        let is_candidate = |&at: &usize| {
            let rest = &self.0[at..];
            markers.iter().any(|marker| rest.starts_with(marker) || marker.starts_with(rest))
        };
        let end = self.0.char_indices().map(|(at, _)| at).find(is_candidate).unwrap_or(self.0.len());
        let text = self.0.drain(..end).collect();
        (text, if let Start::Marker(marker) = self.start(markers) { Some(marker) } else { None })
    }
}

/// Holds back trailing whitespace, which belongs to the markup if a marker comes next.
#[derive(Default)]
pub(super) struct Trimmer {
    held: String,
    has_text: bool,
    /// Whether whitespace before the first text is dropped.
    pub(super) trims_start: bool,
}

impl Trimmer {
    pub(super) fn trimming_start() -> Self {
        Self { trims_start: true, ..Self::default() }
    }

    /// Appends text, and returns the part that is now certain to be kept.
    pub(super) fn push(&mut self, text: &str) -> String {
        let text = if self.trims_start && !self.has_text { text.trim_start() } else { text };
        let (solid, spaces) = text.split_at(text.trim_end().len());
        let kept = if solid.is_empty() { String::new() } else { self.take_held() + solid };
        self.has_text |= !solid.is_empty();
        self.held.push_str(spaces);
        kept
    }

    pub(super) fn take_held(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
