//! Skipping tokens whose KV has been computed before, by another sequence or by another worker.
//!
//! A sequence can resume from a block boundary only if every group has what it needs there. A full-attention group
//! needs every block up to that point, a sliding-window group needs only those inside its window, and recurrent layers
//! need a snapshot of their state at exactly that point.

use std::borrow::Cow;
use std::ops::Range;

use super::hash::{BlockHash, BlockKey};
use super::table::{BlockTable, CacheKind};
use super::{BlockId, KvManager, SequenceKv};
use crate::KvBlocks;

/// A KV block or recurrent state from another worker, which must be written to the device before the next step runs.
pub(crate) struct Import {
    source: KvBlocks,
    /// The index of the source block that the data is in, or begins in.
    index: usize,
    pub(crate) destination: Destination,
}

#[derive(Clone, Copy)]
pub(crate) enum Destination {
    /// One group's block. Each source block is the concatenation of one block from every group.
    Block { group: usize, block: BlockId },
    /// A recurrent state, which is stored in the source's last blocks.
    State { slot: BlockId },
}

impl Import {
    /// What to write, if the destination has `len` bytes.
    pub(crate) fn bytes(&self, len: usize) -> Cow<'_, [u8]> {
        match self.destination {
            Destination::Block { group, .. } => self.source.0[self.index][group * len..][..len].into(),
            Destination::State { .. } => {
                let mut bytes = self.source.0[self.index..].concat();
                bytes.truncate(len);
                bytes.into()
            }
        }
    }
}

impl KvManager {
    /// Hashes those full blocks of `tokens` that have no hash yet.
    pub(crate) fn hash_blocks(&self, kv: &mut SequenceKv, tokens: &[u32]) {
        let Some(root) = kv.root_hash else { return };
        for block in tokens.chunks_exact(self.config.block_size).skip(kv.hashes.len()) {
            let parent = kv.hashes.last().copied().unwrap_or(root);
            let start = kv.hashes.len() * block.len();
            // An image enters the hash of the block that it begins in, and so that of every later one.
            let beginning = kv.images.iter().filter(|image| (start..start + block.len()).contains(&image.tokens.start));
            kv.hashes.push(beginning.fold(parent, BlockHash::with_image).chain(block));
        }
    }

    /// Adds the blocks at these indices to the prefix index, so that other sequences can reuse them. Blocks without a
    /// hash are left out.
    pub(crate) fn publish(&mut self, kv: &SequenceKv, indices: Range<usize>) {
        for index in indices.start..indices.end.min(kv.hashes.len()) {
            for (group, table) in kv.tables.iter().enumerate() {
                if let Some(block) = table.get(index) {
                    self.pool.publish(block, kv.key(group, index));
                }
            }
        }
    }

    /// The furthest block boundary in `wanted` that the sequence could resume from using cached data. It is at least
    /// `wanted.start`. The sequence must have computed its blocks before `wanted.start`.
    fn longest_hit(&self, kv: &SequenceKv, wanted: Range<usize>) -> usize {
        self.longest_hit_among(kv, wanted, |key| self.find(key).is_some())
    }

    /// Like `longest_hit`, but counts an entry as cached if `has` returns true for it.
    pub(super) fn longest_hit_among(
        &self,
        kv: &SequenceKv,
        wanted: Range<usize>,
        has: impl Fn(BlockKey) -> bool,
    ) -> usize {
        let start = wanted.start;
        let mut end = Self::longest_kv_hit(kv, wanted, &has);
        if self.states.is_none() {
            return end;
        }
        // Shortening the hit to the nearest snapshot moves the sliding windows, which may shorten the hit again.
        loop {
            let snapshot = (start..end)
                .rfind(|&index| has(BlockKey::of_snapshot(kv.hashes[index])))
                .map_or(start, |index| index + 1);
            if snapshot == end {
                return end;
            }
            end = Self::longest_kv_hit(kv, start..snapshot, &has);
        }
    }

    /// Like `longest_hit_among`, but ignores recurrent layers.
    fn longest_kv_hit(kv: &SequenceKv, wanted: Range<usize>, has: impl Fn(BlockKey) -> bool) -> usize {
        let start = wanted.start;
        let mut end = wanted.end.min(kv.hashes.len()).max(start);
        let first_miss = |(group, table): (usize, &BlockTable), end: usize| {
            table.needed_of(start..end).find(|&index| !has(kv.key(group, index)))
        };
        let groups = kv.tables.iter().enumerate();
        // A hit in a full-attention group is also a hit for every shorter prefix, so each such group is searched only
        // once.
        for group in groups.clone().filter(|(_, table)| table.kind() == CacheKind::Full) {
            end = first_miss(group, end).unwrap_or(end);
        }
        // A miss inside a sliding window rules out every hit that ends after the missing block. The shorter hit has a
        // different window, which must be checked in turn.
        let windowed = groups.filter(|(_, table)| table.kind() != CacheKind::Full);
        while let Some(miss) = windowed.clone().find_map(|group| first_miss(group, end)) {
            end = miss;
        }
        end
    }

