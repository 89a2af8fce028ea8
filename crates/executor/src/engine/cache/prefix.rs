//! Skipping tokens whose KV has been computed before, by another sequence or by another worker.
//!
//! A sequence can go on from the end of a block only if every group has what it needs there. A full group needs every
//! block up to that point, and a sliding-window group needs only those inside its window.

use std::ops::Range;

use super::hash::BlockKey;
use super::table::{BlockTable, CacheKind};
use super::{BlockId, KvManager, SequenceKv};
use crate::KvBlocks;

/// A block that must be written to the device before the next step runs.
pub(crate) struct Import {
    source: KvBlocks,
    /// Which of the source's blocks. Each of those is the blocks of all the groups in turn.
    index: usize,
    pub(crate) group: usize,
    pub(crate) destination: BlockId,
}

impl Import {
    /// What to write, if one block of the pool has `block_bytes` bytes.
    pub(crate) fn bytes(&self, block_bytes: usize) -> &[u8] {
        &self.source.0[self.index][self.group * block_bytes..][..block_bytes]
    }
}

impl KvManager {
    /// Hashes those full blocks of `tokens` that have no hash yet.
    pub(crate) fn hash_blocks(&self, kv: &mut SequenceKv, tokens: &[u32]) {
        let Some(root) = kv.root_hash else { return };
        for block in tokens.chunks_exact(self.config.block_size).skip(kv.hashes.len()) {
            let parent = kv.hashes.last().copied().unwrap_or(root);
            kv.hashes.push(self.hasher.chain(parent, block));
        }
    }

    /// Lets other sequences find the blocks at these indices, as far as they have hashes.
    pub(crate) fn publish(&mut self, kv: &SequenceKv, indices: Range<usize>) {
        for index in indices.start..indices.end.min(kv.hashes.len()) {
            for (group, table) in kv.tables.iter().enumerate() {
                if let Some(block) = table.get(index) {
                    self.pool.publish(block, key(kv, group, index));
                }
            }
        }
    }

    /// The furthest block boundary in `wanted` from which the cache lets a sequence go on, which is at the least
    /// `wanted.start`. The sequence must have computed its blocks before that.
    fn longest_hit(&self, kv: &SequenceKv, wanted: Range<usize>) -> usize {
        let start = wanted.start;
        let mut end = wanted.end.min(kv.hashes.len()).max(start);
        let first_miss = |(group, table): (usize, &BlockTable), end: usize| {
            table.needed_of(start..end).find(|&index| self.pool.find(key(kv, group, index)).is_none())
        };
        let groups = kv.tables.iter().enumerate();
        // What a full group has for one end, it has for every earlier end, so it is searched once.
        for group in groups.clone().filter(|(_, table)| table.kind() == CacheKind::Full) {
            end = first_miss(group, end).unwrap_or(end);
        }
        // A miss in a window rules out every end after the missing block. The window then moves, and needs others.
        let windowed = groups.filter(|(_, table)| table.kind() != CacheKind::Full);
        while let Some(miss) = windowed.clone().find_map(|group| first_miss(group, end)) {
            end = miss;
        }
        end
    }

    /// How many available blocks a sequence that holds none would use up to reach `tokens` tokens, if it reused what
    /// the cache has of its first `reusable` blocks.
    pub(crate) fn blocks_to_admit(&self, kv: &SequenceKv, tokens: usize, reusable: usize) -> usize {
        let hit = self.longest_hit(kv, 0..reusable);
        let mut blocks = self.blocks_to_grow(kv, hit, tokens);
        for (group, table) in kv.tables.iter().enumerate() {
            let found = table.needed_of(0..hit).filter_map(|index| self.pool.find(key(kv, group, index)));
            // Sharing a block that is in use costs nothing, but one that is only cached stops being available.
            blocks += found.filter(|&block| self.pool.ref_count(block) == 0).count();
        }
        blocks
    }

    /// Shares the longest run of the `wanted` blocks that the cache has. Gives the end of that run, if there is one.
    pub(crate) fn reuse_cached(&mut self, kv: &mut SequenceKv, wanted: Range<usize>) -> Option<usize> {
        let hit = wanted.start..self.longest_hit(kv, wanted);
        if hit.is_empty() {
            return None;
        }
        self.start_skip(kv, &hit);
        for group in 0..kv.tables.len() {
            for index in kv.tables[group].needed_of(hit.clone()) {
                let block = self.pool.find(key(kv, group, index)).expect("nothing has been evicted since it was found");
                self.pool.share(block);
                kv.tables[group].push(block);
            }
        }
        self.pin_windows(kv);
        Some(hit.end)
    }

    /// After a hit on a prefix that others are using, keeps the windows at its end for as long as the sequence runs.
    ///
    /// Otherwise they would be evicted as soon as memory is short, and the prefix's full blocks, though still in use,
    /// would be of no help to a new or a preempted request. All who share the prefix pin the same few blocks.
    fn pin_windows(&mut self, kv: &mut SequenceKv) {
        let ends_in_shared_block = |table: &BlockTable| {
            table.kind() == CacheKind::Full && table.held().last().is_some_and(|&block| self.pool.ref_count(block) > 1)
        };
        if !kv.tables.iter().any(ends_in_shared_block) {
            return;
        }
        self.unpin_windows(kv);
        for table in kv.tables.iter().filter(|table| table.kind() != CacheKind::Full) {
            for &block in table.held() {
                self.pool.share(block);
                kv.pinned.push(block);
            }
        }
    }

    pub(super) fn unpin_windows(&mut self, kv: &mut SequenceKv) {
        for block in kv.pinned.drain(..) {
            self.pool.release(block);
        }
    }

    /// Takes blocks for those of `source` from index `start` on, and says which to write. A window takes only the last
    /// few. `None` if the pool has no room for them yet.
    pub(crate) fn import(&mut self, kv: &mut SequenceKv, source: &KvBlocks, start: usize) -> Option<Vec<Import>> {
        let imported = start..source.0.len();
        let blocks = kv.tables.iter().map(|table| table.needed_of(imported.clone()).len()).sum();
        if blocks > self.pool.available() {
            return None;
        }
        self.start_skip(kv, &imported);
        self.count_allocation(kv, blocks);
        let mut imports = Vec::new();
        for (group, table) in kv.tables.iter_mut().enumerate() {
            for index in table.needed_of(imported.clone()) {
                let destination = self.pool.allocate();
                table.push(destination);
                imports.push(Import { source: source.clone(), index, group, destination });
            }
        }
        Some(imports)
    }

    /// Makes each table end just before the first of the `skipped` blocks that it needs.
    fn start_skip(&mut self, kv: &mut SequenceKv, skipped: &Range<usize>) {
        // A block that the sequence has begun to fill is dropped for the full one.
        self.truncate(kv, skipped.start * self.config.block_size);
        self.slide_windows(kv, skipped.end * self.config.block_size);
    }
}

fn key(kv: &SequenceKv, group: usize, index: usize) -> BlockKey {
    BlockKey { hash: kv.hashes[index], group: group as u32 }
}
