//! Encodes an image as a series of passes over its patches, which can be paused and resumed.

use std::ops::Range;
use std::sync::Arc;

use hilt_kernels::BidirectionalAttention;

use super::grid::PatchGrid;
use crate::image::Pixels;
use crate::model::layers::image_rows::ImageEmbeddings;
use crate::model::vision_spec::{ProjectorSpec, VisionSpec};

/// What is done to every patch before the next pass begins.
#[derive(Clone, Copy)]
pub(super) enum Pass {
    Embed,
    /// The part of this block that gives its queries, keys and values.
    Project(usize),
    /// The rest of this block: attention and the MLP.
    Attend(usize),
    /// The projector of this level of the [`ImageEmbeddings`].
    Output(usize),
}

impl Pass {
    /// All the passes, in order.
    fn all(spec: &VisionSpec) -> Vec<Self> {
        let mut passes = vec![Self::Embed];
        for block in 0..spec.blocks.as_ref().map_or(0, |blocks| blocks.count) {
            passes.extend([Self::Project(block), Self::Attend(block)]);
            let levels = (1..).zip(&spec.deepstack).filter(|(_, (source, _))| *source == block);
            passes.extend(levels.map(|(level, _)| Self::Output(level)));
        }
        passes.push(Self::Output(0));
        passes
    }

    /// The pass can pause only after a multiple of this many patches.
    fn granule(self, spec: &VisionSpec) -> usize {
        match self {
            Self::Output(_) => BidirectionalAttention::PART_GRANULE.next_multiple_of(spec.patches_per_token()),
            _ => BidirectionalAttention::PART_GRANULE,
        }
    }

    /// The approximate multiply-adds per patch of this pass, for an image of `patches` patches. The decoder's
    /// embeddings have `width` columns.
    fn work_per_patch(self, spec: &VisionSpec, patches: usize, width: usize) -> f64 {
        let intermediate = spec.blocks.as_ref().map_or(0, |blocks| blocks.intermediate);
        let for_each_column = match self {
            Self::Embed => 3 * spec.patch * spec.patch,
            Self::Project(_) => 3 * spec.hidden,
            Self::Attend(_) => 2 * patches + spec.hidden + 2 * intermediate,
            Self::Output(_) => match spec.projector {
                ProjectorSpec::Linear { .. } => width,
                ProjectorSpec::Mlp { .. } => spec.patches_per_token() * spec.hidden + width,
                // These take the mean of a token's patches first.
                ProjectorSpec::Gemma3 { .. } | ProjectorSpec::Gemma4 { .. } => width.div_ceil(spec.patches_per_token()),
            },
        };
        for_each_column as f64 * spec.hidden as f64
    }
}

/// A tower has room for the activations of two images, so that a small one need not wait for a large one.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    /// For an image of any size.
    Main,
    /// For one that is at least [`OVERTAKING_RATIO`](Self::OVERTAKING_RATIO) times smaller than the largest.
    Overtaking,
}

impl Lane {
    pub(crate) const OVERTAKING_RATIO: usize = 4;
}

/// An image that is being encoded. Its activations are in its lane of the tower.
pub(crate) struct ImageProgress {
    pub(super) lane: Lane,
    pub(super) pixels: Arc<Pixels>,
    pub(super) grid: PatchGrid,
    /// The passes that are not finished.
    passes: std::vec::IntoIter<Pass>,
    /// How many patches the current pass has done.
    done: usize,
    pub(super) embeddings: ImageEmbeddings,
}

/// Some patches of one pass, which are one step of the device.
pub(super) struct Piece {
    pub(super) pass: Pass,
    pub(super) patches: Range<usize>,
    /// In multiply-adds.
    pub(super) work: f64,
}

impl ImageProgress {
    /// The decoder's embeddings have `width` columns.
    pub(super) fn new(pixels: Arc<Pixels>, lane: Lane, spec: &VisionSpec, width: usize) -> Self {
        Self {
            lane,
            grid: PatchGrid::of(&pixels, spec),
            pixels,
            passes: Pass::all(spec).into_iter(),
            done: 0,
            embeddings: ImageEmbeddings { width, levels: vec![Vec::new(); 1 + spec.deepstack.len()] },
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.passes.len() == 0
    }

    pub(crate) fn into_embeddings(self) -> ImageEmbeddings {
        self.embeddings
    }

    /// Returns the next piece and marks it as done. It has as many patches as `work` covers, but at least one granule
    /// and at most `max_rows`.
    pub(super) fn take_piece(&mut self, spec: &VisionSpec, work: f64, max_rows: usize) -> Option<Piece> {
        let &pass = self.passes.as_slice().first()?;
        let work_per_patch = pass.work_per_patch(spec, self.grid.len(), self.embeddings.width);
        let granule = pass.granule(spec);
        let affordable = ((work / work_per_patch) as usize).min(max_rows);
        let len = (affordable / granule).max(1) * granule;
        let patches = self.done..self.grid.len().min(self.done + len);
        self.done = patches.end;
        if self.done == self.grid.len() {
            self.passes.next();
            self.done = 0;
        }
        Some(Piece { pass, work: patches.len() as f64 * work_per_patch, patches })
    }
}

/// The fewest rows that hold a granule of any pass.
pub(super) fn least_rows(spec: &VisionSpec) -> usize {
    Pass::Output(0).granule(spec)
}
