//! The integer kernel on a matrix unit.
//!
//! The matrix unit sums each span of inputs, and vector instructions scale those sums and add them up, just as
//! `integer` does. So both kernels give the same bits, and small batches, which are memory-bound, are left to
//! `integer`.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::cast_slice;

use super::integer::{Integers, Panel, add_scaled};
use super::integer_inputs::InputGroup;
use super::row_block::{Prefetch, RowBlock};
use super::{Kernel, Packing, Piece};
use crate::CODE_GROUP;
use crate::cpu::codes::WORD;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Dot, Simd, TILE_ROWS, TileRegisters, TileShape, Tiles, vectorized};

// Registers 0 to 3 are two pairs of sums, and 4 and 5 are the inputs of each pair. Spans alternate between the pairs,
// forming a pipeline: one span is multiplied while the previous one is stored and the one before that is scaled. So no
// span waits for its own previous stage.
const LEFT_WEIGHTS: usize = 6;
const RIGHT_WEIGHTS: usize = 7;
/// The matrix unit takes about as long per span for any number of rows. Below this many rows, vector instructions
/// should be as fast. This is an estimate and has not been measured.
pub(super) const MIN_ROWS: usize = 12;

pub(super) struct TiledIntegers<'a, D: Dot, T> {
    pub(super) vectors: Integers<'a, D>,
    pub(super) tiles: T,
}

/// The exact sums of one span, for each row of a tile.
type Dots<D> = [[<D as Dot>::Words; 2]; TILE_ROWS];

impl<D: Dot, T: Tiles> Kernel for TiledIntegers<'_, D, T> {
    fn height(&self) -> usize {
        TILE_ROWS
    }

    fn streams(&self, rows: usize) -> usize {
        self.vectors.streams(rows)
    }

    fn packing(&self) -> Packing {
        self.vectors.packing()
    }

    fn unpacked_len(&self) -> usize {
        self.vectors.unpacked_len()
    }

    fn pack(&self, piece: Piece<'_>, matrix: &Matrix) {
        self.vectors.pack(piece, matrix);
    }

    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, unpacked: &mut [f32]) {
        // Reconfiguring the tile registers is slow, so every tile uses the largest height. The extra rows' sums are
        // discarded.
        let rows = row_block.tallest_tile();
        if rows <= D::ROWS {
            return self.vectors.multiply(row_block, panels, unpacked);
        }
        let steps = self.vectors.inputs.span / WORD;
        let sums = TileShape { rows, words: D::Floats::LANES };
        let inputs = TileShape { rows, words: steps };
        let weights = TileShape { rows: steps, words: D::Floats::LANES };
        let registers = &mut self.tiles.configure([sums, sums, sums, sums, inputs, inputs, weights, weights]);
        for index in panels {
            let panel = self.vectors.unpack_panel(row_block, index, unpacked);
            for (rows, prefetch) in row_block.sweep(index, self.spans()) {
                self.tile(registers, row_block, (rows.clone(), index), panel, prefetch);
            }
        }
    }
}

