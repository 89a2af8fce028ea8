//! `x·Wᵀ` for any number of rows, with bias, gate and residual fused in.
//!
//! Rows are cut into tiles that fit in registers, and tiles are grouped into blocks that fit in L2. Each
//! panel of weights is read from memory once per block, while the panel before it is being used.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::matrix::{CHUNK, Matrix};
use super::memory::{Buffer, CACHE_LINE, Disjoint, Scratch, SharedRows};
use super::mxfp4;
use super::pool::Pool;
use super::simd::{Simd, vectorized};
use super::tile::{Element, EvenSplit, Pair, accumulate, with_element, with_height};
use crate::{Format, Gate, MXFP4_BLOCK, Write};

/// The activations of one block: half of the smallest L2 that we expect, beside two panels.
const BLOCK_BYTES: usize = 256 << 10;
/// A block has at least this many tiles, however wide the rows, or memory could not keep up.
const MIN_BLOCK_TILES: usize = 4;
/// Panels that a task takes at once. A tile of one or two rows reads them side by side.
const PANEL_GROUP: usize = 4;
/// Inputs in one turn of the inner loop, whose bookkeeping would otherwise crowd out multiply-adds.
const UNROLL: usize = 4;
/// How far ahead, in bytes, a tile that has a panel to itself asks for it.
const STREAM_AHEAD: usize = 2048;

pub(crate) struct Matmul<'a> {
    pub(crate) x: &'a Buffer,
    /// Which rows of `x` to multiply. The `i`th of them gives row `i` of `out`.
    pub(crate) rows: &'a [usize],
    /// Matrices of one shape, each with how many of `rows`, in order, it multiplies. Experts are several.
    pub(crate) groups: &'a [(&'a Matrix, usize)],
    pub(crate) write: Write,
    pub(crate) out: &'a mut Buffer,
}

impl Matmul<'_> {
    pub(crate) fn run<S: Simd>(self, simd: S, pool: &Pool, scratch: &mut Scratch) {
        let Self { x, rows, groups, write, out } = self;
        let shape = groups[0].0.shape;
        assert!(x.width == shape.inputs && out.width == shape.outputs && shape.lanes == S::LANES);

        let inputs = shape.padded_inputs();
        let tiles_per_block = (BLOCK_BYTES / (S::ROWS * inputs * size_of::<f32>())).max(MIN_BLOCK_TILES);
        let (mut tiles, mut blocks, mut first_row) = (Vec::new(), Vec::new(), 0);
        for &(matrix, count) in groups {
            let split = EvenSplit::new(count, S::ROWS);
            blocks
                .extend(EvenSplit::new(split.parts, tiles_per_block).ranges(tiles.len()).map(|tiles| (matrix, tiles)));
            tiles.extend(split.ranges(first_row));
            first_row += count;
        }

        let widened_len = if shape.format == Format::Mxfp4 { shape.panel_len() } else { 0 };
        let scratch = scratch.take(rows.len() * inputs + pool.threads() * widened_len);
        let (packed, widened) = scratch.split_at_mut(rows.len() * inputs);
        pack(x, rows, &tiles, inputs, packed, pool);

        let (packed, widened, out, panels) = (&*packed, Disjoint::new(widened), out.share(), shape.panels());
        pool.run(blocks.len() * panels, PANEL_GROUP, &|thread, items| {
            for block in items.start / panels..=(items.end - 1) / panels {
                let first = block * panels;
                let own = items.start.max(first) - first..(items.end - first).min(panels);
                let job = Job { packed, tiles: &tiles[blocks[block].1.clone()], matrix: blocks[block].0, write, out };
                match shape.format {
                    Format::Float(dtype) => with_element!(dtype, |E| job.multiply::<S, E>(simd, own)),
                    Format::Mxfp4 => {
                        // SAFETY: each thread has a part of its own.
                        let widened = unsafe { widened.part(thread * widened_len, widened_len) };
                        job.multiply_mxfp4(simd, own, widened);
                    }
                }
            }
        });
    }
}

/// Lays each tile out as `[chunk][row][CHUNK]`, which a kernel reads as one stream at fixed offsets.
fn pack(x: &Buffer, rows: &[usize], tiles: &[Range<usize>], inputs: usize, packed: &mut [f32], pool: &Pool) {
    let packed = Disjoint::new(packed);
    pool.run(tiles.len(), 2, &|_, own| {
        for tile in &tiles[own] {
            // SAFETY: each tile belongs to one task.
            let packed = unsafe { packed.part(tile.start * inputs, tile.len() * inputs) }.as_chunks_mut::<CHUNK>().0;
            for (offset, &row) in rows[tile.clone()].iter().enumerate() {
                for (to, from) in packed[offset..].iter_mut().step_by(tile.len()).zip(x.row(row).as_chunks().0) {
                    *to = *from;
                }
            }
        }
    });
}

