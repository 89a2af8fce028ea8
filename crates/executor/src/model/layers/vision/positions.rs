//! What tells an encoder where each patch is: a table of embeddings, and in some models a rope.

use std::ops::Range;

use hilt_kernels::{BidirectionalAttention, Device, Heads};

use super::grid::{Patch, PatchGrid};
use super::weights::VisionLoader;
use crate::error::StartError;
use crate::model::layers::scratch::{BufferId, Scratch};
use crate::model::vision_spec::{AxialRope, PositionsKind, PositionsSpec};

/// The table stays on the host. A patch needs at most four of its entries, and only once.
pub(super) struct PositionTable {
    kind: PositionsKind,
    /// `[entries, width]`.
    entries: Vec<f32>,
    width: usize,
}

impl PositionTable {
    pub(super) fn load<D: Device>(loader: &VisionLoader<'_, D>) -> Result<Self, StartError> {
        let PositionsSpec { tensor, kind } = loader.model.positions;
        let width = loader.model.hidden;
        let shape: &[usize] = match kind {
            PositionsKind::Grid { side } | PositionsKind::InterpolatedGrid { side } => &[side * side, width],
            PositionsKind::ByAxis { len, is_axis_outermost: true } => &[2, len, width],
            PositionsKind::ByAxis { len, is_axis_outermost: false } => &[len, 2, width],
        };
        Ok(Self { kind, entries: loader.values(tensor, shape)?, width })
    }

    /// The embeddings of these patches, as `[patches, width]`.
    pub(super) fn embeddings(&self, grid: PatchGrid, indices: Range<usize>) -> Vec<f32> {
        let mut embeddings = vec![0.0; indices.len() * self.width];
        for (patch, embedding) in grid.patches(indices).zip(embeddings.chunks_exact_mut(self.width)) {
            for (entry, weight) in self.weighted_entries(grid, patch) {
                for (sum, value) in embedding.iter_mut().zip(&self.entries[entry * self.width..]) {
                    *sum += weight * value;
                }
            }
        }
        embeddings
    }

    /// The entries that add up to a patch's embedding, each with its weight.
    fn weighted_entries(&self, grid: PatchGrid, Patch { row, column }: Patch) -> Vec<(usize, f32)> {
        match self.kind {
            PositionsKind::Grid { side } => vec![(row * side + column, 1.0)],
            PositionsKind::InterpolatedGrid { side } => {
                let mut corners = Vec::with_capacity(4);
                for (row, row_weight) in neighbours(row, grid.rows, side) {
                    for (column, column_weight) in neighbours(column, grid.columns, side) {
                        corners.push((row * side + column, row_weight * column_weight));
                    }
                }
                corners
            }
            PositionsKind::ByAxis { len, is_axis_outermost: true } => vec![(column, 1.0), (len + row, 1.0)],
            PositionsKind::ByAxis { is_axis_outermost: false, .. } => vec![(2 * column, 1.0), (2 * row + 1, 1.0)],
        }
    }
}

/// For linear interpolation: the two table points, out of `table_len`, on either side of point `index` of `len`, with
/// their weights. The end points of the two ranges are aligned.
fn neighbours(index: usize, len: usize, table_len: usize) -> [(usize, f32); 2] {
    let place = (index * (table_len - 1)) as f32 / (len - 1).max(1) as f32;
    let before = place as usize;
    [(before, 1.0 - place.fract()), ((before + 1).min(table_len - 1), place.fract())]
}

/// Turns queries and keys by the row and the column of their patch.
pub(super) struct PatchRope<D: Device> {
    frequencies: D::Vector,
    /// For each frequency, 0 if it goes with the row and 1 if with the column.
    axes: D::Vector,
    /// The keys follow the queries and turn in the same way, so both count as queries here.
    turning: Heads,
    /// `[patches, head_dim]`.
    angles: BufferId,
}

impl<D: Device> PatchRope<D> {
    pub(super) fn load(
        loader: &mut VisionLoader<'_, D>,
        rope: AxialRope,
        BidirectionalAttention { heads, dim, .. }: BidirectionalAttention,
    ) -> Result<Self, StartError> {
        let pairs_per_axis = dim / 4;
        let frequency = |pair: usize| 1.0 / rope.theta.powf(pair as f32 / pairs_per_axis as f32);
        let frequencies = Vec::from_iter((0..pairs_per_axis).map(frequency)).repeat(2);
        let axis_order = if rope.is_column_first { [1.0, 0.0] } else { [0.0, 1.0] };
        let axes = axis_order.map(|axis| vec![axis; pairs_per_axis]).concat();
        Ok(Self {
            frequencies: loader.device.load_vector(&frequencies)?,
            axes: loader.device.load_vector(&axes)?,
            turning: Heads { query: 2 * heads, kv: heads, dim },
            angles: loader.scratch.buffer("angles", dim),
        })
    }

    /// The step's rows are these `patches`.
    pub(super) fn rotate(
        &self,
        device: &mut D,
        scratch: &mut Scratch<D>,
        patches: impl Iterator<Item = Patch>,
        qkv: &mut D::Buffer,
    ) {
        let positions = Vec::from_iter(patches.map(|patch| [patch.row as u32, patch.column as u32, 0]));
        let [angles] = scratch.get([self.angles]);
        device.axial_rope_angles(&self.frequencies, &self.axes, &positions, 1.0, angles);
        device.rope_queries(qkv, angles, self.turning);
    }
}