impl<D: Dot, T: Tiles> TiledIntegers<'_, D, T> {
    /// The spans in a row.
    fn spans(&self) -> usize {
        self.vectors.inputs.groups * CODE_GROUP / self.vectors.inputs.span
    }

    fn tile(
        &self,
        registers: &mut T::Registers,
        row_block: &RowBlock<'_>,
        (rows, index): (Range<usize>, usize),
        panel: Panel<'_>,
        mut prefetch: Prefetch,
    ) {
        let dot = self.vectors.dot;
        vectorized!(dot, {
            let simd = dot.floats();
            let lanes = D::Floats::LANES;
            let height = rows.len();
            let spans_per_group = CODE_GROUP / self.vectors.inputs.span;
            let (x, x_sums) = row_block.tile(self.packing(), rows.clone());
            let x = cast_slice::<_, InputGroup>(x);
            let operands = Operands {
                x: cast_slice(row_block.tile_with_slack(self.packing(), rows.clone())),
                codes: panel.codes,
                height,
                span_len: self.vectors.inputs.span,
                spans: self.spans(),
            };
            let scales = cast_slice::<_, f32>(panel.scales);
            let mut sums = [[simd.splat(0.0); 2]; TILE_ROWS];
            for (offsets, x_sums) in panel.offsets.chunks_exact(2 * lanes).zip(x_sums.chunks_exact(height)) {
                let offsets = [simd.read(offsets), simd.read(&offsets[lanes..])];
                for (sums, &x_sum) in sums.iter_mut().zip(x_sums) {
                    let x_sum = simd.splat(x_sum);
                    *sums = [simd.mul_add(x_sum, offsets[0], sums[0]), simd.mul_add(x_sum, offsets[1], sums[1])];
                }
            }

            let [even, odd] = &mut [[[dot.splat_word(0); 2]; TILE_ROWS]; 2];
            operands.multiply::<D, 0, 1, 4>(registers, 0);
            operands.multiply::<D, 2, 3, 5>(registers, 1);
            store::<D, 0, 1>(registers, even);
            for (span, scales) in scales.chunks_exact(2 * lanes).enumerate() {
                prefetch.advance_by_lines(simd);
                if span % 2 == 0 {
                    operands.multiply::<D, 0, 1, 4>(registers, span + 2);
                    store::<D, 2, 3>(registers, odd);
                } else {
                    operands.multiply::<D, 2, 3, 5>(registers, span + 2);
                    store::<D, 0, 1>(registers, even);
                }
                let dots = if span % 2 == 0 { &*even } else { &*odd };
                let scales = [simd.read(scales), simd.read(&scales[lanes..])];
                let x = &x[span / spans_per_group * height..][..height];
                for ((sums, &dots), x) in sums.iter_mut().zip(dots).zip(x) {
                    add_scaled(dot, sums, dots, scales, x, span % spans_per_group);
                }
            }
            row_block.finish_panels(simd, &sums[..height], height, rows.start, index);
        });
    }
}

/// What a tile multiplies.
struct Operands<'a> {
    /// `[group][row]` of [`InputGroup`], and then room for the rows that a register has beyond `height`.
    x: &'a [u8],
    /// `[step][2 * lanes]` of words.
    codes: &'a [u8],
    height: usize,
    /// The inputs in a span.
    span_len: usize,
    /// The spans in a row.
    spans: usize,
}

impl Operands<'_> {
    /// Sums one span in the registers `LEFT` and `RIGHT`, with its inputs in `X`. Past the last span it does nothing.
    #[inline(always)]
    fn multiply<D: Dot, const LEFT: usize, const RIGHT: usize, const X: usize>(
        &self,
        registers: &mut impl TileRegisters,
        span: usize,
    ) {
        if span >= self.spans {
            return;
        }
        let vector_bytes = D::Floats::LANES * WORD;
        let x_stride = size_of::<InputGroup>();
        let first_input = span * self.span_len;
        let x = &self.x[first_input / CODE_GROUP * self.height * x_stride..][..TILE_ROWS * x_stride];
        let x = &x[offset_of!(InputGroup, steps) + first_input % CODE_GROUP..];
        let codes_len = self.span_len * 2 * D::Floats::LANES;
        let codes = &self.codes[span * codes_len..][..codes_len];
        registers.zero::<LEFT>();
        registers.zero::<RIGHT>();
        // SAFETY: the slicing has checked `TILE_ROWS` groups of `x` and the span's codes.
        unsafe {
            registers.load::<X>(x.as_ptr(), x_stride);
            registers.load::<LEFT_WEIGHTS>(codes.as_ptr(), 2 * vector_bytes);
            registers.dot_bytes::<LEFT, X, LEFT_WEIGHTS>(D::UNSIGNED);
            registers.load::<RIGHT_WEIGHTS>(codes[vector_bytes..].as_ptr(), 2 * vector_bytes);
            registers.dot_bytes::<RIGHT, X, RIGHT_WEIGHTS>(D::UNSIGNED);
        }
    }
}

/// Copies a span's sums out of the registers `LEFT` and `RIGHT`.
#[inline(always)]
fn store<D: Dot, const LEFT: usize, const RIGHT: usize>(registers: &mut impl TileRegisters, dots: &mut Dots<D>) {
    let vector_bytes = D::Floats::LANES * WORD;
    let dots = dots.as_mut_ptr().cast::<u8>();
    // SAFETY: `dots` is `TILE_ROWS` rows of two vectors.
    unsafe {
        registers.store::<LEFT>(dots, 2 * vector_bytes);
        registers.store::<RIGHT>(dots.add(vector_bytes), 2 * vector_bytes);
    }
}
