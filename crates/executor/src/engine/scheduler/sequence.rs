//! A request as the scheduler sees it: tokens, and how many of them the cache holds.

use std::ops::Range;
use std::time::Duration;

use super::Import;
use super::rank::Rank;
use crate::engine::kv::{BlockHash, BlockId, BlockPool};
use crate::{Class, KvBlocks, KvCounts, Request};

pub(crate) struct Sequence<T> {
    /// Whatever the engine keeps with the sequence.
    pub(crate) owner: T,
    /// The prompt, then the output.
    pub(crate) tokens: Vec<u32>,
    /// If set, the last of `tokens` only holds the place of what this pick of the step in flight will give.
    pub(crate) awaited: Option<usize>,
    pub(crate) blocks: Vec<BlockId>,
    /// Prompt tokens that were never computed for this sequence, because the cache had them.
    pub(crate) cached_tokens: usize,
    pub(crate) kv: KvCounts,
    pub(crate) prompt_len: usize,
    /// Whether it is a probe that is small enough for the reserved slot and block.
    pub(super) fits_reserve: bool,
    /// Whether it has them.
    pub(super) has_reserve: bool,
    /// Tokens whose KV is in `blocks`, or will be once the planned step has run.
    pub(super) computed: usize,
    /// Its place in the queue: lower goes first.
    pub(super) rank: Rank,
    /// How long it has been in the queue or left out of steps, in all.
    pub(super) waited: Duration,
    /// How many later arrivals were admitted while it waited for blocks.
    pub(super) overtaken: usize,
    /// Whether it can take part in the step being planned.
    pub(super) is_ready: bool,
    /// Whether it could have, and the last plan had no room for it.
    pub(super) was_left_out: bool,
    /// The furthest that `computed` has ever been. Work below it is being redone after a preemption.
    reached: usize,
    /// Whether every prompt position needs its logits, which the cache does not hold.
    scores_prompt: bool,
    /// Its first blocks as another executor computed them, until they have been used.
    imported: KvBlocks,
    block_size: usize,
    /// The root, then the hash of each full block. Empty when blocks are not reused.
    hashes: Vec<BlockHash>,
}

impl<T> Sequence<T> {
    pub(super) fn new(owner: T, request: &Request, rank: Rank, block_size: usize, root: Option<BlockHash>) -> Self {
        let prompt_len = request.prompt.len();
        let fits_reserve = request.class == Class::Probe
            && prompt_len.saturating_add(request.max_tokens) <= Request::PROBE_TOKENS.min(block_size);
        Self {
            owner,
            tokens: request.prompt.to_vec(),
            awaited: None,
            kv: KvCounts::default(),
            prompt_len,
            fits_reserve,
            has_reserve: false,
            blocks: Vec::new(),
            cached_tokens: 0,
            computed: 0,
            rank,
            waited: Duration::ZERO,
            overtaken: 0,
            is_ready: true,
            was_left_out: false,
            reached: 0,
            scores_prompt: request.prompt_logprobs.is_some(),
            imported: if request.prompt_logprobs.is_some() { KvBlocks::default() } else { request.imported_kv.clone() },
            block_size,
            hashes: Vec::from_iter(root),
        }
    }

    /// Lets the next step be planned as if `pick` had been read.
    pub(crate) fn await_token(&mut self, pick: usize) {
        self.tokens.push(0);
        self.awaited = Some(pick);
    }

    /// Undoes that, so that the token can take its place. True if there was anything to undo.
    pub(crate) fn stop_awaiting(&mut self) -> bool {
        self.awaited.take().and_then(|_| self.tokens.pop()).is_some()
    }

    pub(super) fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Whether it has been preempted, if it is waiting.
    pub(super) fn has_run(&self) -> bool {
        self.reached > 0
    }

