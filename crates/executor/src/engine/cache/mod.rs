//! The KV cache, as the host sees it: which blocks each sequence holds, and which can be reused.
//!
//! A model's layers are divided into groups. The layers of a group need the same tokens: all of them, or those in a
//! sliding window. A sequence has a block table for each group. Every group allocates from one pool, so a block that
//! leaves a sliding window can be reused by any group of any sequence.
//!
//! Recurrent layers form one more group. Their state has a fixed size that is very different from a block's, so it has
//! a pool of its own: see `states`.
//!
//! The scheduler asks [`KvManager`] what fits, and never learns what kinds of cache there are.

mod hash;
mod layout;
mod pool;
mod prefix;
mod states;
mod table;
mod tiers;

pub(crate) use self::hash::{BlockHash, BlockKey};
pub(crate) use self::layout::{CacheLayout, KvType};
pub(crate) use self::pool::BlockId;
use self::pool::BlockPool;
pub(crate) use self::prefix::{Destination, Import};
pub(crate) use self::states::StateConfig;
use self::states::{SequenceStates, StatePool};
use self::table::BlockTable;
pub(crate) use self::table::CacheKind;
use self::tiers::{Awaited, LowerTiers};
use crate::{Image, KvCounts, Request, Status};

/// The sizes that a [`KvManager`] works with.
#[derive(Clone, Debug)]
pub(crate) struct CacheConfig {
    /// The kind of each group of layers.
    pub(crate) groups: Vec<CacheKind>,
    /// The pool has this many blocks for each group. That is enough for the longest sequence even if it never releases
    /// a block, so the oldest sequence can always finish.
    pub(crate) blocks_per_group: usize,
    /// Tokens in a block.
    pub(crate) block_size: usize,
    /// The most tokens of one sequence in a step.
    pub(crate) max_step_tokens: usize,
    /// Whether full blocks are shared between sequences.
    pub(crate) reuse_blocks: bool,
    /// If set, a sequence with more tokens than this counts as long. A long sequence's KV differs from a short one's at
    /// every position, so the two share no blocks, and a sequence that grows past this length is recomputed.
    pub(crate) short_context: Option<usize>,
    /// Set for a model with recurrent layers.
    pub(crate) states: Option<StateConfig>,
}

impl CacheConfig {
    /// How many blocks the device must allocate: the pool's, followed by one per group that is reserved for health
    /// probes.
    pub(crate) fn device_blocks(&self) -> usize {
        self.blocks_per_group.saturating_add(1).saturating_mul(self.groups.len())
    }
}

/// Allocates KV blocks to sequences. Its counts are in pool blocks, except in metrics: see [`report`](Self::report).
pub(crate) struct KvManager {
    config: CacheConfig,
    pool: BlockPool,
    states: Option<StatePool>,
    tiers: Option<LowerTiers>,
    /// The hash that all sequences' hash chains start from. If the cache is persistent, it identifies the model and the
    /// kernels.
    origin: BlockHash,
    /// The sum of every sequence's counts.
    counts: KvCounts,
}

/// One sequence's part of the cache.
pub(crate) struct SequenceKv {
    /// One block table for each group. All have the same length.
    tables: Vec<BlockTable>,
    /// The sliding-window blocks at the end of a prefix that this sequence shares with other running sequences. See
    /// `pin_windows`.
    pinned: Vec<BlockId>,
    states: SequenceStates,
    awaited: Awaited,
    /// The parent hash of the first block, or `None` if prefix caching is off.
    root_hash: Option<BlockHash>,
    /// The sequence's images. They are hashed too, since their placeholder tokens do not identify their contents.
    images: Vec<Image>,
    /// The hash of each block whose tokens are all known.
    hashes: Vec<BlockHash>,
    /// Whether the sequence holds the blocks reserved for health probes, which are outside the pool.
    has_probe_blocks: bool,
    /// Whether its KV is that of a long sequence. See [`CacheConfig::short_context`].
    is_long: bool,
    /// Whether the sequence imports KV from another worker. That worker may use different kernels, so none of this
    /// sequence's KV is saved to disk.
    is_imported: bool,
    counts: KvCounts,
}

impl SequenceKv {
    /// The length of each of its block tables.
    pub(crate) fn table_len(&self) -> usize {
        self.tables[0].entries().len()
    }

    /// The table of each group in turn, as a device takes them.
    pub(crate) fn block_tables(&self) -> Vec<BlockId> {
        let mut entries = Vec::with_capacity(self.tables.len() * self.table_len());
        for table in &self.tables {
            entries.extend_from_slice(table.entries());
        }
        entries
    }

    /// Each group's block at this index of the tables. `None` if any of them is not held.
    pub(crate) fn blocks_at(&self, index: usize) -> Option<Vec<BlockId>> {
        self.tables.iter().map(|table| table.get(index)).collect()
    }

    /// The blocks of the pool that it holds.
    pub(crate) fn held_blocks(&self) -> impl Iterator<Item = BlockId> {
        let tables = if self.has_probe_blocks { &[] } else { &self.tables[..] };
        tables.iter().flat_map(BlockTable::held).chain(&self.pinned).copied()
    }

