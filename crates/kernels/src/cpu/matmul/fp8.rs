//! Multiply-adds in `f32` on FP8 weights. Their range does not fit an 8-bit integer, so the integer kernel cannot be
//! used.
//!
//! A weight is widened and scaled before it is used. With a few rows that happens in registers, and with more the rows
//! share a widened panel.

use std::ops::Range;

use super::float::Floats;
use super::row_block::RowBlock;
use super::{Kernel, Packing, Piece};
use crate::Encoding;
use crate::cpu::matrix::{CHUNK, Matrix, Shape};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::planes::Expander;
use crate::cpu::simd::{Simd, vectorized};
use crate::cpu::tile::{Pair, accumulate};
use crate::encoding::E4M3_OVER_F16;

pub(super) struct Fp8s<'a, S> {
    floats: Floats<'a, S>,
    expander: Expander<'a, S>,
}

/// A panel whose scales have been expanded.
#[derive(Clone, Copy)]
struct Panel<'a> {
    codes: &'a [u8],
    scales: &'a [f32],
}

/// The weights of a panel for [`CHUNK`] inputs, which share their scales.
#[derive(Clone, Copy)]
struct Chunk<'a, S: Simd> {
    codes: &'a [u8],
    scales: Pair<S>,
}

impl<S: Simd> Kernel for Fp8s<'_, S> {
    fn height(&self) -> usize {
        self.floats.height()
    }

    fn streams(&self, rows: usize) -> usize {
        if rows <= 2 { 2 } else { 1 }
    }

    fn packing(&self) -> Packing {
        self.floats.packing()
    }

    /// There is room for a widened panel, and for the scales of two.
    fn unpacked_len(&self) -> usize {
        self.floats.shape.panel_len() + 2 * self.expander.expanded_len()
    }

    fn pack(&self, piece: Piece<'_>, matrix: &Matrix) {
        self.floats.pack(piece, matrix);
    }

    fn multiply(&self, row_block: &RowBlock<'_>, mut panels: Range<usize>, unpacked: &mut [f32]) {
        let (widened, expanded) = unpacked.split_at_mut(self.floats.shape.panel_len());
        while !panels.is_empty() {
            let at = (row_block.tiles[0].start, panels.start);
            panels.start += match (row_block.tiles.len(), row_block.tiles[0].len(), panels.len()) {
                (1, 1, 2..) => self.tile::<1>(row_block, at, expanded),
                (1, 2, 2..) => self.tile::<2>(row_block, at, expanded),
                _ => {
                    self.widen_panel(self.prepare(row_block, panels.start, expanded), widened);
                    self.floats.sweep(row_block, panels.start, widened)
                }
            };
        }
    }
}

impl<'a, S: Simd> Fp8s<'a, S> {
    pub(super) fn new(simd: S, shape: &'a Shape, encoding: &'a Encoding) -> Self {
        Self { floats: Floats { simd, shape }, expander: Expander::new(simd, encoding, shape.inputs) }
    }

    fn prepare<'p>(&self, row_block: &'p RowBlock<'_>, panel: usize, expanded: &'p mut [f32]) -> Panel<'p> {
        let (planes, codes) = row_block.bytes(panel, 1).split_at(self.floats.shape.codes_start);
        Panel { codes, scales: self.expander.expand(planes, expanded).scales }
    }

    #[inline(always)]
    fn chunk<'p>(&self, panel: Panel<'p>, index: usize) -> Chunk<'p, S> {
        let simd = self.floats.simd;
        let span = if self.expander.span == CHUNK { index } else { index / 2 };
        let scales = &panel.scales[span * 2 * S::LANES..];
        let factor = simd.splat(E4M3_OVER_F16);
        Chunk {
            codes: &panel.codes[index * CHUNK * 2 * S::LANES..][..CHUNK * 2 * S::LANES],
            scales: [simd.mul(simd.read(scales), factor), simd.mul(simd.read(&scales[S::LANES..]), factor)],
        }
    }

    /// Writes a panel out as the `f32` panel that it stands for.
    fn widen_panel(&self, panel: Panel<'_>, out: &mut [f32]) {
        let simd = self.floats.simd;
        vectorized!(simd, {
            for (index, out) in out.chunks_exact_mut(CHUNK * 2 * S::LANES).enumerate() {
                let chunk = self.chunk(panel, index);
                for (input, out) in out.chunks_exact_mut(2 * S::LANES).enumerate() {
                    let pair = chunk.widen(simd, input);
                    simd.write(out, pair[0]);
                    simd.write(&mut out[S::LANES..], pair[1]);
                }
            }
        });
    }

    /// Multiplies the `R` rows from `row` by the two panels from `first`, with the same arithmetic as on a widened
    /// panel. Returns 2.
    #[inline(never)]
    fn tile<const R: usize>(
        &self,
        row_block: &RowBlock<'_>,
        (row, first): (usize, usize),
        expanded: &mut [f32],
    ) -> usize {
        let simd = self.floats.simd;
        let inputs = self.floats.shape.padded_inputs();
        let x = &row_block.packed[row * inputs..][..R * inputs];
        let (first_scales, second_scales) = expanded.split_at_mut(self.expander.expanded_len());
        let panels = [self.prepare(row_block, first, first_scales), self.prepare(row_block, first + 1, second_scales)];
        vectorized!(simd, {
            let lookahead = row_block.lookahead(inputs / CHUNK);
            let mut sums = [[[simd.splat(0.0); 2]; R]; 2];
            for (index, x) in x.chunks_exact(R * CHUNK).enumerate() {
                for panel in &panels {
                    // The extra line is for the planes.
                    lookahead.prefetch(simd, panel.codes.as_ptr(), index, CHUNK * 2 * S::LANES + CACHE_LINE);
                }
                let chunks = [self.chunk(panels[0], index), self.chunk(panels[1], index)];
                for input in 0..CHUNK {
                    for (sums, chunk) in sums.iter_mut().zip(&chunks) {
                        // SAFETY: `x` is `[R][CHUNK]`.
                        unsafe { accumulate(simd, sums, x.as_ptr().add(input), CHUNK, chunk.widen(simd, input)) };
                    }
                }
            }
            row_block.finish(simd, sums, row, first);
        });
        2
    }
}

impl<S: Simd> Chunk<'_, S> {
    /// The weights of one of its inputs.
    #[inline(always)]
    fn widen(&self, simd: S, input: usize) -> Pair<S> {
        let codes = self.codes[input * 2 * S::LANES..][..2 * S::LANES].as_ptr();
        // SAFETY: the slicing checks the length.
        let values = unsafe { [simd.load_e4m3(codes), simd.load_e4m3(codes.add(S::LANES))] };
        [simd.mul(values[0], self.scales[0]), simd.mul(values[1], self.scales[1])]
    }
}
