//! What every kernel does around its sums: fetching the next weights, and finishing the outputs.

use std::ops::Range;

use super::shares::Panels;
use super::{Packing, SLACK};
use crate::cpu::activation::activate;
use crate::cpu::matrix::Matrix;
use crate::cpu::memory::{CACHE_LINE, SharedRows};
use crate::cpu::simd::{MAX_LANES, Simd, vectorized};
use crate::cpu::tile::Pair;
use crate::{Activation, Gate};

/// One block of rows, and the panels of the matrix that a task multiplies it by. Methods count panels within the task.
pub(super) struct RowBlock<'a> {
    pub(super) packed: &'a [f32],
    /// The rows of each tile.
    pub(super) tiles: &'a [Range<usize>],
    pub(super) matrix: &'a Matrix,
    pub(super) panels: Panels,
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
    Gate(Activation),
}

/// What a tile asks memory for as it goes: `step` bytes more with each turn of its loop.
///
/// It fetches the two halves of its bytes side by side, since memory gives a fifth more to two streams than to one.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    halves: [*const u8; 2],
    step: usize,
}

impl Prefetch {
    /// For a lone tile, which has nobody to share the work with and reads several panels at once.
    pub(super) const NONE: Self = Self { halves: [std::ptr::null(); 2], step: 0 };

    fn new(start: *const u8, bytes: usize, turns: usize) -> Self {
        Self { halves: [start, start.wrapping_add(bytes / 2)], step: bytes.div_ceil(turns) }
    }

    /// For a loop whose turns cover a cache line at most.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S) {
        let [next, other] = self.halves;
        simd.prefetch(next);
        self.halves = [other, next.wrapping_add(self.step)];
    }

    /// For a loop with longer turns.
    #[inline(always)]
    pub(super) fn advance_by_lines<S: Simd>(&mut self, simd: S) {
        let half_step = self.step.div_ceil(2);
        for offset in (0..half_step).step_by(CACHE_LINE) {
            simd.prefetch(self.halves[0].wrapping_add(offset));
            simd.prefetch(self.halves[1].wrapping_add(offset));
        }
        self.halves = [self.halves[0].wrapping_add(half_step), self.halves[1].wrapping_add(half_step)];
    }
}

/// What a lone tile of encoded weights asks memory for, a little ahead of the codes that it reads.
///
/// It gains on the codes by the size of their planes, and so ends with the planes of the matrix's next panel, which the
/// next task needs first.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    bytes_per_turn: usize,
}

impl Lookahead {
    /// For one turn of the loop over the panel that has these `codes`. `bytes` is a constant that covers a turn's share.
    #[inline(always)]
    pub(super) fn prefetch<S: Simd>(self, simd: S, codes: *const u8, turn: usize, bytes: usize) {
        let start = codes.wrapping_add(S::STREAM_AHEAD + turn * self.bytes_per_turn);
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            simd.prefetch_near(start.wrapping_add(line * CACHE_LINE));
        }
    }
}

