//! The CPU as one of several ranks in a process.
//!
//! Each rank posts a copy of its rows, and then adds up all the copies itself, in the order of the ranks. So every rank gets the same bits,
//! whatever the batch, and writes only to memory on its own node.

use std::ops::Range;

use super::linear::Linear;
use super::memory::{Buffer, Disjoint};
use super::pool::Pool;
use super::{Cpu, ROW_GRAIN};
use crate::exchange::{Exchange, Posts};
use crate::{DeviceError, Rank, SegmentNorm};

/// Posts the first `rows` of `x` without their padding, and gives those of every rank.
pub(super) fn post_rows<'a>(
    exchange: &'a Exchange<f32>,
    pool: &Pool,
    x: &Buffer,
    rows: usize,
) -> Result<Posts<'a, f32>, DeviceError> {
    exchange.post(|post| {
        // The buffer never shrinks, since growing it again would spend time on zeroing.
        post.resize(post.len().max(rows * x.width), 0.0);
        let post = Disjoint::new(post);
        pool.run(rows, ROW_GRAIN, &|_, own| {
            for row in own {
                // SAFETY: each row belongs to one task.
                unsafe { post.part(row * x.width, x.width) }.copy_from_slice(&x.row(row)[..x.width]);
            }
        });
    })
}

/// Puts together rows of logits from each rank's share of them.
pub(super) fn join_shares(pool: &Pool, shares: &[&[f32]], logits: &mut Buffer, rows: usize) {
    let vocab = logits.width;
    let logits = logits.share();
    pool.run(rows, 1, &|_, own| {
        // SAFETY: each row belongs to one task.
        let out = unsafe { logits.row(own.start) };
        for (rank, share) in Rank::all(shares.len()).zip(shares) {
            let tokens = rank.table_rows(vocab);
            out[tokens.clone()].copy_from_slice(&share[own.start * tokens.len()..][..tokens.len()]);
        }
    });
}

// After an abort these leave their results unfinished, and the step fails when it is waited for.
impl Cpu {
    pub(super) fn sum_over_ranks(&self, x: &mut Buffer) {
        let Ok(posts) = post_rows(&self.exchange, &self.workspace.pool, x, self.all_rows.len()) else { return };
        let terms = posts.slices();
        let width = x.width;
        self.for_each_row(x, |row, sums| {
            sums[..width].copy_from_slice(&terms[0][row * width..][..width]);
            for term in &terms[1..] {
                for (sum, value) in sums.iter_mut().zip(&term[row * width..][..width]) {
                    *sum += value;
                }
            }
        });
    }

    pub(super) fn norm_part_of_segment(
        &self,
        x: &mut Buffer,
        columns: Range<usize>,
        norm: &SegmentNorm<Vec<f32>>,
        ranks: usize,
    ) {
        assert!(columns.end <= x.width && columns.len() == norm.weight.len());
        let sum_of_squares = |&row: &usize| x.row(row)[columns.clone()].iter().map(|value| value * value).sum();
        let Ok(posts) = self.exchange.post(|post| *post = self.all_rows.iter().map(sum_of_squares).collect()) else {
            return;
        };
        let sums = &posts.slices()[self.exchange.rank.neighbours(ranks)];
        self.for_each_row(x, |row, x| {
            let mean = sums.iter().map(|sums| sums[row]).sum::<f32>() / (ranks * columns.len()) as f32;
            let factor = (mean + norm.eps).sqrt().recip();
            for (x, weight) in x[columns.clone()].iter_mut().zip(&norm.weight) {
                *x *= factor * weight;
            }
        });
    }

    /// Looks up embeddings in a sharded table. One rank has each token's row, and the others contribute zeros to the
    /// sum.
    pub(super) fn embed_share(&self, table: &Linear, tokens: usize, out: &mut Buffer) {
        let isa = self.isa();
        let rank = self.exchange.rank;
        let inputs = &self.batch.tokens;
        let last_picked = &self.last_picked;
        self.for_each_row(out, |row, out| match rank.row_of(inputs[row].resolve(last_picked), tokens) {
            Some(row) => table.copy_row(isa, row, out),
            None => out.fill(0.0),
        });
        self.sum_over_ranks(out);
    }
}
