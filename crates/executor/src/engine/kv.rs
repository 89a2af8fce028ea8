//! Who holds which KV block, and which blocks can be found again by their contents.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use crate::KvCounts;

pub(crate) type BlockId = u32;

/// Identifies a full block's tokens, every token before them, and the salt.
///
/// 128 bits under a secret random key: a collision can be neither met by chance nor made by a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash([u64; 2]);

/// Every block is free, cached (unheld but findable), or in use.
pub(crate) struct BlockPool {
    key: RandomState,
    blocks: Vec<Block>,
    /// A stack, so that memory already touched is used before fresh memory.
    free: Vec<BlockId>,
    /// Unheld blocks with a hash, by when they were released.
    cached: BTreeMap<u64, BlockId>,
    by_hash: HashMap<BlockHash, BlockId>,
    releases: u64,
    /// The sum of every sequence's counts.
    pub(crate) counts: KvCounts,
}

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    hash: Option<BlockHash>,
    released: u64,
}

impl BlockPool {
    pub(crate) fn new(blocks: usize) -> Self {
        Self {
            key: RandomState::new(),
            blocks: vec![Block::default(); blocks],
            free: (0..blocks as BlockId).rev().collect(),
            cached: BTreeMap::new(),
            by_hash: HashMap::new(),
            releases: 0,
            counts: KvCounts::default(),
        }
    }

    pub(crate) fn total(&self) -> usize {
        self.blocks.len()
    }

    /// How many blocks could be allocated.
    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.cached.len()
    }

    /// How many could be allocated without evicting any.
    pub(crate) fn free(&self) -> usize {
        self.free.len()
    }

    /// The block after the pool's last, which is kept for probes.
    pub(crate) fn reserve(&self) -> BlockId {
        self.blocks.len() as BlockId
    }

    /// What the first block of a sequence chains from.
    pub(crate) fn root_hash(&self, salt: Option<&str>) -> BlockHash {
        BlockHash([0_u8, 1].map(|half| self.key.hash_one((half, salt))))
    }

    pub(crate) fn chain(&self, parent: BlockHash, tokens: &[u32]) -> BlockHash {
        BlockHash([2_u8, 3].map(|half| self.key.hash_one((half, parent, tokens))))
    }

    /// Takes a free block, or else evicts the cached one that has been unheld the longest.
    pub(crate) fn allocate(&mut self) -> Option<BlockId> {
        let id = self.free.pop().or_else(|| self.cached.pop_first().map(|(_, id)| id))?;
        let block = &mut self.blocks[id as usize];
        if let Some(hash) = block.hash.take() {
            self.by_hash.remove(&hash);
        }
        block.holders = 1;
        Some(id)
    }

    /// Makes a full block findable, unless its twin already is.
    pub(crate) fn publish(&mut self, id: BlockId, hash: BlockHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    /// Whether a block with this hash is in use, so that sharing it would cost nothing.
    pub(crate) fn is_held(&self, hash: BlockHash) -> bool {
        self.by_hash.get(&hash).is_some_and(|&id| self.blocks[id as usize].holders > 0)
    }

    /// How many of these blocks would become available if this one holder gave them back.
    pub(crate) fn held_alone(&self, table: &[BlockId]) -> usize {
        table.iter().filter(|&&id| self.blocks[id as usize].holders == 1).count()
    }

    /// Takes a share in the block with this hash, if there is one.
    pub(crate) fn share(&mut self, hash: BlockHash) -> Option<BlockId> {
        let id = *self.by_hash.get(&hash)?;
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.cached.remove(&block.released);
        }
        block.holders += 1;
        Some(id)
    }

    /// Gives back part of a block table. Its tail is evicted first, since a block is useless without those before it.
    pub(crate) fn release(&mut self, table: impl DoubleEndedIterator<Item = BlockId>) {
        for id in table.rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            match (block.holders, block.hash) {
                (0, Some(_)) => {
                    self.releases += 1;
                    block.released = self.releases;
                    self.cached.insert(self.releases, id);
                }
                (0, None) => self.free.push(id),
                _ => {}
            }
        }
    }

    /// Panics unless the pool's books agree with the blocks that sequences hold.
    #[cfg(test)]
    pub(crate) fn audit(&self, held: impl Iterator<Item = BlockId>) {
        let mut holders = vec![0; self.total()];
        held.filter(|&id| id != self.reserve()).for_each(|id| holders[id as usize] += 1);
        assert_eq!(holders, self.blocks.iter().map(|block| block.holders).collect::<Vec<_>>());
        let mut unheld: Vec<_> = self.free.iter().chain(self.cached.values()).map(|&id| id as usize).collect();
        unheld.sort_unstable();
        assert_eq!(unheld, (0..self.total()).filter(|&id| holders[id] == 0).collect::<Vec<_>>());
    }
}
