//! Recurrent state: which slots of the pool of states each sequence holds, and which are kept as snapshots.
//!
//! A recurrent state summarizes all the tokens before it, and cannot be truncated as KV can. So a step saves a copy at
//! each position that a sequence may later resume from. While its sequence holds it, such a copy is called a
//! checkpoint. A checkpoint at a block boundary then becomes a snapshot, which is looked up by that block's hash, and
//! is shared and evicted like a block.
//!
//! Snapshots are immutable. A sequence that resumes from a snapshot reads it and writes to another slot.

use std::collections::HashSet;
use std::ops::Range;

use hilt_kernels::{StateSave, StateUpdate};

use super::hash::{BlockHash, BlockKey};
use super::pool::{BlockId, BlockPool};
use super::{KvManager, SequenceKv};

/// A chat template may end a prompt with a few tokens that the next turn's prompt lacks, such as an opening `<think>`.
const TEMPLATE_TAIL_TOKENS: usize = 16;
/// Snapshots get further apart deep into a sequence, until there are only this many each time that its length doubles.
const SNAPSHOTS_PER_DOUBLING: usize = 4;

/// When a stop string or the client ends a reply, the engine may generate about this many extra tokens, which the next
/// turn's prompt will not contain.
const OVERRUN_TOKENS: usize = 8;

/// The sizes of a pool of states.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateConfig {
    /// At least [`Self::SLOTS_PER_SEQUENCE`] for each sequence that may run, and two more. The device has one more, for probes.
    pub(crate) slots: usize,
    /// The minimum interval between a sequence's periodic snapshots, in blocks.
    pub(crate) interval_blocks: usize,
    /// How many blocks a state fills when it is handed to another worker.
    pub(crate) exported_blocks: usize,
}

impl StateConfig {
    /// A step may read a sequence's state from a snapshot and write it to another slot.
    pub(crate) const SLOTS_PER_SEQUENCE: usize = 2;
    /// Extra slots on top of the per-sequence ones, so that the first prompt in a step always has room.
    pub(crate) const SPARE_SLOTS: usize = 2;
}

pub(super) struct StatePool {
    pub(super) config: StateConfig,
    pub(super) slots: BlockPool,
    /// The snapshots that the step being planned will make. No sequence can read them until the step after.
    planned: HashSet<BlockHash>,
}

impl StatePool {
    pub(super) fn new(config: StateConfig) -> Self {
        Self { config, slots: BlockPool::new(config.slots), planned: HashSet::new() }
    }

    /// The snapshot at the end of the block with this hash.
    pub(super) fn find(&self, hash: BlockHash) -> Option<BlockId> {
        self.slots.find(BlockKey::of_snapshot(hash))
    }
}

/// One sequence's part of the pool of states.
#[derive(Default)]
pub(super) struct SequenceStates {
    /// The slots that it holds, in order of position.
    checkpoints: Vec<Checkpoint>,
    /// The slot that the planned step reads its initial state from.
    source: Option<BlockId>,
    /// Whether the next step must preserve its initial state instead of overwriting it.
    keeps_source: bool,
    prompt_len: usize,
    /// Whether the checkpoint at the end of the prompt is kept until the sequence ends, so that it can be exported.
    exports: bool,
    /// The end of a prefix that this sequence shares with an earlier one, but that had no snapshot. Later sequences are
    /// likely to share that prefix too.
    pub(super) branch_point: usize,
    /// The latest snapshot, if it is temporary: useful only until the sequence makes a later one.
    passing_snapshot: Option<BlockHash>,
    /// The previous temporary snapshot, and the position from which it is no longer useful.
    passed_snapshot: Option<(BlockHash, usize)>,
}

#[derive(Clone, Copy)]
struct Checkpoint {
    /// How many tokens the state covers.
    position: usize,
    slot: BlockId,
}

impl SequenceStates {
    pub(super) fn new(prompt_len: usize, exports: bool) -> Self {
        Self { prompt_len, exports, ..Self::default() }
    }