    pub(crate) fn has_probe_blocks(&self) -> bool {
        self.has_probe_blocks
    }

    pub(crate) fn is_long(&self) -> bool {
        self.is_long
    }

    /// The hash of the block at this index, if its tokens are all known and blocks are reused.
    pub(crate) fn hash(&self, index: usize) -> Option<BlockHash> {
        self.hashes.get(index).copied()
    }

    /// The key of a group's block at this index, which must have a hash.
    fn key(&self, group: usize, index: usize) -> BlockKey {
        BlockKey { hash: self.hashes[index], group: group as u32 }
    }

    pub(crate) fn counts(&self) -> KvCounts {
        self.counts
    }
}

impl KvManager {
    pub(crate) fn new(config: CacheConfig) -> Self {
        let pool = BlockPool::new(config.blocks_per_group * config.groups.len());
        let states = config.states.map(StatePool::new);
        Self { config, pool, states, tiers: None, origin: BlockHash::default(), counts: KvCounts::default() }
    }

    /// Sets the origin hash, so that this cache's keys differ from those of a cache with any other `origin`. Call it
    /// before creating any sequence.
    pub(crate) fn set_origin(&mut self, origin: BlockHash) {
        self.origin = origin;
    }

    pub(crate) fn block_size(&self) -> usize {
        self.config.block_size
    }

    /// Creates the empty cache state of a request.
    pub(crate) fn new_sequence(&self, request: &Request) -> SequenceKv {
        let mut kv = self.new_salted_sequence(request.cache_salt.as_deref(), request.prompt.len());
        if !request.imported_kv.0.is_empty() {
            // Leave the cache's origin out of the root hash, so that other sequences cannot build on imported KV and
            // save the result to disk.
            kv.root_hash = kv.root_hash.map(|_| BlockHash::default().root(request.cache_salt.as_deref()));
            kv.is_imported = true;
        }
        kv.images.clone_from(&request.images);
        if let Some(adapter) = &request.adapter {
            kv.root_hash = kv.root_hash.map(|root| root.adapted_root(adapter.digest()));
        }
        self.fit_length(&mut kv, request.prompt.len());
        // An export includes every block of the prompt, so a sequence that will export releases no blocks before it
        // ends.
        if request.export_kv {
            kv.tables.fill_with(|| BlockTable::new(CacheKind::Full, self.config.block_size));
            kv.states = SequenceStates::new(request.prompt.len(), true);
        }
        kv
    }

    /// Creates the empty cache state of a sequence that exports nothing. It shares blocks only with sequences that have
    /// the same salt.
    pub(crate) fn new_salted_sequence(&self, salt: Option<&str>, prompt_len: usize) -> SequenceKv {
        let new_table = |&kind: &CacheKind| BlockTable::new(kind, self.config.block_size);
        SequenceKv {
            tables: self.config.groups.iter().map(new_table).collect(),
            root_hash: self.config.reuse_blocks.then(|| self.origin.root(salt)),
            pinned: Vec::new(),
            awaited: None,
            states: SequenceStates::new(prompt_len, false),
            images: Vec::new(),
            hashes: Vec::new(),
            has_probe_blocks: false,
            is_long: false,
            is_imported: false,
            counts: KvCounts::default(),
        }
    }

    /// The longest that a sequence can grow before its current KV becomes invalid.
    pub(crate) fn valid_until(&self, kv: &SequenceKv) -> usize {
        self.config.short_context.filter(|_| !kv.is_long).unwrap_or(usize::MAX)
    }

    /// Marks a sequence as long if `tokens` exceeds the short context. The sequence must hold no blocks.
    pub(crate) fn fit_length(&self, kv: &mut SequenceKv, tokens: usize) {
        if tokens <= self.valid_until(kv) {
            return;
        }
        debug_assert_eq!(kv.table_len(), 0);
        kv.is_long = true;
        kv.root_hash = kv.root_hash.map(BlockHash::long_root);
        kv.hashes.clear();
    }

    /// How many blocks could be allocated, if need be by evicting cached ones.
    pub(crate) fn available_blocks(&self) -> usize {
        self.pool.available()
    }

    /// Whether this many sequences could each be given one more block in every group, and one more slot of state.
    pub(crate) fn has_room_for_rows(&self, sequences: usize) -> bool {
        let has_states = self.states.as_ref().is_none_or(|states| states.slots.available() >= sequences);
        has_states && self.pool.available() >= sequences * self.config.groups.len()
    }

    /// The most blocks that a sequence needs at once, beyond those that it holds now, to reach `tokens` tokens.
    pub(crate) fn missing_blocks(&self, kv: &SequenceKv, tokens: usize) -> usize {
        self.blocks_to_grow(kv, kv.table_len(), tokens)
    }

    /// Like `missing_blocks`, for block tables that have `table_len` entries.
    fn blocks_to_grow(&self, kv: &SequenceKv, table_len: usize, tokens: usize) -> usize {
        let entries = tokens.div_ceil(self.config.block_size).saturating_sub(table_len);
        kv.tables.iter().map(|table| table.peak_growth(entries, self.config.max_step_tokens)).sum()
    }