/// One block of rows, and the matrix that multiplies it.
struct Job<'a> {
    packed: &'a [f32],
    /// The rows of each tile.
    tiles: &'a [Range<usize>],
    matrix: &'a Matrix,
    write: Write,
    out: SharedRows<'a>,
}

/// What a tile asks memory for as it goes: from `start` on, `step` bytes more for each input.
#[derive(Clone, Copy)]
struct Prefetch {
    start: *const u8,
    step: usize,
}

impl Job<'_> {
    /// Computes the outputs of `panels`. No two calls share both rows and panels.
    fn multiply<S: Simd, E: Element>(&self, simd: S, mut panels: Range<usize>) {
        let weights = |panel| &self.matrix.data.as_slice::<E>()[panel * self.matrix.shape.panel_len()..];

        // So few rows leave the multipliers idle. Reading several panels at once fills them, and the bus.
        while let [only] = self.tiles
            && !panels.is_empty()
        {
            let (at, weights) = ((only.start, panels.start), weights(panels.start));
            let stream = Prefetch {
                start: weights.as_ptr().wrapping_byte_add(STREAM_AHEAD).cast(),
                step: 2 * S::LANES * size_of::<E>(),
            };
            panels.start += match (only.len(), panels.len()) {
                (1, 4..) => self.tile::<S, E, 1, 4>(simd, at, weights, stream),
                (1, 2..) => self.tile::<S, E, 1, 2>(simd, at, weights, stream),
                (2, 2..) => self.tile::<S, E, 2, 2>(simd, at, weights, stream),
                (rows, _) => with_height!(S, rows, |R| self.tile::<S, E, R, 1>(simd, at, weights, stream)),
            };
        }
        panels.for_each(|panel| self.sweep(simd, panel, weights(panel)));
    }

    /// The same for MXFP4. A few rows widen weights in registers, and more share one widened panel.
    fn multiply_mxfp4<S: Simd>(&self, simd: S, mut panels: Range<usize>, widened: &mut [f32]) {
        while !panels.is_empty() {
            let at = (self.tiles[0].start, panels.start);
            panels.start += match (self.tiles.len(), self.tiles[0].len(), panels.len()) {
                (1, 1, 2..) => self.tile_mxfp4::<S, 1, 2>(simd, at),
                (1, 1, _) => self.tile_mxfp4::<S, 1, 1>(simd, at),
                (1, 2, _) => self.tile_mxfp4::<S, 2, 1>(simd, at),
                (1, 3, _) => self.tile_mxfp4::<S, 3, 1>(simd, at),
                _ => {
                    mxfp4::widen_panel(simd, self.bytes(panels.start, 1), widened);
                    self.sweep(simd, panels.start, widened);
                    1
                }
            };
        }
    }

    fn bytes(&self, panel: usize, count: usize) -> &[u8] {
        let panel_bytes = self.matrix.shape.panel_bytes();
        &self.matrix.data.as_slice()[panel * panel_bytes..][..count * panel_bytes]
    }

    /// Runs every tile over one panel. The tiles share the work of fetching the next.
    fn sweep<S: Simd, E: Element>(&self, simd: S, panel: usize, weights: &[E]) {
        let next = self.bytes(panel, 1).as_ptr_range().end;
        let share = self.matrix.shape.panel_bytes() / self.tiles.len();
        let step = share.div_ceil(self.matrix.shape.padded_inputs());
        for (nth, rows) in self.tiles.iter().enumerate() {
            let prefetch = Prefetch { start: next.wrapping_add(nth * share), step };
            with_height!(S, rows.len(), |R| self.tile::<S, E, R, 1>(simd, (rows.start, panel), weights, prefetch));
        }
    }

    /// `R` rows from `row` by the `P` panels from `panel`, with which `weights` starts. Returns `P`.
    #[inline(never)]
    fn tile<S: Simd, E: Element, const R: usize, const P: usize>(
        &self,
        simd: S,
        (row, panel): (usize, usize),
        weights: &[E],
        prefetch: Prefetch,
    ) -> usize {
        let shape = self.matrix.shape;
        let (inputs, panel_len) = (shape.padded_inputs(), shape.panel_len());
        let (x, weights) = (&self.packed[row * inputs..][..R * inputs], &weights[..P * panel_len]);
        vectorized!(simd, {
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            let mut weights = weights.as_ptr();
            let mut ahead = prefetch.start;
            for chunk in x.chunks_exact(R * CHUNK) {
                for first in (0..CHUNK).step_by(UNROLL) {
                    for (p, sums) in sums.iter_mut().enumerate() {
                        for k in 0..UNROLL {
                            if (k * 2 * S::LANES * size_of::<E>()).is_multiple_of(CACHE_LINE) {
                                simd.prefetch(ahead.wrapping_add(p * panel_len * size_of::<E>() + k * prefetch.step));
                            }
                            // SAFETY: `weights` advances one pair per input, and each of the `P` panels sliced
                            // above has one pair per input. `chunk` is `[R][CHUNK]`.
                            unsafe {
                                let pair = E::load_pair(simd, weights.add(p * panel_len + k * 2 * S::LANES));
                                accumulate(simd, sums, chunk.as_ptr().add(first + k), CHUNK, pair);
                            }
                        }
                    }
                    weights = weights.wrapping_add(UNROLL * 2 * S::LANES);
                    ahead = ahead.wrapping_add(UNROLL * prefetch.step);
                }
            }
            self.finish(simd, sums, row, panel);
        });
        P
    }

    /// [`tile`](Self::tile) on packed MXFP4. It does the same arithmetic as on a widened panel.
    #[inline(never)]
    fn tile_mxfp4<S: Simd, const R: usize, const P: usize>(&self, simd: S, (row, panel): (usize, usize)) -> usize {
        let (inputs, panel_bytes) = (self.matrix.shape.inputs, self.matrix.shape.panel_bytes());
        let (x, weights) = (&self.packed[row * inputs..][..R * inputs], self.bytes(panel, P));
        vectorized!(simd, {
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            for (index, x) in x.chunks_exact(R * MXFP4_BLOCK).enumerate() {
                let weights = &weights[index * mxfp4::block_bytes(S::LANES)..];
                let mut blocks = [mxfp4::Block::new(simd, weights); P];
                for (p, block) in blocks.iter_mut().enumerate().skip(1) {
                    *block = mxfp4::Block::new(simd, &weights[p * panel_bytes..]);
                }
                for group in 0..MXFP4_BLOCK / mxfp4::GROUP {
                    let first = group * mxfp4::GROUP;
                    let column = x.as_ptr().wrapping_add(first / CHUNK * R * CHUNK + first % CHUNK);
                    for (p, (sums, block)) in sums.iter_mut().zip(&blocks).enumerate() {
                        simd.prefetch(
                            weights.as_ptr().wrapping_add(p * panel_bytes + STREAM_AHEAD + group * 5 * S::LANES),
                        );
                        for (k, &pair) in block.widen(simd, group).iter().enumerate() {
                            // SAFETY: `x` is `[MXFP4_BLOCK / CHUNK][R][CHUNK]`, and a group lies within a chunk.
                            unsafe { accumulate(simd, sums, column.add(k), CHUNK, pair) };
                        }
                    }
                }
            }
            self.finish(simd, sums, row, panel);
        });
        P
    }

    /// Takes the sums by value, so that these loops, which are not unrolled, do not force them out of registers.
    #[inline(always)]
    fn finish<S: Simd, const R: usize, const P: usize>(
        &self,
        simd: S,
        sums: [[Pair<S>; R]; P],
        row: usize,
        panel: usize,
    ) {
        for (p, sums) in sums.iter().enumerate() {
            self.finish_panel(simd, sums, row, panel + p);
        }
    }

    /// Adds the bias, applies the gate, and writes one panel's outputs for the rows from `first_row`.
    #[inline(always)]
    fn finish_panel<S: Simd>(&self, simd: S, sums: &[Pair<S>], first_row: usize, panel: usize) {
        let shape = self.matrix.shape;
        let bias = &self.matrix.bias[panel * 2 * S::LANES..];
        let bias = [simd.read(bias), simd.read(&bias[S::LANES..])];
        let width = shape.outputs_per_panel();
        for (offset, sums) in sums.iter().enumerate() {
            // SAFETY: only this tile writes these outputs of these rows.
            let out = unsafe { self.out.columns(first_row + offset, panel * width, width) };
            let (first, second) = (simd.add(sums[0], bias[0]), simd.add(sums[1], bias[1]));
            match shape.gate {
                Some(gate) => self.store(simd, out, activate(simd, gate, first, second)),
                None => {
                    self.store(simd, out, first);
                    self.store(simd, &mut out[S::LANES..], second);
                }
            }
        }
    }

    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, out: &mut [f32], y: S::V) {
        let y = if self.write == Write::Add { simd.add(simd.read(out), y) } else { y };
        simd.write(out, y);
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, kind: Gate, gate: S::V, up: S::V) -> S::V {
    let (gate, slope, up) = match kind {
        Gate::SwiGlu => (gate, 1.0, up),
        Gate::ClampedSwiGlu { limit } => {
            let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), up));
            (simd.min(simd.splat(limit), gate), Gate::GELU_SLOPE, simd.add(up, simd.splat(1.0)))
        }
    };
    let denominator = simd.add(simd.splat(1.0), simd.exp2(simd.mul(gate, simd.splat(-slope * LOG2_E))));
    simd.mul(simd.div(gate, denominator), up)
}