    /// Blocks still to be taken to hold the tokens known now.
    pub(super) fn missing_blocks(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size) - self.blocks.len()
    }

    pub(super) fn hash_full_blocks(&mut self, pool: &BlockPool) {
        let Some(&(mut parent)) = self.hashes.last() else { return };
        let known = &self.tokens[..self.tokens.len() - usize::from(self.awaited.is_some())];
        for block in known.chunks_exact(self.block_size).skip(self.hashes.len() - 1) {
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
            self.reach(pool, true);
        }
    }

    /// Skips ahead over the imported blocks, as far as the pool has room. False if some are left.
    pub(super) fn adopt_imported(&mut self, pool: &mut BlockPool, imports: &mut Vec<Import>) -> bool {
        for index in self.computed / self.block_size..self.imported.0.len() {
            if self.make_room(self.block_size, pool) < self.block_size {
                return false;
            }
            imports.push(Import { from: self.imported.clone(), index, to: self.blocks[index] });
            self.computed += self.block_size;
            self.reach(pool, true);
            self.publish_from(index * self.block_size, pool);
        }
        true
    }

    /// Those of its blocks that are full.
    pub(crate) fn computed_blocks(&self) -> &[BlockId] {
        &self.blocks[..self.computed / self.block_size]
    }

    /// Counts the reused tokens, and the blocks of the prompt, that `computed` has entered for the first time.
    fn reach(&mut self, pool: &mut BlockPool, is_reused: bool) {
        if is_reused {
            self.cached_tokens += self.computed.saturating_sub(self.reached);
        }
        let blocks = |tokens: usize| tokens.min(self.prompt_len).div_ceil(self.block_size);
        let entered = blocks(self.computed).saturating_sub(blocks(self.reached));
        let (reused, missed) = if is_reused { (entered, 0) } else { (0, entered) };
        self.count(pool, KvCounts { reused, missed, ..KvCounts::default() });
        self.reached = self.reached.max(self.computed);
    }

    fn count(&mut self, pool: &mut BlockPool, counts: KvCounts) {
        self.kv += counts;
        if !self.has_reserve {
            pool.counts += counts;
        }
    }

    /// Takes blocks for up to `len` tokens past those computed, and gives how many got room.
    pub(super) fn make_room(&mut self, len: usize, pool: &mut BlockPool) -> usize {
        let (held, free) = (self.blocks.len(), pool.free());
        self.blocks.extend((held..(self.computed + len).div_ceil(self.block_size)).map_while(|_| pool.allocate()));
        let allocated = self.blocks.len() - held;
        self.count(pool, KvCounts { allocated, new: allocated.min(free), ..KvCounts::default() });
        len.min(self.blocks.len() * self.block_size - self.computed)
    }

    /// Takes blocks for up to `len` more tokens, and gives the positions that got room.
    ///
    /// Blocks are published at once. Each layer writes a step's KV before it attends, so another sequence
    /// can use them in this very step.
    pub(super) fn advance(&mut self, len: usize, pool: &mut BlockPool) -> Range<usize> {
        if !self.imported.0.is_empty() {
            self.imported = KvBlocks::default();
        }
        let start = self.computed;
        self.computed += self.make_room(len, pool);
        self.reach(pool, false);
        self.publish_from(start, pool);
        start..self.computed
    }

    /// Publishes the computed blocks from the one that holds `start`, as far as their tokens are known.
    pub(super) fn publish_from(&mut self, start: usize, pool: &mut BlockPool) {
        self.hash_full_blocks(pool);
        for block in start / self.block_size..self.computed / self.block_size {
            if let Some(&hash) = self.hashes.get(block + 1) {
                pool.publish(self.blocks[block], hash);
            }
        }
    }

    /// Keeps the KV of the draft tokens that have joined `tokens`, and gives back the blocks of the rest.
    pub(super) fn settle(&mut self, pool: &mut BlockPool) {
        self.advance(self.remaining().saturating_sub(1), pool);
        // The newest token is about to need its block, if it has one.
        pool.release(self.blocks.drain(self.tokens.len().div_ceil(self.block_size).min(self.blocks.len())..));
    }

    pub(super) fn release(&mut self, pool: &mut BlockPool) {
        if std::mem::take(&mut self.has_reserve) {
            self.blocks.clear();
        }
        pool.release(self.blocks.drain(..));
        self.computed = 0;
    }
}
