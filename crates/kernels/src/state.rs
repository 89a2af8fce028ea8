//! The pool of recurrent states, and how a step moves through it.
//!
//! A recurrent layer sums up all of a sequence's earlier tokens in a state of fixed size. A slot of the pool holds the states
//! of all such layers of a model, for one sequence at one position. States are always `f32`.

use std::ops::Range;

use crate::{Batch, DeviceError};

/// The shape of a pool of recurrent states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateLayout {
    /// Slots in the pool.
    pub slots: usize,
    /// The numbers in a slot; a multiple of [`Self::GRANULE`].
    pub len: usize,
}

impl StateLayout {
    /// The layout of a KV pool that has no recurrent states.
    pub(crate) const NONE: Self = Self { slots: 0, len: 0 };
    /// Each layer's state begins at a multiple of this many numbers.
    pub const GRANULE: usize = 32;

    /// The size of a slot, on every device and when it is exported.
    pub fn slot_bytes(self) -> usize {
        self.len * size_of::<f32>()
    }

    /// Refuses a layout that is ragged, or so large that offsets would overflow.
    pub(crate) fn check(self) -> Result<(), DeviceError> {
        if !self.len.is_multiple_of(Self::GRANULE) {
            return Err(DeviceError::Unsupported(format!("no pool of states can have the layout {self:?}")));
        }
        DeviceError::check_extent(&[self.slots, self.len])
    }

    /// Where a slot lies in the pool. Panics if there is no such slot.
    pub(crate) fn slot_range(self, slot: u32) -> Range<usize> {
        let index = slot as usize;
        assert!(index < self.slots, "slot {slot} is outside a pool of {} states", self.slots);
        index * self.len..(index + 1) * self.len
    }

    /// Panics unless a layer's state of `len` numbers can begin at `offset` in a slot.
    pub(crate) fn assert_holds(self, offset: usize, len: usize) {
        assert!(offset.is_multiple_of(Self::GRANULE) && offset + len <= self.len, "a state is outside its slot");
    }
}

/// What one step does with one sequence's recurrent state.
///
/// A recurrent state cannot be truncated, so a step saves it at every point that the sequence, or another with the same
/// prefix, may later resume from. Several sequences may read one slot. A slot that is written belongs to one sequence,
/// which may also read its initial state from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateUpdate {
    /// The slot with the state before the sequence's first row. `None` at the start of a sequence, where the state is zero.
    pub from: Option<u32>,
    /// In order of rows. The last comes after all the sequence's rows.
    pub saves: Vec<StateSave>,
}

/// One point at which a sequence's state is written to the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSave {
    /// How many of the sequence's rows in this step come before it. Not 0.
    pub rows: usize,
    /// Where it is written.
    pub slot: u32,
}

/// The rows of one sequence between two saves.
#[derive(Clone, Debug)]
pub(crate) struct StateRun {
    /// Rows of the batch. There is at least one.
    pub(crate) rows: Range<usize>,
    pub(crate) from: Option<u32>,
    /// The slot that the state is saved to. It may be the same as `from`.
    pub(crate) to: u32,
}

/// Each sequence's runs, which must be computed in order.
///
/// Sequences are computed in parallel, so this panics if one writes a slot that another uses. It also panics if the updates
/// do not fit the batch or the pool.
pub(crate) fn state_runs(batch: &Batch, updates: &[StateUpdate], layout: StateLayout) -> Vec<Vec<StateRun>> {
    assert_eq!(updates.len(), batch.sequences.len(), "each sequence needs one update of its state");
    assert_slots_are_not_shared(updates, layout);
    let mut all_runs = Vec::with_capacity(updates.len());
    let mut first_row = 0;
    for (sequence, update) in batch.sequences.iter().zip(updates) {
        let mut runs = Vec::with_capacity(update.saves.len());
        let mut from = update.from;
        let mut done = 0;
        for &StateSave { rows, slot } in &update.saves {
            assert!(rows > done, "saves must be in order of rows");
            runs.push(StateRun { rows: first_row + done..first_row + rows, from, to: slot });
            from = Some(slot);
            done = rows;
        }
        assert_eq!(done, sequence.len, "the last save must come after all of a sequence's rows");
        first_row += sequence.len;
        all_runs.push(runs);
    }
    all_runs
}

fn assert_slots_are_not_shared(updates: &[StateUpdate], layout: StateLayout) {
    // Each entry is a slot, the sequence that uses it, and whether that sequence writes it.
    let mut uses = Vec::new();
    for (sequence, update) in updates.iter().enumerate() {
        uses.extend(update.from.map(|slot| (slot, sequence, false)));
        uses.extend(update.saves.iter().map(|save| (save.slot, sequence, true)));
    }
    uses.sort_unstable();
    for uses in uses.chunk_by(|a, b| a.0 == b.0) {
        let (slot, first_sequence, _) = uses[0];
        layout.slot_range(slot);
        let is_written = uses.iter().any(|&(_, _, writes)| writes);
        let is_shared = uses.iter().any(|&(_, sequence, _)| sequence != first_sequence);
        assert!(!(is_written && is_shared), "one sequence writes state slot {slot}, which another uses");
    }
}
