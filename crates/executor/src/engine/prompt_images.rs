//! The images of one sequence, and which of them have been encoded.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::model::{ImageEmbeddings, ImageRows};
use crate::{Pixels, Request};

/// Identifies an image together with the request's cache salt. As with KV blocks, the salt keeps a request's latency
/// from revealing which images were sent under another salt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ImageKey([u8; 32]);

#[derive(Clone)]
pub(crate) struct PromptImage {
    pub(crate) tokens: Range<usize>,
    pub(crate) pixels: Arc<Pixels>,
    pub(crate) key: ImageKey,
    /// The embeddings are held only from shortly before the image's tokens are computed until just after.
    pub(crate) embeddings: Option<Arc<ImageEmbeddings>>,
}

/// A prompt's images, in token order. Their token ranges do not overlap.
pub(crate) struct PromptImages(Vec<PromptImage>);

impl PromptImages {
    pub(crate) fn of(request: &Request) -> Self {
        let salt = format!("{:?}", request.cache_salt);
        let images = request.images.iter().map(|image| PromptImage {
            tokens: image.tokens.clone(),
            pixels: image.pixels.clone(),
            key: ImageKey(Sha256::new().chain_update(image.pixels.digest()).chain_update(&salt).finalize().into()),
            embeddings: None,
        });
        Self(images.collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The indices of the images that overlap these positions.
    fn indices_at(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.0.partition_point(|image| image.tokens.end <= positions.start);
        first..first + self.0[first..].partition_point(|image| image.tokens.start < positions.end)
    }

    /// The images that overlap these positions.
    pub(crate) fn at(&self, positions: &Range<usize>) -> &[PromptImage] {
        &self.0[self.indices_at(positions)]
    }

    /// The images that overlap these positions and have not been encoded yet.
    pub(crate) fn missing_at(&self, positions: &Range<usize>) -> impl Iterator<Item = &PromptImage> + use<'_> {
        self.at(positions).iter().filter(|image| image.embeddings.is_none())
    }

    /// Fills in the missing embeddings of the images at these positions, where `find` has them.
    pub(crate) fn fill_at(
        &mut self,
        positions: &Range<usize>,
        mut find: impl FnMut(ImageKey) -> Option<Arc<ImageEmbeddings>>,
    ) {
        let indices = self.indices_at(positions);
        for image in self.0[indices].iter_mut().filter(|image| image.embeddings.is_none()) {
            image.embeddings = find(image.key);
        }
    }

    /// Drops the embeddings of the images that end at or before `position`.
    pub(crate) fn release_before(&mut self, position: usize) {
        for image in self.0.iter_mut().take_while(|image| image.tokens.end <= position) {
            image.embeddings = None;
        }
    }

    /// The token range of the image that a chunk boundary just before `position` would split, if any.
    pub(crate) fn cut_at(&self, position: usize) -> Option<Range<usize>> {
        self.at(&(position..position)).first().map(|image| image.tokens.clone())
    }

    /// The image rows of a step that computes these positions starting at `first_row`. Every image at those positions
    /// must have been encoded.
    pub(crate) fn rows_in_step(&self, positions: Range<usize>, first_row: usize) -> impl Iterator<Item = ImageRows> {
        self.at(&positions).iter().map(move |image| {
            let start = image.tokens.start.max(positions.start);
            let end = image.tokens.end.min(positions.end);
            ImageRows {
                rows: first_row + start - positions.start..first_row + end - positions.start,
                first_token: start - image.tokens.start,
                embeddings: image
                    .embeddings
                    .clone()
                    .expect("a chunk is planned only once its images have been encoded"),
            }
        })
    }

    /// M-RoPE's time, row and column for each of these positions. `token_grid` gives the rows and the columns of an image's tokens.
    ///
    /// Text advances on all three axes at once. All tokens of an image have the same time, and the text after it
    /// continues from the image's largest coordinate.
    pub(crate) fn mrope_positions(
        &self,
        positions: Range<usize>,
        token_grid: impl Fn(&Pixels) -> [usize; 2],
    ) -> impl Iterator<Item = [u32; 3]> {
        let mut images = self.0.iter().peekable();
        // How far the time axis lags behind the token position, because of the images so far.
        let mut lag = 0;
        positions.map(move |position| {
            while let Some(passed) = images.next_if(|image| image.tokens.end <= position) {
                let [rows, columns] = token_grid(&passed.pixels);
                lag += passed.tokens.len() - rows.max(columns);
            }
            let Some(image) = images.peek().filter(|image| image.tokens.start <= position) else {
                return [(position - lag) as u32; 3];
            };
            let [_, columns] = token_grid(&image.pixels);
            let time = image.tokens.start - lag;
            let token = position - image.tokens.start;
            [time, time + token / columns, time + token % columns].map(|coordinate| coordinate as u32)
        })
    }
}
