//! The tilings that have been found to be fastest on a card.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::tiling::Tiling;
use crate::cuda::matrix::{Layout, Shape};
use crate::packing::Packing;

/// The row counts at which entries are tuned. An entry also serves the counts down to the previous one, and the last
/// serves all larger counts.
pub(crate) const TUNED_ROWS: [usize; 20] =
    [8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1536, 2048, 4096, 8192];

/// The tile shapes of Hopper's GEMMs, for each layer and count of rows. Those that it lacks are estimated.
///
/// [`Cuda::tune`](crate::Cuda::tune) fills it. An entry that the kernels could not run is ignored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TileTable(BTreeMap<String, BTreeMap<usize, Tiling>>);

/// The key of a table entry: the kind of layer that it was tuned for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layer {
    /// The matrix's shape. For experts, the shape of their first matrix.
    pub(crate) shape: Shape,
    /// For experts, their count and how many a row chooses.
    pub(crate) experts: Option<(usize, usize)>,
}

impl Layer {
    pub(crate) fn name(self) -> String {
        let format = match self.shape.layout {
            Layout::Bf16 => "bf16",
            Layout::Mxfp4 => "mxfp4",
            Layout::Packed(Packing::Fp8 { has_blocks: false }) => "fp8",
            Layout::Packed(Packing::Fp8 { has_blocks: true }) => "fp8 in blocks",
            Layout::Packed(Packing::Nvfp4) => "nvfp4",
            Layout::Packed(Packing::Affine4 { .. }) => "affine int4",
            Layout::Packed(Packing::Table4(_)) => "int4",
            Layout::Packed(Packing::TwoLevel4) => "q4_k",
            Layout::Packed(Packing::Int8 { .. }) => "int8",
            Layout::Encoded => "encoded",
        };
        let gate = if self.shape.gate.is_some() { " gated" } else { "" };
        let experts = self.experts.map_or_else(String::new, |(count, top_k)| format!(", {top_k} of {count} experts"));
        format!("{format}, {} to {}{gate}{experts}", self.shape.inputs, self.shape.outputs)
    }

    /// The tilings that an entry for this many rows may have.
    fn tilings(self, rows: usize) -> Vec<Tiling> {
        match self.experts {
            None => Tiling::for_dense(self.shape, rows),
            Some((count, top_k)) => Tiling::for_experts(self.shape, rows * top_k / count),
        }
    }

    /// The subset of `tilings` that is worth timing.
    pub(crate) fn promising_tilings(self, rows: usize, multiprocessors: usize) -> Vec<Tiling> {
        let cycles = |tiling: Tiling| tiling.cycles(self.shape, rows, multiprocessors);
        let bound = cycles(self.estimate(rows, multiprocessors)) * 3 / 2;
        let mut tilings = self.tilings(rows);
        // The estimate models only dense layers with many rows, so it prunes only those.
        tilings.retain(|&tiling| self.experts.is_some() || rows <= 128 || cycles(tiling) <= bound);
        tilings
    }

    pub(crate) fn estimate(self, rows: usize, multiprocessors: usize) -> Tiling {
        match self.experts {
            None => Tiling::estimate_dense(self.shape, rows, multiprocessors),
            Some((count, top_k)) => Tiling::estimate_experts(self.shape, rows, rows * top_k / count),
        }
    }
}

impl TileTable {
    /// How many entries it has.
    pub fn entries(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    fn get(&self, layer: Layer, rows: usize) -> Option<Tiling> {
        let tuned_rows =
            TUNED_ROWS.into_iter().find(|&tuned| tuned >= rows).unwrap_or(TUNED_ROWS[TUNED_ROWS.len() - 1]);
        let tiling = *self.0.get(&layer.name())?.get(&tuned_rows)?;
        layer.tilings(tuned_rows).contains(&tiling).then_some(tiling)
    }
}

/// A tile table with a cache of the latest lookups, since every layer of a step repeats the same few.
#[derive(Clone, Default)]
pub(crate) struct Tilings {
    pub(crate) table: TileTable,
    recent: Vec<(Layer, usize, Tiling)>,
}

impl Tilings {
    const MOST_RECENT: usize = 32;

    pub(crate) fn new(table: TileTable) -> Self {
        Self { table, recent: Vec::new() }
    }

    pub(crate) fn choose(&mut self, layer: Layer, rows: usize, multiprocessors: usize) -> Tiling {
        if let Some(&(.., tiling)) = self.recent.iter().find(|known| known.1 == rows && known.0 == layer) {
            return tiling;
        }
        let tiling = self.table.get(layer, rows).unwrap_or_else(|| layer.estimate(rows, multiprocessors));
        self.recent.truncate(Self::MOST_RECENT);
        self.recent.insert(0, (layer, rows, tiling));
        tiling
    }

    /// `rows` is one of [`TUNED_ROWS`].
    pub(crate) fn set(&mut self, layer: Layer, rows: usize, tiling: Tiling) {
        self.table.0.entry(layer.name()).or_default().insert(rows, tiling);
        self.recent.clear();
    }
}
