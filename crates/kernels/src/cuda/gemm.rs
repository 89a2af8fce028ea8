//! Choosing a GEMM by shape, and launching it.

use half::bf16;

use super::driver::{Grid, Ptr};
use super::matrix::{Matrix, Shape};
use super::{ALIGN, Cuda, Gemm, Tile, padded};
use crate::DeviceError;

/// A slice shorter than this many of the main loop's steps would not fill its pipeline.
const MIN_SLICE_STEPS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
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

impl Kernel {
    /// For this many rows to each matrix.
    pub(super) fn choose(shape: Shape, rows: usize) -> Self {
        let (skinny, large) = if shape.is_mxfp4 { (SKINNY_MXFP4, LARGE_MXFP4) } else { (SKINNY, LARGE) };
        if rows <= 2 * skinny.rows { skinny } else { large }
    }
}

/// What multiplies the rows.
pub(super) enum Weights<'a> {
    Dense(&'a Matrix, usize),
    Grouped { shape: Shape, kernel: Kernel, experts: Ptr<Ptr<u8>>, tiles: Ptr<Tile>, tile_count: usize },
}

impl Cuda {
    /// `epilogue` has the bits that are not the matrix's own. `out` is as wide as the padded outputs.
    pub(super) fn gemm(
        &self,
        x: Ptr<bf16>,
        weights: Weights<'_>,
        epilogue: u32,
        out: Ptr<u8>,
    ) -> Result<(), DeviceError> {
        let mut parameters = Gemm { split: self.split(), x, out, ..bytemuck::Zeroable::zeroed() };
        let (shape, kernel, tile_count) = match weights {
            Weights::Dense(matrix, rows) => {
                (parameters.matrix, parameters.rows) = (matrix.data.ptr, rows as u32);
                let kernel = Kernel::choose(matrix.shape, rows);
                (matrix.shape, kernel, rows.div_ceil(kernel.rows))
            }
            Weights::Grouped { shape, kernel, experts, tiles, tile_count } => {
                (parameters.experts, parameters.tiles) = (experts, tiles);
                (shape, kernel, tile_count)
            }
        };
        let (columns, steps) = (shape.rows().div_ceil(kernel.columns), padded(shape.inputs) / ALIGN as usize);
        let wanted_slices = kernel.blocks * self.gpu.multiprocessors / (tile_count * columns).max(1);
        let slice_steps = steps.div_ceil(wanted_slices.min(steps / MIN_SLICE_STEPS).max(1));

        let (activation, limit) = shape.activation();
        let parameters = Gemm {
            bias_offset: shape.weight_bytes(shape.rows()) as u64,
            out_stride: padded(shape.outputs) as u64,
            outputs: shape.rows() as u32,
            inputs: padded(shape.inputs) as u32,
            slice: slice_steps as u32 * ALIGN,
            epilogue: epilogue | activation,
            limit,
            ..parameters
        };
        self.gpu.launch(
            kernel.name,
            Grid([tile_count, columns, steps.div_ceil(slice_steps)], 128, kernel.shared_bytes),
            parameters,
        )
    }
}
