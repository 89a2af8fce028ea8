//! Products of bf16 numbers on a matrix unit. The panels and the packed rows are those of `pair`.
//!
//! A tile of rows is one or two tile registers high, and a panel is two wide. Even a single row goes this way, since
//! vector instructions would add its products in another order.

use std::ops::Range;

use bytemuck::cast_slice;

use super::pair::pack_bf16;
use super::row_block::{Prefetch, RowBlock};
use super::{Kernel, Packing, Piece};
use crate::cpu::matrix::{Matrix, Shape};
use crate::cpu::pairs::{PairGroup, WORDS};
use crate::cpu::simd::{Dot, Simd, TILE_ROWS, TileRegisters, TileShape, Tiles, vectorized};

// The tile registers. Sums are named by the half of the rows, and then by the half of the panel.
const UPPER_LEFT: usize = 0;
const UPPER_RIGHT: usize = 1;
const LOWER_LEFT: usize = 2;
const LOWER_RIGHT: usize = 3;
const UPPER_ROWS: usize = 4;
const LOWER_ROWS: usize = 5;
const LEFT_WEIGHTS: usize = 6;
const RIGHT_WEIGHTS: usize = 7;

pub(super) struct TiledBf16s<'a, D, T> {
    pub(super) dot: D,
    pub(super) tiles: T,
    pub(super) shape: &'a Shape,
}

impl<D: Dot, T: Tiles> Kernel for TiledBf16s<'_, D, T> {
    fn height(&self) -> usize {
        2 * TILE_ROWS
    }

    fn streams(&self, _: usize) -> usize {
        1
    }

    fn packing(&self) -> Packing {
        Packing { values: WORDS, extras: 0 }
    }

    fn unpacked_len(&self) -> usize {
        0
    }

    fn pack(&self, piece: Piece<'_>, _: &Matrix) {
        pack_bf16(self.dot, piece);
    }

    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, _: &mut [f32]) {
        // Reconfiguring the tile registers is slow, so every tile uses the largest height. The extra rows' sums are
        // discarded.
        let rows = row_block.tallest_tile().min(TILE_ROWS);
        let sums = TileShape { rows, words: D::Floats::LANES };
        let inputs = TileShape { rows, words: WORDS };
        let weights = TileShape { rows: WORDS, words: D::Floats::LANES };
        let registers = &mut self.tiles.configure([sums, sums, sums, sums, inputs, inputs, weights, weights]);
        for panel in panels {
            for (rows, prefetch) in row_block.sweep(panel, self.shape.groups()) {
                self.tile(registers, row_block, (rows.clone(), panel), prefetch);
            }
        }
    }
}

impl<D: Dot, T: Tiles> TiledBf16s<'_, D, T> {
    fn tile(
        &self,
        registers: &mut T::Registers,
        row_block: &RowBlock<'_>,
        (rows, panel): (Range<usize>, usize),
        mut prefetch: Prefetch,
    ) {
        vectorized!(self.dot, {
            let simd = self.dot.floats();
            let vector_bytes = D::Floats::LANES * size_of::<u32>();
            let has_lower_half = rows.len() > TILE_ROWS;
            let x = cast_slice::<_, u8>(row_block.tile_with_slack(self.packing(), rows.clone()));
            let x_stride = size_of::<PairGroup>();
            let groups = row_block.bytes(panel, 1).chunks_exact(WORDS * 2 * vector_bytes);
            registers.zero::<UPPER_LEFT>();
            registers.zero::<UPPER_RIGHT>();
            registers.zero::<LOWER_LEFT>();
            registers.zero::<LOWER_RIGHT>();
            for (group, weights) in groups.enumerate() {
                prefetch.advance_by_lines(simd);
                let x = &x[group * rows.len() * x_stride..];
                // SAFETY: `weights` is `WORDS` rows of two vectors, and the slicing checks the rows of `x`.
                unsafe {
                    registers.load::<UPPER_ROWS>(x[..TILE_ROWS * x_stride].as_ptr(), x_stride);
                    registers.load::<LEFT_WEIGHTS>(weights.as_ptr(), 2 * vector_bytes);
                    registers.dot_bf16::<UPPER_LEFT, UPPER_ROWS, LEFT_WEIGHTS>();
                    registers.load::<RIGHT_WEIGHTS>(weights[vector_bytes..].as_ptr(), 2 * vector_bytes);
                    registers.dot_bf16::<UPPER_RIGHT, UPPER_ROWS, RIGHT_WEIGHTS>();
                    if has_lower_half {
                        let lower = &x[TILE_ROWS * x_stride..][..TILE_ROWS * x_stride];
                        registers.load::<LOWER_ROWS>(lower.as_ptr(), x_stride);
                        registers.dot_bf16::<LOWER_LEFT, LOWER_ROWS, LEFT_WEIGHTS>();
                        registers.dot_bf16::<LOWER_RIGHT, LOWER_ROWS, RIGHT_WEIGHTS>();
                    }
                }
            }

            let mut sums = [[simd.splat(0.0); 2]; 2 * TILE_ROWS];
            let upper = sums.as_mut_ptr().cast::<u8>();
            // SAFETY: `sums` is twice `TILE_ROWS` rows of two vectors.
            unsafe {
                registers.store::<UPPER_LEFT>(upper, 2 * vector_bytes);
                registers.store::<UPPER_RIGHT>(upper.add(vector_bytes), 2 * vector_bytes);
                if has_lower_half {
                    let lower = upper.add(TILE_ROWS * 2 * vector_bytes);
                    registers.store::<LOWER_LEFT>(lower, 2 * vector_bytes);
                    registers.store::<LOWER_RIGHT>(lower.add(vector_bytes), 2 * vector_bytes);
                }
            }
            row_block.finish_panels(simd, &sums[..rows.len()], rows.len(), rows.start, panel);
        });
    }
}
