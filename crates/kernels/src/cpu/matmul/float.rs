//! Multiply-adds in `f32`, on weights that are widened in registers.

use std::ops::Range;

use bytemuck::cast_slice;

use super::row_block::{Prefetch, RowBlock};
use super::{Kernel, Packing, Piece};
use crate::cpu::matrix::{CHUNK, Matrix, Shape};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::mxfp4;
use crate::cpu::simd::{Simd, vectorized};
use crate::cpu::tile::{Element, accumulate, unrolled, with_element, with_height};
use crate::{CODE_GROUP, Format, MXFP4_BLOCK, Storage};

/// The unroll factor of the inner loop, in inputs. Without unrolling, loop overhead would crowd out multiply-adds.
const UNROLL: usize = 8;
/// The prefetch distance, in bytes, of a tile that is the only reader of an MXFP4 panel.
const STREAM_AHEAD: usize = 2048;

pub(super) struct Floats<'a, S> {
    pub(super) simd: S,
    pub(super) shape: &'a Shape,
}

impl<S: Simd> Kernel for Floats<'_, S> {
    fn height(&self) -> usize {
        S::ROWS
    }

    fn streams(&self, rows: usize) -> usize {
        match (rows, self.shape.storage == Storage::Plain(Format::Mxfp4)) {
            (1, false) => 4,
            (1, true) | (2 | 3, false) => 2,
            _ => 1,
        }
    }

    fn packing(&self) -> Packing {
        Packing { values: CODE_GROUP, extras: 0 }
    }

    fn unpacked_len(&self) -> usize {
        if self.shape.storage == Storage::Plain(Format::Mxfp4) { self.shape.panel_len() } else { 0 }
    }

    /// A tile is `[chunk][row][CHUNK]`.
    fn pack(&self, piece: Piece<'_>, _: &Matrix) {
        let columns = piece.columns();
        let tile = piece.values.as_chunks_mut::<CHUNK>().0;
        for (offset, row) in piece.rows.iter().enumerate() {
            let chunks = row[columns.clone()].as_chunks().0;
            for (to, from) in tile[offset..].iter_mut().step_by(piece.rows.len()).zip(chunks) {
                *to = *from;
            }
        }
    }

    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, unpacked: &mut [f32]) {
        match self.shape.storage {
            Storage::Plain(Format::Float(dtype)) => {
                with_element!(dtype, |E| self.multiply_plain::<E>(row_block, panels))
            }
            Storage::Plain(Format::Mxfp4) => self.multiply_mxfp4(row_block, panels, unpacked),
            Storage::Encoded(_) => unreachable!("encoded weights have kernels of their own"),
        }
    }
}

