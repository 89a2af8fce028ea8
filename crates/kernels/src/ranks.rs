//! Several devices that run one model together. Each is a rank, and has a share of the weights.

use std::ops::Range;
use std::sync::Arc;

/// Ends the work of connected devices, from any thread. It never blocks. A rank that is waiting for the others stops waiting, and every
/// later step fails.
pub type Abort = Arc<dyn Fn() + Send + Sync>;

/// A device's place among those that run a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// From 0.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Rank {
    /// The rank of a device that runs the whole model alone.
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// Every rank of so many, in order.
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// This rank's rows of a table that has a row for each of `tokens` tokens.
    ///
    /// Ranks exchange shards of equal size. So if the number of ranks does not divide `tokens`, the last shards
    /// overlap.
    pub fn table_rows(self, tokens: usize) -> Range<usize> {
        let len = tokens.div_ceil(self.count);
        let first = (self.index * len).min(tokens - len);
        first..first + len
    }

    /// The row of a token in this rank's shard of such a table. Where shards overlap, only one rank returns a row for
    /// each token.
    pub(crate) fn row_of(self, token: usize, tokens: usize) -> Option<usize> {
        assert!(token < tokens, "the table has no row for the token {token}");
        let rows = self.table_rows(tokens);
        (token / rows.len() == self.index).then(|| token - rows.start)
    }

    /// The group of `len` consecutive ranks that contains this one.
    pub(crate) fn neighbours(self, len: usize) -> Range<usize> {
        assert!(self.count.is_multiple_of(len));
        let first = self.index / len * len;
        first..first + len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_rank_answers_for_each_token() {
        for (tokens, count) in [(12, 4), (13, 4), (5, 4), (1, 2), (7, 1)] {
            for token in 0..tokens {
                let found = |rank: Rank| Some(rank.table_rows(tokens).start + rank.row_of(token, tokens)?);
                assert_eq!(Vec::from_iter(Rank::all(count).filter_map(found)), [token]);
            }
        }
    }
}
