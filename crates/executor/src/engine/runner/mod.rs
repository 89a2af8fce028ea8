//! Runs scheduled steps on a model's devices, which it owns.

mod load;
mod rank;
mod ranks;

use std::collections::VecDeque;

use hilt_kernels::{Device, DeviceError, Draw, Input, KvEntry, Pick, Picked};

pub(crate) use self::load::require_operations;
pub(super) use self::load::{Devices, LoadedModel};
use self::rank::RankRunner;
use self::ranks::Ranks;
use super::adapter_slots::AdapterSlots;
use super::cache::{BlockId, BlockKey, Destination, Import, SequenceKv};
use super::scheduler::{Chunk, Scheduler, Sequence};
use crate::model::{HeadStep, Step, WeightTotals};
use crate::{Adapter, KvBlocks, KvFormat};

/// A model's weights, its activations and its KV pool, on one device or on several. The rest of the engine cannot tell which.
pub(super) struct ModelRunner<D: Device> {
    ranks: Ranks<RankRunner<D>>,
    rank_count: usize,
    /// Names the devices.
    pub(super) description: String,
    /// Describes everything besides the model that affects the bytes of the KV.
    pub(super) kv_description: String,
    /// The bytes that were in use on all the devices once it had loaded.
    pub(super) memory_used: usize,
    /// The weight totals of the first rank.
    pub(super) weight_totals: WeightTotals,
    pub(super) can_defer_picks: bool,
    /// The size of one pool block when exported or imported. An exported block has one pool block for each group of
    /// layers.
    block_bytes: usize,
    /// The size of one state slot when exported or imported. Set only for a model with recurrent layers.
    state_bytes: Option<usize>,
    kv_format: KvFormat,
    adapter_slots: AdapterSlots,
    /// For each step in flight, oldest first, whether anything will ask for its results.
    is_awaited: VecDeque<bool>,
    overlap: bool,
}

/// Runs the draft head that was loaded with a model, on whichever device.
pub(crate) trait HeadRunner {
    /// Submits a step of the head. The caller must wait for the step if and only if it has picks.
    fn submit_head(&mut self, step: HeadStep);
    /// Returns the pick results of the head's oldest step that has picks. The model's earlier steps must have been
    /// read.
    fn wait_for_head(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;
}

impl<D: Device> HeadRunner for ModelRunner<D> {
    fn submit_head(&mut self, step: HeadStep) {
        self.is_awaited.push_back(!step.batch.picks.is_empty());
        self.ranks.tell(step, RankRunner::submit_head);
    }

    fn wait_for_head(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.wait()
    }
}

impl<D: Device> ModelRunner<D> {
    pub(super) fn kv_format(&self) -> &KvFormat {
        &self.kv_format
    }

    /// The slot that has this adapter, which is put on the device if it is not there.
    pub(super) fn slot_of(&mut self, adapter: &Adapter) -> Result<usize, DeviceError> {
        self.adapter_slots.acquire(adapter.digest(), |slot| {
            // No rank waits for another here, so an error ends only the request.
            let results = self
                .ranks
                .call((slot, adapter.clone()), |rank, (slot, adapter)| Ok(rank.load_adapter(slot, &adapter)))?;
            results.into_iter().collect()
        })
    }

    pub(super) fn submit(&mut self, step: Step) {
        let step = self.split_if_idle(step);
        self.ranks.tell(step, RankRunner::submit);
        self.is_awaited.push_back(true);
    }

    /// If the device is idle, marks the step to launch its first layers early. They then run while the host queues the
    /// rest, which hides the queuing time as an earlier step otherwise would.
    fn split_if_idle(&self, step: Step) -> Step {
        // A step whose results nobody wants only writes a draft head's KV, which is too short to count.
        let is_idle = !self.is_awaited.contains(&true);
        Step { launches_first_layers: self.overlap && is_idle, ..step }
    }

    /// Submits a step's forward pass without its picks. Until [`submit_picks`](Self::submit_picks) is called, the only
    /// call allowed is `wait`.
    pub(super) fn submit_forward(&mut self, step: Step) {
        let step = self.split_if_idle(step);
        self.ranks.tell(step, RankRunner::submit_forward);
    }

    /// Completes the step begun by `submit_forward`. Each of `draws` replaces the pick at its index.
    pub(super) fn submit_picks(&mut self, draws: Vec<(usize, Draw)>) {
        self.ranks.tell(draws, RankRunner::submit_picks);
        self.is_awaited.push_back(true);
    }

    /// Waits for the oldest step whose results are wanted, and gives the result of each of its picks.
    pub(super) fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        let mut unwanted = 0;
        while self.is_awaited.pop_front() == Some(false) {
            unwanted += 1;
        }
        let mut by_rank = self.ranks.call(unwanted, RankRunner::wait)?;
        let picks = by_rank.remove(0);
        // Each rank feeds its own picks into the next step, so ranks that disagree would compute nonsense.
        let token = |pick: &Option<Picked>| pick.as_ref().map(|pick| pick.token);
        if by_rank.iter().any(|others| others.iter().map(token).ne(picks.iter().map(token))) {
            return Err(DeviceError::Fault("the ranks have picked different tokens".into()));
        }
        Ok(picks)
    }

