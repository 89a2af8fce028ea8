//! Joins the parts of a message into one text, and keeps track of where its images are.

use crate::image::Image;

/// Text, with a note in the place of each of its images.
#[derive(Default)]
pub(crate) struct MixedContent {
    pub(crate) text: String,
    pub(crate) images: Vec<Image>,
}

impl MixedContent {
    /// The parts with a line break between each two. Chat templates put nothing between an image and its neighbours, so
    /// a line break beside an image counts as part of its note.
    pub(crate) fn from_lines(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut whole = Self::default();
        for (index, mut part) in parts.into_iter().enumerate() {
            if index > 0 {
                whole.add_line_break(&mut part);
            }
            append(&mut whole.text, &mut whole.images, part);
        }
        whole
    }

    fn add_line_break(&mut self, next: &mut Self) {
        let end = self.text.len();
        if let Some(image) = self.images.last_mut().filter(|image| image.note.end == end) {
            image.note.end += 1;
        } else if next.images.first().is_some_and(|image| image.note.start == 0) {
            *next = std::mem::take(next).after("\n");
            next.images[0].note.start = 0;
            return;
        }
        self.text.push('\n');
    }

    /// Returns this content with `prefix` prepended.
    pub(crate) fn after(self, prefix: &str) -> Self {
        let mut whole = Self::from(prefix.to_owned());
        append(&mut whole.text, &mut whole.images, self);
        whole
    }
}

impl From<String> for MixedContent {
    fn from(text: String) -> Self {
        Self { text, images: Vec::new() }
    }
}

impl From<Image> for MixedContent {
    fn from(mut image: Image) -> Self {
        let text = omission_note("An image");
        image.note = 0..text.len();
        Self { text, images: vec![image] }
    }
}

/// Puts `more` at the end of a text that has these images.
pub(crate) fn append(text: &mut String, images: &mut Vec<Image>, more: MixedContent) {
    for mut image in more.images {
        image.note = image.note.start + text.len()..image.note.end + text.len();
        images.push(image);
    }
    *text += &more.text;
}

/// The note that replaces content which a text-only model cannot read. Agents resend their whole history, so rejecting
/// the content would end their session.
pub(crate) fn omission_note(what: &str) -> String {
    format!("[{what} was left out here, since this model reads only text.]")
}