    #[cfg(test)]
    pub(super) fn held_slots(&self) -> impl Iterator<Item = BlockId> {
        self.checkpoints.iter().map(|checkpoint| checkpoint.slot)
    }

    fn slot_at(&self, position: usize) -> Option<BlockId> {
        self.checkpoints.iter().find(|checkpoint| checkpoint.position == position).map(|checkpoint| checkpoint.slot)
    }

    /// The last block boundary before the prompt's last token. A repeat of the same prompt could reuse the cache up to
    /// here.
    fn prompt_end(&self, block_size: usize) -> usize {
        self.prompt_len.saturating_sub(1) / block_size * block_size
    }

    fn is_exported(&self, position: usize, block_size: usize) -> bool {
        self.exports && position == self.prompt_end(block_size)
    }

    /// Whether the next turn of a conversation, or a request with the same prefix, is likely to resume from this
    /// position.
    fn is_likely_prefix_end(&self, position: usize, block_size: usize) -> bool {
        let before_tail = self.prompt_len.saturating_sub(TEMPLATE_TAIL_TOKENS) / block_size * block_size;
        [self.prompt_end(block_size), before_tail, self.branch_point].contains(&position)
    }

    /// Marks the previous temporary snapshot to be evicted first, once `computed` is far enough past the latest one.
    fn demote_passed_snapshot(&mut self, computed: usize, slots: &mut BlockPool) {
        if let Some((hash, _)) = self.passed_snapshot.take_if(|&mut (_, useless_from)| computed >= useless_from) {
            slots.evict_first(BlockKey::of_snapshot(hash));
        }
    }

    /// Whether this block boundary gets one of the periodic snapshots that are spread over a sequence.
    fn is_on_interval(&self, position: usize, block_size: usize, interval_blocks: usize) -> bool {
        let blocks = position / block_size;
        let intervals = blocks / interval_blocks;
        let spacing = ((1 << intervals.max(1).ilog2()) / SNAPSHOTS_PER_DOUBLING).max(1);
        blocks.is_multiple_of(interval_blocks) && intervals.is_multiple_of(spacing)
    }
}

impl KvManager {
    /// Whether a sequence with `computed` tokens can get a slot for the state after its next tokens, plus a slot for
    /// any state that it still has to save for an export.
    pub(crate) fn has_room_for_state(&self, kv: &SequenceKv, computed: usize) -> bool {
        let for_next = usize::from(self.slot_to_overwrite(kv, computed).is_none());
        let for_export = usize::from(kv.states.exports && computed < kv.states.prompt_end(self.config.block_size));
        self.spare_states(kv) >= for_next + for_export
    }

    /// How many more checkpoints a sequence could be given. A model without recurrent layers needs none.
    pub(crate) fn spare_states(&self, kv: &SequenceKv) -> usize {
        self.states.as_ref().filter(|_| !kv.has_probe_blocks).map_or(usize::MAX, |states| states.slots.available())
    }

    /// Whether a sequence has the recurrent state that it needs to resume from this position.
    pub(crate) fn has_state_at(&self, kv: &SequenceKv, position: usize) -> bool {
        self.states.is_none() || position == 0 || kv.states.slot_at(position).is_some()
    }

    /// The slot of a sequence's state at this position, if nothing else needs that state and it can be updated in
    /// place.
    fn slot_to_overwrite(&self, kv: &SequenceKv, position: usize) -> Option<BlockId> {
        let slots = &self.states.as_ref()?.slots;
        let slot = kv.states.slot_at(position)?;
        let is_needed = slots.is_published(slot) || kv.states.is_exported(position, self.config.block_size);
        (!is_needed && !kv.states.keeps_source).then_some(slot)
    }

