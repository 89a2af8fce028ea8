//! Products of 16-bit weights with inputs rounded to 16 bits, two in each lane of an instruction.
//!
//! Each span of inputs is summed by itself, exactly if the numbers are integers. Spans are then added in order, in `f32`.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::row_block::{Prefetch, RowBlock};
use super::{Kernel, Packing, Piece};
use crate::cpu::matrix::{Matrix, Shape};
use crate::cpu::pairs::{GROUPS_PER_SPAN, PairGroup, WORDS, bf16_pairs, int16_pairs};
use crate::cpu::simd::{Dot, PairDot, Simd, vectorized};
use crate::cpu::tile::{unrolled, with_height};
use crate::{CODE_GROUP, int16};

/// Words in one turn of the inner loop.
const UNROLL: usize = 8;

pub(super) struct Pairs<'a, D> {
    pub(super) dot: D,
    pub(super) shape: &'a Shape,
}

type Floats<D> = <<D as PairDot>::Base as Dot>::Floats;

impl<D: PairDot> Kernel for Pairs<'_, D> {
    fn height(&self) -> usize {
        Floats::<D>::ROWS
    }

    fn streams(&self, rows: usize) -> usize {
        match rows {
            1 => 4,
            2 | 3 => 2,
            _ => 1,
        }
    }

    /// A tile is `[group][row][WORDS]`. Integers are followed by `[group][row]` of scales, of which a span uses its first.
    fn packing(&self) -> Packing {
        Packing { values: WORDS, extras: usize::from(D::IS_INTEGER) }
    }

    fn unpacked_len(&self) -> usize {
        0
    }

    fn pack(&self, piece: Piece<'_>, _: &Matrix) {
        if D::IS_INTEGER { pack_int16(self.dot.base(), piece) } else { pack_bf16(self.dot.base(), piece) }
    }

    fn multiply(&self, row_block: &RowBlock<'_>, mut panels: Range<usize>, _: &mut [f32]) {
        while !panels.is_empty() {
            let at = (row_block.tiles[0].start, panels.start);
            // With so few rows the multipliers would idle. Reading several panels at once keeps them and the memory bus
            // busy.
            panels.start += match (row_block.tiles.len(), row_block.tiles[0].len(), panels.len()) {
                (1, 1, 4..) => self.tile::<1, 4>(row_block, at, Prefetch::NONE),
                (1, 1, 2..) => self.tile::<1, 2>(row_block, at, Prefetch::NONE),
                (1, 2, 2..) => self.tile::<2, 2>(row_block, at, Prefetch::NONE),
                (1, 3, 2..) => self.tile::<3, 2>(row_block, at, Prefetch::NONE),
                _ => self.sweep(row_block, panels.start),
            };
        }
    }
}

impl<D: PairDot> Pairs<'_, D> {
    /// Runs every tile over one panel. Returns 1.
    fn sweep(&self, row_block: &RowBlock<'_>, panel: usize) -> usize {
        for (rows, prefetch) in row_block.sweep(panel, self.shape.groups() * WORDS / UNROLL) {
            with_height!(Floats<D>, rows.len(), |R| self.tile::<R, 1>(row_block, (rows.start, panel), prefetch));
        }
        1
    }

    /// `R` rows from `row` by the `P` panels from `panel`. Returns `P`.
    #[inline(never)]
    fn tile<const R: usize, const P: usize>(
        &self,
        row_block: &RowBlock<'_>,
        (row, panel): (usize, usize),
        prefetch: Prefetch,
    ) -> usize {
        let dot = self.dot;
        vectorized!(dot, {
            let base = dot.base();
            let simd = base.floats();
            let lanes = Floats::<D>::LANES;
            let vector_bytes = lanes * size_of::<u32>();
            let (x, x_scales) = row_block.tile(self.packing(), row..row + R);
            let x = cast_slice::<_, PairGroup>(x).as_chunks::<R>().0;
            let distance = row_block.panel_distance();
            let panels = row_block.bytes(panel, P);
            for panel in panel..panel + P {
                row_block.prefetch_outputs(simd, row..row + R, panel);
            }
            let mut prefetch = prefetch;
            let mut weights = panels[self.shape.codes_start..].as_ptr();
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            // These sums change only once per span. `black_box` keeps them in memory, which frees registers.
            let sums = std::hint::black_box(&mut sums);
            for (span, x) in x.chunks(GROUPS_PER_SPAN).enumerate() {
                let mut dots = [[[base.splat_word(0); 2]; R]; P];
                for x in x {
                    for first in (0..WORDS).step_by(UNROLL) {
                        if P == 1 {
                            prefetch.advance_by_lines(simd);
                        }
                        unrolled!(for word in [0, 1, 2, 3, 4, 5, 6, 7] {
                            for (p, dots) in dots.iter_mut().enumerate() {
                                // SAFETY: `weights` advances one pair of vectors for each word of a row, and each of the
                                // `P` panels sliced above has that many.
                                let pair = unsafe {
                                    let at = weights.add(p * distance + word * 2 * vector_bytes);
                                    [base.load_words(at), base.load_words(at.add(vector_bytes))]
                                };
                                for (dots, x) in dots.iter_mut().zip(x) {
                                    let x = base.splat_word(x[first + word]);
                                    *dots = [dot.dot_pairs(dots[0], pair[0], x), dot.dot_pairs(dots[1], pair[1], x)];
                                }
                            }
                        });
                        weights = weights.wrapping_add(UNROLL * 2 * vector_bytes);
                    }
                }
                for p in 0..P {
                    for half in 0..2 {
                        let scales = || &cast_slice(&panels[p * distance..])[(2 * span + half) * lanes..];
                        let scale = if D::IS_INTEGER { simd.read(scales()) } else { simd.splat(1.0) };
                        for row in 0..R {
                            let mut term = dot.sums_to_floats(dots[p][row][half]);
                            if D::IS_INTEGER {
                                term = simd.mul(term, simd.splat(x_scales[span * GROUPS_PER_SPAN * R + row]));
                            }
                            sums[p][row][half] = simd.mul_add(term, scale, sums[p][row][half]);
                        }
                    }
                }
            }
            row_block.finish(simd, *sums, row, panel);
        });
        P
    }
}

fn pack_int16<D: Dot>(dot: D, piece: Piece<'_>) {
    let height = piece.rows.len();
    let columns = piece.columns();
    let tile = cast_slice_mut::<_, PairGroup>(piece.values);
    vectorized!(dot, {
        for (row, x) in piece.rows.iter().enumerate() {
            for (span, x) in x[columns.clone()].chunks(int16::SPAN).enumerate() {
                let first = span * GROUPS_PER_SPAN * height + row;
                let scale = int16::scale(x);
                piece.extras[first] = scale;
                let inverse = 1.0 / scale;
                for (group, x) in x.as_chunks().0.iter().enumerate() {
                    tile[first + group * height] = int16_pairs(dot, x, inverse);
                }
            }
        }
    });
}

pub(super) fn pack_bf16<D: Dot>(dot: D, piece: Piece<'_>) {
    let height = piece.rows.len();
    let columns = piece.columns();
    let tile = cast_slice_mut::<_, PairGroup>(piece.values);
    vectorized!(dot, {
        for (row, x) in piece.rows.iter().enumerate() {
            for (group, x) in x[columns.clone()].as_chunks::<CODE_GROUP>().0.iter().enumerate() {
                tile[group * height + row] = bf16_pairs(x);
            }
        }
    });
}
