//! The life cycle of a step: reserving room for its tables, beginning it, and sending its launches.

use std::ops::Range;

use super::adapters::AdapterPlan;
use super::buffer::Buffer;
use super::driver::Ptr;
use super::matrix::Matrix;
use super::pick::Picker;
use super::plan::Plan;
use super::queue::{Queue, bucket};
use super::ranks::RankBuffers;
use super::states::StatePlan;
use super::uploader::Uploader;
use super::{Cuda, EncoderTask, PICKED, Reserved, encoder};
use crate::{Batch, DeviceError, Input, KvGroups, StepLimits};

/// The most rows that a sequence has in a bucketed step. That is enough for a token and its draft.
const MAX_BUCKETED_ROWS: usize = 16;

pub(super) struct Step {
    pub(super) batch: Batch,
    /// Whether each sequence has only a few rows. The step is then padded to a bucket size, and may run as a CUDA
    /// graph.
    pub(super) is_bucketed: bool,
    /// Whether pick `i` is about row `i`, for every row.
    pub(super) picks_every_row: bool,
    /// Whether it will run as a graph.
    pub(super) has_graph: bool,
    /// The number of rows, including those that pad the step to its bucket size. Padding is added with or without a
    /// graph, so that a graph changes no result. Padding rows write no KV, touch no state, go to no expert, and have no
    /// picks.
    pub(super) rows: usize,
    pub(super) live_rows: Ptr<u32>,
    pub(super) tokens: Ptr<u32>,
    pub(super) positions: Ptr<u32>,
    /// One for each group of layers that has run so far.
    pub(super) plans: Vec<Plan>,
    /// Which buffer the last GEMM in FP8 had its inputs in.
    pub(super) fp8_turn: usize,
    /// Null unless the head has a vocabulary of its own.
    pub(super) tokens_of_logits: Ptr<f32>,
    /// Set by an encoder's first attention, to the table of its tasks and their number.
    pub(super) encoder_tasks: Option<(Ptr<EncoderTask>, usize)>,
    /// Set by `begin_states`.
    pub(super) state_plan: Option<StatePlan>,
    /// Set by `begin_adapters`, or else by the first layer that adapters may change.
    pub(super) adapter_plan: Option<AdapterPlan>,
    /// The rows of each image.
    pub(super) images: Vec<Range<usize>>,
}

impl Step {
    pub(super) fn new(batch: Batch) -> Self {
        let rows = batch.tokens.len();
        let picks_every_row = rows > 0 && batch.picks.iter().map(|pick| pick.row).eq(0..rows);
        let has_short_sequences = batch.sequences.iter().all(|sequence| sequence.len <= MAX_BUCKETED_ROWS);
        Self {
            is_bucketed: rows > 0 && has_short_sequences && batch.picks.len() <= rows,
            picks_every_row,
            batch,
            has_graph: false,
            rows,
            live_rows: Ptr::NULL,
            tokens: Ptr::NULL,
            positions: Ptr::NULL,
            plans: Vec::new(),
            fp8_turn: 0,
            tokens_of_logits: Ptr::NULL,
            encoder_tasks: None,
            state_plan: None,
            adapter_plan: None,
            images: Vec::new(),
        }
    }
}

impl Cuda {
    pub(super) fn reserve_for_steps(&mut self, limits: StepLimits) -> Result<(), DeviceError> {
        for width in [limits.hidden, limits.vocab, limits.heads.query] {
            DeviceError::check_extent(&[limits.rows, width])?;
        }
        DeviceError::check_extent(&[limits.sequences, limits.context])?;
        self.reserved = None;
        self.uploader = Uploader::default();
        let picker = Picker::new(&self.gpu, &limits)?;
        let queue = self.new_queue(&limits)?;
        let rank_buffers = RankBuffers::new(&self.gpu, self.votes.rank, &limits)?;
        self.reserved = Some(Reserved { limits, queue, picker, rank_buffers });
        self.fit_reorder_scratch(0, 0)?;
        self.fit_fp8_scratch(0)
    }

    /// Makes room for a plan for each group, since the queue may have been sized before their number was known.
    pub(super) fn reserve_for_groups(&mut self, groups: &KvGroups) -> Result<(), DeviceError> {
        if groups.layouts().len() == 1 {
            return Ok(());
        }
        self.group_heads = groups.layouts().iter().map(|layout| layout.heads).collect();
        if let Some(limits) = self.reserved.as_ref().map(|reserved| reserved.limits) {
            self.flush()?;
            self.reserved().queue = self.new_queue(&limits)?;
        }
        Ok(())
    }

