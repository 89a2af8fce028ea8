//! The GPU as one of several ranks.
//!
//! A collective is recorded among a step's launches like any kernel. So it is part of the step's graph, and the host
//! never waits for one.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use half::bf16;

use super::driver::{self, Array, Collective, Communicator, Gpu, Grid, Launch, Ptr};
use super::gemm::Weights;
use super::matrix::Matrix;
use super::pick::LOGIT_ROWS;
use super::rows::by_eights;
use super::{Buffer, Cuda, CudaOptions, F32_OUTPUT, LogitShares, NormPart, ROW_THREADS, TableShare, padded};
use crate::exchange::Exchange;
use crate::{Abort, DeviceError, Rank, SegmentNorm, StepLimits};

/// The scratch buffers for a step's collectives. They are empty on a single GPU.
pub(super) struct RankBuffers {
    /// For each row, the index of its token in this rank's shard of a table, and whether the shard has the token at
    /// all.
    table_rows: Array<u32>,
    has_token: Array<u32>,
    /// `[rank][row]`: the sum of the squares in each part of a segment.
    squares: Array<f32>,
    /// `[rank][row][padded share]`.
    logits: Array<f32>,
}

impl RankBuffers {
    pub(super) fn new(gpu: &Gpu, Rank { count, .. }: Rank, limits: &StepLimits) -> Result<Self, DeviceError> {
        let rows = if count > 1 { limits.rows } else { 0 };
        Ok(Self {
            table_rows: gpu.alloc(rows)?,
            has_token: gpu.alloc(rows)?,
            squares: gpu.alloc(count * rows)?,
            logits: gpu.zeros(count * rows.min(LOGIT_ROWS) * padded(limits.vocab.div_ceil(count)))?,
        })
    }
}

impl Cuda {
    /// Fails unless the machine has what this many ranks need, which is as many GPUs, and NCCL. It makes no context.
    pub fn check_ranks(ranks: NonZeroUsize) -> Result<(), DeviceError> {
        let visible = driver::count_gpus()?;
        if visible < ranks.get() {
            return Err(DeviceError::Unsupported(format!("{ranks} GPUs are needed, but the driver shows {visible}")));
        }
        if ranks.get() > 1 { Communicator::check_library() } else { Ok(()) }
    }

    /// The first GPUs that the driver shows, to be the ranks of one model.
    pub fn for_ranks(
        memory_fraction: f64,
        options: CudaOptions,
        ranks: NonZeroUsize,
    ) -> Result<Vec<Self>, DeviceError> {
        Self::check_ranks(ranks)?;
        (0..ranks.get()).map(|ordinal| Self::open(ordinal, memory_fraction, options)).collect()
    }

    pub(super) fn connect_gpus(ranks: &mut [Self], timeout: Duration) -> Result<Abort, DeviceError> {
        // The ranks must be the same kind of GPU: unsharded work is repeated on every rank, and must give the same
        // bits.
        if let Some(other) = ranks.iter().find(|rank| rank.card() != ranks[0].card()) {
            let [first, other] =
                [&ranks[0], other].map(|rank| format!("GPU {} is a {}", rank.gpu.ordinal, rank.gpu.name));
            return Err(DeviceError::Unsupported(format!("a model's GPUs must be alike, but {first}, and {other}")));
        }
        if ranks[0].options.deterministic && ranks.len() > 2 {
            let cause = "deterministic logits allow at most 2 GPUs, since the order in which NCCL adds more terms depends on the batch";
            return Err(DeviceError::Unsupported(cause.into()));
        }
        for owner in &*ranks {
            let mut peers = ranks.iter().filter(|peer| peer.gpu.ordinal != owner.gpu.ordinal);
            peers.try_for_each(|peer| owner.gpu.open_memory_to(&peer.gpu))?;
        }
        let communicators = Communicator::between(ranks.iter().map(|rank| rank.gpu.ordinal as i32).collect(), timeout)?;
        let (votes, abort_votes) = Exchange::between(ranks.len());
        let ends: Vec<_> = communicators.iter().map(Arc::downgrade).collect();
        for ((rank, communicator), votes) in ranks.iter_mut().zip(communicators).zip(votes) {
            rank.gpu.communicator = Some(communicator);
            rank.votes = votes;
        }
        Ok(Arc::new(move || {
            abort_votes();
            ends.iter().filter_map(|end| end.upgrade()).for_each(Communicator::abort);
        }))
    }

