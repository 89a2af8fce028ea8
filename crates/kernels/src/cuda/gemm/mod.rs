//! Linear layers, dense or grouped by expert. Each architecture chooses its own kernel by shape.

mod ampere;
pub(super) mod hopper;

use half::bf16;

use super::driver::{Gpu, Ptr, Target};
use super::matrix::{Layout, Matrix, Shape, activation_bits};
use super::{Cuda, Gemm, Tile, padded};

/// A slice shorter than this many of the main loop's steps would not fill its pipeline.
const MIN_SLICE_STEPS: usize = 4;

/// What multiplies the rows.
pub(super) enum Weights<'a> {
    Dense(&'a Matrix),
    Grouped(Shape, Groups),
}

/// The experts' matrices, and the tiles that the device has cut their rows into.
#[derive(Clone, Copy)]
pub(super) struct Groups {
    pub(super) experts: Ptr<Ptr<u8>>,
    pub(super) tiles: Ptr<Tile>,
    pub(super) tile_count: Ptr<u32>,
    /// From [`expert_tile_rows`].
    pub(super) tile_rows: usize,
    /// However the rows choose, they need no more tiles than this.
    pub(super) most_tiles: usize,
    /// Whether another GEMM has used the tiles. It lets this one start only after they are written, so they can be read early.
    pub(super) are_settled: bool,
}

/// The architecture whose way of multiplying suits a matrix.
fn kernels_for(gpu: &Gpu, shape: Shape) -> Target {
    if shape.layout == Layout::Encoded { Target::Ampere } else { gpu.target }
}

/// The most rows in a tile, a power of two, for a step of `rows` in which an expert has about `typical` of them.
pub(super) fn expert_tile_rows(gpu: &Gpu, shape: Shape, rows: usize, typical: usize) -> usize {
    match kernels_for(gpu, shape) {
        Target::Ampere => ampere::Kernel::choose(shape, typical).rows,
        Target::Hopper => hopper::expert_tile_rows(rows, typical),
    }
}

impl Cuda {
    /// `epilogue` has the bits that are not the matrix's own. `out` is as wide as the padded outputs.
    pub(super) fn gemm(&mut self, (x, rows): (Ptr<bf16>, usize), weights: Weights<'_>, epilogue: u32, out: Ptr<u8>) {
        let (shape, matrix, groups) = match weights {
            Weights::Dense(matrix) => (matrix.shape, matrix.data.ptr, None),
            Weights::Grouped(shape, groups) => (shape, Ptr::NULL, Some(groups)),
        };
        let (activation, limit) = activation_bits(shape.gate);
        let mut parameters = Gemm {
            split: self.split(),
            x,
            out,
            matrix,
            bias_offset: shape.bias_offset() as u64,
            out_stride: padded(shape.outputs) as u64,
            rows: rows as u32,
            outputs: shape.rows() as u32,
            inputs: padded(shape.inputs) as u32,
            epilogue: epilogue | activation,
            limit,
            ..bytemuck::Zeroable::zeroed()
        };
        if let Some(Groups { experts, tiles, tile_count, .. }) = groups {
            parameters = Gemm { experts, tiles, tile_count, ..parameters };
        }
        let launch = match kernels_for(&self.gpu, shape) {
            Target::Ampere => ampere::launch,
            Target::Hopper => hopper::launch,
        };
        let launch = launch(parameters, shape, groups, self.gpu.multiprocessors);
        self.queue().push(launch);
    }
}
