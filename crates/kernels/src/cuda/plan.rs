//! The tables with which a step's attention finds its way through the KV pool.

use bytemuck::Zeroable;

use super::driver::Ptr;
use super::{AttentionTask, Cuda, LATENT_ROWS, NONE, PAGE};
use crate::{Heads, KvLayer, StepLimits};

/// Where one step's tokens go in a pool, and the attention tasks that follow. The layers of a group share it.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The first layer that needed it.
    layer: KvLayer,
    pub(super) slots: Ptr<u32>,
    /// Tasks, and how many: for prefill, then for decoding.
    pub(super) tasks: [(Ptr<AttentionTask>, usize); 2],
}

/// The most query rows in a task of each kind. A query row is one head of one token.
#[derive(Clone, Copy)]
pub(super) struct TaskRows {
    pub(super) prefill: usize,
    /// A sequence with no more rows than this is one task for decoding.
    pub(super) decode: usize,
}

/// The query rows in a block of prefill over keys and values. A block has room for the registers of eight warps.
pub(super) fn prefill_rows(heads: Heads) -> usize {
    if heads.dim <= 256 { 64 } else { 32 }
}

impl Plan {
    /// The most that a plan for layers with these heads takes, in fixed and in variable tables.
    pub(super) fn bytes(limits: &StepLimits, heads: Heads) -> (usize, usize) {
        // The heads do not tell whether the pool will hold latents.
        let task_rows = prefill_rows(heads).min(LATENT_ROWS as usize);
        let tasks = limits.rows + limits.rows * heads.group() / task_rows;
        let tables = limits.sequences * (limits.context.div_ceil(PAGE as usize) + 2);
        (tasks * size_of::<AttentionTask>() + limits.rows * size_of::<u32>() + 24, tables * size_of::<u32>())
    }
}

impl Cuda {
    /// Made by the first layer of a group that needs it, since only the pool knows its layout.
    pub(super) fn plan(&mut self, layer: KvLayer, task_rows: TaskRows) -> Plan {
        if let Some(plan) = self.step.plans.iter().find(|plan| plan.layer.group == layer.group) {
            assert!(plan.layer.shares_slots_with(&layer), "the KV pools of one step must have one layout");
            return *plan;
        }
        let layout = layer.layout;
        let batch = &self.step.batch;
        let queue = &mut self.reserved.as_mut().expect("the step has begun").queue;
        let mut slots: Vec<u32> = batch.kv_slots(&layer).into_iter().map(|slot| slot as u32).collect();
        let mut tasks = [Vec::new(), Vec::new()];
        let mut first_token = 0;
        for sequence in &batch.sequences {
            let rows = sequence.len * layout.heads.group();
            let blocks = (sequence.start + sequence.len).div_ceil(layout.tokens_per_block);
            let table = queue.variable_table(&layer.block_table(&sequence.blocks)[..blocks]);
            let task = |first_row: usize| AttentionTask {
                table,
                first_token,
                start: sequence.start as u32,
                first_row: first_row as u32,
                rows: task_rows.prefill.min(rows - first_row) as u32,
            };
            // Later rows have more to read, so they start first.
            tasks[usize::from(rows <= task_rows.decode)].extend((0..rows).step_by(task_rows.prefill).rev().map(task));
            first_token += sequence.len as u32;
        }
        if self.step.rows > slots.len() {
            // Every row of a decoding step has as many tasks, all of one kind.
            for tasks in &mut tasks {
                tasks.resize(tasks.len() / slots.len() * self.step.rows, Zeroable::zeroed());
            }
            slots.resize(self.step.rows, NONE);
        }
        let tasks = tasks.map(|tasks| (queue.fixed_table(&tasks), tasks.len()));
        *self.step.plans.push_mut(Plan { layer, slots: queue.fixed_table(&slots), tasks })
    }
}
