//! Linear layers, dense or grouped by expert. Each architecture chooses its own kernel by shape.

mod ampere;
mod hopper;
mod reorder;
mod table;
mod tiling;

use bytemuck::Zeroable;
use half::bf16;

pub(super) use self::reorder::ReorderScratch;
pub use self::table::TileTable;
pub(super) use self::table::{Layer, TUNED_ROWS, Tilings};
pub(super) use self::tiling::{TILE_OUTPUTS, Tiling};
use super::driver::{Ptr, Target};
use super::matrix::{Layout, Matrix, Shape, activation_bits};
use super::{Cuda, F32_OUTPUT, Fp8Rows, Gemm, Tile, padded};

/// A slice shorter than this many of the main loop's steps would not fill its pipeline.
const MIN_SLICE_STEPS: usize = 4;

/// What multiplies the rows.
pub(super) enum Weights<'a> {
    Dense(&'a Matrix),
    /// The experts' matrices, with the input rows in FP8 if the weights are in FP8.
    Grouped(Shape, Groups, Fp8Rows),
}

/// The experts' matrices, and the tiles that the device has cut their rows into.
#[derive(Clone, Copy)]
pub(super) struct Groups {
    pub(super) experts: Ptr<Ptr<u8>>,
    pub(super) tiles: Ptr<Tile>,
    pub(super) tile_count: Ptr<u32>,
    /// From [`Cuda::tile_experts`]. Ampere's kernels look only at its rows.
    pub(super) tiling: Tiling,
    /// An upper bound on the number of tiles, whichever experts the rows choose.
    pub(super) most_tiles: usize,
    /// Whether an earlier GEMM has used the tile table. That GEMM lets this one start only after the table is written,
    /// so this one can read it early.
    pub(super) are_settled: bool,
}

impl Cuda {
    /// The architecture whose way of multiplying suits a matrix.
    pub(super) fn kernels_for(&self, shape: Shape) -> Target {
        if shape.layout == Layout::Encoded { Target::Ampere } else { self.gpu.target }
    }

    /// How a step of `rows` is cut for experts whose matrices have these `shapes`. A tile's rows are a power of two.
    pub(super) fn tile_experts(&mut self, layer: Layer, shapes: &[Shape], rows: usize) -> Tiling {
        let (count, top_k) = layer.experts.expect("the layer has experts");
        if self.has_choice_of_tiles(shapes) {
            return self.tilings.choose(layer, rows, self.gpu.multiprocessors);
        }
        // All the kernels share one table of tiles. Ampere's take only their own sizes, and Hopper's take those too.
        let shape = shapes.iter().find(|&&shape| self.kernels_for(shape) == Target::Ampere).unwrap_or(&layer.shape);
        Tiling::for_tile_rows(layer.shape, ampere::Kernel::choose(*shape, rows * top_k / count).rows)
    }

    /// Whether experts with these `shapes` are all alike, and run on Hopper's kernels.
    pub(super) fn has_choice_of_tiles(&self, shapes: &[Shape]) -> bool {
        shapes.len() == 2 && shapes.iter().all(|&shape| self.kernels_for(shape) == Target::Hopper)
    }

    /// `epilogue` has the bits that are not the matrix's own. `out` is as wide as the padded outputs.
    pub(super) fn gemm(&mut self, (x, rows): (Ptr<bf16>, usize), weights: Weights<'_>, epilogue: u32, out: Ptr<u8>) {
        let (shape, matrix, groups, fp8_rows) = match weights {
            Weights::Dense(matrix) if matrix.shape.is_fp8() => {
                let scratch = self.next_fp8_scratch(padded(matrix.shape.inputs));
                // The output head directly follows the norm only in some steps, but must round the same way in all. So
                // it always uses a separate rounding kernel.
                let rounded = match epilogue & F32_OUTPUT {
                    0 => self.round_to_fp8((x, rows), scratch),
                    _ => self.round_in_own_kernel((x, rows), scratch),
                };
                (matrix.shape, matrix.data.ptr, None, rounded)
            }
            Weights::Dense(matrix) => (matrix.shape, matrix.data.ptr, None, Fp8Rows::zeroed()),
            Weights::Grouped(shape, groups, fp8_rows) => (shape, Ptr::NULL, Some(groups), fp8_rows),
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
            ..Zeroable::zeroed()
        };
        if let Some(Groups { experts, tiles, tile_count, .. }) = groups {
            parameters = Gemm { experts, tiles, tile_count, ..parameters };
        }
        if shape.is_reordered {
            parameters.x = self.reorder_inputs(parameters, shape, groups);
        }
        // How a row's sums are split depends on the rest of the batch and affects their rounding, so deterministic mode
        // never splits.
        let may_split = !self.options.deterministic;
        let multiprocessors = self.gpu.multiprocessors;
        let launch = match self.kernels_for(shape) {
            Target::Ampere => ampere::launch(parameters, shape, groups, if may_split { multiprocessors } else { 0 }),
            Target::Hopper => {
                let dense = Layer { shape, experts: None };
                let tiling =
                    groups.map_or_else(|| self.tilings.choose(dense, rows, multiprocessors), |groups| groups.tiling);
                let tiling = if may_split { tiling } else { tiling.without_splitting() };
                hopper::launch((parameters, fp8_rows), shape, groups, tiling, multiprocessors)
            }
        };
        self.queue().push(launch);
    }
}