    pub(super) fn sum_over_ranks(&mut self, x: &Buffer) {
        self.assert_rows(&[x]);
        let collective = Collective::AllReduce(x.data.ptr, self.step.rows * x.stride());
        self.queue().push(Launch::of_collective(collective));
    }

    pub(super) fn norm_part_of_segment(
        &mut self,
        x: &Buffer,
        columns: Range<usize>,
        norm: &SegmentNorm<Array<f32>>,
        ranks: usize,
    ) {
        assert!(columns.end <= x.width && columns.len() == norm.width);
        self.assert_rows(&[x]);
        let rank = self.votes.rank;
        let rows = self.step.rows;
        let squares = self.reserved().rank_buffers.squares.ptr;
        let parameters = NormPart {
            x: x.column(columns.start),
            weight: norm.weight.ptr,
            own_squares: squares.add(rank.index * rows),
            squares: squares.add(rank.neighbours(ranks).start * rows),
            stride: x.stride() as u32,
            width: columns.len() as u32,
            parts: ranks as u32,
            eps: norm.eps,
        };
        let grid = Grid([rows, 1, 1], ROW_THREADS, 0);
        self.launch("sum_squares_of_part", grid, parameters);
        self.queue().push(Launch::of_collective(Collective::AllGather(squares, rows)));
        self.launch("norm_part", grid, parameters);
    }

    /// Looks up embeddings in a sharded table. One rank has each token's row, and the others contribute zeros to the
    /// sum.
    pub(super) fn look_up_share(&mut self, table: &Matrix, tokens: usize, out: &Buffer) {
        let rank = self.votes.rank;
        let rows = self.step.rows;
        let inputs = self.step.tokens;
        let reserved = self.reserved();
        let parameters = TableShare {
            inputs,
            picked: reserved.picker.picked.ptr,
            table_rows: reserved.rank_buffers.table_rows.ptr,
            has_token: reserved.rank_buffers.has_token.ptr,
            out: out.data.ptr,
            rows: rows as u32,
            stride: out.stride() as u32,
            rank: rank.index as u32,
            len: table.shape.outputs as u32,
            first_token: rank.table_rows(tokens).start as u32,
            padding: 0,
        };
        self.launch("find_own_tokens", Grid([rows.div_ceil(ROW_THREADS as usize), 1, 1], ROW_THREADS, 0), parameters);
        self.copy_table_rows(table, parameters.table_rows, out);
        self.launch("clear_other_tokens", by_eights(rows, out.width), parameters);
        self.sum_over_ranks(out);
    }

    /// Writes the logits of all of a table's `tokens` for these rows of `x`. Every rank then makes the same picks, and so has the next step's
    /// inputs without another collective.
    pub(super) fn gather_logits(&mut self, (x, rows): (Ptr<bf16>, usize), head: &Matrix, tokens: usize, out: Ptr<f32>) {
        let share_stride = padded(head.shape.outputs);
        let rank = self.votes.rank;
        let shares = self.reserved().rank_buffers.logits.ptr;
        self.gemm((x, rows), Weights::Dense(head), F32_OUTPUT, shares.add(rank.index * rows * share_stride).cast());
        self.queue().push(Launch::of_collective(Collective::AllGather(shares, rows * share_stride)));
        let parameters = LogitShares {
            shares,
            out,
            share_stride: share_stride as u32,
            len: head.shape.outputs as u32,
            stride: padded(tokens) as u32,
            tokens: tokens as u32,
        };
        let blocks = padded(tokens).div_ceil(8 * ROW_THREADS as usize);
        self.launch("join_logits", Grid([rows, blocks, 1], ROW_THREADS, 0), parameters);
    }
}
