//! The lower tiers of the prefix cache: what host memory and the disk hold, and what is on its way to or from them.
//!
//! This is only the bookkeeping. `engine/offload` moves the bytes.
//!
//! A sequence never reads from a lower tier. It waits while what it needs is loaded into the device's own prefix cache, and then has
//! an ordinary hit. So whatever goes wrong in a lower tier is only a miss.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::hash::BlockKey;
use super::pool::{BlockId, BlockPool};
use super::{KvManager, SequenceKv};
use crate::Status;
use crate::engine::lru::Lru;

pub(crate) struct LowerTiers {
    /// The host-memory tier, which receives what the device evicts.
    host: Lru<BlockKey, Arc<Vec<u8>>>,
    /// The disk tier. It receives everything that a sequence leaves cached, since the process may exit before the
    /// device evicts it.
    disk: Lru<BlockKey, ()>,
    /// The entries that sequences are waiting to have loaded.
    loading: HashSet<BlockKey>,
    /// The entries in `loading` that have not been requested from their tier yet.
    wanted: Vec<BlockKey>,
    /// Entries that sequences have left on the device, queued to be written to disk or marked there as recently used.
    unsaved: VecDeque<BlockKey>,
    /// The keys in `unsaved`, as a set for fast lookup.
    unsaved_keys: HashSet<BlockKey>,
    /// The most that may wait in `unsaved`. It is 0 without a disk.
    max_unsaved: usize,
    /// Writes that the disk has been handed, and has not finished.
    pub(crate) pending_writes: usize,
    /// Entries that have been loaded to the device.
    loaded: u64,
    /// Reads and writes that have failed.
    failures: u64,
}

/// The entries that a sequence is waiting for from the lower tiers. `None` until the sequence has searched those tiers.
pub(super) type Awaited = Option<Vec<BlockKey>>;

impl LowerTiers {
    /// An entry's bytes, if the host has them.
    pub(crate) fn in_host(&self, key: BlockKey) -> Option<Arc<Vec<u8>>> {
        self.host.get(key).cloned()
    }

    /// Whether the host lacks an entry of this size and could keep it. If it has the entry, this counts as a use.
    pub(crate) fn host_wants(&mut self, key: BlockKey, bytes: usize) -> bool {
        !self.host.touch(key) && self.host.can_hold(bytes as u64)
    }

    pub(crate) fn add_to_host(&mut self, key: BlockKey, bytes: Arc<Vec<u8>>) {
        let len = bytes.len() as u64;
        self.host.insert(key, bytes, len);
    }

    /// Whether the disk lacks an entry whose file has this size, and could keep it.
    pub(crate) fn disk_wants(&self, key: BlockKey, file_bytes: u64) -> bool {
        self.disk.get(key).is_none() && self.disk.can_hold(file_bytes)
    }

    /// Counts a use of an entry on the disk. False if there is none.
    pub(crate) fn touch_on_disk(&mut self, key: BlockKey) -> bool {
        self.disk.touch(key)
    }

    /// Takes note of a file, and gives the keys of those that must be deleted to make room.
    pub(crate) fn add_to_disk(&mut self, key: BlockKey, file_bytes: u64) -> Vec<BlockKey> {
        self.disk.insert(key, (), file_bytes)
    }

    /// Takes note that a file could not be read or written.
    pub(crate) fn lose_on_disk(&mut self, key: BlockKey) {
        self.disk.remove(key);
        self.loading.remove(&key);
        self.failures += 1;
    }

    /// Takes the keys that must now be loaded. The caller must pass each to [`KvManager::place_loaded`], or report it
    /// as lost.
    pub(crate) fn take_wanted(&mut self) -> Vec<BlockKey> {
        std::mem::take(&mut self.wanted)
    }

    pub(crate) fn is_loading(&self) -> bool {
        !self.loading.is_empty()
    }

    /// Stops sequences from waiting for an entry that has left the lower tiers since they requested it.
    pub(crate) fn stop_loading(&mut self, key: BlockKey) {
        self.loading.remove(&key);
    }

    /// Abandons all pending loads, so that every waiting sequence continues with what the device has.
    pub(crate) fn give_up_loading(&mut self) {
        self.failures += self.loading.len() as u64;
        self.loading.clear();
    }

    pub(crate) fn next_unsaved(&mut self) -> Option<BlockKey> {
        self.unsaved.pop_front().inspect(|key| _ = self.unsaved_keys.remove(key))
    }

    pub(crate) fn is_unsaved(&self, key: BlockKey) -> bool {
        self.unsaved_keys.contains(&key)
    }

    fn push_unsaved(&mut self, key: BlockKey) {
        if self.unsaved.len() == self.max_unsaved {
            self.next_unsaved();
        }
        self.unsaved.push_back(key);
        self.unsaved_keys.insert(key);
    }

    /// How many entries are not safely on the disk yet.
    pub(crate) fn unsaved(&self) -> usize {
        self.unsaved.len() + self.pending_writes
    }

    fn has(&self, key: BlockKey) -> bool {
        self.host.get(key).is_some() || self.disk.get(key).is_some()
    }

    pub(super) fn report(&self, status: &mut Status) {
        status.lower_tiers.host_bytes = self.host.used_bytes();
        status.lower_tiers.disk_bytes = self.disk.used_bytes();
        status.lower_tiers.unsaved = self.unsaved();
        status.lower_tiers.loaded = self.loaded;
        status.lower_tiers.failures = self.failures;
    }
}

