//! What a device is told of LoRA adapters.
//!
//! An adapter changes a linear layer's product `y` to `y * scale + offset + B·(A·x)`, where `A` has few rows and `B` as few columns.
//! A device keeps adapters in numbered slots, and each sequence of a step names its own.

use std::ops::Range;

use crate::Activation;

/// The bounds on a model's adapters.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterLimits {
    /// The most rows in a step.
    pub rows: usize,
    /// How many adapters the device holds at once.
    pub slots: usize,
    /// The highest rank of any term.
    pub max_rank: usize,
    /// The layers that an adapter may change.
    pub layers: Vec<AdaptedLayer>,
}

/// A linear layer that adapters may change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptedLayer {
    /// The columns of its input.
    pub inputs: usize,
    /// The columns of its product. With a gate, the first half are the gates and the second is what they scale.
    pub outputs: usize,
    /// What turns the product into the layer's output.
    pub gate: Option<Activation>,
    /// The most terms in an update of this layer, which is the number of modules that were fused into it.
    pub terms: usize,
}

impl AdapterLimits {
    /// The most that the ranks of one layer's terms add up to.
    #[cfg(feature = "cuda")]
    pub(crate) fn total_rank(&self) -> usize {
        self.layers.iter().map(|layer| layer.terms * self.max_rank).fold(0, usize::max)
    }
}

impl AdaptedLayer {
    /// 2 with a gate, and else 1.
    pub(crate) fn halves(self) -> usize {
        1 + usize::from(self.gate.is_some())
    }

    /// The columns of its output, after any gate.
    pub(crate) fn width(self) -> usize {
        self.outputs / self.halves()
    }

    /// Cuts its output into panels of `panel_width` columns, and gives the product's columns for each half of each panel in turn.
    pub(crate) fn panels(self, panel_width: usize) -> impl Iterator<Item = Range<usize>> {
        let width = self.width();
        (0..width).step_by(panel_width).flat_map(move |first| {
            let end = width.min(first + panel_width);
            (0..self.halves()).map(move |half| half * width + first..half * width + end)
        })
    }
}

/// What one adapter does to one layer.
#[derive(Clone, Debug, Default)]
pub struct LowRankUpdate {
    /// In the order of their columns, which do not overlap.
    pub terms: Vec<LowRankTerm>,
    /// For DoRA, the scale and the offset of each column of the product. Otherwise it is empty.
    pub rescaling: Vec<[f32; 2]>,
}

/// The term `B·(A·x)` of one of the modules that were fused into a layer.
#[derive(Clone, Debug)]
pub struct LowRankTerm {
    /// The columns of the product that it adds to.
    pub columns: Range<usize>,
    /// The term's rank, which must not be 0.
    pub rank: usize,
    /// `[rank, inputs]`.
    pub a: Vec<f32>,
    /// `[columns, rank]`.
    pub b: Vec<f32>,
}

impl LowRankUpdate {
    /// Panics unless it suits the layer.
    pub(crate) fn assert_fits(&self, layer: AdaptedLayer, max_rank: usize) {
        assert!(self.terms.len() <= layer.terms && [0, layer.outputs].contains(&self.rescaling.len()));
        assert!(self.terms.is_sorted_by(|earlier, later| earlier.columns.end <= later.columns.start));
        for LowRankTerm { columns, rank, a, b } in &self.terms {
            assert!((1..=max_rank).contains(rank) && columns.end <= layer.outputs);
            assert!(a.len() == rank * layer.inputs && b.len() == columns.len() * rank);
        }
    }

    /// The rows of every term's `A`, one term after another. A kernel computes `A·x` for all of them at once, so a rank's number is its place
    /// in this list.
    pub(crate) fn rows_of_a(&self) -> impl Iterator<Item = &[f32]> {
        self.terms.iter().flat_map(|term| term.a.chunks_exact(term.a.len() / term.rank))
    }

    /// Each term, with the range of rank indices that it occupies.
    fn numbered_terms(&self) -> impl Iterator<Item = (Range<usize>, &LowRankTerm)> {
        self.terms.iter().scan(0, |end, term| {
            *end += term.rank;
            Some((*end - term.rank..*end, term))
        })
    }

    /// The ranks that any of these columns needs.
    pub(crate) fn ranks_of(&self, columns: &Range<usize>) -> Range<usize> {
        let overlaps = |term: &LowRankTerm| term.columns.start < columns.end && columns.start < term.columns.end;
        let ranks = self.numbered_terms().filter(|(_, term)| overlaps(term)).map(|(ranks, _)| ranks);
        ranks.reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    /// The index of a column's first rank, and the column's row of `B`. `None` if no term has the column.
    pub(crate) fn row_of_b(&self, column: usize) -> Option<(usize, &[f32])> {
        let (ranks, term) = self.numbered_terms().find(|(_, term)| term.columns.contains(&column))?;
        Some((ranks.start, &term.b[(column - term.columns.start) * term.rank..][..term.rank]))
    }

    /// For DoRA, each half of each of the layer's panels as its scales and then its offsets, both padded with zeros.
    pub(crate) fn rescaling_by_panel(&self, layer: AdaptedLayer, panel_width: usize) -> Vec<f32> {
        let mut packed = Vec::new();
        for columns in layer.panels(panel_width).filter(|_| !self.rescaling.is_empty()) {
            for part in 0..2 {
                packed.extend(self.rescaling[columns.clone()].iter().map(|pair| pair[part]));
                packed.resize(packed.len().next_multiple_of(panel_width), 0.0);
            }
        }
        packed
    }
}

/// The numbers of a step's rows, sorted so that those with the same slot are neighbours.
pub(crate) fn rows_by_slot(slot_of_row: &[Option<usize>]) -> Vec<usize> {
    let mut rows = Vec::from_iter(0..slot_of_row.len());
    rows.sort_by_key(|&row| slot_of_row[row]);
    rows
}
