//! What every kernel does around its sums: fetching the next weights, and finishing the outputs.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::cpu::matrix::Matrix;
use crate::cpu::memory::SharedRows;
use crate::cpu::simd::Simd;
use crate::cpu::tile::Pair;
use crate::{Gate, Write};

/// One block of rows, and the matrix that multiplies it.
pub(super) struct RowBlock<'a> {
    pub(super) packed: &'a [f32],
    /// The rows of each tile.
    pub(super) tiles: &'a [Range<usize>],
    pub(super) matrix: &'a Matrix,
    pub(super) write: Write,
    pub(super) out: SharedRows<'a>,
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

    /// Each tile, with its share of the work of fetching the panel after `panel`, which it does in `turns` turns.
    pub(super) fn sweep(&self, panel: usize, turns: usize) -> impl Iterator<Item = (&Range<usize>, Prefetch)> {
        let next = self.bytes(panel, 1).as_ptr_range().end;
        let share = self.matrix.shape.panel_bytes() / self.tiles.len();
        let prefetch =
            move |nth: usize| Prefetch { start: next.wrapping_add(nth * share), step: share.div_ceil(turns) };
        self.tiles.iter().zip((0..).map(prefetch))
    }

    /// Takes the sums by value, so that these loops, which are not unrolled, do not force them out of registers.
    #[inline(always)]
    pub(super) fn finish<S: Simd, const R: usize, const P: usize>(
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
            let first = simd.add(sums[0], bias[0]);
            let second = simd.add(sums[1], bias[1]);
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
