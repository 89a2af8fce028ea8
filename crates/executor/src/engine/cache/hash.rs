//! How a block is known by its contents. Whatever changes a block's KV must enter its hash here.

use std::hash::{BuildHasher, RandomState};

/// Identifies a full block's tokens, every token before them, and the request's salt.
///
/// It has 128 bits and a secret random key, so a collision can be neither met by chance nor made by a client. That is
/// why tokens need not be compared on a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash([u64; 2]);

/// What the prefix index knows a block by. The same tokens have a different block in each group of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BlockKey {
    pub(super) hash: BlockHash,
    pub(super) group: u32,
}

#[derive(Default)]
pub(super) struct BlockHasher(RandomState);

impl BlockHasher {
    /// What the first block of a sequence chains from.
    pub(super) fn root(&self, salt: Option<&str>) -> BlockHash {
        BlockHash([0_u8, 1].map(|half| self.0.hash_one((half, salt))))
    }

    /// The same for a long sequence, whose KV differs from that of a short one with this `root`.
    pub(super) fn long_root(&self, root: BlockHash) -> BlockHash {
        BlockHash([4_u8, 5].map(|half| self.0.hash_one((half, root))))
    }

    /// The hash of a block with these tokens that follows `parent`.
    pub(super) fn chain(&self, parent: BlockHash, tokens: &[u32]) -> BlockHash {
        BlockHash([2_u8, 3].map(|half| self.0.hash_one((half, parent, tokens))))
    }
}
