//! What every kernel does around its sums: fetching the next weights, and finishing the outputs.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::Gate;
use crate::cpu::matrix::Matrix;
use crate::cpu::memory::SharedRows;
use crate::cpu::simd::{MAX_LANES, Simd, vectorized};
use crate::cpu::tile::Pair;

/// One block of rows, and the matrix that multiplies it.
pub(super) struct RowBlock<'a> {
    pub(super) packed: &'a [f32],
    /// The rows of each tile.
    pub(super) tiles: &'a [Range<usize>],
    pub(super) matrix: &'a Matrix,
    pub(super) destination: Destination,
    pub(super) out: SharedRows<'a>,
}

/// Where in the output buffer a product goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub(crate) first_row: usize,
    pub(crate) first_column: usize,
    pub(crate) combine: Combine,
}

/// What a product does with what the output buffer held.
#[derive(Clone, Copy)]
pub(crate) enum Combine {
    Replace,
    Add,
    /// The buffer holds a gate's outputs, and the product is what they scale.
    Gate(Gate),
}

/// What a tile asks memory for as it goes: from `start` on, `step` bytes more with each turn of its loop.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    start: *const u8,
    step: usize,
}

impl Prefetch {
    /// For a lone tile, which has nobody to share the work with and reads several panels at once.
    pub(super) const NONE: Self = Self { start: std::ptr::null(), step: 0 };

    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S) {
        simd.prefetch(self.start);
        self.start = self.start.wrapping_add(self.step);
    }
}

impl RowBlock<'_> {
    /// The bytes of `count` panels from `panel` on.
    pub(super) fn bytes(&self, panel: usize, count: usize) -> &[u8] {
        let panel_bytes = self.matrix.shape.panel_bytes();
        &self.matrix.data.as_slice()[panel * panel_bytes..][..count * panel_bytes]
    }

    /// What fetches all of `panel` in `turns` turns. That panel need not exist.
    pub(super) fn prefetch(&self, panel: usize, turns: usize) -> Prefetch {
        let panel_bytes = self.matrix.shape.panel_bytes();
        let start = self.matrix.data.as_slice::<u8>().as_ptr().wrapping_add(panel * panel_bytes);
        Prefetch { start, step: panel_bytes.div_ceil(turns) }
    }

    /// Each tile, with its share of the work of fetching the panel after `panel`, which it does in `turns` turns.
    pub(super) fn sweep(&self, panel: usize, turns: usize) -> impl Iterator<Item = (&Range<usize>, Prefetch)> {
        let next = self.bytes(panel, 1).as_ptr_range().end;
        let share = self.matrix.shape.panel_bytes() / self.tiles.len();
        let prefetch =
            move |nth: usize| Prefetch { start: next.wrapping_add(nth * share), step: share.div_ceil(turns) };
        self.tiles.iter().zip((0..).map(prefetch))
    }

    /// Takes the sums by value, so that handing them on does not force them out of registers while they are summed.
    #[inline(always)]
    pub(super) fn finish<S: Simd, const R: usize, const P: usize>(
        &self,
        simd: S,
        sums: [[Pair<S>; R]; P],
        row: usize,
        panel: usize,
    ) {
        self.finish_panels(simd, sums.as_flattened(), R, row, panel);
    }

    /// There are hundreds of kinds of tile, and a copy of this in each would take minutes to compile.
    #[inline(never)]
    fn finish_panels<S: Simd>(&self, simd: S, sums: &[Pair<S>], height: usize, row: usize, first_panel: usize) {
        vectorized!(simd, {
            for (panel, sums) in (first_panel..).zip(sums.chunks(height)) {
                self.finish_panel(simd, sums, row, panel);
            }
        });
    }

    /// Adds the bias, applies the gate, and writes one panel's outputs for the rows from `first_row`.
    #[inline(always)]
    fn finish_panel<S: Simd>(&self, simd: S, sums: &[Pair<S>], first_row: usize, panel: usize) {
        let shape = &self.matrix.shape;
        let bias = &self.matrix.bias[panel * 2 * S::LANES..];
        let bias = [simd.read(bias), simd.read(&bias[S::LANES..])];
        let width = shape.outputs_per_panel();
        let first_row = self.destination.first_row + first_row;
        let first_column = self.destination.first_column + panel * width;
        // A part of a layer can start at any column, and then its last panel may reach past the buffer's padding.
        let width = width.min(self.out.stride() - first_column);
        for (offset, sums) in sums.iter().enumerate() {
            // SAFETY: only this tile writes these outputs of these rows.
            let out = unsafe { self.out.columns(first_row + offset, first_column, width) };
            let first = simd.add(sums[0], bias[0]);
            let second = simd.add(sums[1], bias[1]);
            match shape.gate {
                Some(gate) => self.store(simd, out, activate(simd, gate, first, second)),
                None => {
                    self.store(simd, out, first);
                    self.store(simd, &mut out[S::LANES.min(width)..], second);
                }
            }
        }
    }

    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, out: &mut [f32], y: S::V) {
        if out.len() >= S::LANES {
            let combined = self.combine(simd, out, y);
            return simd.write(out, combined);
        }
        let mut lanes = [0.0; MAX_LANES];
        lanes[..out.len()].copy_from_slice(out);
        let combined = self.combine(simd, &lanes, y);
        simd.write(&mut lanes, combined);
        out.copy_from_slice(&lanes[..out.len()]);
    }

    #[inline(always)]
    fn combine<S: Simd>(&self, simd: S, held: &[f32], y: S::V) -> S::V {
        match self.destination.combine {
            Combine::Replace => y,
            Combine::Add => simd.add(simd.read(held), y),
            Combine::Gate(gate) => activate(simd, gate, simd.read(held), y),
        }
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