    /// Copies out the first `count` blocks of a sequence, and then its recurrent state at their end. `None` if it lacks that state.
    pub(super) fn export(&mut self, kv: &SequenceKv, count: usize) -> Result<Option<KvBlocks>, DeviceError> {
        let KvFormat { tokens_per_block, block_bytes, .. } = self.kv_format;
        let state = kv.state_at(count * tokens_per_block);
        if state.is_none() && self.state_bytes.is_some() {
            return Ok(None);
        }
        let mut entries = Vec::new();
        for index in 0..count {
            let blocks = kv.blocks_at(index).expect("a sequence that exports keeps all its blocks");
            entries.extend(blocks.into_iter().enumerate().map(|(group, block)| self.block_entry(group, block)));
        }
        entries.extend(state.map(KvEntry::State));

        let mut parts = self.export_entries(&entries)?.into_iter();
        let mut exported = Vec::with_capacity(count);
        // One `KvFormat` block is the concatenation of every group's block for the same tokens.
        for _ in 0..count {
            let mut groups = parts.by_ref().take(self.group_count());
            let block = exported.push_mut(groups.next().unwrap_or_default());
            block.reserve_exact(block_bytes - block.len());
            groups.for_each(|group| block.extend(group));
        }
        for part in parts.next().unwrap_or_default().chunks(block_bytes) {
            exported.push_mut(part.to_vec()).resize(block_bytes, 0);
        }
        Ok(Some(KvBlocks(exported.into())))
    }

    /// Writes what has come from another worker.
    pub(super) fn import(&mut self, imports: &[Import]) -> Result<(), DeviceError> {
        let mut contents = Vec::with_capacity(imports.len());
        for import in imports {
            contents.push(match import.destination {
                Destination::Block { group, block } => (self.block_entry(group, block), import.bytes(self.block_bytes)),
                Destination::State { slot } => (KvEntry::State(slot), import.bytes(self.state_bytes.unwrap_or(0))),
            });
        }
        let entries: Vec<_> = contents.iter().map(|(entry, bytes)| (*entry, &bytes[..])).collect();
        self.import_entries(&entries)
    }

    /// Copies entries off the devices. Each exported entry is the concatenation of every rank's part.
    pub(super) fn export_entries(&mut self, entries: &[KvEntry]) -> Result<Vec<Vec<u8>>, DeviceError> {
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        let mut by_rank =
            self.ranks.call(entries.to_vec(), |rank, entries| rank.model.device.export_entries(&rank.kv, &entries))?;
        let mut exported = by_rank.remove(0);
        for parts in by_rank {
            exported.iter_mut().zip(parts).for_each(|(entry, part)| entry.extend(part));
        }
        Ok(exported)
    }

    pub(super) fn import_entries(&mut self, entries: &[(KvEntry, &[u8])]) -> Result<(), DeviceError> {
        let threads = match &mut self.ranks {
            Ranks::Alone(rank) => return rank.model.device.import_entries(&mut rank.kv, entries),
            Ranks::Threads(_) if entries.is_empty() => return Ok(()),
            Ranks::Threads(threads) => threads,
        };
        let mut by_rank = vec![Vec::new(); self.rank_count];
        for &(entry, bytes) in entries {
            for (parts, part) in by_rank.iter_mut().zip(bytes.chunks(bytes.len() / self.rank_count)) {
                parts.push((entry, part.to_vec()));
            }
        }
        let import = |rank: &mut RankRunner<D>, parts: Vec<(KvEntry, Vec<u8>)>| {
            let entries: Vec<_> = parts.iter().map(|(entry, part)| (*entry, &part[..])).collect();
            rank.model.device.import_entries(&mut rank.kv, &entries)
        };
        threads.call_each(by_rank, import).map(drop)
    }

    /// The entry of the prefix cache that is in this block, or in this slot of state.
    pub(super) fn entry(&self, key: BlockKey, block: BlockId) -> KvEntry {
        if key.is_snapshot() { KvEntry::State(block) } else { self.block_entry(key.group as usize, block) }
    }

    /// A device that does not support layer groups addresses only plain blocks.
    fn block_entry(&self, group: usize, block: BlockId) -> KvEntry {
        if self.group_count() == 1 { KvEntry::Block(block) } else { KvEntry::GroupBlock { group, block } }
    }

    fn group_count(&self) -> usize {
        self.kv_format.block_bytes / self.block_bytes
    }

    /// The size of an entry of the prefix cache, as it is exported.
    pub(super) fn entry_bytes(&self, key: BlockKey) -> usize {
        if key.is_snapshot() { self.state_bytes.unwrap_or(0) } else { self.block_bytes }
    }
}

/// The step that computes these chunks of the running sequences, one after another in a flat batch.
pub(super) fn step_of<'a, T>(
    scheduler: &Scheduler<T>,
    chunks: impl Iterator<Item = &'a Chunk>,
    picks: Vec<Pick>,
) -> Step {
    let mut step = Step::default();
    let batch = &mut step.batch;
    batch.picks = picks;
    for chunk in chunks {
        let sequence = scheduler.sequence(chunk);
        batch.tokens.extend(chunk.positions.clone().map(|position| input_at(sequence, position)));
        batch.tokens.extend(chunk.draft.inputs());
        let rows = chunk.rows();
        let blocks = sequence.kv.block_tables();
        batch.sequences.push(hilt_kernels::Sequence { start: rows.start, len: rows.len(), blocks });
        step.is_long.push(sequence.kv.is_long());
        step.states.extend(scheduler.state_update(chunk));
    }
    step
}

/// The token at a position. A placeholder becomes a reference to the pick that the device has yet to report.
fn input_at<T>(sequence: &Sequence<T>, position: usize) -> Input {
    match sequence.pending_pick {
        Some(pick) if position + 1 == sequence.tokens.len() => Input::Picked(pick),
        _ => Input::Token(sequence.tokens[position]),
    }
}
