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

/// How a product combines with the existing contents of the output buffer.
#[derive(Clone, Copy)]
pub(crate) enum Combine {
    Replace,
    Add,
    /// The buffer holds a gate's outputs, and the product is what they scale.
    Gate(Activation),
}

/// A tile's prefetch cursor, which advances by `step` bytes in each iteration of the tile's loop.
///
/// It prefetches the two halves of its range side by side, since two streams get a fifth more bandwidth than one.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    halves: [*const u8; 2],
    step: usize,
}

impl Prefetch {
    /// No prefetching. This is for a lone tile, which has no other tiles to share the prefetching with, and reads
    /// several panels at once.
    pub(super) const NONE: Self = Self { halves: [std::ptr::null(); 2], step: 0 };

    fn new(start: *const u8, bytes: usize, turns: usize) -> Self {
        Self { halves: [start, start.wrapping_add(bytes / 2)], step: bytes.div_ceil(turns) }
    }

    /// Prefetches and advances, in a loop whose iterations cover at most one cache line.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S) {
        let [next, other] = self.halves;
        simd.prefetch(next);
        self.halves = [other, next.wrapping_add(self.step)];
    }

    /// Like `advance`, for a loop whose iterations cover more than a cache line.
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

/// The prefetcher of a lone tile of encoded weights. It runs a little ahead of the codes being read.
///
/// Over one panel it pulls ahead of the codes by the size of the planes, so it ends by prefetching the planes of the
/// matrix's next panel, which the next task needs first.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    bytes_per_turn: usize,
}

impl Lookahead {
    /// Prefetches for one iteration of the loop over the panel that has these `codes`. `bytes` is a constant that
    /// covers one iteration's share.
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

    /// Converts a panel's index within the task to its index in the matrix.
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

    /// The prefetcher for a lone tile that reads a panel in `turns` iterations.
    #[inline(always)]
    pub(super) fn lookahead(&self, turns: usize) -> Lookahead {
        Lookahead { bytes_per_turn: self.matrix.shape.panel_bytes().div_ceil(turns) }
    }

    /// Iterates over the tiles, each with its share of prefetching the panel after `panel`, spread over `turns`
    /// iterations.
    pub(super) fn sweep(&self, panel: usize, turns: usize) -> impl Iterator<Item = (&Range<usize>, Prefetch)> {
        let next = self.bytes(panel, 1).as_ptr_range().end;
        let share = self.matrix.shape.panel_bytes() / self.tiles.len();
        let prefetch = move |nth: usize| Prefetch::new(next.wrapping_add(nth * share), share, turns);
        self.tiles.iter().zip((0..).map(prefetch))
    }

    /// Prefetches the cache lines that a tile's outputs will go to, so that they arrive while it computes.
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

    /// Finishes a tile's outputs. It takes the sums by value, so that this call does not force them out of registers
    /// during the main loop.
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

    /// Never inlined: there are hundreds of tile variants, and a copy in each would take minutes to compile.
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
        // The most common layers get specialized loops, in which these options are compile-time constants.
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
