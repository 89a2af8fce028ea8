//! The order in which the encoder has an image's patches.

use std::ops::Range;

use crate::image::Pixels;
use crate::model::vision_spec::VisionSpec;

/// The patches of each token are neighbours, so merging them takes a run of rows. Attention does not depend on their order.
#[derive(Clone, Copy)]
pub(super) struct PatchGrid {
    pub(super) rows: usize,
    pub(super) columns: usize,
    merge: usize,
}

/// A patch's place in its image.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    pub(super) row: usize,
    pub(super) column: usize,
}

impl PatchGrid {
    pub(super) fn of(pixels: &Pixels, spec: &VisionSpec) -> Self {
        let [rows, columns] = spec.token_grid(pixels).map(|tokens| tokens * spec.merge);
        Self { rows, columns, merge: spec.merge }
    }

    pub(super) fn len(self) -> usize {
        self.rows * self.columns
    }

    /// The patches with these numbers. Tokens go row by row, and so do the patches of each token.
    pub(super) fn patches(self, indices: Range<usize>) -> impl Iterator<Item = Patch> {
        let Self { columns, merge, .. } = self;
        let tokens_in_row = columns / merge;
        indices.map(move |index| {
            let token = index / (merge * merge);
            let within = index % (merge * merge);
            Patch {
                row: token / tokens_in_row * merge + within / merge,
                column: token % tokens_in_row * merge + within % merge,
            }
        })
    }
}