    /// The keys of all the cache entries that a sequence needs in order to skip the blocks in `hit`.
    pub(super) fn keys_of_hit(&self, kv: &SequenceKv, hit: Range<usize>) -> Vec<BlockKey> {
        let mut keys = Vec::new();
        for (group, table) in kv.tables.iter().enumerate() {
            keys.extend(table.needed_of(hit.clone()).map(|index| kv.key(group, index)));
        }
        if self.states.is_some() {
            keys.extend(hit.last().map(|index| BlockKey::of_snapshot(kv.hashes[index])));
        }
        keys
    }

    /// How many available blocks a sequence that holds none would use up to reach `tokens` tokens, if it reused what
    /// the cache has of its first `reusable` blocks.
    pub(crate) fn blocks_to_admit(&self, kv: &SequenceKv, tokens: usize, reusable: usize) -> usize {
        let hit = self.longest_hit(kv, 0..reusable);
        let mut blocks = self.blocks_to_grow(kv, hit, tokens);
        for (group, table) in kv.tables.iter().enumerate() {
            let found = table.needed_of(0..hit).filter_map(|index| self.pool.find(kv.key(group, index)));
            // Sharing a block that is in use costs nothing, but one that is only cached stops being available.
            blocks += found.filter(|&block| self.pool.ref_count(block) == 0).count();
        }
        blocks
    }

    /// Shares the longest run of the `wanted` blocks that the cache has. Gives the end of that run, if there is one.
    pub(crate) fn reuse_cached(&mut self, kv: &mut SequenceKv, wanted: Range<usize>) -> Option<usize> {
        let hit = wanted.start..self.longest_hit(kv, wanted.clone());
        if self.states.is_some() {
            let shared_blocks = Self::longest_kv_hit(kv, wanted, |key| self.find(key).is_some());
            if shared_blocks > hit.end {
                kv.states.branch_point = shared_blocks * self.config.block_size;
            }
        }
        if hit.is_empty() {
            return None;
        }
        self.start_skip(kv, &hit);
        self.resume_from_snapshot(kv, hit.end);
        for group in 0..kv.tables.len() {
            for index in kv.tables[group].needed_of(hit.clone()) {
                let block = self.pool.find(kv.key(group, index)).expect("nothing has been evicted since it was found");
                self.pool.share(block);
                kv.tables[group].push(block);
            }
        }
        self.pin_windows(kv);
        Some(hit.end)
    }

    /// After a hit on a prefix that other sequences are using, pins the sliding-window blocks at the prefix's end for
    /// as long as this sequence runs.
    ///
    /// Otherwise those blocks would be evicted as soon as memory is short. The prefix's full-attention blocks, though
    /// still in use, would then be useless to a new or preempted request. All sequences that share the prefix pin the
    /// same few blocks.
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

    /// How many blocks of a prompt an export holds. Any state comes after those.
    pub(crate) fn prompt_blocks_in(&self, export: &KvBlocks) -> usize {
        export.0.len().saturating_sub(self.config.states.map_or(0, |states| states.exported_blocks))
    }

    /// Allocates blocks for those of `source` from index `start` on, and returns the writes to make. A sliding-window
    /// group imports only the last few. Returns `None` if the pool has no room yet.
    pub(crate) fn import(&mut self, kv: &mut SequenceKv, source: &KvBlocks, start: usize) -> Option<Vec<Import>> {
        let imported = start..self.prompt_blocks_in(source);
        let blocks = kv.tables.iter().map(|table| table.needed_of(imported.clone()).len()).sum();
        if blocks > self.pool.available() || self.spare_states(kv) == 0 {
            return None;
        }
        self.start_skip(kv, &imported);
        self.count_allocation(kv, blocks);
        let mut imports = Vec::new();
        for (group, table) in kv.tables.iter_mut().enumerate() {
            for index in table.needed_of(imported.clone()) {
                let block = self.pool.allocate();
                table.push(block);
                imports.push(Import {
                    source: source.clone(),
                    index,
                    destination: Destination::Block { group, block },
                });
            }
        }
        if let Some(slot) = self.take_slot_to_import(kv, imported.end) {
            imports.push(Import {
                source: source.clone(),
                index: imported.end,
                destination: Destination::State { slot },
            });
        }
        Some(imports)
    }

    /// Makes each table end just before the first of the `skipped` blocks that it needs.
    fn start_skip(&mut self, kv: &mut SequenceKv, skipped: &Range<usize>) {
        // Drop any partly filled block, since a full one replaces it.
        self.truncate(kv, skipped.start * self.config.block_size);
        self.slide_windows(kv, skipped.end * self.config.block_size);
    }
}