    /// How many blocks would become available if this sequence released all of its blocks.
    pub(crate) fn exclusive_blocks(&self, kv: &SequenceKv) -> usize {
        kv.held_blocks().filter(|&block| self.pool.ref_count(block) == 1).count()
    }

    /// How many positions a sequence would have room for, if it were given this many more blocks.
    pub(crate) fn room_with(&self, kv: &SequenceKv, more_blocks: usize) -> usize {
        (kv.table_len() + more_blocks / kv.tables.len()) * self.config.block_size
    }

    /// Allocates blocks for the positions up to `end`, or as many as the pool has. Returns the end of the positions
    /// that got room.
    pub(crate) fn allocate(&mut self, kv: &mut SequenceKv, end: usize) -> usize {
        let end = end.min(self.room_with(kv, self.pool.available()));
        let entries = end.div_ceil(self.config.block_size).saturating_sub(kv.table_len());
        self.count_allocation(kv, entries * kv.tables.len());
        for table in &mut kv.tables {
            for _ in 0..entries {
                table.push(self.pool.allocate());
            }
        }
        end
    }

    /// Assigns the reserved probe blocks to a health probe. No other sequence may be holding them.
    pub(crate) fn lend_probe_blocks(&self, kv: &mut SequenceKv) {
        for (block, table) in (self.pool.total() as BlockId..).zip(&mut kv.tables) {
            table.push(block);
        }
        kv.has_probe_blocks = true;
    }

    /// Releases everything that a sequence no longer needs once `computed` tokens are in the cache.
    ///
    /// The step that computes those tokens must have been submitted, since a later step may overwrite what is released.
    /// Until it is overwritten it stays cached, for prompts that share a prefix with this one.
    pub(crate) fn settle(&mut self, kv: &mut SequenceKv, computed: usize) {
        self.slide_windows(kv, computed);
        self.settle_states(kv, computed);
    }

    /// Releases the blocks that are outside their sliding windows once `computed` tokens are in the cache.
    fn slide_windows(&mut self, kv: &mut SequenceKv, computed: usize) {
        if kv.has_probe_blocks {
            return;
        }
        for table in &mut kv.tables {
            table.slide(computed, &mut self.pool);
        }
    }

    /// Releases the blocks that hold none of the first `tokens` positions.
    pub(crate) fn truncate(&mut self, kv: &mut SequenceKv, tokens: usize) {
        // Release the last blocks first, so that they are evicted first: a block is useless without the blocks before
        // it.
        while kv.table_len() > tokens.div_ceil(self.config.block_size) {
            for table in &mut kv.tables {
                if let Some(block) = table.pop()
                    && !kv.has_probe_blocks
                {
                    self.pool.release(block);
                }
            }
        }
    }

    /// Releases everything that a sequence holds. `computed` is how many of its tokens have been computed by submitted
    /// steps.
    pub(crate) fn free(&mut self, kv: &mut SequenceKv, computed: usize) {
        self.settle_states(kv, computed);
        self.free_states(kv);
        self.save_later(kv, computed);
        kv.awaited = None;
        self.truncate(kv, 0);
        self.unpin_windows(kv);
        kv.has_probe_blocks = false;
    }

    /// Adds to the metrics of a sequence, and to those of the pool if the sequence is using it.
    pub(crate) fn count(&mut self, kv: &mut SequenceKv, counts: KvCounts) {
        kv.counts += counts;
        if !kv.has_probe_blocks {
            self.counts += counts;
        }
    }

    /// Counts blocks that are about to be allocated.
    fn count_allocation(&mut self, kv: &mut SequenceKv, blocks: usize) {
        let allocated = self.as_reported(blocks);
        let new = self.as_reported(blocks.min(self.pool.free()));
        self.count(kv, KvCounts { allocated, new, ..KvCounts::default() });
    }

    /// Writes the pool's metrics.
    ///
    /// In metrics, a block means `block_size` tokens of the whole model, which is one pool block for each group. So the
    /// block count times the block size is the pool's size in tokens, however the layers are grouped.
    pub(crate) fn report(&self, status: &mut Status) {
        status.kv = self.counts;
        status.kv_blocks_total = self.config.blocks_per_group;
        status.kv_blocks_used = self.as_reported(self.pool.total() - self.pool.available());
        if let Some(StatePool { slots, .. }) = &self.states {
            status.state_slots_total = slots.total();
            status.state_slots_used = slots.total() - slots.available();
            status.state_snapshots = slots.published();
        }
        if let Some(tiers) = &self.tiers {
            tiers.report(status);
        }
    }

    fn as_reported(&self, blocks: usize) -> usize {
        blocks.div_ceil(self.config.groups.len())
    }

    /// Panics unless the pool agrees with what these sequences, and no others, hold.
    #[cfg(test)]
    pub(crate) fn audit<'a>(&self, sequences: impl Iterator<Item = &'a SequenceKv> + Clone) {
        if let Some(states) = &self.states {
            states.slots.audit(sequences.clone().flat_map(|kv| kv.states.held_slots()));
        }
        self.pool.audit(sequences.flat_map(SequenceKv::held_blocks));
    }
}