impl RowBlock<'_> {
    /// The values and the extras of the tile that has these rows.
    #[inline(always)]
    pub(super) fn tile(&self, packing: Packing, rows: Range<usize>) -> (&[f32], &[f32]) {
        let groups = self.matrix.shape.groups();
        let row_len = packing.row_len(groups);
        self.packed[rows.start * row_len..rows.end * row_len].split_at(rows.len() * groups * packing.values)
    }

    /// A whole tile, and the [`SLACK`] words after it, which may hold anything.
    pub(super) fn tile_with_slack(&self, packing: Packing, rows: Range<usize>) -> &[f32] {
        let row_len = packing.row_len(self.matrix.shape.groups());
        &self.packed[rows.start * row_len..rows.end * row_len + SLACK]
    }

    pub(super) fn tallest_tile(&self) -> usize {
        self.tiles.iter().map(Range::len).fold(0, usize::max)
    }

    /// The number in the matrix of one of the task's panels.
    #[inline(always)]
    fn in_matrix(&self, panel: usize) -> usize {
        self.panels.first + panel * self.panels.stride
    }

    /// The bytes from one of the task's panels to the next.
    #[inline(always)]
    pub(super) fn panel_distance(&self) -> usize {
        self.panels.stride * self.matrix.shape.panel_bytes()
    }

    /// The bytes from the start of `panel` to the end of the `count`th panel from there.
    #[inline(always)]
    pub(super) fn bytes(&self, panel: usize, count: usize) -> &[u8] {
        let panel_bytes = self.matrix.shape.panel_bytes();
        let len = (count - 1) * self.panel_distance() + panel_bytes;
        &self.matrix.data.as_slice()[self.in_matrix(panel) * panel_bytes..][..len]
    }

    /// For a lone tile that reads a panel in this many turns.
    #[inline(always)]
    pub(super) fn lookahead(&self, turns: usize) -> Lookahead {
        Lookahead { bytes_per_turn: self.matrix.shape.panel_bytes().div_ceil(turns) }
    }

    /// Each tile, with its share of the work of fetching the panel after `panel`, which it does in `turns` turns.
    pub(super) fn sweep(&self, panel: usize, turns: usize) -> impl Iterator<Item = (&Range<usize>, Prefetch)> {
        let next = self.bytes(panel, 1).as_ptr_range().end;
        let share = self.matrix.shape.panel_bytes() / self.tiles.len();
        let prefetch = move |nth: usize| Prefetch::new(next.wrapping_add(nth * share), share, turns);
        self.tiles.iter().zip((0..).map(prefetch))
    }

    /// Asks for the lines that a tile's outputs will go to, so that they come while it computes.
    #[inline(always)]
    pub(super) fn prefetch_outputs<S: Simd>(&self, simd: S, rows: Range<usize>, panel: usize) {
        let width = self.matrix.shape.outputs_per_panel();
        let first_column = self.destination.first_column + self.in_matrix(panel) * width;
        for row in rows {
            let start = self.out.address(self.destination.first_row + row, first_column);
            for offset in (0..width * size_of::<f32>()).step_by(CACHE_LINE) {
                simd.prefetch_to_write(start.wrapping_add(offset));
            }
        }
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
    pub(super) fn finish_panels<S: Simd>(
        &self,
        simd: S,
        sums: &[Pair<S>],
        height: usize,
        row: usize,
        first_panel: usize,
    ) {
        vectorized!(simd, {
            for (panel, sums) in (first_panel..).zip(sums.chunks(height)) {
                self.finish_panel(simd, sums, row, self.in_matrix(panel));
            }
        });
    }

    /// Adds the bias, applies the gate, and writes the outputs of one of the matrix's panels for the rows from `first_row`.
    #[inline(always)]
    fn finish_panel<S: Simd>(&self, simd: S, sums: &[Pair<S>], first_row: usize, panel: usize) {
        let shape = &self.matrix.shape;
        let bias = match &self.matrix.bias {
            Some(bias) => [simd.read(&bias[2 * panel * S::LANES..]), simd.read(&bias[(2 * panel + 1) * S::LANES..])],
            None => [simd.splat(0.0); 2],
        };
        let width = shape.outputs_per_panel();
        let first_row = self.destination.first_row + first_row;
        let first_column = self.destination.first_column + panel * width;
        // A part of a layer can start at any column, and then its last panel may reach past the buffer's padding.
        let room = self.out.stride() - first_column;
        let corner = (first_row, first_column);
        // The commonest layers get loops of their own, in which the compiler knows all of these.
        const SWIGLU: Option<Activation> = Some(Activation::Gate(Gate::SwiGlu));
        const GEGLU: Option<Activation> = Some(Activation::GeGlu);
        let (one, two) = (S::LANES, 2 * S::LANES);
        match (shape.gate, self.destination.combine, room >= width) {
            (None, Combine::Replace, true) => self.store_rows(simd, sums, bias, corner, (None, Combine::Replace, two)),
            (None, Combine::Add, true) => self.store_rows(simd, sums, bias, corner, (None, Combine::Add, two)),
            (SWIGLU, Combine::Replace, true) => {
                self.store_rows(simd, sums, bias, corner, (SWIGLU, Combine::Replace, one))
            }
            (GEGLU, Combine::Replace, true) => {
                self.store_rows(simd, sums, bias, corner, (GEGLU, Combine::Replace, one))
            }
            (gate, combine, _) => self.store_rows(simd, sums, bias, corner, (gate, combine, width.min(room))),
        }
    }

    /// Writes `width` outputs of each row of a tile.
    #[inline(always)]
    fn store_rows<S: Simd>(
        &self,
        simd: S,
        sums: &[Pair<S>],
        bias: Pair<S>,
        (first_row, first_column): (usize, usize),
        (gate, combine, width): (Option<Activation>, Combine, usize),
    ) {
        let rows = self.out;
        for (row, sums) in (first_row..).zip(sums) {
            // SAFETY: only this tile writes these outputs of these rows.
            let out = unsafe { rows.columns(row, first_column, width) };
            let first = simd.add(sums[0], bias[0]);
            let second = simd.add(sums[1], bias[1]);
            match gate {
                Some(gate) => combine.store(simd, out, activate(simd, gate, first, second)),
                None => {
                    combine.store(simd, out, first);
                    combine.store(simd, &mut out[S::LANES.min(width)..], second);
                }
            }
        }
    }
}

impl Combine {
    /// Puts `y` in as many of a vector's lanes as `out` has.
    #[inline(always)]
    fn store<S: Simd>(self, simd: S, out: &mut [f32], y: S::V) {
        if out.len() >= S::LANES {
            let combined = self.apply(simd, out, y);
            return simd.write(out, combined);
        }
        let mut lanes = [0.0; MAX_LANES];
        lanes[..out.len()].copy_from_slice(out);
        let combined = self.apply(simd, &lanes, y);
        simd.write(&mut lanes, combined);
        out.copy_from_slice(&lanes[..out.len()]);
    }

    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, held: &[f32], y: S::V) -> S::V {
        match self {
            Self::Replace => y,
            Self::Add => simd.add(simd.read(held), y),
            Self::Gate(gate) => activate(simd, gate, simd.read(held), y),
        }
    }
}
