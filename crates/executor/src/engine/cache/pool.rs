//! The block pool: reference counts, and the prefix index that finds blocks by their contents. Slots of recurrent state
//! are managed as blocks too.

use std::collections::{BTreeMap, HashMap};

use super::hash::BlockKey;

pub(crate) type BlockId = u32;

/// Every block is in one of three states: in use, cached (nobody holds it, but it can be found), or free.
pub(super) struct BlockPool {
    blocks: Vec<Block>,
    /// A stack, so that memory already touched is used before fresh memory.
    free: Vec<BlockId>,
    /// The cached blocks, by when they were released. The first is evicted first.
    cached: BTreeMap<u64, BlockId>,
    /// The prefix index.
    by_key: HashMap<BlockKey, BlockId>,
    /// Counts releases, and so serves as a clock.
    releases: u64,
    /// A separate clock for demoted blocks, which are evicted first.
    demotions: u64,
    /// The evictions that the caller has not collected yet, or `None` if evictions are not recorded.
    evictions: Option<Vec<(BlockKey, BlockId)>>,
}

/// The release clock starts here, so that every demoted block sorts before every normally released one.
const FIRST_RELEASE: u64 = u64::MAX / 2;

#[derive(Clone, Default)]
struct Block {
    ref_count: u32,
    /// Set while the prefix index leads to this block.
    key: Option<BlockKey>,
    released_at: u64,
}

impl BlockPool {
    pub(super) fn new(blocks: usize) -> Self {
        Self {
            blocks: vec![Block::default(); blocks],
            free: (0..blocks as BlockId).rev().collect(),
            cached: BTreeMap::new(),
            by_key: HashMap::new(),
            releases: FIRST_RELEASE,
            demotions: 0,
            evictions: None,
        }
    }

    pub(super) fn total(&self) -> usize {
        self.blocks.len()
    }

    /// How many blocks could be allocated.
    pub(super) fn available(&self) -> usize {
        self.free.len() + self.cached.len()
    }

    /// How many could be allocated without evicting any.
    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    /// Takes a free block, or else evicts the least recently used. One must be [`available`](Self::available).
    pub(super) fn allocate(&mut self) -> BlockId {
        let id = match self.free.pop() {
            Some(id) => id,
            None => self.cached.pop_first().expect("the caller has checked that a block is available").1,
        };
        let block = &mut self.blocks[id as usize];
        if let Some(key) = block.key.take() {
            self.by_key.remove(&key);
            if let Some(evictions) = self.evictions.as_mut().filter(|_| block.released_at > FIRST_RELEASE) {
                evictions.push((key, id));
            }
        }
        block.ref_count = 1;
        id
    }

    /// Enters a full block, which the caller holds, in the prefix index.
    ///
    /// Another block may have the same contents. If that one is in use, it keeps its entry. If it is only cached, this
    /// one replaces it, so that a prefix which has just been computed again is not the next to be evicted.
    pub(super) fn publish(&mut self, id: BlockId, key: BlockKey) {
        if let Some(twin_id) = self.find(key) {
            let twin = &mut self.blocks[twin_id as usize];
            if twin.ref_count > 0 {
                return;
            }
            twin.key = None;
            self.cached.remove(&twin.released_at);
            self.free.push(twin_id);
        }
        self.by_key.insert(key, id);
        self.blocks[id as usize].key = Some(key);
    }

    pub(super) fn find(&self, key: BlockKey) -> Option<BlockId> {
        self.by_key.get(&key).copied()
    }

    pub(super) fn is_published(&self, id: BlockId) -> bool {
        self.blocks[id as usize].key.is_some()
    }

    /// Demotes the block with this key, if it is cached and not in use, so that it is evicted before all normally
    /// released blocks.
    pub(super) fn evict_first(&mut self, key: BlockKey) {
        let Some(id) = self.find(key).filter(|&id| self.ref_count(id) == 0) else { return };
        let block = &mut self.blocks[id as usize];
        self.cached.remove(&block.released_at);
        self.demotions += 1;
        block.released_at = self.demotions;
        self.cached.insert(self.demotions, id);
    }

    /// Whether a block with this key exists and has not been demoted.
    pub(super) fn is_worth_keeping(&self, key: BlockKey) -> bool {
        self.find(key)
            .map(|id| &self.blocks[id as usize])
            .is_some_and(|block| block.ref_count > 0 || block.released_at > FIRST_RELEASE)
    }

    /// Makes a block that has been found the most recently used.
    pub(super) fn touch(&mut self, id: BlockId) {
        self.share(id);
        self.release(id);
    }

    /// Starts recording evictions, except those of demoted blocks.
    pub(super) fn record_evictions(&mut self) {
        self.evictions = Some(Vec::new());
    }

    pub(super) fn take_evictions(&mut self) -> Vec<(BlockKey, BlockId)> {
        self.evictions.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// How many blocks are in the prefix index, whether or not they are in use.
    pub(super) fn published(&self) -> usize {
        self.by_key.len()
    }

    /// How many sequences hold a block.
    pub(super) fn ref_count(&self, id: BlockId) -> u32 {
        self.blocks[id as usize].ref_count
    }

    /// Adds a reference to a block that was found in the prefix index.
    pub(super) fn share(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.cached.remove(&block.released_at);
        }
        block.ref_count += 1;
    }

    /// Drops a reference to a block. After the last reference, the block becomes cached if it was published, and
    /// otherwise free.
    pub(super) fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        if block.ref_count > 0 {
            return;
        }
        if block.key.is_some() {
            self.releases += 1;
            block.released_at = self.releases;
            self.cached.insert(self.releases, id);
        } else {
            self.free.push(id);
        }
    }

    /// Panics unless the reference counts, the free list and the index agree with the blocks that sequences hold.
    #[cfg(test)]
    pub(super) fn audit(&self, held: impl Iterator<Item = BlockId>) {
        let mut holders = vec![0; self.total()];
        for id in held {
            holders[id as usize] += 1;
        }
        assert_eq!(holders, self.blocks.iter().map(|block| block.ref_count).collect::<Vec<_>>());
        let mut unheld: Vec<_> = self.free.iter().chain(self.cached.values()).map(|&id| id as usize).collect();
        unheld.sort_unstable();
        assert_eq!(unheld, (0..self.total()).filter(|&id| holders[id] == 0).collect::<Vec<_>>());
        assert!(self.by_key.iter().all(|(&key, &id)| self.blocks[id as usize].key == Some(key)));
        assert!(self.free.iter().all(|&id| self.blocks[id as usize].key.is_none()));
    }
}
