//! Integer dot products, on quantized weights and inputs.
//!
//! A group's sum is exact. It is then scaled and added in `f32`, group after group, so here too an output does not
//! depend on its tile.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::Kernel;
use super::row_block::{Prefetch, RowBlock};
use crate::cpu::codes::{Columns, STEPS, WORD, group_bytes, offset, steps};
use crate::cpu::matrix::Shape;
use crate::cpu::memory::{Buffer, CACHE_LINE};
use crate::cpu::round;
use crate::cpu::simd::{Dot, MAX_LANES, Simd, vectorized};
use crate::cpu::tile::{Pair, unrolled, with_height};
use crate::quantize::{Codebook, GROUP};

/// With this many tiles, looking nibbles up once for all of them costs less than doing so in registers.
const TILES_TO_UNPACK: usize = 3;

/// One group of one row. A tile is `[group][row]` of these.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct InputGroup {
    scale: f32,
    /// Takes back what the weights' offset adds to a scaled sum.
    correction: f32,
    steps: [u32; STEPS],
}

pub(super) struct Integers<D> {
    pub(super) dot: D,
    pub(super) shape: Shape,
    pub(super) codebook: Codebook,
}

/// How a panel holds a step's weights.
trait Steps {
    const VECTORS: usize;
    /// Whether they are small enough for a whole group to be summed by [`Dot::dot`].
    const SMALL: bool;
}

struct Bytes;
struct Nibbles;
struct UnpackedNibbles;

impl Steps for Bytes {
    const VECTORS: usize = 2;
    const SMALL: bool = false;
}

impl Steps for Nibbles {
    const VECTORS: usize = 1;
    const SMALL: bool = true;
}

impl Steps for UnpackedNibbles {
    const VECTORS: usize = 2;
    const SMALL: bool = true;
}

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
        let simd = self.dot.floats();
        let offset = f32::from(offset::<D>(self.codebook));
        let mut groups = (0..).flat_map(|index| rows.iter().map(move |&row| &x.row(row).as_chunks().0[index]));
        vectorized!(self.dot, {
            let (mut columns, mut scales, mut corrections) = (Columns::EMPTY, [0.0; MAX_LANES], [0.0; MAX_LANES]);
            for packed in cast_slice_mut::<_, InputGroup>(tile).chunks_mut(D::Floats::LANES) {
                for (lane, group) in (0..packed.len()).zip(&mut groups) {
                    columns.set(lane, group);
                }
                let mut values = columns.load(simd);
                let mut sum = simd.splat(0.0);
                let scale = round::inputs(simd, self.codebook, &mut values);
                for value in values {
                    sum = simd.add(sum, value);
                }
                simd.write(&mut scales, scale);
                simd.write(&mut corrections, simd.mul(simd.mul(sum, simd.splat(-offset)), scale));
                let steps = steps(self.dot, &values);
                for (lane, packed) in packed.iter_mut().enumerate() {
                    (packed.scale, packed.correction) = (scales[lane], corrections[lane]);
                    packed.steps.iter_mut().zip(&steps).for_each(|(word, words)| *word = words[lane]);
                }
            }
        });
    }

    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, unpacked: &mut [f32]) {
        match self.codebook.table() {
            None => self.multiply_in_place::<Bytes>(row_block, panels),
            Some(_) if row_block.tiles.len() < TILES_TO_UNPACK => self.multiply_in_place::<Nibbles>(row_block, panels),
            Some(_) => panels.for_each(|panel| {
                self.unpack(row_block.bytes(panel, 1), cast_slice_mut(unpacked));
                self.sweep::<UnpackedNibbles>(row_block, panel, cast_slice(unpacked));
            }),
        }
    }
}

impl<D: Dot> Integers<D> {
    /// How often in a group a tile asks for the next panel: two tiles then fetch all but the scales.
    const PREFETCHES: usize = D::Floats::LANES / 2;

    fn groups(&self) -> usize {
        self.shape.padded_inputs() / GROUP
    }

    #[inline(always)]
    fn table(&self) -> D::Words {
        let values = self.codebook.table().unwrap_or_default();
        self.dot.table(&values.map(|value| value.cast_unsigned().wrapping_add(offset::<D>(self.codebook))))
    }

    fn multiply_in_place<L: Steps>(&self, row_block: &RowBlock<'_>, mut panels: Range<usize>) {
        while !panels.is_empty() {
            let rows = &row_block.tiles[0];
            let panel = panels.start;
            // A lone tile is bound by memory, which gives more to two streams than to one.
            panels.start += match (row_block.tiles.len(), panels.len()) {
                (1, 2..) => with_height!(D, rows.len(), |R| {
                    self.tile::<L, R, 2>(row_block, (rows.start, panel), row_block.bytes(panel, 2), Prefetch::NONE)
                }),
                _ => self.sweep::<L>(row_block, panel, row_block.bytes(panel, 1)),
            };
        }
    }

