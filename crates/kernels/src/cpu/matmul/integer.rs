//! Integer dot products, on quantized weights and inputs.
//!
//! A group's sum is exact. It is then scaled and added in `f32`, group after group, so here too an output does not
//! depend on its tile.

use std::marker::PhantomData;
use std::ops::Range;

use super::Kernel;
use super::job::{Job, Prefetch};
use crate::cpu::codes::{STEP, STEPS, group_bytes, operand};
use crate::cpu::matrix::Shape;
use crate::cpu::memory::{Buffer, CACHE_LINE, Plain, cast, cast_mut};
use crate::cpu::simd::{Dot, Simd, vectorized};
use crate::cpu::tile::{Pair, with_height};
use crate::quantize::{Codebook, GROUP, Inputs};

/// With this many tiles, looking nibbles up once for all of them costs less than doing so in registers.
const TILES_TO_UNPACK: usize = 3;

/// One group of one row. A tile is `[group][row]` of these.
#[derive(Clone, Copy)]
#[repr(C)]
struct InputGroup {
    scale: f32,
    /// Takes back what the weights' offset adds to a scaled sum.
    correction: f32,
    steps: [[i8; STEP]; STEPS],
}

// SAFETY: its fields are numbers, and leave no gaps.
unsafe impl Plain for InputGroup {}

pub(super) struct Integers<D> {
    pub(super) dot: D,
    pub(super) shape: Shape,
    pub(super) codebook: Codebook,
}

/// How a panel holds a step's weights.
trait Steps {
    const VECTORS: usize;
    /// Whether they are small enough for [`Dot::dot_small`].
    const SMALL: bool;
}

/// `VECTORS` is 1 for nibbles, and 2 for bytes.
struct Layout<const VECTORS: usize, const SMALL: bool>(PhantomData<()>);

impl<const VECTORS: usize, const SMALL: bool> Steps for Layout<VECTORS, SMALL> {
    const VECTORS: usize = VECTORS;
    const SMALL: bool = SMALL;
}

type Bytes = Layout<2, false>;
type Nibbles = Layout<1, true>;
type UnpackedNibbles = Layout<2, true>;

impl<D: Dot> Kernel for Integers<D> {
    fn height(&self) -> usize {
        D::ROWS
    }

    fn row_len(&self) -> usize {
        self.groups() * size_of::<InputGroup>() / size_of::<f32>()
    }

    fn unpacked_len(&self) -> usize {
        let bytes = self.codebook.table().map_or(0, |_| self.groups() * group_bytes(D::Floats::LANES, 2));
        bytes.next_multiple_of(CACHE_LINE) / size_of::<f32>()
    }

    fn pack(&self, x: &Buffer, rows: &[usize], tile: &mut [f32]) {
        let (tile, offset) = (cast_mut::<_, InputGroup>(tile), f32::from(operand::<D>(self.codebook, 0)));
        vectorized!(self.dot, {
            for (nth, &row) in rows.iter().enumerate() {
                for (to, x) in tile[nth..].iter_mut().step_by(rows.len()).zip(x.row(row).as_chunks().0) {
                    let Inputs { scale, values } = self.codebook.inputs(x);
                    let sum: i16 = values.iter().map(|&value| i16::from(value)).sum();
                    (to.scale, to.correction) = (scale, -offset * f32::from(sum) * scale);
                    to.steps.as_flattened_mut().copy_from_slice(&values);
                }
            }
        });
    }

    fn multiply(&self, job: &Job<'_>, panels: Range<usize>, unpacked: &mut [f32]) {
        match self.codebook.table() {
            None => self.multiply_in_place::<Bytes>(job, panels),
            Some(_) if job.tiles.len() < TILES_TO_UNPACK => self.multiply_in_place::<Nibbles>(job, panels),
            Some(_) => panels.for_each(|panel| {
                self.unpack(job.bytes(panel, 1), cast_mut(unpacked));
                self.sweep::<UnpackedNibbles>(job, panel, cast(unpacked));
            }),
        }
    }
}

impl<D: Dot> Integers<D> {
    fn groups(&self) -> usize {
        self.shape.padded_inputs() / GROUP
    }

    #[inline(always)]
    fn table(&self) -> D::Words {
        let values = self.codebook.table().unwrap_or_default();
        self.dot.table(&values.map(|value| operand::<D>(self.codebook, value)))
    }

    fn multiply_in_place<L: Steps>(&self, job: &Job<'_>, mut panels: Range<usize>) {
        while !panels.is_empty() {
            let (rows, panel) = (&job.tiles[0], panels.start);
            // A lone tile is bound by memory, which gives more to two streams than to one.
            panels.start += match (job.tiles.len(), panels.len()) {
                (1, 2..) => with_height!(D, rows.len(), |R| {
                    self.tile::<L, R, 2>(job, (rows.start, panel), job.bytes(panel, 2), None)
                }),
                _ => self.sweep::<L>(job, panel, job.bytes(panel, 1)),
            };
        }
    }