    /// A queue with room for the tables of any step within `limits`, over a pool with groups and states or without.
    fn new_queue(&self, limits: &StepLimits) -> Result<Queue, DeviceError> {
        let (mut fixed, mut variable) = Picker::bytes(limits);
        // The step's tokens, its positions, the rows that it gathers, which of its rows are long, and the count of its live rows.
        fixed += limits.rows * (3 * size_of::<u32>() + size_of::<u8>()) + 40;
        // Positions on three axes.
        fixed += limits.rows * size_of::<[u32; 3]>() + 8;
        fixed += encoder::table_bytes(limits) + AdapterPlan::bytes(limits);
        let plans = std::iter::once(&limits.heads)
            .chain(&self.group_heads)
            .map(|&heads| Plan::bytes(limits, heads, self.gpu.multiprocessors));
        for (plan_fixed, plan_variable) in plans.chain([StatePlan::bytes(limits)]) {
            fixed += plan_fixed;
            variable += plan_variable;
        }
        Queue::new(&self.gpu, fixed, variable)
    }

    pub(super) fn begin_step(&mut self, batch: Batch) {
        batch.assert_consistent();
        let sent = self.flush();
        self.keep_fault(sent);
        let tokens = batch.tokens.iter().map(|input| match *input {
            Input::Token(token) => token,
            Input::Picked(index) => PICKED | index as u32,
        });
        let mut tables: [Vec<u32>; 2] = [tokens.collect(), batch.rows().map(|(_, position)| position as u32).collect()];
        let mut step = Step::new(batch);
        let limits = self.reserved().limits;
        let live = step.rows;
        assert!(live <= limits.rows && step.batch.sequences.len() <= limits.sequences);
        if step.is_bucketed {
            step.rows = bucket(live).min(limits.rows);
            step.has_graph = step.batch.sequences.len() <= self.options.max_graph_batch;
            for table in &mut tables {
                table.resize(step.rows, 0);
            }
        }
        let queue = self.queue();
        queue.clear_tables();
        let [tokens, positions] = tables.map(|table| queue.fixed_table(&table));
        let live_rows = queue.fixed_table(&[live as u32]);
        self.step = Step { tokens, positions, live_rows, ..step };
    }

    /// Stores an error, to be reported when the step is waited for. Until then this rank sends nothing, so the other
    /// ranks must not wait for its votes.
    pub(super) fn keep_fault(&mut self, sent: Result<(), DeviceError>) {
        self.fault = sent.err();
        if let Some(fault) = &self.fault
            && self.gpu.communicator.is_some()
        {
            self.votes.leave(fault);
        }
    }

    /// Asserts that the buffers have enough rows. Kernels check no bounds, and a fault would break the CUDA context for
    /// the whole process.
    pub(super) fn assert_rows(&self, buffers: &[&Buffer]) {
        let rows = self.step.rows;
        assert!(buffers.iter().all(|buffer| buffer.rows >= rows), "a buffer has fewer rows than the step's {rows}");
    }

    /// Sends the step's launches so far. The rest of the step then cannot run as a graph.
    pub(super) fn flush(&mut self) -> Result<(), DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        self.step.has_graph = false;
        self.reserved.as_mut().map_or(Ok(()), |reserved| reserved.queue.flush(&self.gpu, &self.votes, None))
    }

    /// The bucket whose graphs the step's launches go to, if it runs as a graph.
    pub(super) fn graph_bucket(&self) -> Option<usize> {
        self.step.has_graph.then_some(self.step.rows)
    }

    /// Sends what a step has so far. If the step runs as a graph, each part that is sent is a graph of its own.
    pub(super) fn send_launches(&mut self) {
        if self.fault.is_some() {
            return;
        }
        let bucket = self.graph_bucket();
        let queue = &mut self.reserved.as_mut().expect("the step has begun").queue;
        let sent = queue.flush(&self.gpu, &self.votes, bucket);
        self.keep_fault(sent);
    }

    /// Sends all of a step but its picks.
    pub(super) fn send_forward_pass(&mut self) {
        self.send_launches();
        // The picks need none of the tables so far, which would otherwise be sent again.
        self.queue().clear_tables();
    }

    pub(super) fn end_step(&mut self, hidden: &Buffer, head: &Matrix, softcap: Option<f32>) {
        self.assert_rows(&[hidden]);
        if self.fault.is_none() {
            let sent = self.pick(hidden, head, softcap);
            self.keep_fault(sent);
        }
    }
}
