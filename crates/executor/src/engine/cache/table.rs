//! The blocks of one sequence in one group of layers.

use std::ops::Range;

use super::pool::{BlockId, BlockPool};

/// Which of a sequence's earlier tokens a group of layers still needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheKind {
    /// Full attention, which needs every earlier token.
    Full,
    /// Only this many of the latest positions, including that of the token being computed.
    SlidingWindow(usize),
}

/// The placeholder table entry for a block that the sequence never held. Any block of the pool would do, since it is
/// never read.
const NEVER_HELD: BlockId = 0;

/// Entry `i` is the block for positions `i * block_size..(i + 1) * block_size`.
pub(super) struct BlockTable {
    kind: CacheKind,
    block_size: usize,
    blocks: Vec<BlockId>,
    /// The entries before this one are outside the window. The sequence does not hold them, and no kernel reads them.
    first_held: usize,
}

impl BlockTable {
    pub(super) fn new(kind: CacheKind, block_size: usize) -> Self {
        Self { kind, block_size, blocks: Vec::new(), first_held: 0 }
    }

    pub(super) fn kind(&self) -> CacheKind {
        self.kind
    }

    /// Every entry, held or not.
    pub(super) fn entries(&self) -> &[BlockId] {
        &self.blocks
    }

    pub(super) fn held(&self) -> &[BlockId] {
        &self.blocks[self.first_held..]
    }

    /// The block at this index, if the sequence holds it.
    pub(super) fn get(&self, index: usize) -> Option<BlockId> {
        self.blocks.get(index).copied().filter(|_| index >= self.first_held)
    }

    /// The first entry that is still needed once `computed` tokens are in the cache.
    fn first_needed(&self, computed: usize) -> usize {
        match self.kind {
            CacheKind::Full => 0,
            CacheKind::SlidingWindow(window) => (computed + 1).saturating_sub(window) / self.block_size,
        }
    }

    /// The entries in `range` that are needed to resume from the end of the range.
    pub(super) fn needed_of(&self, range: Range<usize>) -> Range<usize> {
        range.start.max(self.first_needed(range.end * self.block_size))..range.end
    }

    /// The most new blocks that the table holds at once while it grows by `entries`, in steps of up to `step_tokens`
    /// tokens.
    pub(super) fn peak_growth(&self, entries: usize, step_tokens: usize) -> usize {
        match self.kind {
            CacheKind::Full => entries,
            CacheKind::SlidingWindow(window) => {
                // A step reads this many positions, and they may begin anywhere in a block.
                let positions = window.saturating_add(step_tokens) - 1;
                let for_step = positions.div_ceil(self.block_size) + 1;
                // The sequence may also come to pin a window at the end of a shared prefix.
                entries.min(for_step + window.div_ceil(self.block_size))
            }
        }
    }

    /// Adds a block that the sequence holds.
    pub(super) fn push(&mut self, block: BlockId) {
        self.blocks.push(block);
    }

    /// Releases the blocks that are not needed once `computed` tokens are in the cache.
    ///
    /// If that is past the end of the table, the table grows to there with entries that are never held.
    pub(super) fn slide(&mut self, computed: usize, pool: &mut BlockPool) {
        let first_needed = self.first_needed(computed);
        if first_needed <= self.first_held {
            return;
        }
        // Release later blocks first, so that they are evicted first. More prompts share the earlier ones.
        for &block in self.blocks[self.first_held..first_needed.min(self.blocks.len())].iter().rev() {
            pool.release(block);
        }
        if self.blocks.len() < first_needed {
            self.blocks.resize(first_needed, NEVER_HELD);
        }
        self.first_held = first_needed;
    }

    /// Removes the last entry, and gives its block if the sequence held it.
    pub(super) fn pop(&mut self) -> Option<BlockId> {
        let block = self.blocks.pop()?;
        if self.blocks.len() < self.first_held {
            self.first_held = self.blocks.len();
            return None;
        }
        Some(block)
    }
}
