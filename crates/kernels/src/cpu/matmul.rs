//! `x·Wᵀ` for any number of rows, with bias, gate and residual fused in.
//!
//! Rows are cut into tiles that fit in registers, and tiles are grouped into blocks that fit in L2. Each
//! panel of weights is read from memory once per block, while the panel before it is being used.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::matrix::{CHUNK, Matrix};
use super::memory::{Buffer, Disjoint, Scratch, SharedRows};
use super::pool::Pool;
use super::simd::{Simd, vectorized};
use super::tile::{Element, EvenSplit, Pair, accumulate, with_element, with_height};
use crate::{Gate, Write};

/// The activations of one block: a third to a half of the smallest L2 that we expect, beside two panels.
const BLOCK_BYTES: usize = 384 << 10;
/// A block has at least this many tiles, however wide the rows, or memory could not keep up.
const MIN_BLOCK_TILES: usize = 4;
/// Panels that a task takes at once. A tile of one or two rows reads them side by side.
const PANEL_GROUP: usize = 4;
/// How far ahead, in bytes, a tile that has a panel to itself asks for it.
const STREAM_AHEAD: usize = 2048;

pub(crate) struct Matmul<'a> {
    pub(crate) x: &'a Buffer,
    /// Which rows of `x` to multiply. The `i`th of them gives row `i` of `out`.
    pub(crate) rows: &'a [usize],
    pub(crate) matrix: &'a Matrix,
    pub(crate) write: Write,
    pub(crate) out: &'a mut Buffer,
}

impl Matmul<'_> {
    pub(crate) fn run<S: Simd>(self, simd: S, pool: &Pool, scratch: &mut Scratch) {
        let Self { x, rows, matrix, write, out } = self;
        let shape = matrix.shape;
        assert!(x.width == shape.inputs && out.width == shape.outputs && shape.lanes == S::LANES);

        let inputs = shape.padded_inputs();
        let tiles = EvenSplit::new(rows.len(), S::ROWS);
        let packed = scratch.take(rows.len() * inputs);
        pack(x, rows, tiles, inputs, packed, pool);

        let tiles_per_block = (BLOCK_BYTES / (S::ROWS * inputs * size_of::<f32>())).max(MIN_BLOCK_TILES);
        let blocks = EvenSplit::new(tiles.parts, tiles_per_block);
        let job = Job { packed, tiles, matrix, write, out: out.share() };
        let panels = shape.panels();
        pool.run(blocks.parts * panels, PANEL_GROUP, &|_, items| {
            for block in items.start / panels..=(items.end - 1) / panels {
                let first = block * panels;
                let own = items.start.max(first) - first..(items.end - first).min(panels);
                with_element!(matrix.dtype, |E| job.multiply::<S, E>(simd, blocks.part(block), own));
            }
        });
    }
}

/// Lays each tile out as `[chunk][row][CHUNK]`, which a kernel reads as one stream at fixed offsets.
fn pack(x: &Buffer, rows: &[usize], tiles: EvenSplit, inputs: usize, packed: &mut [f32], pool: &Pool) {
    let packed = Disjoint::new(packed);
    pool.run(tiles.parts, 2, &|_, own| {
        for tile in own.map(|tile| tiles.part(tile)) {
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

struct Job<'a> {
    packed: &'a [f32],
    tiles: EvenSplit,
    matrix: &'a Matrix,
    write: Write,
    out: SharedRows<'a>,
}

/// What a tile asks memory for as it goes: from `offset` bytes into its panel, `step` more for each input.
#[derive(Clone, Copy)]
struct Prefetch {
    offset: usize,
    step: usize,
}

impl Job<'_> {
    /// Computes the outputs of `panels` for the rows of `tiles`. No two calls share both.
    fn multiply<S: Simd, E: Element>(&self, simd: S, tiles: Range<usize>, mut panels: Range<usize>) {
        let pair_bytes = 2 * S::LANES * size_of::<E>();
        let stream = Prefetch { offset: STREAM_AHEAD, step: pair_bytes };

        // So few rows leave the multipliers idle. Reading several panels at once fills them, and the bus.
        let only = self.tiles.part(tiles.start);
        while tiles.len() == 1 {
            panels.start += match (only.len(), panels.len()) {
                (1, 4..) => self.tile::<S, E, 1, 4>(simd, only.start, panels.start, stream),
                (1, 2..) => self.tile::<S, E, 1, 2>(simd, only.start, panels.start, stream),
                (2, 2..) => self.tile::<S, E, 2, 2>(simd, only.start, panels.start, stream),
                _ => break,
            };
        }

        let panel_bytes = self.matrix.shape.panel_len() * size_of::<E>();
        for panel in panels {
            for (nth, rows) in tiles.clone().map(|tile| self.tiles.part(tile)).enumerate() {
                // The tiles of a block share the work of fetching the next panel.
                let prefetch = match tiles.len() {
                    1 => stream,
                    count => {
                        Prefetch { offset: panel_bytes + panel_bytes * nth / count, step: pair_bytes.div_ceil(count) }
                    }
                };
                with_height!(S, rows.len(), |R| self.tile::<S, E, R, 1>(simd, rows.start, panel, prefetch));
            }
        }
    }

    /// `R` rows from `row` by `P` panels from `panel`. Returns `P`.
    #[inline(never)]
    fn tile<S: Simd, E: Element, const R: usize, const P: usize>(
        &self,
        simd: S,
        row: usize,
        panel: usize,
        prefetch: Prefetch,
    ) -> usize {
        let shape = self.matrix.shape;
        let (inputs, panel_len) = (shape.padded_inputs(), shape.panel_len());
        let x = &self.packed[row * inputs..][..R * inputs];
        let weights = &self.matrix.data.as_slice::<E>()[panel * panel_len..][..P * panel_len];
        vectorized!(simd, {
            let mut sums = [[[simd.splat(0.0); 2]; R]; P];
            let mut weights = weights.as_ptr();
            let mut ahead = weights.cast::<u8>().wrapping_add(prefetch.offset);
            for chunk in x.chunks_exact(R * CHUNK) {
                for k in 0..CHUNK {
                    for (p, sums) in sums.iter_mut().enumerate() {
                        simd.prefetch(ahead.wrapping_add(p * panel_len * size_of::<E>()));
                        // SAFETY: `weights` advances one pair per input, and each of the `P` panels sliced
                        // above has one pair per input. `chunk` is `[R][CHUNK]`.
                        unsafe {
                            let pair = E::load_pair(simd, weights.add(p * panel_len));
                            accumulate(simd, sums, chunk.as_ptr().add(k), CHUNK, pair);
                        }
                    }
                    weights = weights.wrapping_add(2 * S::LANES);
                    ahead = ahead.wrapping_add(prefetch.step);
                }
            }
            // A copy, so that the loops below, which are not unrolled, do not force the sums out of registers.
            let finished = sums;
            for (p, sums) in finished.iter().enumerate() {
                self.finish(simd, sums, row, panel + p);
            }
        });
        P
    }

    /// Adds the bias, applies the gate, and writes one panel's outputs for the rows from `first_row`.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, sums: &[Pair<S>], first_row: usize, panel: usize) {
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
    match kind {
        Gate::SwiGlu => {
            let denominator = simd.add(simd.splat(1.0), simd.exp2(simd.mul(gate, simd.splat(-LOG2_E))));
            simd.mul(simd.div(gate, denominator), up)
        }
    }
}
