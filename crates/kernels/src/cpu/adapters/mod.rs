//! LoRA adapters. A step's rows are sorted by adapter and cut into tiles, so that an adapter's weights are read from memory once.
//!
//! The layer's own product goes to a buffer first. A tile then computes `A·x`, adds `B` times that to its rows of the product, and applies the
//! gate or the residual connection as it writes them out.

mod kernels;
mod packed;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::Range;

use half::f16;

use self::kernels::{Expansion, Tile};
use self::packed::{PackedUpdate, TILE_RANKS};
use super::linear::{Linear, Product, Workspace};
use super::memory::{Arena, Buffer, Disjoint};
use super::pool::Pool;
use super::simd::{Isa, Simd, with_simd};
use super::tile::{Element, EvenSplit};
use crate::low_rank::rows_by_slot;
use crate::{AdapterLimits, DeviceError, Dtype, LowRankUpdate, Write};

/// The most rows in a tile. The first product keeps [`TILE_RANKS`] vectors of sums for each in registers.
const MAX_TILE_ROWS: usize = 4;
/// With fewer tiles than this for each thread, several tasks share a tile.
const TASKS_PER_THREAD: usize = 2;

pub(super) struct Adapters {
    limits: AdapterLimits,
    /// `[slot][layer]`.
    slots: Vec<Vec<Option<PackedUpdate>>>,
    /// The layers' own products, by their width.
    products: HashMap<usize, Buffer>,
    /// For each row of the step.
    slot_of_row: Vec<Option<usize>>,
    /// The step's rows, sorted by slot.
    sorted_rows: Vec<usize>,
    /// Each tile's slot, and its part of `sorted_rows`.
    tiles: Vec<(Option<usize>, Range<usize>)>,
}

/// Whether adapters are stored in f16, as they are with 16-bit kernels. That halves the bytes that a step reads for
/// them.
fn is_f16(isa: Isa) -> bool {
    isa.precision() != Dtype::F32
}

impl Adapters {
    pub(super) fn new(limits: &AdapterLimits) -> Result<Self, DeviceError> {
        let mut products = HashMap::new();
        for layer in &limits.layers {
            products.insert(layer.outputs, Buffer::new(limits.rows, layer.outputs)?);
        }
        Ok(Self {
            limits: limits.clone(),
            slots: (0..limits.slots).map(|_| Vec::new()).collect(),
            products,
            slot_of_row: Vec::new(),
            sorted_rows: Vec::new(),
            tiles: Vec::new(),
        })
    }

