//! Content hashes of KV blocks. Everything that affects a block's KV must be included in its hash here.

use sha2::{Digest, Sha256};

use crate::Image;

/// Identifies a full block's tokens, every token and image before them, the request's salt and adapter, and what computed its KV.
///
/// The hash is SHA-256, so collisions neither happen by chance nor can be crafted by a client. That is why tokens need
/// not be compared on a hit. Hashes are the same in every process, so blocks can be found again after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash(pub(crate) [u8; 32]);

/// A block's key in the prefix index. The same tokens have a different block in each group of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockKey {
    pub(crate) hash: BlockHash,
    pub(crate) group: u32,
}

impl BlockKey {
    const STATE_GROUP: u32 = u32::MAX;

    /// The key of the recurrent state at the end of the block with this hash.
    pub(crate) fn of_snapshot(hash: BlockHash) -> Self {
        Self { hash, group: Self::STATE_GROUP }
    }

    pub(crate) fn is_snapshot(self) -> bool {
        self.group == Self::STATE_GROUP
    }
}

impl BlockHash {
    /// The parent hash of a sequence's first block. `self` identifies the model and the kernels.
    pub(super) fn root(self, salt: Option<&str>) -> Self {
        match salt {
            None => self.followed_by(b'n', &[]),
            Some(salt) => self.followed_by(b's', salt.as_bytes()),
        }
    }

    /// Derives the root hash of a sequence that uses the LoRA adapter with this digest.
    pub(super) fn adapted_root(self, adapter: [u8; 32]) -> Self {
        self.followed_by(b'a', &adapter)
    }

    /// Derives the root hash of a long-context sequence, whose KV differs from that of a short sequence with this root.
    pub(super) fn long_root(self) -> Self {
        self.followed_by(b'l', &[])
    }

    /// Mixes in an image that begins in the next block, and returns that block's parent hash.
    pub(super) fn with_image(self, image: &Image) -> Self {
        let place = [image.tokens.start as u64, image.tokens.end as u64];
        self.followed_by(b'i', &[&image.pixels.digest(), bytemuck::cast_slice(&place)].concat())
    }

    /// The hash of the next block, which has these tokens.
    pub(super) fn chain(self, tokens: &[u32]) -> Self {
        self.followed_by(b't', bytemuck::cast_slice(tokens))
    }

    /// `kind` is a domain separator: equal bytes with different meanings get different hashes.
    fn followed_by(self, kind: u8, bytes: &[u8]) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update([kind]).chain_update(bytes).finalize().into())
    }
}
