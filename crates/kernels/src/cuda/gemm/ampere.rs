//! Ampere's GEMMs: a block for each tile and slice. Hopper uses those for encoded weights too.

use super::{Groups, MIN_SLICE_STEPS};
use crate::cuda::driver::{Grid, Launch};
use crate::cuda::matrix::{Layout, Shape};
use crate::cuda::{ALIGN, Gemm};

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    name: &'static str,
    pub(super) rows: usize,
    columns: usize,
    shared_bytes: u32,
    /// Inputs are sliced until there are this many blocks for each multiprocessor.
    blocks: usize,
}

const LARGE: Kernel = Kernel { name: "gemm_128x128", rows: 128, columns: 128, shared_bytes: 64 << 10, blocks: 2 };
const SKINNY: Kernel = Kernel { name: "gemm_32x64", rows: 32, columns: 64, shared_bytes: 48 << 10, blocks: 2 };
const LARGE_MXFP4: Kernel = Kernel { name: "gemm_mxfp4_64x128", rows: 64, columns: 128, shared_bytes: 0, blocks: 2 };
const SKINNY_MXFP4: Kernel = Kernel { name: "gemm_mxfp4_16x128", rows: 16, columns: 128, shared_bytes: 0, blocks: 4 };
const LARGE_ENCODED: Kernel = Kernel { name: "gemm_encoded_64x128", ..LARGE_MXFP4 };
const SKINNY_ENCODED: Kernel = Kernel { name: "gemm_encoded_16x128", ..SKINNY_MXFP4 };

impl Kernel {
    /// For this many rows to each matrix.
    pub(super) fn choose(shape: Shape, rows: usize) -> Self {
        let (skinny, large) = match shape.layout {
            Layout::Bf16 => (SKINNY, LARGE),
            Layout::Mxfp4 => (SKINNY_MXFP4, LARGE_MXFP4),
            Layout::Encoded | Layout::Packed(_) => (SKINNY_ENCODED, LARGE_ENCODED),
        };
        if rows <= 2 * skinny.rows { skinny } else { large }
    }
}

/// Inputs are sliced to keep this many multiprocessors busy.
pub(super) fn launch(parameters: Gemm, shape: Shape, groups: Option<Groups>, multiprocessors: usize) -> Launch {
    let rows = parameters.rows as usize;
    let kernel = Kernel::choose(shape, groups.map_or(rows, |groups| groups.tiling.rows));
    let tiles = groups.map_or(rows.div_ceil(kernel.rows), |groups| groups.most_tiles);
    let columns = shape.rows().div_ceil(kernel.columns);
    let steps = (parameters.inputs / ALIGN) as usize;
    let wanted_slices = kernel.blocks * multiprocessors / (tiles * columns).max(1);
    let slice_steps = steps.div_ceil(wanted_slices.min(steps / MIN_SLICE_STEPS).max(1));
    let grid = Grid([tiles, columns, steps.div_ceil(slice_steps)], 128, kernel.shared_bytes);
    Launch::new(
        kernel.name,
        grid,
        Gemm { tile_rows: kernel.rows as u32, slice: slice_steps as u32 * ALIGN, ..parameters },
    )
}
