//! The rows of a decoder's step whose embeddings come from a vision encoder.

use std::ops::Range;
use std::sync::Arc;

use hilt_kernels::{Device, RowCopy, Write};

/// What a vision encoder makes of an image.
#[derive(Default)]
pub(crate) struct ImageEmbeddings {
    pub(super) width: usize,
    /// Each is `[tokens, width]`. The first is the decoder's input. With DeepStack, the next is added after its first layer, and so on.
    pub(super) levels: Vec<Vec<f32>>,
}

impl ImageEmbeddings {
    pub(crate) fn bytes(&self) -> usize {
        self.levels.iter().map(|level| size_of_val(&level[..])).sum()
    }
}

/// Some or all of one image's tokens.
#[derive(Clone)]
pub(crate) struct ImageRows {
    /// The tokens' rows in the step.
    pub(crate) rows: Range<usize>,
    /// The index within the image of the first of these tokens.
    pub(crate) first_token: usize,
    pub(crate) embeddings: Arc<ImageEmbeddings>,
}

impl ImageRows {
    fn level(&self, level: usize) -> Option<&[f32]> {
        let ImageEmbeddings { width, levels } = &*self.embeddings;
        Some(&levels.get(level)?[self.first_token * width..][..self.rows.len() * width])
    }

    /// Replaces the embeddings of its placeholder tokens.
    pub(crate) fn write_embeddings<D: Device>(&self, device: &mut D, residual: &mut D::Buffer) {
        device.write_rows(self.level(0).expect("an image has the first level"), self.rows.start, residual);
    }

    /// Whether DeepStack has anything to add to the output of this layer.
    pub(crate) fn adds_after(&self, layer: usize) -> bool {
        self.level(layer + 1).is_some()
    }

    /// Adds the DeepStack embeddings for this layer, if there are any. `spare` is working space.
    pub(crate) fn add_after<D: Device>(
        &self,
        layer: usize,
        device: &mut D,
        residual: &mut D::Buffer,
        spare: &mut D::Buffer,
    ) {
        if let Some(values) = self.level(layer + 1) {
            device.write_rows(values, 0, spare);
            device.copy_rows(
                spare,
                RowCopy { from: 0, to: self.rows.start, rows: self.rows.len(), write: Write::Add },
                residual,
            );
        }
    }
}