    pub(super) fn load(
        &mut self,
        isa: Isa,
        slot: usize,
        update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<(), DeviceError> {
        self.slots[slot].clear();
        // Each adapter gets its own arena, which is unmapped when the adapter leaves its slot.
        let mut arena = Arena::default();
        let mut updates = Vec::new();
        for (index, &layer) in self.limits.layers.iter().enumerate() {
            let pack = |update: LowRankUpdate| {
                update.assert_fits(layer, self.limits.max_rank);
                PackedUpdate::new(&update, layer, 2 * isa.lanes(), is_f16(isa), &mut arena)
            };
            updates.push(update_of(index).map(pack).transpose()?);
        }
        self.slots[slot] = updates;
        Ok(())
    }

    /// Cuts a step whose rows have these slots into tiles.
    pub(super) fn plan(&mut self, isa: Isa, slot_of_row: Vec<Option<usize>>) {
        let tile_rows = with_simd!(isa, |simd| tile_rows(simd));
        self.sorted_rows = rows_by_slot(&slot_of_row);
        self.tiles.clear();
        let mut first = 0;
        for rows in self.sorted_rows.chunk_by(|&a, &b| slot_of_row[a] == slot_of_row[b]) {
            let slot = slot_of_row[rows[0]];
            self.tiles.extend(EvenSplit::new(rows.len(), tile_rows).ranges(first).map(|tile| (slot, tile)));
            first += rows.len();
        }
        self.slot_of_row = slot_of_row;
    }

    /// Drops all but these rows from the step.
    pub(super) fn keep_rows(&mut self, isa: Isa, kept: &[usize]) {
        self.plan(isa, kept.iter().map(|&row| self.slot_of_row[row]).collect());
    }

    /// As [`crate::Device::adapted_linear`]. `rows` are all those of the step.
    pub(super) fn linear(
        &mut self,
        workspace: &mut Workspace,
        (x, rows): (&Buffer, &[usize]),
        (matrix, index): (&Linear, usize),
        (write, out): (Write, &mut Buffer),
    ) {
        let layer = self.limits.layers[index];
        assert!(x.width == layer.inputs && out.width == layer.width());
        let groups = &[(matrix, rows.len())];
        let update_of = |slot: Option<usize>| self.slots[slot?][index].as_ref();
        let tiles =
            Vec::from_iter(self.tiles.iter().map(|(slot, rows)| (update_of(*slot), &self.sorted_rows[rows.clone()])));
        let most_ranks = tiles.iter().filter_map(|&(update, _)| Some(update?.ranks)).max();
        // This shortcut gives the same bits as the general path does for a row that has no adapter.
        if most_ranks.is_none() && layer.gate.is_none() && (write == Write::Replace || matrix.adds_whole_products()) {
            return Product { x, rows, groups, write, out }.run(workspace);
        }
        let product = self.products.get_mut(&layer.outputs).expect("each layer's width has a buffer");
        Product { x, rows, groups, write: Write::Replace, out: product }.run(workspace);

        let Workspace { isa, ref pool, ref mut scratch, .. } = *workspace;
        let tile_len = most_ranks.unwrap_or(0) * MAX_TILE_ROWS;
        let job = Job {
            tiles: &tiles,
            x,
            shrunk: Disjoint::new(scratch.take(tiles.len() * tile_len)),
            tile_len,
            expansion: Expansion { layer, product, write, out: out.share() },
        };
        with_simd!(isa, |simd| if is_f16(isa) { job.run::<_, f16>(simd, pool) } else { job.run::<_, f32>(simd, pool) });
    }
}

fn tile_rows<S: Simd>(_: S) -> usize {
    (S::ROWS / 3).clamp(1, MAX_TILE_ROWS)
}

/// One layer's work, as its threads see it.
struct Job<'a> {
    /// Each tile's update and its rows.
    tiles: &'a [(Option<&'a PackedUpdate>, &'a [usize])],
    x: &'a Buffer,
    /// Each tile has `tile_len` elements of this for its `A·x`.
    shrunk: Disjoint<'a, f32>,
    tile_len: usize,
    expansion: Expansion<'a>,
}

/// Which of a tile's two products a task computes.
#[derive(Clone, Copy)]
enum Stage {
    Shrink,
    Expand,
}

impl Job<'_> {
    fn run<S: Simd, E: Element>(&self, simd: S, pool: &Pool) {
        let tiles = self.tiles.len();
        let parts = (TASKS_PER_THREAD * pool.threads()).div_ceil(tiles.max(1));
        if parts == 1 {
            return pool.run(tiles, 1, &|_, task| {
                self.compute::<S, E>(simd, Stage::Shrink, task.start, [0, 1]);
                self.compute::<S, E>(simd, Stage::Expand, task.start, [0, 1]);
            });
        }
        for stage in [Stage::Shrink, Stage::Expand] {
            pool.run(tiles * parts, 1, &|_, task| {
                self.compute::<S, E>(simd, stage, task.start / parts, [task.start % parts, parts]);
            });
        }
    }

    /// Computes one of `parts` equal parts of one of a tile's products.
    fn compute<S: Simd, E: Element>(&self, simd: S, stage: Stage, tile: usize, part: [usize; 2]) {
        match self.tiles[tile].1.len() {
            1 => self.compute_rows::<S, E, 1>(simd, stage, tile, part),
            2 => self.compute_rows::<S, E, 2>(simd, stage, tile, part),
            3 => self.compute_rows::<S, E, 3>(simd, stage, tile, part),
            _ => self.compute_rows::<S, E, MAX_TILE_ROWS>(simd, stage, tile, part),
        }
    }

    fn compute_rows<S: Simd, E: Element, const R: usize>(
        &self,
        simd: S,
        stage: Stage,
        index: usize,
        [part, parts]: [usize; 2],
    ) {
        let (update, rows) = self.tiles[index];
        let tile = Tile::<S, E, R> {
            simd,
            rows: rows.try_into().expect("the tile has this many rows"),
            update,
            shrunk: self.shrunk.narrowed(index * self.tile_len, self.tile_len),
            element: PhantomData,
        };
        let share_of = |count: usize| count * part / parts..count * (part + 1) / parts;
        match stage {
            Stage::Shrink => tile.shrink(self.x, share_of(update.map_or(0, |update| update.ranks / TILE_RANKS))),
            Stage::Expand => tile.expand(self.expansion, share_of(self.expansion.layer.width().div_ceil(2 * S::LANES))),
        }
    }
}