    /// Runs every tile over one panel. Returns 1.
    fn sweep<L: Steps>(&self, row_block: &RowBlock<'_>, panel: usize, weights: &[u8]) -> usize {
        for (rows, prefetch) in row_block.sweep(panel, self.groups() * Self::PREFETCHES) {
            with_height!(D, rows.len(), |R| self.tile::<L, R, 1>(row_block, (rows.start, panel), weights, prefetch));
        }
        1
    }

    /// Writes a panel of nibbles out as the bytes that they stand for.
    fn unpack(&self, panel: &[u8], out: &mut [u8]) {
        let dot = self.dot;
        let lanes = D::Floats::LANES;
        let vector = D::Floats::LANES * WORD;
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
        row_block: &RowBlock<'_>,
        (row, panel): (usize, usize),
        weights: &[u8],
        prefetch: Prefetch,
    ) -> usize {
        let dot = self.dot;
        let simd = self.dot.floats();
        let groups = self.groups();
        let x = cast_slice::<_, InputGroup>(row_block.packed)[row * groups..][..R * groups].as_chunks::<R>().0;
        let panel_bytes = groups * group_bytes(D::Floats::LANES, L::VECTORS);
        let weights = &weights[..P * panel_bytes];
        vectorized!(dot, {
            let mut weights = weights.as_ptr();
            let mut prefetch = prefetch;
            let table = self.table();
            // These change once a group. Where registers are short, hiding them from the compiler keeps them in memory.
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            let sums = if D::ROOMY { &mut sums } else { std::hint::black_box(&mut sums) };
            for x in x {
                for _ in 0..if P == 1 { Self::PREFETCHES } else { 0 } {
                    prefetch.advance(simd);
                }
                for (p, sums) in sums.iter_mut().enumerate() {
                    // Short panels end before the processor has noticed a stream, so the next ones are asked for.
                    for line in
                        0..if P > 1 { group_bytes(D::Floats::LANES, L::VECTORS).div_ceil(CACHE_LINE) } else { 0 }
                    {
                        simd.prefetch(weights.wrapping_add((P + p) * panel_bytes + line * CACHE_LINE));
                    }
                    // SAFETY: `weights` advances a group at a time, and each panel sliced above has as many as `x`.
                    unsafe { self.add_group::<L, R>(sums, x, weights.add(p * panel_bytes), table) };
                }
                weights = weights.wrapping_add(group_bytes(D::Floats::LANES, L::VECTORS));
            }
            row_block.finish(simd, *sums, row, panel);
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
    ) {
        let dot = self.dot;
        let simd = self.dot.floats();
        let mut dots = [[dot.splat_word(0); 2]; R];
        unrolled!(for first in [0, 2, 4, 6] {
            // SAFETY: the caller's promise.
            unsafe { self.two_steps::<L, R>(&mut dots, x, group, table, first) }
        });
        // SAFETY: the caller's promise.
        let scales = unsafe { simd.load_bf16_pairs(group.cast()) };
        for ((sums, dots), x) in sums.iter_mut().zip(dots).zip(x) {
            for ((sum, words), scale) in sums.iter_mut().zip(dots).zip(scales) {
                let exact = dot.to_floats(if L::SMALL { dot.widen(words) } else { words });
                *sum = simd.mul_add(simd.mul_add(exact, simd.splat(x.scale), simd.splat(x.correction)), scale, *sum);
            }
        }
    }

    /// # Safety
    /// As for [`add_group`](Self::add_group).
    #[inline(always)]
    unsafe fn two_steps<L: Steps, const R: usize>(
        &self,
        dots: &mut [[D::Words; 2]; R],
        x: &[InputGroup; R],
        group: *const u8,
        table: D::Words,
        first: usize,
    ) {
        let dot = self.dot;
        if L::SMALL || D::ROOMY {
            unrolled!(for step in [first, first + 1] {
                // SAFETY: the caller's promise.
                let pair = unsafe { self.load_step::<L>(group, table, step) };
                for (dots, x) in dots.iter_mut().zip(x) {
                    let x = dot.splat_word(x.steps[step]);
                    *dots = [dot.dot(dots[0], pair[0], x), dot.dot(dots[1], pair[1], x)];
                }
            });
        } else {
            // SAFETY: the caller's promise.
            let [a, b] =
                unsafe { [self.load_step::<L>(group, table, first), self.load_step::<L>(group, table, first + 1)] };
            for (dots, x) in dots.iter_mut().zip(x) {
                let x = [dot.splat_word(x.steps[first]), dot.splat_word(x.steps[first + 1])];
                *dots = [dot.dot_wide(dots[0], [a[0], b[0]], x), dot.dot_wide(dots[1], [a[1], b[1]], x)];
            }
        }
    }

    /// # Safety
    /// As for [`add_group`](Self::add_group).
    #[inline(always)]
    unsafe fn load_step<L: Steps>(&self, group: *const u8, table: D::Words, step: usize) -> [D::Words; 2] {
        let dot = self.dot;
        let vector = D::Floats::LANES * WORD;
        // SAFETY: the caller's promise.
        unsafe {
            let at = group.add((1 + step * L::VECTORS) * vector);
            let first = dot.load_words(at);
            if L::VECTORS == 1 { dot.look_up(table, first) } else { [first, dot.load_words(at.add(vector))] }
        }
    }
}
