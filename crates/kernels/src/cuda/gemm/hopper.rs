//! Hopper's GEMMs: persistent blocks, for which the host chooses the tile, the pipeline and how far tiles are shared.
//!
//! The sizes and costs here are reasoned from the H100's data sheet, and have not been tuned on a card.

use super::{Groups, MIN_SLICE_STEPS};
use crate::cuda::driver::{Grid, Launch, Target};
use crate::cuda::matrix::{Layout, Shape};
use crate::cuda::{ALIGN, BAND, Gemm, HopperGemm, MAX_STAGES, PIPELINE_HEADER_BYTES};

/// The rows that each kind of kernel can multiply at once. `hopper/gemm.cu` has the same lists.
const NARROW: [usize; 4] = [8, 16, 32, 64];
const WIDE: [usize; 6] = [32, 64, 96, 128, 192, 256];
pub(crate) const TILE_OUTPUTS: usize = 2 * BAND as usize;
/// Two narrow blocks fit in a multiprocessor's shared memory, with the short kernels that run between them.
const NARROW_SHARED_BYTES: usize = 104 << 10;
/// `createpolicy`'s encodings, as CuTe has them.
const EVICT_NORMAL: u64 = 0x1000_0000_0000_0000;
const EVICT_FIRST: u64 = 0x12f0_0000_0000_0000;

pub(super) fn expert_tile_rows(rows: usize, typical: usize) -> usize {
    // Some experts are much more popular than the rest, and none has more rows than the step.
    (2 * typical).max(16).min(rows).next_power_of_two().clamp(NARROW[0], WIDE[5])
}

/// Widening MXFP4 takes two blocks' warps to keep up with memory.
pub(crate) fn blocks_per_multiprocessor(is_narrow: bool, is_mxfp4: bool) -> usize {
    if is_narrow && is_mxfp4 { 2 } else { 1 }
}

pub(super) fn launch(parameters: Gemm, shape: Shape, groups: Option<Groups>, multiprocessors: usize) -> Launch {
    let rows = parameters.rows as usize;
    let steps = (parameters.inputs / ALIGN) as usize;
    let columns = shape.rows().div_ceil(TILE_OUTPUTS);
    let (tile_rows, slice) = match (groups, NARROW.into_iter().find(|&width| width >= rows)) {
        (Some(Groups { tile_rows, .. }), _) if tile_rows > NARROW[3] => (tile_rows, steps.div_ceil(2)),
        (Some(Groups { tile_rows, .. }), _) | (None, Some(tile_rows)) => (tile_rows, MIN_SLICE_STEPS),
        (None, None) => cheapest_tiles(rows, columns, steps, multiprocessors),
    };
    let is_narrow = tile_rows <= NARROW[3];
    let is_mxfp4 = shape.layout == Layout::Mxfp4;
    let (name, threads) = match (is_narrow, is_mxfp4) {
        (true, false) => ("wgmma_narrow", 288),
        (true, true) => ("wgmma_narrow_mxfp4", 288),
        (false, false) => ("wgmma_wide", 384),
        (false, true) => ("wgmma_wide_mxfp4", 384),
    };
    let blocks = multiprocessors * blocks_per_multiprocessor(is_narrow, is_mxfp4);
    let row_tiles = groups.map_or(rows.div_ceil(tile_rows), |groups| groups.most_tiles);
    let blocks = blocks.min((row_tiles * columns * steps).div_ceil(slice.min(steps)));

    let stage_bytes = shape.weight_bytes(TILE_OUTPUTS) / steps + tile_rows * ALIGN as usize * 2;
    let room = if is_narrow { NARROW_SHARED_BYTES } else { Target::Hopper.shared_bytes() };
    let stages = ((room - PIPELINE_HEADER_BYTES as usize) / stage_bytes).min(MAX_STAGES as usize);
    // An expert's tile is seldom full, so it is loaded in parts.
    let box_rows = if groups.is_some() { (tile_rows / 4).max(NARROW[0]) } else { tile_rows };
    let is_read_once = groups.map_or(row_tiles == 1, |_| is_narrow);
    let hopper = HopperGemm {
        gemm: Gemm { tile_rows: tile_rows as u32, slice: slice.min(steps) as u32 * ALIGN, ..parameters },
        weights_policy: if is_read_once { EVICT_FIRST } else { EVICT_NORMAL },
        box_rows: box_rows as u32,
        stages: stages as u32,
        early_steps: if groups.is_none_or(|groups| groups.are_settled) { stages as u32 } else { 0 },
        unused: 0,
    };
    let grid = Grid([blocks, 1, 1], threads, PIPELINE_HEADER_BYTES + (stages * stage_bytes) as u32);
    Launch::new(name, grid, hopper).with_tensor_map(parameters.x, [rows, parameters.inputs as usize], box_rows)
}

/// The rows in a tile and the steps in a slice with which the last block ends soonest.
fn cheapest_tiles(rows: usize, columns: usize, steps: usize, blocks: usize) -> (usize, usize) {
    let cycles = |&(tile_rows, slice): &(usize, usize)| {
        // A step is bound by the tensor cores or by the L2 cache.
        let step = (4 * tile_rows + 40).max((TILE_OUTPUTS + tile_rows) * 128 / 52);
        let tiles = rows.div_ceil(tile_rows) * columns;
        let epilogue = 500 + 12 * tile_rows;
        let share = slice.max((tiles % blocks * steps).div_ceil(blocks));
        let merge = if share < steps { 2000 + (steps.div_ceil(share) + 1) * 10 * tile_rows } else { 0 };
        tiles / blocks * (steps * step + epilogue) + (tiles % blocks).min(1) * (share * step + merge + epilogue)
    };
    let slices = [1, 2, 3, 4, 8].map(|parts| steps.div_ceil(parts).max(MIN_SLICE_STEPS.min(steps)));
    let plans = WIDE[2..].iter().rev().flat_map(|&tile_rows| slices.map(|slice| (tile_rows, slice)));
    plans.min_by_key(cycles).expect("there are plans")
}
