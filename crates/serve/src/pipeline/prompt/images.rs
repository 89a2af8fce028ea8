//! The placeholder tokens of a prompt's images. They follow from the images' sizes alone.

use std::ops::Range;
use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Conversation;

use crate::images::PlannedImage;

/// The images of a prompt, and where their tiles are in it.
#[derive(Default)]
pub(crate) struct PromptImages {
    pub(crate) images: Vec<Arc<PlannedImage>>,
    /// In the prompt's order.
    pub(crate) tiles: Vec<TilePlace>,
}

pub(crate) struct TilePlace {
    /// An index into [`PromptImages::images`].
    pub(crate) image: usize,
    /// Which of that image's tiles it is.
    pub(crate) tile: usize,
    /// The positions of the tile's placeholder tokens. Until `locate` runs, only the range's length is meaningful.
    pub(crate) tokens: Range<usize>,
}

impl PromptImages {
    /// `order` has the indexes of the images in the order that the prompt has them.
    pub(super) fn new(images: Vec<PlannedImage>, order: impl IntoIterator<Item = usize>) -> Self {
        let mut tiles = Vec::new();
        for image in order {
            let lengths = images[image].tile_tokens().enumerate();
            tiles.extend(lengths.map(|(tile, length)| TilePlace { image, tile, tokens: 0..length }));
        }
        Self { images: images.into_iter().map(Arc::new).collect(), tiles }
    }

    /// How many tokens [`expand`](Self::expand) adds.
    pub(super) fn added_tokens(&self) -> usize {
        self.tiles.iter().map(|tile| tile.tokens.len() - 1).sum()
    }

    /// A rendered prompt has one placeholder for each tile. This repeats each as often as its tile needs.
    pub(super) fn expand(&self, tokens: &[u32], placeholder: u32) -> Vec<u32> {
        let mut lengths = self.tiles.iter().map(|tile| tile.tokens.len());
        let mut expanded = Vec::with_capacity(tokens.len() + self.added_tokens());
        for &token in tokens {
            let count = if token == placeholder { lengths.next().unwrap_or(1) } else { 1 };
            expanded.extend(std::iter::repeat_n(token, count));
        }
        expanded
    }

    /// Finds each tile's placeholders. The prompt must have exactly those that the tiles need.
    pub(super) fn locate(&mut self, tokens: &[u32], placeholder: u32) -> Result<(), ApiError> {
        let mismatch = || ApiError::invalid("messages", "the prompt's placeholder tokens do not match its images");
        let mut end = 0;
        for tile in &mut self.tiles {
            let start = end + tokens[end..].iter().position(|&token| token == placeholder).ok_or_else(mismatch)?;
            end = start + tile.tokens.len();
            if !tokens.get(start..end).is_some_and(|run| run.iter().all(|&token| token == placeholder)) {
                return Err(mismatch());
            }
            tile.tokens = start..end;
        }
        if tokens[end..].contains(&placeholder) { Err(mismatch()) } else { Ok(()) }
    }

    /// Drops at least `count` tokens from the start of the prompt, and returns how many. A tile is never split.
    pub(super) fn drop_leading(&mut self, count: usize) -> usize {
        let dropped = self.tiles.partition_point(|tile| tile.tokens.start < count);
        let count = self.tiles.drain(..dropped).fold(count, |count, tile| count.max(tile.tokens.end));
        for tile in &mut self.tiles {
            tile.tokens = tile.tokens.start - count..tile.tokens.end - count;
        }
        count
    }
}

/// Checks that the request's API allows its images to be replaced with text notes, as they are for a text-only model.
pub(super) fn check_may_be_left_out(conversation: &Conversation) -> Result<(), ApiError> {
    match conversation.images().find(|image| !image.may_be_left_out) {
        Some(image) => {
            Err(ApiError::invalid(&format!("{}.type", image.param), "`image_url` parts are not supported, only text"))
        }
        None => Ok(()),
    }
}
