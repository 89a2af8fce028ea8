//! The ways in which Hopper's GEMMs can cut their work, and which of them is used where none has been tuned.

use serde::{Deserialize, Serialize};

use crate::cuda::matrix::{Layout, Shape};
use crate::cuda::{ALIGN, BAND, PACKED_INPUTS};

/// The rows that each kind of kernel can multiply at once. `hopper/gemm.cuh` has the same lists.
const NARROW: [usize; 4] = [8, 16, 32, 64];
const WIDE: [usize; 6] = [32, 64, 96, 128, 192, 256];
/// The outputs of a tile. The gated kernels have twice as many, and room for half as many rows.
pub(crate) const TILE_OUTPUTS: usize = 2 * BAND as usize;
/// A multiprocessor's whole shared memory, and a size that lets two narrow blocks fit alongside the short kernels that
/// run between them.
pub(super) const ALL_SHARED_KIB: usize = 227;
const HALF_SHARED_KIB: usize = 110;
/// Effectively no limit: a narrow tile is shared between as many blocks as are idle.
const ANY_PARTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tiling {
    /// The most rows in a tile.
    pub(crate) rows: usize,
    /// Whether a gated layer in bf16 has tiles of twice the outputs. One in FP8 always has.
    pub(super) is_double: bool,
    /// About how many blocks may share a tile that is left over.
    pub(super) parts: usize,
    /// The blocks on a multiprocessor, and the shared memory of each. A wide kernel has it all to itself.
    pub(super) blocks: usize,
    pub(super) shared_kib: usize,
}

impl Shape {
    /// Whether its weights are widened in registers.
    pub(super) fn is_widened(self) -> bool {
        self.layout != Layout::Bf16 && !self.is_fp8()
    }

    /// The inputs that a stage of the pipeline holds.
    pub(super) fn step_inputs(self) -> usize {
        if self.layout == Layout::Bf16 { ALIGN as usize } else { PACKED_INPUTS as usize }
    }

    pub(super) fn steps(self) -> usize {
        self.inputs.div_ceil(self.step_inputs())
    }

    fn most_tile_rows(self) -> usize {
        if self.is_fp8() && self.gate.is_some() { 128 } else { 256 }
    }
}

impl Tiling {
    fn wide(rows: usize, is_double: bool, parts: usize) -> Self {
        Self { rows, is_double, parts, blocks: 1, shared_kib: ALL_SHARED_KIB }
    }

    /// The default tiling for a narrow kernel. If weights are widened in registers, it takes two blocks' warps to keep
    /// up with memory.
    fn narrow(shape: Shape, rows: usize) -> Self {
        let blocks = if shape.is_widened() { 2 } else { 1 };
        Self { rows, is_double: false, parts: ANY_PARTS, blocks, shared_kib: HALF_SHARED_KIB }
    }

    /// The tilings worth trying whose tiles have this many rows.
    fn with_rows(shape: Shape, rows: usize) -> Vec<Self> {
        let mut tilings = Vec::new();
        if rows <= NARROW[3] {
            for (blocks, shared_kib) in [(1, HALF_SHARED_KIB), (2, HALF_SHARED_KIB), (1, ALL_SHARED_KIB)] {
                tilings.extend([1, 2, 4, ANY_PARTS].map(|parts| Self {
                    rows,
                    is_double: false,
                    parts,
                    blocks,
                    shared_kib,
                }));
            }
            return tilings;
        }
        tilings.extend([1, 2, 3, 4, 8].map(|parts| Self::wide(rows, false, parts)));
        if shape.layout == Layout::Bf16 && shape.gate.is_some() && rows <= 128 {
            tilings.extend([1, 2, 4].map(|parts| Self::wide(rows, true, parts)));
        }
        tilings
    }

