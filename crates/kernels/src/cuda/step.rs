//! The course of a step: the room for its tables, its beginning, and sending its launches.

use super::buffer::Buffer;
use super::driver::Ptr;
use super::matrix::Matrix;
use super::pick::Picker;
use super::plan::Plan;
use super::queue::{Queue, bucket};
use super::states::StatePlan;
use super::uploader::Uploader;
use super::{Cuda, PICKED, Reserved};
use crate::{Batch, DeviceError, Input, KvGroups, StepLimits};

pub(super) struct Step {
    pub(super) batch: Batch,
    /// Whether each sequence has one row, and each row its own pick.
    pub(super) is_decoding: bool,
    /// Whether it will run as a graph.
    pub(super) has_graph: bool,
    /// With those that fill a decoding step's bucket. They do so with or without a graph, so that a graph changes no
    /// result. They write no KV, touch no state, go to no expert, and are not picked from.
    pub(super) rows: usize,
    pub(super) live_rows: Ptr<u32>,
    pub(super) tokens: Ptr<u32>,
    pub(super) positions: Ptr<u32>,
    /// One for each group of layers that has run so far.
    pub(super) plans: Vec<Plan>,
    /// Set by `begin_states`.
    pub(super) state_plan: Option<StatePlan>,
}

impl Step {
    pub(super) fn new(batch: Batch) -> Self {
        let rows = batch.tokens.len();
        let is_decoding =
            rows > 0 && batch.sequences.len() == rows && batch.picks.iter().map(|pick| pick.row).eq(0..rows);
        Self {
            batch,
            is_decoding,
            has_graph: false,
            rows,
            live_rows: Ptr::NULL,
            tokens: Ptr::NULL,
            positions: Ptr::NULL,
            plans: Vec::new(),
            state_plan: None,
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
        self.reserved = Some(Reserved { limits, queue, picker });
        Ok(())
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
        // The step's tokens, its positions, which of its rows are long, and the count of its live rows.
        fixed += limits.rows * (2 * size_of::<u32>() + size_of::<u8>()) + 32;
        let plans = std::iter::once(&limits.heads).chain(&self.group_heads).map(|&heads| Plan::bytes(limits, heads));
        for (plan_fixed, plan_variable) in plans.chain([StatePlan::bytes(limits)]) {
            fixed += plan_fixed;
            variable += plan_variable;
        }
        Queue::new(&self.gpu, fixed, variable)
    }

    pub(super) fn begin_step(&mut self, batch: Batch) {
        batch.assert_consistent();
        self.fault = self.flush().err();
        let tokens = batch.tokens.iter().map(|input| match *input {
            Input::Token(token) => token,
            Input::Picked(index) => PICKED | index as u32,
        });
        let mut tables: [Vec<u32>; 2] = [tokens.collect(), batch.rows().map(|(_, position)| position as u32).collect()];
        let mut step = Step::new(batch);
        let limits = self.reserved().limits;
        let live = step.rows;
        assert!(live <= limits.rows && step.batch.sequences.len() <= limits.sequences);
        if step.is_decoding {
            step.rows = bucket(live).min(limits.rows);
            step.has_graph = live <= self.options.max_graph_batch;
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

    /// Kernels check no bounds, and a fault would spoil the context for the whole process.
    pub(super) fn assert_rows(&self, buffers: &[&Buffer]) {
        let rows = self.step.rows;
        assert!(buffers.iter().all(|buffer| buffer.rows >= rows), "a buffer has fewer rows than the step's {rows}");
    }

    /// Sends what a step has so far, which leaves the rest of it no graph.
    pub(super) fn flush(&mut self) -> Result<(), DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        self.step.has_graph = false;
        self.reserved.as_mut().map_or(Ok(()), |reserved| reserved.queue.flush(&self.gpu, None))
    }

    pub(super) fn end_step(&mut self, hidden: &Buffer, head: &Matrix, softcap: Option<f32>) {
        self.assert_rows(&[hidden]);
        if self.fault.is_none() {
            self.fault = self.pick(hidden, head, softcap).err();
        }
    }
}
