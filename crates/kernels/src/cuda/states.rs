//! The pool of recurrent states, and the tables that take a step's sequences through it.
//!
//! Slots and saves are only in the tables, never in a launch. So one graph serves every step of a bucket.

use std::cmp::Reverse;

use bytemuck::Zeroable;

use super::driver::{Array, Gpu, Ptr};
use super::{CONVOLUTION_ROWS, Cuda, NONE, SavePoint, StateTask, StateView};
use crate::state::state_runs;
use crate::{DeviceError, StateLayout, StateUpdate, StepLimits};

/// `[slot][number]`.
pub(super) struct States {
    data: Array<f32>,
    pub(super) layout: StateLayout,
}

impl States {
    /// The pool is cleared, since no kernel writes a slot's padding and an export includes it.
    pub(super) fn new(gpu: &Gpu, layout: StateLayout) -> Result<Self, DeviceError> {
        layout.check()?;
        Ok(Self { data: gpu.zeros(layout.slots * layout.len)?, layout })
    }

    /// The state that begins at this offset in each slot.
    pub(super) fn view(&self, offset: usize) -> StateView {
        StateView { layer: self.data.ptr.add(offset), slot_stride: self.layout.len as u64 }
    }

    /// Where a slot begins, and how many bytes it has.
    pub(super) fn bytes_of(&self, slot: u32) -> (Ptr<u8>, usize) {
        (self.data.ptr.add(self.layout.slot_range(slot).start).cast(), self.layout.slot_bytes())
    }
}

/// A step's tasks, which all its recurrent layers share. Each table comes with its length.
#[derive(Clone, Copy)]
pub(super) struct StatePlan {
    /// The layout of the pool that the slots were checked against.
    layout: StateLayout,
    /// One for each sequence, for recurrences.
    pub(super) sequences: (Ptr<StateTask>, usize),
    /// One for each tile of a sequence's rows, for convolutions.
    pub(super) tiles: (Ptr<StateTask>, usize),
}

impl StatePlan {
    /// The most that a plan takes, in fixed and in variable tables. Every task and every save has a row of its own.
    pub(super) fn bytes(limits: &StepLimits) -> (usize, usize) {
        (2 * limits.rows * size_of::<StateTask>(), (limits.rows + 1) * size_of::<SavePoint>())
    }
}

impl Cuda {
    pub(super) fn plan_states(&mut self, states: &States, updates: &[StateUpdate]) {
        assert!(self.step.state_plan.is_none(), "`begin_states` comes once in a step");
        let all_runs = state_runs(&self.step.batch, updates, states.layout);
        let queue = &mut self.reserved.as_mut().expect("the step has begun").queue;
        let mut sequences = Vec::with_capacity(updates.len());
        let mut saves = Vec::new();
        for runs in &all_runs {
            let (Some(first), Some(last)) = (runs.first(), runs.last()) else { continue };
            let first_row = first.rows.start;
            saves.clear();
            saves.extend(runs.iter().map(|run| SavePoint { rows: (run.rows.end - first_row) as u32, slot: run.to }));
            sequences.push(StateTask {
                saves: queue.variable_table(&saves),
                first_row: first_row as u32,
                rows: (last.rows.end - first_row) as u32,
                from: first.from.unwrap_or(NONE),
                tile_start: 0,
            });
        }
        // A sequence's rows cannot be shared between blocks of a recurrence, so the longest must start first.
        sequences.sort_by_key(|task| Reverse(task.rows));

        let mut tiles = Vec::with_capacity(sequences.len());
        for &task in &sequences {
            let starts = (0..task.rows).step_by(CONVOLUTION_ROWS as usize);
            tiles.extend(starts.map(|tile_start| StateTask { tile_start, ..task }));
        }
        if self.step.is_bucketed {
            sequences.resize(self.step.rows, Zeroable::zeroed());
            tiles.resize(self.step.rows, Zeroable::zeroed());
        }
        self.step.state_plan = Some(StatePlan {
            layout: states.layout,
            sequences: (queue.fixed_table(&sequences), sequences.len()),
            tiles: (queue.fixed_table(&tiles), tiles.len()),
        });
    }

    pub(super) fn state_plan(&self, states: &States) -> StatePlan {
        let plan = self.step.state_plan.expect("`begin_states` comes first");
        assert_eq!(plan.layout, states.layout, "the pools of states of one step must have one layout");
        plan
    }
}
