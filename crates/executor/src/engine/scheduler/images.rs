//! Which images are to be encoded next, and where a chunk that has images may end.
//!
//! A chunk is planned only once all its images have been encoded. An image is encoded only when its sequence gets near
//! it, so images inside a cached prefix are never encoded.

use std::ops::Range;
use std::sync::Arc;

use super::{Scheduler, Sequence};
use crate::engine::prompt_images::{ImageKey, PromptImage};
use crate::model::ImageEmbeddings;

/// The encoder stops once embeddings are waiting to fill this many steps, which bounds their memory.
const MAX_STEPS_AHEAD: usize = 2;

impl<T> Scheduler<T> {
    /// The positions of a sequence that its next chunk could have.
    fn lookahead(&self, sequence: &Sequence<T>) -> Range<usize> {
        sequence.computed..sequence.computed + self.config.max_num_tokens
    }

    fn missing_images<'a>(&self, sequence: &'a Sequence<T>) -> impl Iterator<Item = &'a PromptImage> + use<'a, T> {
        sequence.images.missing_at(&self.lookahead(sequence))
    }

    /// Whether a running sequence is near an image that it has no embeddings for, and that `which` picks.
    pub(crate) fn lacks_image(&self, which: impl Fn(ImageKey) -> bool) -> bool {
        self.running.iter().flat_map(|sequence| self.missing_images(sequence)).any(|image| which(image.key))
    }

    /// Fills in the running sequences' missing embeddings from `find`. Returns true if that gave any sequence the last
    /// ones that it lacked.
    pub(crate) fn provide_images(&mut self, mut find: impl FnMut(ImageKey) -> Option<Arc<ImageEmbeddings>>) -> bool {
        let mut has_freed_one = false;
        for index in 0..self.running.len() {
            let positions = self.lookahead(&self.running[index]);
            let images = &mut self.running[index].images;
            if images.missing_at(&positions).next().is_some() {
                images.fill_at(&positions, &mut find);
                has_freed_one |= images.missing_at(&positions).next().is_none();
            }
        }
        has_freed_one
    }

    /// The image of at most `max_tokens` to begin encoding, if any should be.
    ///
    /// As in prefill, the order within a priority alternates between first come, first served and shortest first.
    pub(crate) fn next_image(&mut self, max_tokens: usize) -> Option<PromptImage> {
        let mut waiting = Vec::new();
        let mut tokens_ahead = 0;
        for sequence in self.running.iter().filter(|sequence| sequence.is_ready) {
            if tokens_ahead >= MAX_STEPS_AHEAD * self.config.max_num_tokens {
                break;
            }
            match self.missing_images(sequence).next() {
                Some(image) if image.tokens.len() <= max_tokens => waiting.push((sequence, image)),
                Some(_) => {}
                None => {
                    let encoded = sequence.images.at(&self.lookahead(sequence));
                    // A large image counts as at most one step's tokens, so that it does not block the encoder for all
                    // other sequences.
                    let tokens: usize = encoded.iter().map(|image| image.tokens.len()).sum();
                    tokens_ahead += tokens.min(self.config.max_num_tokens);
                }
            }
        }
        if self.image_turns % 2 == 1 {
            waiting.sort_by_key(|(sequence, _)| (sequence.rank.level(), sequence.remaining()));
        }
        let image = waiting.first()?.1.clone();
        self.image_turns += 1;
        Some(image)
    }

    /// How many tokens a sequence's next chunk can have, where its budget allows `len`. It may be 0.
    ///
    /// A chunk that begins with an image which must stay whole takes all of it, if that is no more than `longest`.
    pub(super) fn fit_to_images(&self, sequence: &Sequence<T>, len: usize, longest: usize) -> usize {
        if sequence.images.is_empty() {
            return len;
        }
        let start = sequence.computed;
        let room = self.cache.room_with(&sequence.kv, self.cache.available_blocks());
        let mut end = room.min(start + len);
        if let Some(image) = sequence.images.cut_at(end).filter(|_| self.config.keeps_images_whole) {
            let takes_it = image.start <= start && image.end <= room.min(start + longest);
            end = if takes_it { image.end } else { image.start.max(start) };
        }
        if sequence.has_embeddings_for(start..end) { end - start } else { 0 }
    }
}
