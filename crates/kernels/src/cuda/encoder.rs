//! The launches of an encoder's operations, and of pooling.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::bf16;

use super::driver::{Array, Grid, Ptr};
use super::rows::by_eights;
use super::{
    Buffer, CenteredNorm, Cuda, ENCODER_QUERIES, EncoderAttention, EncoderTask, Gelu, PAGE, PoolTask, PooledRows,
    ROW_THREADS, TableRows,
};
use crate::{BidirectionalAttention, DeviceError, LayerNorm, RowPool, StepLimits};

/// The attention kernels, each with the widest head that it supports.
const ATTENTION_KERNELS: [(usize, &str); 3] =
    [(32, "attention_encoder_32"), (64, "attention_encoder_64"), (128, "attention_encoder_128")];

/// The most that these operations take in a step's fixed tables, with room for the alignment of each.
pub(super) fn table_bytes(limits: &StepLimits) -> usize {
    let tasks = limits.rows / ENCODER_QUERIES as usize + limits.sequences;
    3 * limits.rows * size_of::<u32>()
        + tasks * size_of::<EncoderTask>()
        + limits.sequences * size_of::<PoolTask>()
        + 5 * 8
}

/// The tasks for these `queries` of the sequence that is in these `rows`.
fn tasks_of(rows: Range<usize>, queries: Range<usize>) -> impl Iterator<Item = EncoderTask> {
    const { assert!(BidirectionalAttention::PART_GRANULE.is_multiple_of(ENCODER_QUERIES as usize)) };
    let (first_row, len) = (rows.start as u32, rows.len() as u32);
    queries.step_by(ENCODER_QUERIES as usize).map(move |first| EncoderTask {
        first_row,
        len,
        first_query: first as u32,
    })
}

impl Cuda {
    pub(super) fn add_rows_of_table(&mut self, table: &Array<f32>, indices: &[u32], out: &Buffer) {
        assert_eq!(indices.len(), self.step.batch.tokens.len());
        assert!(
            indices.iter().all(|&index| (index as usize + 1) * out.width <= table.len()),
            "the table has no such row"
        );
        self.assert_rows(&[out]);
        let parameters = TableRows {
            table: table.ptr,
            indices: self.queue().fixed_table(indices),
            out: out.data.ptr,
            stride: out.stride() as u32,
            width: out.width as u32,
        };
        self.launch("add_table_rows", Grid([indices.len(), 1, 1], ROW_THREADS, 0), parameters);
    }

    pub(super) fn center_and_norm(&mut self, x: &Buffer, norm: &LayerNorm<Array<f32>>, out: &Buffer) {
        assert!(x.width == out.width && [norm.weight.len(), norm.bias.len()] == [x.stride(); 2]);
        self.assert_rows(&[x, out]);
        let parameters = CenteredNorm {
            x: x.data.ptr,
            out: out.data.ptr,
            weight: norm.weight.ptr,
            bias: norm.bias.ptr,
            stride: x.stride() as u64,
            width: x.width as u32,
            eps: norm.eps,
        };
        self.launch("layer_norm", by_eights(self.step.rows, x.width), parameters);
    }

    pub(super) fn apply_gelu(&mut self, x: &Buffer, ups: Option<&Buffer>) {
        assert!(ups.is_none_or(|ups| ups.width == x.width));
        self.assert_rows(&[x, ups.unwrap_or(x)]);
        let ups = ups.map_or(Ptr::NULL, |ups| ups.data.ptr);
        self.launch("gelu", by_eights(self.step.rows, x.width), Gelu { x: x.data.ptr, ups, stride: x.stride() as u64 });
    }

    pub(super) fn attend_both_ways(&mut self, qkv: &Buffer, shape: BidirectionalAttention, out: &Buffer) {
        self.assert_rows(&[qkv, out]);
        let tasks = self.encoder_tasks();
        self.launch_encoder_attention(tasks, qkv, shape, (out, 0));
    }