    /// Allocates slots for a step that computes these positions. The final state gets one, for which there must be
    /// [room](Self::has_room_for_state). Each snapshot inside the range gets one too, as far as the pool allows.
    pub(crate) fn plan_states(&mut self, kv: &mut SequenceKv, positions: Range<usize>) {
        if self.states.is_none() || kv.has_probe_blocks || positions.is_empty() {
            return;
        }
        let overwritten = self.slot_to_overwrite(kv, positions.start);
        let snapshots = self.snapshot_positions(kv, &positions);
        let Some(states) = &mut self.states else { return };

        kv.states.source = kv.states.slot_at(positions.start);
        let checkpoints = &mut kv.states.checkpoints;
        checkpoints.retain(|checkpoint| Some(checkpoint.slot) != overwritten);
        checkpoints
            .push(Checkpoint { position: positions.end, slot: overwritten.unwrap_or_else(|| states.slots.allocate()) });
        for position in snapshots.into_iter().take(states.slots.available()) {
            checkpoints.push(Checkpoint { position, slot: states.slots.allocate() });
        }
        checkpoints.sort_by_key(|checkpoint| checkpoint.position);

        let saved = kv.states.checkpoints.iter().filter(|checkpoint| checkpoint.position > positions.start);
        states.planned.extend(saved.filter_map(|checkpoint| hash_at(kv, checkpoint.position, self.config.block_size)));
    }

