//! `x·Wᵀ` for any number of rows, with bias, gate and residual fused in.
//!
//! Rows are cut into tiles that fit in registers, and tiles are grouped into blocks that stay in cache. Each
//! panel of weights is read from memory once per block, while the panel before it is being used. This file plans
//! that work, and a [`Kernel`] does it.

#[cfg(any(test, target_arch = "x86_64"))]
mod bf16;
mod float;
mod fp8;
mod integer;
mod integer_inputs;
mod row_block;

use std::ops::Range;

use self::row_block::RowBlock;
pub(crate) use self::row_block::{Combine, Destination};
use super::matrix::{Matrix, Shape};
use super::memory::{Buffer, Disjoint, Scratch};
use super::pool::Pool;
use super::simd::{Isa, with_dot, with_simd};
use super::tile::EvenSplit;
use crate::Storage;
use crate::input_rounding::InputRounding;

/// The packed rows of one block: half of the smallest L2 that we expect, beside two panels.
const BLOCK_BYTES: usize = 256 << 10;
/// A block may have this many rows however wide they are. Reading them from L3 costs less than reading the weights
/// from memory more often.
const MIN_BLOCK_ROWS: usize = 64;
/// Panels that a task takes at once. A lone tile reads them side by side.
const PANEL_GROUP: usize = 4;

/// One kind of arithmetic on one instruction set.
trait Kernel: Sync {
    /// Rows in the largest tile.
    fn height(&self) -> usize;
    /// The 32-bit words of a packed row.
    fn row_len(&self) -> usize;
    /// The words that a thread needs to unpack a panel into.
    fn unpacked_len(&self) -> usize;
    /// Lays out a tile of these rows of `x`, for `matrix`, so that the kernel reads it as one stream at fixed offsets.
    fn pack(&self, x: &Buffer, rows: &[usize], matrix: &Matrix, tile: &mut [f32]);
    /// Computes the outputs of `panels`. No two calls share both rows and panels.
    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, unpacked: &mut [f32]);
}

pub(crate) struct Matmul<'a> {
    pub(crate) x: &'a Buffer,
    /// Which rows of `x` to multiply. The `i`th of them gives row `i` of the product.
    pub(crate) rows: &'a [usize],
    /// Matrices of one shape, each with how many of `rows`, in order, it multiplies. Experts are several.
    pub(crate) groups: &'a [(&'a Matrix, usize)],
    pub(crate) destination: Destination,
    pub(crate) out: &'a mut Buffer,
}

impl Matmul<'_> {
    pub(crate) fn run(self, isa: Isa, pool: &Pool, scratch: &mut Scratch) {
        let shape = &self.groups[0].0.shape;
        let Shape { inputs, outputs, lanes, .. } = *shape;
        assert!(self.x.width == inputs && self.destination.first_column + outputs <= self.out.width);
        assert!(lanes == isa.lanes());
        #[cfg(target_arch = "x86_64")]
        if let super::simd::Level::Avx512Bf16(_, dot) = isa.0
            && shape.storage == Storage::Plain(crate::Format::Float(crate::Dtype::Bf16))
        {
            return self.run_with(&bf16::Bf16s { dot, shape }, pool, scratch);
        }
        let Storage::Encoded(encoding) = &shape.storage else {
            return with_simd!(isa, |simd| self.run_with(&float::Floats { simd, shape }, pool, scratch));
        };
        match InputRounding::of(encoding) {
            Some(rounding) => with_dot!(isa, |dot| {
                self.run_with(&integer::Integers::new(dot, shape, encoding, rounding), pool, scratch)
            }),
            None => with_simd!(isa, |simd| self.run_with(&fp8::Fp8s::new(simd, shape, encoding), pool, scratch)),
        }
    }

    fn run_with(self, kernel: &dyn Kernel, pool: &Pool, scratch: &mut Scratch) {
        let Self { x, rows, groups, destination, out } = self;
        let row_len = kernel.row_len();
        let unpacked_len = kernel.unpacked_len();
        let block_rows = (BLOCK_BYTES / (row_len * size_of::<f32>())).max(MIN_BLOCK_ROWS);
        let mut tiles = Vec::new();
        let mut matrix_of_tile = Vec::new();
        let mut blocks = Vec::new();
        let mut first_row = 0;
        for &(matrix, count) in groups {
            let split = EvenSplit::new(count, kernel.height());
            let block_split = EvenSplit::new(split.parts, block_rows.div_ceil(kernel.height()));
            blocks.extend(block_split.ranges(tiles.len()).map(|tiles| (matrix, tiles)));
            tiles.extend(split.ranges(first_row));
            matrix_of_tile.resize(tiles.len(), matrix);
            first_row += count;
        }

        let scratch = scratch.take(pool.threads() * unpacked_len + rows.len() * row_len);
        let (unpacked, packed) = scratch.split_at_mut(pool.threads() * unpacked_len);
        let parts = Disjoint::new(packed);
        pool.run(tiles.len(), 2, &|_, own| {
            for (tile, matrix) in tiles[own.clone()].iter().zip(&matrix_of_tile[own]) {
                // SAFETY: each tile belongs to one task.
                let packed = unsafe { parts.part(tile.start * row_len, tile.len() * row_len) };
                kernel.pack(x, &rows[tile.clone()], matrix, packed);
            }
        });

        let packed = &*packed;
        let unpacked = Disjoint::new(unpacked);
        let out = out.share();
        let panels = groups[0].0.shape.panels();
        pool.run(blocks.len() * panels, PANEL_GROUP, &|thread, items| {
            for block in items.start / panels..=(items.end - 1) / panels {
                let first = block * panels;
                let own = items.start.max(first) - first..(items.end - first).min(panels);
                let row_block = RowBlock {
                    packed,
                    tiles: &tiles[blocks[block].1.clone()],
                    matrix: blocks[block].0,
                    destination,
                    out,
                };
                // SAFETY: each thread has a part of its own.
                kernel.multiply(&row_block, own, unsafe { unpacked.part(thread * unpacked_len, unpacked_len) });
            }
        });
    }
}