    /// Runs every tile over one panel. Returns 1.
    fn sweep<L: Steps>(&self, job: &Job<'_>, panel: usize, weights: &[u8]) -> usize {
        for (rows, prefetch) in job.sweep(panel, self.groups() * STEPS) {
            with_height!(D, rows.len(), |R| self.tile::<L, R, 1>(job, (rows.start, panel), weights, Some(prefetch)));
        }
        1
    }

    /// Writes a panel of nibbles out as the bytes that they stand for.
    fn unpack(&self, panel: &[u8], out: &mut [u8]) {
        let (dot, lanes, vector) = (self.dot, D::Floats::LANES, D::Floats::LANES * STEP);
        vectorized!(dot, {
            let table = self.table();
            for (group, out) in
                panel.chunks_exact(group_bytes(lanes, 1)).zip(out.chunks_exact_mut(group_bytes(lanes, 2)))
            {
                out[..vector].copy_from_slice(&group[..vector]);
                for (step, out) in group[vector..].chunks_exact(vector).zip(out[vector..].chunks_exact_mut(2 * vector))
                {
                    // SAFETY: `step` is one vector, and `out` is two.
                    unsafe {
                        let [first, second] = dot.look_up(table, dot.load_words(step.as_ptr()));
                        dot.store_words(out.as_mut_ptr(), first);
                        dot.store_words(out.as_mut_ptr().add(vector), second);
                    }
                }
            }
        });
    }

    /// `R` rows from `row` by the `P` panels from `panel`, with which `weights` starts. Returns `P`.
    #[inline(never)]
    fn tile<L: Steps, const R: usize, const P: usize>(
        &self,
        job: &Job<'_>,
        (row, panel): (usize, usize),
        weights: &[u8],
        prefetch: Option<Prefetch>,
    ) -> usize {
        let (dot, simd, groups) = (self.dot, self.dot.floats(), self.groups());
        let x = cast::<_, InputGroup>(job.packed)[row * groups..][..R * groups].as_chunks::<R>().0;
        let panel_bytes = groups * group_bytes(D::Floats::LANES, L::VECTORS);
        let mut weights = weights[..P * panel_bytes].as_ptr();
        vectorized!(dot, {
            let (mut sums, table) = ([[[simd.splat(0.0); 2]; R]; P], self.table());
            let mut prefetch = prefetch.filter(|_| P == 1);
            for x in x {
                for (p, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: `weights` advances a group at a time, and each panel sliced above has as many as `x`.
                    unsafe { self.add_group::<L, R>(sums, x, weights.add(p * panel_bytes), table, &mut prefetch) };
                }
                weights = weights.wrapping_add(group_bytes(D::Floats::LANES, L::VECTORS));
            }
            job.finish(simd, sums, row, panel);
        });
        P
    }

    /// # Safety
    /// A group in the layout `L` must be readable at `group`.
    #[inline(always)]
    unsafe fn add_group<L: Steps, const R: usize>(
        &self,
        sums: &mut [Pair<D::Floats>; R],
        x: &[InputGroup; R],
        group: *const u8,
        table: D::Words,
        prefetch: &mut Option<Prefetch>,
    ) {
        let (dot, simd, vector) = (self.dot, self.dot.floats(), D::Floats::LANES * STEP);
        let mut dots = [[dot.splat_word([0; STEP]); 2]; R];
        for step in 0..STEPS {
            if let Some(Prefetch { start, step }) = prefetch {
                simd.prefetch(*start);
                *start = start.wrapping_add(*step);
            }
            // SAFETY: the caller's promise.
            let pair = unsafe {
                let first = group.add((1 + step * L::VECTORS) * vector);
                if L::VECTORS == 1 {
                    dot.look_up(table, dot.load_words(first))
                } else {
                    [dot.load_words(first), dot.load_words(first.add(vector))]
                }
            };
            for (dots, x) in dots.iter_mut().zip(x) {
                let x = dot.splat_word(x.steps[step]);
                for (sum, weights) in dots.iter_mut().zip(pair) {
                    *sum = if L::SMALL { dot.dot_small(*sum, weights, x) } else { dot.dot(*sum, weights, x) };
                }
            }
        }
        // SAFETY: the caller's promise.
        let scales = unsafe { simd.load_bf16_pairs(group.cast()) };
        for ((sums, dots), x) in sums.iter_mut().zip(dots).zip(x) {
            for ((sum, words), scale) in sums.iter_mut().zip(dots).zip(scales) {
                let exact = dot.to_floats(if L::SMALL { dot.finish_small(words) } else { words });
                *sum = simd.mul_add(simd.mul_add(exact, simd.splat(x.scale), simd.splat(x.correction)), scale, *sum);
            }
        }
    }
}
