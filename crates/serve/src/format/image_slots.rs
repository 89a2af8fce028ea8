//! Placeholders for a conversation's images during rendering.
//!
//! Each image becomes a random tag in its message's text. The tag moves with that text when turns are joined or
//! rewritten, and a client cannot forge it.

use std::ops::Range;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Conversation;

use crate::images::{ImageTokens, PlannedImage};

pub(crate) struct ImageSlots<'a> {
    pub(super) images: &'a [PlannedImage],
    pub(super) tokens: &'a ImageTokens,
    /// A tag consists of this prefix, the image's index and `_`.
    prefix: String,
}

impl<'a> ImageSlots<'a> {
    /// Replaces the note of each of the conversation's images with a tag. `images` has them all, in order.
    pub(crate) fn new(
        conversation: &mut Conversation,
        images: &'a [PlannedImage],
        tokens: &'a ImageTokens,
    ) -> Result<Self, ApiError> {
        let prefix = format!("IMAGE_{:016X}_", fastrand::u64(..));
        let mut index = 0;
        for message in conversation.messages.iter_mut().filter(|message| !message.images.is_empty()) {
            let changed = || ApiError::internal("a message's text was changed after its images were added");
            let mut tagged = String::new();
            let mut copied = 0;
            for image in std::mem::take(&mut message.images) {
                tagged += message.content.get(copied..image.note.start).ok_or_else(changed)?;
                tagged += &format!("{prefix}{index}_");
                copied = image.note.end;
                index += 1;
            }
            tagged += message.content.get(copied..).ok_or_else(changed)?;
            message.content = tagged;
        }
        Ok(Self { images, tokens, prefix })
    }

    /// Where `text` has tags, and the index of each one's image.
    pub(super) fn tags_in(&self, text: &str) -> Vec<(Range<usize>, usize)> {
        let tag_at = |(start, _): (usize, &str)| {
            let digits_start = start + self.prefix.len();
            let (digits, _) = text[digits_start..].split_once('_')?;
            let index = digits.parse().ok().filter(|&index| index < self.images.len())?;
            Some((start..digits_start + digits.len() + 1, index))
        };
        text.match_indices(&self.prefix).filter_map(tag_at).collect()
    }
}