impl KvManager {
    /// Gives the cache lower tiers of these many bytes. Either may be 0.
    pub(crate) fn add_lower_tiers(&mut self, host_bytes: u64, disk_bytes: u64) {
        self.pool.record_evictions();
        if let Some(states) = &mut self.states {
            states.slots.record_evictions();
        }
        self.tiers = Some(LowerTiers {
            host: Lru::new(host_bytes),
            disk: Lru::new(disk_bytes),
            loading: HashSet::new(),
            wanted: Vec::new(),
            unsaved: VecDeque::new(),
            unsaved_keys: HashSet::new(),
            // A key that has waited behind this many is unlikely to be on the device any more.
            max_unsaved: if disk_bytes == 0 { 0 } else { 4 * self.pool.total() },
            pending_writes: 0,
            loaded: 0,
            failures: 0,
        });
    }

    /// # Panics
    /// If it has been given none.
    pub(crate) fn lower_tiers(&mut self) -> &mut LowerTiers {
        self.tiers.as_mut().expect("the cache has lower tiers")
    }

    /// Whether a sequence should wait for some of its `wanted` blocks to load from a lower tier. The tiers are searched
    /// once per admission.
    pub(crate) fn awaits_lower_tiers(&mut self, kv: &mut SequenceKv, wanted: Range<usize>) -> bool {
        if self.tiers.is_some() && kv.awaited.is_none() {
            kv.awaited = Some(self.start_loading(kv, wanted));
        }
        let Some((tiers, awaited)) = self.tiers.as_ref().zip(kv.awaited.as_mut()) else { return false };
        awaited.retain(|key| tiers.loading.contains(key));
        !awaited.is_empty()
    }

    /// Finds the longest hit across all tiers, requests the entries of it that the device lacks, and returns their
    /// keys.
    fn start_loading(&mut self, kv: &SequenceKv, wanted: Range<usize>) -> Vec<BlockKey> {
        let is_anywhere = |key| self.find(key).is_some() || self.tiers.as_ref().is_some_and(|tiers| tiers.has(key));
        let hit = wanted.start..self.longest_hit_among(kv, wanted, is_anywhere);
        let mut missing = Vec::new();
        for key in self.keys_of_hit(kv, hit) {
            match self.find(key) {
                // Mark this entry as most recently used, so that loading the rest of the hit does not evict it.
                Some(block) => self.pool_of(key).touch(block),
                None => missing.push(key),
            }
        }
        let tiers = self.lower_tiers();
        tiers.wanted.extend(missing.iter().filter(|&&key| tiers.loading.insert(key)));
        missing
    }

    /// Allocates a block or state slot for an entry that has been read, and adds it to the prefix index. The caller
    /// must write it before the next step is planned, and after any [evictions](Self::take_evictions) have been saved.
    /// Returns `None` if no sequence wants the entry any more, or there is no room.
    pub(crate) fn place_loaded(&mut self, key: BlockKey) -> Option<BlockId> {
        let is_wanted = self.lower_tiers().loading.remove(&key) && self.find(key).is_none();
        let pool = self.pool_of(key);
        if !is_wanted || pool.available() == 0 {
            return None;
        }
        let block = pool.allocate();
        pool.publish(block, key);
        pool.release(block);
        self.lower_tiers().loaded += 1;
        Some(block)
    }

    /// Takes the entries evicted from the device since the last call. Their bytes stay intact until the next import or
    /// step.
    pub(crate) fn take_evictions(&mut self) -> Vec<(BlockKey, BlockId)> {
        let mut evictions = self.pool.take_evictions();
        if let Some(states) = &mut self.states {
            evictions.extend(states.slots.take_evictions());
        }
        evictions
    }

    /// Queues everything that a sequence has computed to be saved to the disk cache, if there is one.
    ///
    /// The last blocks are queued first, so that they are evicted first: a block is useless without the blocks before
    /// it.
    pub(super) fn save_later(&mut self, kv: &SequenceKv, computed: usize) {
        let Some(tiers) = self.tiers.as_mut().filter(|tiers| tiers.max_unsaved > 0 && !kv.is_imported) else { return };
        let hashes = &kv.hashes[..kv.hashes.len().min(computed / self.config.block_size)];
        for (index, &hash) in hashes.iter().enumerate().rev() {
            let snapshot = BlockKey::of_snapshot(hash);
            let is_on_device = self.states.as_ref().is_some_and(|states| states.slots.is_worth_keeping(snapshot));
            if is_on_device || tiers.disk.get(snapshot).is_some() {
                tiers.push_unsaved(snapshot);
            }
            for group in 0..self.config.groups.len() {
                tiers.push_unsaved(kv.key(group, index));
            }
        }
    }

    /// Where the device has an entry of the prefix cache: in a block, or in a slot of state.
    pub(crate) fn find(&self, key: BlockKey) -> Option<BlockId> {
        if key.is_snapshot() { self.states.as_ref()?.slots.find(key) } else { self.pool.find(key) }
    }

    fn pool_of(&mut self, key: BlockKey) -> &mut BlockPool {
        match &mut self.states {
            Some(states) if key.is_snapshot() => &mut states.slots,
            _ => &mut self.pool,
        }
    }
}
