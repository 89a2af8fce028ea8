//! The reference as one of several ranks.

use std::ops::Range;

use super::matrix::Matrix;
use super::{Reference, dot};
use crate::{Rank, SegmentNorm};

impl Reference {
    /// Gathers every rank's values. After an abort it returns copies of this rank's own, and the step fails when it is
    /// waited for.
    fn all_gather(&self, own: &[f32]) -> Vec<Vec<f32>> {
        match self.exchange.post(|post| *post = own.to_vec()) {
            Ok(posts) => posts.slices().into_iter().map(<[f32]>::to_vec).collect(),
            Err(_) => vec![own.to_vec(); self.exchange.rank.count],
        }
    }

    pub(super) fn sum_over_ranks(&self, x: &mut [Vec<f32>]) {
        self.for_each_row(x, |_, row| {
            let terms = self.all_gather(row);
            for (column, sum) in row.iter_mut().enumerate() {
                *sum = terms.iter().map(|term| f64::from(term[column])).sum::<f64>() as f32;
            }
        });
    }

    pub(super) fn norm_part_of_segment(
        &self,
        x: &mut [Vec<f32>],
        columns: Range<usize>,
        norm: &SegmentNorm<Vec<f32>>,
        ranks: usize,
    ) {
        self.for_each_row(x, |_, row| {
            let part = &mut row[columns.clone()];
            let segment = self.all_gather(part)[self.exchange.rank.neighbours(ranks)].concat();
            let rms = (dot(&segment, &segment) / segment.len() as f64 + f64::from(norm.eps)).sqrt();
            for (x, &weight) in part.iter_mut().zip(&norm.weight) {
                *x = (f64::from(*x) / rms * f64::from(weight)) as f32;
            }
        });
    }

    /// Looks up embeddings in a sharded table. One rank has each token's row, and the others contribute zeros to the
    /// sum.
    pub(super) fn embed_share(&self, table: &Matrix, tokens: usize, out: &mut [Vec<f32>]) {
        self.for_each_row(out, |row, out| {
            match self.exchange.rank.row_of(self.batch.tokens[row].resolve(&self.last_picked), tokens) {
                Some(row) => out.copy_from_slice(&table.row(row)),
                None => out.fill(0.0),
            }
        });
        self.sum_over_ranks(out);
    }

    /// The logits of every token, even if `head` is only this rank's shard.
    pub(super) fn logits(&self, head: &Matrix, hidden: &[f32]) -> Vec<f32> {
        let own = head.apply(hidden);
        let Some(tokens) = head.whole_table else { return own };
        let mut logits = vec![0.0; tokens];
        for (rank, share) in Rank::all(self.exchange.rank.count).zip(self.all_gather(&own)) {
            logits[rank.table_rows(tokens)].copy_from_slice(&share);
        }
        logits
    }
}