    pub(super) fn attend_to_whole_sequence(
        &mut self,
        qkv: &Buffer,
        shape: BidirectionalAttention,
        first_query: usize,
        len: usize,
        out: &Buffer,
    ) {
        let queries = first_query..first_query + self.step.batch.tokens.len();
        BidirectionalAttention::assert_is_part(&queries, len);
        assert!(len <= qkv.rows);
        self.assert_rows(&[out]);
        let tasks = Vec::from_iter(tasks_of(0..len, queries));
        let table = self.queue().fixed_table(&tasks);
        self.launch_encoder_attention((table, tasks.len()), qkv, shape, (out, first_query));
    }

    /// `out` is paired with the row of `qkv` that its first row corresponds to.
    fn launch_encoder_attention(
        &mut self,
        (tasks, task_count): (Ptr<EncoderTask>, usize),
        qkv: &Buffer,
        shape: BidirectionalAttention,
        (out, first_row): (&Buffer, usize),
    ) {
        shape.assert_fits(qkv.width, out.width);
        let parameters = EncoderAttention {
            tasks,
            qkv: qkv.data.ptr,
            out: out.data.ptr.sub(first_row * out.stride()),
            qkv_stride: qkv.stride() as u32,
            out_stride: out.stride() as u32,
            heads: shape.heads as u32,
            dim: shape.dim as u32,
            radius: shape.radius.unwrap_or(usize::MAX).min(i32::MAX as usize) as u32,
            score_scale: LOG2_E / (shape.dim as f32).sqrt(),
        };
        let (dim, kernel) = ATTENTION_KERNELS.into_iter().find(|&(dim, _)| shape.dim <= dim).expect("the head fits");
        // Two stages, each with keys and values. A row of them has eight elements more than a head.
        let shared_bytes = 2 * 2 * PAGE as usize * (dim + 8) * size_of::<bf16>();
        self.launch(kernel, Grid([task_count * shape.heads, 1, 1], 2 * ENCODER_QUERIES, shared_bytes as _), parameters);
    }

    /// The step's table of tasks, which all its layers share, and their number.
    fn encoder_tasks(&mut self) -> (Ptr<EncoderTask>, usize) {
        if let Some(tasks) = self.step.encoder_tasks {
            return tasks;
        }
        let tasks = Vec::from_iter(self.step.batch.row_ranges().flat_map(|rows| tasks_of(rows.clone(), 0..rows.len())));
        let table = self.queue().fixed_table(&tasks);
        *self.step.encoder_tasks.insert((table, tasks.len()))
    }

    /// Pools the rows and reads them back. The results use the buffer for a GEMM's partial sums, which is free by then.
    pub(super) fn pool_and_read(&mut self, x: &Buffer, pools: &[RowPool]) -> Result<Vec<f32>, DeviceError> {
        assert!(pools.iter().all(|pool| !pool.rows.is_empty() && pool.rows.end <= self.step.batch.tokens.len()));
        self.assert_rows(&[x]);
        let most_pools = self.reserved().limits.sequences.min(self.partials.len() / x.width);
        let mut pooled = Vec::with_capacity(pools.len() * x.width);
        for pools in pools.chunks(most_pools) {
            let task = |pool: &RowPool| {
                let [first_weight, weight_step] =
                    pool.reduction.weights().unwrap_or([0, 0]).map(|weight| weight as u32);
                PoolTask { first_row: pool.rows.start as u32, rows: pool.rows.len() as u32, first_weight, weight_step }
            };
            let parameters = PooledRows {
                tasks: self.queue().fixed_table(&pools.iter().map(task).collect::<Vec<_>>()),
                x: x.data.ptr,
                out: self.partials.ptr,
                stride: x.stride() as u32,
                width: x.width as u32,
            };
            self.launch(
                "pool_rows",
                Grid([pools.len(), x.width.div_ceil(ROW_THREADS as usize), 1], ROW_THREADS, 0),
                parameters,
            );
            self.flush()?;
            self.queue().clear_tables();
            pooled.extend(self.partials.read(0, pools.len() * x.width)?);
        }
        (self.on_progress)();
        Ok(pooled)
    }
}