    /// The positions strictly inside a step's at which a sequence's state is worth saving, most useful first.
    fn snapshot_positions(&self, kv: &SequenceKv, positions: &Range<usize>) -> Vec<usize> {
        let Some(states) = &self.states else { return Vec::new() };
        let block_size = self.config.block_size;
        let is_new = |position: usize| match hash_at(kv, position, block_size) {
            Some(hash) => states.find(hash).is_none() && !states.planned.contains(&hash),
            None => kv.root_hash.is_some(),
        };
        let mut ranked = Vec::new();
        for position in ((positions.start + 1).next_multiple_of(block_size)..positions.end).step_by(block_size).rev() {
            let rank = if kv.states.is_exported(position, block_size) {
                0
            } else if !is_new(position) {
                continue;
            } else if kv.states.is_likely_prefix_end(position, block_size) {
                1
            } else if position + block_size > positions.end {
                // A reply may end at any token, and a sequence may be preempted after any step.
                2
            } else if kv.states.is_on_interval(position, block_size, states.config.interval_blocks) {
                3
            } else {
                continue;
            };
            ranked.push((rank, position));
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, position)| position).collect()
    }

    /// Allocates a slot for the state after each of these draft tokens, since any of them may be the last one accepted.
    /// There must be that many [spare](Self::spare_states) slots.
    pub(crate) fn plan_draft_states(&mut self, kv: &mut SequenceKv, positions: Range<usize>) {
        let Some(states) = &mut self.states else { return };
        for position in positions {
            kv.states.checkpoints.push(Checkpoint { position: position + 1, slot: states.slots.allocate() });
        }
    }

    /// Allocates a slot for the state after a single draft token that is computed in a step of its own.
    pub(crate) fn plan_guess_state(&mut self, kv: &mut SequenceKv, position: usize) {
        kv.states.source = kv.states.slot_at(position);
        self.plan_draft_states(kv, position..position + 1);
    }

    /// How the planned step reads and saves a sequence's state, given the sequence's rows in the step. `None` if the
    /// model has no recurrent layers.
    pub(crate) fn state_update(&self, kv: &SequenceKv, rows: Range<usize>) -> Option<StateUpdate> {
        let states = self.states.as_ref()?;
        if kv.has_probe_blocks {
            let slot = states.config.slots as BlockId;
            return Some(StateUpdate {
                from: (rows.start > 0).then_some(slot),
                saves: vec![StateSave { rows: rows.len(), slot }],
            });
        }
        let saved = kv.states.checkpoints.iter().filter(|checkpoint| checkpoint.position > rows.start);
        let saves = saved.map(|&Checkpoint { position, slot }| StateSave { rows: position - rows.start, slot });
        Some(StateUpdate { from: kv.states.source, saves: saves.collect() })
    }

    /// Turns a sequence's checkpoints within its first `computed` tokens into snapshots, and releases all but the one
    /// that it continues from. The step that writes them must have been submitted.
    pub(super) fn settle_states(&mut self, kv: &mut SequenceKv, computed: usize) {
        let Some(states) = &mut self.states else { return };
        let block_size = self.config.block_size;
        let mut kept = Vec::new();
        for checkpoint @ Checkpoint { position, slot } in std::mem::take(&mut kv.states.checkpoints) {
            if let Some(hash) = hash_at(kv, position, block_size) {
                states.planned.remove(&hash);
                if position <= computed && !states.slots.is_published(slot) {
                    states.slots.publish(slot, BlockKey::of_snapshot(hash));
                    let lasts = kv.states.is_likely_prefix_end(position, block_size)
                        || kv.states.is_on_interval(position, block_size, states.config.interval_blocks);
                    // A long reply would otherwise push every other snapshot out of the pool.
                    kv.states.demote_passed_snapshot(usize::MAX, &mut states.slots);
                    if let Some(passed) = std::mem::replace(&mut kv.states.passing_snapshot, (!lasts).then_some(hash)) {
                        kv.states.passed_snapshot = Some((passed, position + OVERRUN_TOKENS));
                    }
                }
            }
            if position == computed || (position < computed && kv.states.is_exported(position, block_size)) {
                kept.push(checkpoint);
            } else {
                states.slots.release(slot);
            }
        }
        kv.states.checkpoints = kept;
        kv.states.demote_passed_snapshot(computed, &mut states.slots);
    }

    /// Gives back all of a sequence's slots.
    pub(super) fn free_states(&mut self, kv: &mut SequenceKv) {
        let Some(states) = &mut self.states else { return };
        for checkpoint in kv.states.checkpoints.drain(..) {
            states.slots.release(checkpoint.slot);
        }
    }

    /// Resumes a sequence from the snapshot at the end of its first `blocks` blocks. The pool must have that snapshot.
    pub(super) fn resume_from_snapshot(&mut self, kv: &mut SequenceKv, blocks: usize) {
        self.free_states(kv);
        let Some(states) = &mut self.states else { return };
        let slot = states.find(kv.hashes[blocks - 1]).expect("nothing has been evicted since it was found");
        states.slots.share(slot);
        kv.states.checkpoints.push(Checkpoint { position: blocks * self.config.block_size, slot });
    }

    /// Allocates a slot for an imported state at the end of a sequence's first `blocks` blocks. A spare slot must
    /// exist. Returns `None` if the model has no recurrent layers.
    pub(super) fn take_slot_to_import(&mut self, kv: &mut SequenceKv, blocks: usize) -> Option<BlockId> {
        self.free_states(kv);
        let slot = self.states.as_mut()?.slots.allocate();
        let position = blocks * self.config.block_size;
        kv.states.checkpoints.push(Checkpoint { position, slot });
        // The state is written before the step runs, so other sequences can read it in that same step.
        self.settle_states(kv, position);
        Some(slot)
    }

    /// Whether the step being planned will make a snapshot at the end of one of these blocks of a sequence.
    pub(crate) fn will_have_snapshot(&self, kv: &SequenceKv, blocks: Range<usize>) -> bool {
        let Some(states) = self.states.as_ref().filter(|states| !states.planned.is_empty()) else { return false };
        blocks.map_while(|index| kv.hash(index)).any(|hash| states.planned.contains(&hash))
    }
}

impl SequenceKv {
    /// Sets whether the next step must write the state to a different slot, so that the step can be redone.
    pub(crate) fn keep_source_state(&mut self, keeps_source: bool) {
        self.states.keeps_source = keeps_source;
    }

    /// The slot of its state at this position, if it holds one.
    pub(crate) fn state_at(&self, position: usize) -> Option<BlockId> {
        self.states.slot_at(position)
    }
}

/// The hash of the block that ends at this position, if one does and its tokens are known.
fn hash_at(kv: &SequenceKv, position: usize, block_size: usize) -> Option<BlockHash> {
    position.is_multiple_of(block_size).then(|| kv.hash(position / block_size - 1))?
}
