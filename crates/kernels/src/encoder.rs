//! What the operations of an encoder are handed. An encoder has no cache, and each of its tokens sees the whole sequence.

use std::ops::Range;

use crate::Write;

/// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over a whole row.
pub struct LayerNorm<V> {
    /// One for each column.
    pub weight: V,
    /// One for each column.
    pub bias: V,
    /// Added to the variance.
    pub eps: f32,
}

/// The shape of attention in which a token sees later tokens too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BidirectionalAttention {
    /// Queries, keys and values each have this many heads.
    pub heads: usize,
    /// The elements of a head: a multiple of 8, up to [`Self::MAX_DIM`].
    pub dim: usize,
    /// If set, a token sees only this many positions on each side of its own.
    pub radius: Option<usize>,
}

impl BidirectionalAttention {
    /// The widest head that every device takes.
    pub const MAX_DIM: usize = 128;
    /// A sequence that is spread over steps is cut at multiples of this many rows.
    pub const PART_GRANULE: usize = 64;

    /// The columns of all the heads of the queries, and so of the output.
    pub fn width(self) -> usize {
        self.heads * self.dim
    }

    /// The positions that any of `queries` sees, in a sequence of `len` tokens.
    #[inline(always)]
    pub(crate) fn visible(self, queries: Range<usize>, len: usize) -> Range<usize> {
        let radius = self.radius.unwrap_or(len).min(len);
        queries.start.saturating_sub(radius)..len.min(queries.end + radius)
    }

    /// Panics unless these queries are a part that a sequence of `len` tokens may be cut into.
    pub(crate) fn assert_is_part(queries: &Range<usize>, len: usize) {
        let is_cut = |position: usize| position.is_multiple_of(Self::PART_GRANULE);
        assert!(is_cut(queries.start) && (queries.end == len || (queries.end < len && is_cut(queries.end))));
    }

    pub(crate) fn assert_fits(self, qkv_width: usize, out_width: usize) {
        assert!(self.dim.is_multiple_of(8) && self.dim <= Self::MAX_DIM, "heads of {} are not supported", self.dim);
        assert!(qkv_width == 3 * self.width() && out_width == self.width());
    }
}

/// Which rows are copied from one buffer to another.
///
/// The destination may be several times as wide as the source. Each of its rows then gets that many consecutive source
/// rows side by side, which is how a vision encoder merges patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowCopy {
    /// The first row to read.
    pub from: usize,
    /// The first row to write.
    pub to: usize,
    /// How many rows are written.
    pub rows: usize,
    /// Whether the copy replaces the destination's contents or adds to them.
    pub write: Write,
}

/// A range of a step's rows that is pooled into one row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowPool {
    /// There is at least one.
    pub rows: Range<usize>,
    /// How each column's values become one.
    pub reduction: Reduction,
}

/// How rows are pooled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// Their mean.
    Mean,
    /// A mean in which the first row has this weight, and each row has one more than the row before.
    WeightedMean {
        /// The first row's weight, which must not be 0.
        first_weight: usize,
    },
    /// The largest.
    Max,
}

impl Reduction {
    /// For a mean, the weight of the first row and the increase from each row to the next. `None` for other reductions.
    pub(crate) fn weights(self) -> Option<[usize; 2]> {
        match self {
            Self::Mean => Some([1, 0]),
            Self::WeightedMean { first_weight } => Some([first_weight, 1]),
            Self::Max => None,
        }
    }
}

/// GELU as it is defined: `x · Φ(x)`, where Φ is the standard normal distribution.
pub fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2))
}
