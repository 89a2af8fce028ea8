//! Products of bf16 weights with inputs rounded to bf16, two in an instruction. Sums are `f32`.
//!
//! The panels are those of `float`, and are regrouped in registers.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Kernel;
use super::row_block::{Prefetch, RowBlock};
use crate::cpu::matrix::{CHUNK, Matrix, Shape};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Bf16Dot, Simd, vectorized};
use crate::cpu::tile::{unrolled, with_height};

/// The words of a chunk of inputs.
const WORDS: usize = CHUNK / 2;

pub(super) struct Bf16s<'a, D> {
    pub(super) dot: D,
    pub(super) shape: &'a Shape,
}

impl<D: Bf16Dot> Kernel for Bf16s<'_, D> {
    fn height(&self) -> usize {
        D::Floats::ROWS
    }

    fn row_len(&self) -> usize {
        self.shape.padded_inputs() / 2
    }

    fn unpacked_len(&self) -> usize {
        0
    }

    /// A tile is `[chunk][row][WORDS]`.
    fn pack(&self, x: &Buffer, rows: &[usize], _: &Matrix, tile: &mut [f32]) {
        let tile = cast_slice_mut::<_, u32>(tile).as_chunks_mut::<WORDS>().0;
        vectorized!(self.dot, {
            for (offset, &row) in rows.iter().enumerate() {
                for (to, from) in tile[offset..].iter_mut().step_by(rows.len()).zip(x.row(row).as_chunks().0) {
                    *to = self.dot.narrow(from);
                }
            }
        });
    }

    fn multiply(&self, row_block: &RowBlock<'_>, mut panels: Range<usize>, _: &mut [f32]) {
        while !panels.is_empty() {
            let at = (row_block.tiles[0].start, panels.start);
            panels.start += match (row_block.tiles.len(), row_block.tiles[0].len(), panels.len()) {
                (1, 1, 4..) => self.tile::<1, 4>(row_block, at, Prefetch::NONE),
                (1, 2, 2..) => self.tile::<2, 2>(row_block, at, Prefetch::NONE),
                _ => {
                    for (rows, prefetch) in row_block.sweep(panels.start, self.row_len()) {
                        with_height!(D::Floats, rows.len(), |R| self.tile::<R, 1>(
                            row_block,
                            (rows.start, at.1),
                            prefetch
                        ));
                    }
                    1
                }
            };
        }
    }
}

impl<D: Bf16Dot> Bf16s<'_, D> {
    /// `R` rows from `row` by the `P` panels from `panel`. Returns `P`.
    #[inline(never)]
    fn tile<const R: usize, const P: usize>(
        &self,
        row_block: &RowBlock<'_>,
        (row, panel): (usize, usize),
        prefetch: Prefetch,
    ) -> usize {
        let dot = self.dot;
        let simd = self.dot.floats();
        let len = self.row_len();
        let x =
            cast_slice::<_, u32>(row_block.packed)[row * len..][..R * len].as_chunks::<WORDS>().0.as_chunks::<R>().0;
        let weights = cast_slice::<_, u32>(row_block.bytes(panel, P));
        vectorized!(dot, {
            let (mut sums, mut prefetch) = ([[[simd.splat(0.0); 2]; R]; P], prefetch);
            for (chunk, x) in x.iter().enumerate() {
                unrolled!(for word in [0, 1, 2, 3, 4, 5, 6, 7] {
                    if P == 1 {
                        prefetch.advance(simd);
                    }
                    for (p, sums) in sums.iter_mut().enumerate() {
                        let at = (p * len + chunk * WORDS + word) * 2 * D::Floats::LANES;
                        // SAFETY: each of the `P` panels has two vectors for each of the `len` words of a row.
                        let pair = unsafe { dot.load_two(weights.as_ptr().add(at)) };
                        for (sums, x) in sums.iter_mut().zip(x) {
                            *sums = [dot.dot(sums[0], pair[0], x[word]), dot.dot(sums[1], pair[1], x[word])];
                        }
                    }
                });
            }
            row_block.finish(simd, sums, row, panel);
        });
        P
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use half::bf16;

    use super::*;
    use crate::cpu::matmul::{Combine, Destination, Matmul};
    use crate::cpu::memory::{Arena, Scratch};
    use crate::cpu::pool::Pool;
    use crate::cpu::simd::Portable;
    use crate::{Dtype, Format, Isa, MatrixSource, Quantization};

    /// The instruction, spelled out, so that the kernel is tested on processors without it.
    impl Bf16Dot for Portable {
        type Floats = Self;
        type Weights = [[f32; 4]; 2];

        fn floats(self) -> Self {
            self
        }

        fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
            work()
        }

        fn narrow(self, values: &[f32; 16]) -> [u32; 8] {
            let round = |at: usize| u32::from(bf16::from_f32(values[at]).to_bits());
            from_fn(|word| round(2 * word) | round(2 * word + 1) << 16)
        }

        unsafe fn load_two(self, from: *const u32) -> [Self::Weights; 2] {
            // SAFETY: the caller's promise.
            let [first, second] = unsafe { [self.load_bf16_pairs(from), self.load_bf16_pairs(from.add(4))] };
            [[first[0], second[0]], [first[1], second[1]]]
        }

        fn dot(self, sums: [f32; 4], [first, second]: Self::Weights, x: u32) -> [f32; 4] {
            from_fn(|i| sums[i] + second[i] * f32::from_bits(x >> 16 << 16) + first[i] * f32::from_bits(x << 16))
        }
    }

    #[test]
    fn small_integers_are_multiplied_exactly() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pool = Pool::new(2).unwrap();
        let (outputs, inputs) = (45, 37);
        let weights: Vec<f32> = (0..outputs * inputs).map(|_| f32::from(rng.i8(..))).collect();
        let read = |first: usize, out: &mut [u8]| {
            out.copy_from_slice(&Dtype::Bf16.encode(&weights[first * inputs..][..out.len() / 2]));
            Ok(())
        };
        let format = Format::Float(Dtype::Bf16);
        let quantization = Quantization::None;
        let source = MatrixSource { format, rows: outputs, inputs, read: &read, bias: None, gate: None, quantization };
        let isa = Isa::available().pop().unwrap();
        let matrix = source.as_encoded(|source| Matrix::pack(source, isa, &mut Arena::default(), &pool)).unwrap();
        let destination = Destination { first_row: 0, first_column: 0, combine: Combine::Replace };
        for count in 1..30 {
            let rows: Vec<usize> = (0..count).collect();
            let mut x = Buffer::new(count, inputs).unwrap();
            let mut out = Buffer::new(count, outputs).unwrap();
            rows.iter().for_each(|&row| x.row_mut(row)[..inputs].fill_with(|| f32::from(rng.i8(..))));
            let matmul = Matmul { x: &x, rows: &rows, groups: &[(&matrix, count)], destination, out: &mut out };
            matmul.run_with(&Bf16s { dot: Portable, shape: &matrix.shape }, &pool, &mut Scratch::default());
            for row in rows {
                let sums =
                    weights.chunks(inputs).map(|weights| weights.iter().zip(x.row(row)).map(|(w, x)| w * x).sum());
                assert_eq!(out.row(row)[..outputs], sums.collect::<Vec<f32>>());
            }
        }
    }
}
