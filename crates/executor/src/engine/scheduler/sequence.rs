//! A request as the scheduler sees it: tokens, and how many of them the cache holds.

use std::ops::Range;
use std::time::Duration;

use super::rank::Rank;
use crate::engine::kv::{BlockHash, BlockId, BlockPool};

pub(crate) struct Sequence<T> {
    /// Whatever the engine keeps with the sequence.
    pub(crate) owner: T,
    /// The prompt, then the output.
    pub(crate) tokens: Vec<u32>,
    pub(crate) blocks: Vec<BlockId>,
    /// Prompt tokens that were never computed for this sequence, because the cache had them.
    pub(crate) cached_tokens: usize,
    /// Tokens whose KV is in `blocks`, or will be once the planned step has run.
    pub(super) computed: usize,
    /// Its place in the queue: lower goes first.
    pub(super) rank: Rank,
    /// How long it has been in the queue, over all its spells there.
    pub(super) waited: Duration,
    /// How many later arrivals were admitted while it waited for blocks.
    pub(super) overtaken: usize,
    /// Whether it can take part in the step being planned.
    pub(super) is_ready: bool,
    /// The furthest that `computed` has ever been. Work below it is being redone after a preemption.
    reached: usize,
    /// Whether every prompt position needs its logits, which the cache does not hold.
    scores_prompt: bool,
    block_size: usize,
    /// The root, then the hash of each full block. Empty when blocks are not reused.
    hashes: Vec<BlockHash>,
}

impl<T> Sequence<T> {
    pub(super) fn new(
        owner: T,
        tokens: Vec<u32>,
        rank: Rank,
        scores_prompt: bool,
        block_size: usize,
        root: Option<BlockHash>,
    ) -> Self {
        Self {
            owner,
            tokens,
            blocks: Vec::new(),
            cached_tokens: 0,
            computed: 0,
            rank,
            waited: Duration::ZERO,
            overtaken: 0,
            is_ready: true,
            reached: 0,
            scores_prompt,
            block_size,
            hashes: Vec::from_iter(root),
        }
    }

    pub(super) fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Blocks still to be taken to hold the tokens known now.
    pub(super) fn missing_blocks(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size) - self.blocks.len()
    }

    pub(super) fn hash_full_blocks(&mut self, pool: &BlockPool) {
        let Some(&(mut parent)) = self.hashes.last() else { return };
        for block in self.tokens.chunks_exact(self.block_size).skip(self.hashes.len() - 1) {
            parent = pool.chain(parent, block);
            self.hashes.push(parent);
        }
    }

    /// The hashes of the blocks ahead that could come from the cache. The last token never can, since
    /// its logits are needed.
    pub(super) fn reusable(&self) -> &[BlockHash] {
        let end = if self.scores_prompt { self.reached } else { self.tokens.len() };
        let blocks = self.computed / self.block_size..end.min(self.tokens.len() - 1) / self.block_size;
        self.hashes.get(blocks.start + 1..blocks.end + 1).unwrap_or_default()
    }

    /// The hash of the block that it will fill next, if all that block's tokens are known.
    pub(super) fn next_hash(&self) -> Option<BlockHash> {
        self.hashes.get(self.computed / self.block_size + 1).copied()
    }

    /// Skips ahead over blocks that others have computed.
    pub(super) fn adopt_cached(&mut self, pool: &mut BlockPool) {
        while let Some(shared) = self.reusable().first().and_then(|&hash| pool.share(hash)) {
            pool.release(self.blocks.drain(self.computed / self.block_size..));
            self.blocks.push(shared);
            self.computed = self.blocks.len() * self.block_size;
            self.cached_tokens += self.computed.saturating_sub(self.reached);
            self.reached = self.reached.max(self.computed);
        }
    }

    /// Takes blocks for up to `len` more tokens, and gives the positions that got room.
    ///
    /// Blocks are published at once. Each layer writes a step's KV before it attends, so another sequence
    /// can use them in this very step.
    pub(super) fn advance(&mut self, len: usize, pool: &mut BlockPool) -> Range<usize> {
        let start = self.computed;
        let wanted = (start + len).div_ceil(self.block_size).saturating_sub(self.blocks.len());
        self.blocks.extend((0..wanted).map_while(|_| pool.allocate()));
        self.computed = (start + len).min(self.blocks.len() * self.block_size);
        self.reached = self.reached.max(self.computed);

        self.hash_full_blocks(pool);
        for block in start / self.block_size..self.computed / self.block_size {
            if let Some(&hash) = self.hashes.get(block + 1) {
                pool.publish(self.blocks[block], hash);
            }
        }
        start..self.computed
    }

    pub(super) fn release(&mut self, pool: &mut BlockPool) {
        pool.release(self.blocks.drain(..));
        self.computed = 0;
    }
}