impl<S: Simd> Floats<'_, S> {
    fn multiply_plain<E: Element>(&self, row_block: &RowBlock<'_>, mut panels: Range<usize>) {
        while !panels.is_empty() {
            let weights = cast_slice::<_, E>(row_block.bytes(panels.start, panels.len()));
            let at = (row_block.tiles[0].start, panels.start);
            // With so few rows the multipliers would idle. Reading several panels at once keeps them and the memory bus
            // busy.
            panels.start += match (row_block.tiles.len(), row_block.tiles[0].len(), panels.len()) {
                (1, 1, 4..) => self.tile::<E, 1, 4>(row_block, at, weights, Prefetch::NONE),
                (1, 1, 2..) => self.tile::<E, 1, 2>(row_block, at, weights, Prefetch::NONE),
                (1, 2, 2..) => self.tile::<E, 2, 2>(row_block, at, weights, Prefetch::NONE),
                (1, 3, 2..) => self.tile::<E, 3, 2>(row_block, at, weights, Prefetch::NONE),
                _ => self.sweep(row_block, panels.start, weights),
            };
        }
    }

    /// With a few rows, weights are widened in registers. With more, the rows share one widened panel.
    fn multiply_mxfp4(&self, row_block: &RowBlock<'_>, mut panels: Range<usize>, widened: &mut [f32]) {
        while !panels.is_empty() {
            let at = (row_block.tiles[0].start, panels.start);
            panels.start += match (row_block.tiles.len(), row_block.tiles[0].len(), panels.len()) {
                (1, 1, 2..) => self.tile_mxfp4::<1, 2>(row_block, at),
                (1, 1, _) => self.tile_mxfp4::<1, 1>(row_block, at),
                (1, 2, _) => self.tile_mxfp4::<2, 1>(row_block, at),
                (1, 3, _) => self.tile_mxfp4::<3, 1>(row_block, at),
                _ => {
                    mxfp4::widen_panel(self.simd, row_block.bytes(panels.start, 1), widened);
                    self.sweep(row_block, panels.start, widened)
                }
            };
        }
    }

    /// Runs every tile over one panel. Returns 1.
    pub(super) fn sweep<E: Element>(&self, row_block: &RowBlock<'_>, panel: usize, weights: &[E]) -> usize {
        let lines = size_of_val(&weights[..self.shape.panel_len()]) / CACHE_LINE;
        for (rows, prefetch) in row_block.sweep(panel, lines.min(self.shape.padded_inputs())) {
            row_block.prefetch_outputs(self.simd, rows.clone(), panel);
            with_height!(S, rows.len(), |R| self.tile::<E, R, 1>(row_block, (rows.start, panel), weights, prefetch));
        }
        1
    }

    /// Multiplies the `R` rows from `row` by the `P` panels from `panel`, which are at the start of `weights`. Returns
    /// `P`.
    #[inline(never)]
    fn tile<E: Element, const R: usize, const P: usize>(
        &self,
        row_block: &RowBlock<'_>,
        (row, panel): (usize, usize),
        weights: &[E],
        prefetch: Prefetch,
    ) -> usize {
        let simd = self.simd;
        vectorized!(simd, {
            let inputs = self.shape.padded_inputs();
            let distance = row_block.panel_distance() / size_of::<E>();
            let x = &row_block.packed[row * inputs..][..R * inputs];
            let weights = &weights[..(P - 1) * distance + self.shape.panel_len()];
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            let mut weights = weights.as_ptr();
            let mut prefetch = prefetch;
            for chunk in x.chunks_exact(R * CHUNK) {
                for first in (0..CHUNK).step_by(UNROLL) {
                    unrolled!(for k in [0, 1, 2, 3, 4, 5, 6, 7] {
                        if P == 1 && (k * 2 * S::LANES * size_of::<E>()).is_multiple_of(CACHE_LINE) {
                            prefetch.advance(simd);
                        }
                        for (p, sums) in sums.iter_mut().enumerate() {
                            // SAFETY: `weights` advances one pair per input, and each of the `P` panels sliced
                            // above has one pair per input. `chunk` is `[R][CHUNK]`.
                            unsafe {
                                let pair = E::load_pair(simd, weights.add(p * distance + k * 2 * S::LANES));
                                accumulate(simd, sums, chunk.as_ptr().add(first + k), CHUNK, pair);
                            }
                        }
                    });
                    weights = weights.wrapping_add(UNROLL * 2 * S::LANES);
                }
            }
            row_block.finish(simd, sums, row, panel);
        });
        P
    }

    /// [`tile`](Self::tile) on packed MXFP4. It does the same arithmetic as on a widened panel.
    #[inline(never)]
    fn tile_mxfp4<const R: usize, const P: usize>(
        &self,
        row_block: &RowBlock<'_>,
        (row, panel): (usize, usize),
    ) -> usize {
        let simd = self.simd;
        vectorized!(simd, {
            let inputs = self.shape.inputs;
            let distance = row_block.panel_distance();
            let x = &row_block.packed[row * inputs..][..R * inputs];
            let weights = row_block.bytes(panel, P);
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            for (index, x) in x.chunks_exact(R * MXFP4_BLOCK).enumerate() {
                let weights = &weights[index * mxfp4::block_bytes(S::LANES)..];
                let mut blocks = [mxfp4::Block::new(simd, weights); P];
                for (p, block) in blocks.iter_mut().enumerate().skip(1) {
                    *block = mxfp4::Block::new(simd, &weights[p * distance..]);
                }
                for group in 0..MXFP4_BLOCK / mxfp4::GROUP {
                    let first = group * mxfp4::GROUP;
                    let column = x.as_ptr().wrapping_add(first / CHUNK * R * CHUNK + first % CHUNK);
                    for (p, (sums, block)) in sums.iter_mut().zip(&blocks).enumerate() {
                        simd.prefetch(
                            weights.as_ptr().wrapping_add(p * distance + STREAM_AHEAD + group * 5 * S::LANES),
                        );
                        for (k, &pair) in block.widen(simd, group).iter().enumerate() {
                            // SAFETY: `x` is `[MXFP4_BLOCK / CHUNK][R][CHUNK]`, and a group lies within a chunk.
                            unsafe { accumulate(simd, sums, column.add(k), CHUNK, pair) };
                        }
                    }
                }
            }
            row_block.finish(simd, sums, row, panel);
        });
        P
    }
}