    /// Every tiling that suits a dense layer with this many rows.
    pub(crate) fn for_dense(shape: Shape, rows: usize) -> Vec<Self> {
        let tile_rows = match NARROW.into_iter().find(|&width| width >= rows) {
            Some(width) => vec![width],
            None => WIDE[1..].iter().copied().filter(|&width| width <= shape.most_tile_rows()).collect(),
        };
        let is_useful = |tile_rows: &usize| *tile_rows < 2 * rows.max(8) && (*tile_rows > NARROW[3] || rows <= 512);
        tile_rows.into_iter().filter(is_useful).flat_map(|tile_rows| Self::with_rows(shape, tile_rows)).collect()
    }

    /// Every tiling that suits experts whose first layer has this shape, and which have about `typical` rows each.
    pub(crate) fn for_experts(shape: Shape, typical: usize) -> Vec<Self> {
        let tile_rows = (3..=8).map(|bits| 1 << bits).filter(|&rows| rows <= shape.most_tile_rows());
        let sensible = (typical / 2).min(128)..=(4 * typical).max(16);
        let tilings = tile_rows.filter(|rows| sensible.contains(rows)).flat_map(|rows| Self::with_rows(shape, rows));
        tilings.filter(|tiling| !tiling.is_double).collect()
    }

    /// The tiling with which the last block is estimated to finish soonest.
    pub(super) fn estimate_dense(shape: Shape, rows: usize, multiprocessors: usize) -> Self {
        if let Some(width) = NARROW.into_iter().find(|&width| width >= rows) {
            return Self::narrow(shape, width);
        }
        let wide = Self::for_dense(shape, rows).into_iter().filter(|tiling| tiling.rows > NARROW[3]);
        wide.min_by_key(|tiling| tiling.cycles(shape, rows, multiprocessors)).expect("some wide tile suits any layer")
    }

    /// Estimates the best tiling for a step of `rows` in which each expert has about `typical` rows.
    pub(super) fn estimate_experts(shape: Shape, rows: usize, typical: usize) -> Self {
        // Some experts are much more popular than the rest, and none has more rows than the step.
        let tile_rows = (2 * typical).max(16).min(rows).next_power_of_two().clamp(NARROW[0], shape.most_tile_rows());
        Self::for_tile_rows(shape, tile_rows)
    }

    /// For experts whose rows are in tiles of this many.
    pub(super) fn for_tile_rows(shape: Shape, rows: usize) -> Self {
        if rows <= NARROW[3] { Self::narrow(shape, rows) } else { Self::wide(rows, false, 2) }
    }

    /// This tiling, with no tile split between blocks. Few blocks may then have work, so each keeps more loads in
    /// flight.
    pub(super) fn without_splitting(self) -> Self {
        Self { parts: 1, shared_kib: if self.blocks == 1 { ALL_SHARED_KIB } else { self.shared_kib }, ..self }
    }

    /// The outputs of a tile.
    pub(super) fn outputs(self, shape: Shape) -> usize {
        let is_double = shape.gate.is_some() && (shape.is_fp8() || self.is_double);
        if is_double { 2 * TILE_OUTPUTS } else { TILE_OUTPUTS }
    }

    /// About how long a dense layer takes on this many `blocks`.
    pub(super) fn cycles(self, shape: Shape, rows: usize, blocks: usize) -> usize {
        let outputs = self.outputs(shape);
        let steps = shape.steps();
        let boxes = if shape.is_widened() { 2 } else { 1 };
        let size = self.rows * outputs / TILE_OUTPUTS;
        // A step is bound by the tensor cores or by the L2 cache.
        let step_bytes = outputs / BAND as usize * shape.chunks().step_bytes as usize + boxes * self.rows * 128;
        let step = (boxes * (4 * size + 40)).max(step_bytes / 52);
        let tiles = rows.div_ceil(self.rows) * shape.rows().div_ceil(outputs);
        let epilogue = 500 + 12 * size;
        let share = steps.div_ceil(self.parts).max((tiles % blocks * steps).div_ceil(blocks));
        let merge = if share < steps { 2000 + (steps.div_ceil(share) + 1) * 10 * size } else { 0 };
        tiles / blocks * (steps * step + epilogue) + (tiles % blocks).min(1) * (share * step + merge + epilogue)
    }
}
