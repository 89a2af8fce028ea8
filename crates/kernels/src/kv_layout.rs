//! The shape of a paged KV cache.

use crate::{DeviceError, Dtype, KvIntegers};

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads; a multiple of `kv`.
    pub query: usize,
    /// Key heads, and as many value heads.
    pub kv: usize,
    /// Elements in a head; even.
    pub dim: usize,
}

impl Heads {
    /// How many query heads share a KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The width of all the query heads.
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    /// The width of a fused query, key and value row.
    pub fn qkv_width(self) -> usize {
        (self.query + 2 * self.kv) * self.dim
    }
}

/// The shape of a KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayout {
    /// Decoder layers.
    pub layers: usize,
    /// Attention heads in each layer.
    pub heads: Heads,
    /// Blocks in the pool.
    pub blocks: usize,
    /// Tokens in a block; a multiple of [`Self::TOKEN_GRANULE`].
    pub tokens_per_block: usize,
    /// How keys and values are stored.
    pub dtype: Dtype,
}

impl KvLayout {
    /// Kernels read keys in runs of this many, so a block holds a whole number of runs.
    pub const TOKEN_GRANULE: usize = 32;

    /// Refuses a layout that kernels cannot index: one that is empty, ragged, or so large that offsets would overflow.
    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        let Self { layers, heads, blocks, tokens_per_block, .. } = *self;
        let is_well_formed = [layers, heads.query, heads.kv, heads.dim, tokens_per_block].iter().all(|&size| size > 0)
            && heads.query.is_multiple_of(heads.kv)
            && heads.dim.is_multiple_of(2)
            && tokens_per_block.is_multiple_of(Self::TOKEN_GRANULE);
        if !is_well_formed {
            return Err(DeviceError::Unsupported(format!("no KV pool can have the layout {self:?}")));
        }
        DeviceError::check_extent(&[layers, heads.kv, heads.dim, blocks, tokens_per_block])?;
        DeviceError::check_extent(&[heads.query, heads.dim])
    }

    /// Where in the pool, counted in tokens, a sequence with these `blocks` keeps `position`.
    pub(crate) fn slot(&self, blocks: &[u32], position: usize) -> usize {
        blocks[position / self.tokens_per_block] as usize * self.tokens_per_block + position % self.tokens_per_block
    }
}

/// The shape of a KV pool whose layers are divided into groups, each with block tables of its own.
///
/// All groups draw on one pool of equal blocks. A block holds the layers of one group at a time, so its size is the
/// largest [`block_bytes`](crate::Device::block_bytes) of the groups' layouts. A sequence can therefore give back the
/// blocks of its sliding-window layers while it keeps those of its other layers, and groups may differ in their heads.
///
/// This is only for layers that keep something for each token. Recurrent state has [a pool](crate::StateLayout) of its own.
///
/// Two things change for the operations that are handed such a pool:
///
/// - Layers are numbered through the groups in order. [`layer`](Self::layer) finds the group of a number.
/// - [`Sequence::blocks`](crate::Sequence::blocks) holds each group's block table in turn, all equally long.
///   An entry whose positions are outside the attention window of every row of the step may name any block of the
///   pool, and that block must not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvGroups {
    layouts: Vec<KvLayout>,
    integers: Option<KvIntegers>,
    latent: Option<usize>,
    is_fp8: bool,
}

impl KvGroups {
    /// The widest latent that every device takes.
    pub const MAX_LATENT: usize = 512;
    /// The widest rope key beside it.
    pub const MAX_ROPE_KEY: usize = 64;

    /// Takes the layout of each group. They may differ only in `layers` and `heads`.
    pub fn new(layouts: Vec<KvLayout>) -> Result<Self, DeviceError> {
        let Some(&first) = layouts.first() else {
            return Err(DeviceError::Unsupported("a KV pool needs at least one group of layers".into()));
        };
        for &layout in &layouts {
            layout.check()?;
            if layout != (KvLayout { layers: layout.layers, heads: layout.heads, ..first }) {
                let message = format!("the groups {first:?} and {layout:?} cannot share one pool of blocks");
                return Err(DeviceError::Unsupported(message));
            }
        }
        Ok(Self { layouts, integers: None, latent: None, is_fp8: false })
    }

    /// Makes the pool hold these integers, if any, instead of the layouts' `dtype`. A pool of latents never holds
    /// integers. This needs [`Operation::IntegerKv`](crate::Operation::IntegerKv).
    #[must_use]
    pub fn with_integers(self, integers: Option<KvIntegers>) -> Self {
        Self { integers: integers.filter(|_| self.latent.is_none() && !self.is_fp8), ..self }
    }

    /// The integers that the pool holds, if it does not hold floats.
    pub fn integers(&self) -> Option<KvIntegers> {
        self.integers
    }

    /// Has the pool hold E4M3 in place of the layouts' `dtype`, if `is_fp8`. That needs
    /// [`Operation::Fp8Kv`](crate::Operation::Fp8Kv).
    pub fn with_fp8(self, is_fp8: bool) -> Result<Self, DeviceError> {
        if is_fp8 && (self.integers.is_some() || self.latent.is_some()) {
            return Err(DeviceError::Unsupported("a KV pool of integers or of latents cannot be kept in FP8".into()));
        }
        Ok(Self { is_fp8, ..self })
    }

    /// Whether the pool holds E4M3.
    pub fn is_fp8(&self) -> bool {
        self.is_fp8
    }

    /// Makes it a pool for latent attention, if `latent` is set. That needs
    /// [`Operation::LatentAttention`](crate::Operation::LatentAttention).
    ///
    /// Such a pool has one KV head, and holds only its keys. The first `latent` elements of a key are the latent, which is also
    /// the value, and the rest are the rope key.
    pub fn with_latent(self, latent: Option<usize>) -> Result<Self, DeviceError> {
        let Some(width) = latent else { return Ok(Self { latent, ..self }) };
        if let Some(integers) = self.integers {
            let message = format!("the cache of latent attention cannot be kept in {integers}");
            return Err(DeviceError::Unsupported(message));
        }
        if self.is_fp8 {
            return Err(DeviceError::Unsupported("the cache of latent attention cannot be kept in FP8".into()));
        }
        for KvLayout { heads, .. } in &self.layouts {
            let rope = heads.dim.saturating_sub(width);
            let fits = (1..=Self::MAX_LATENT).contains(&width) && (2..=Self::MAX_ROPE_KEY).contains(&rope);
            if heads.kv != 1 || !fits || !rope.is_multiple_of(2) {
                return Err(DeviceError::Unsupported(format!(
                    "latent attention takes one latent of up to {} elements and an even rope key of up to {}, not {width} and {rope}",
                    Self::MAX_LATENT,
                    Self::MAX_ROPE_KEY,
                )));
            }
        }
        Ok(Self { latent, ..self })
    }

    /// The width of the latent, if the pool is for latent attention.
    pub fn latent(&self) -> Option<usize> {
        self.latent
    }

    /// The layout of each group. There is at least one.
    pub fn layouts(&self) -> &[KvLayout] {
        &self.layouts
    }

    /// Finds a layer by its number in the whole pool.
    ///
    /// # Panics
    /// If the pool has no such layer.
    pub fn layer(&self, number: usize) -> KvLayer {
        let mut index = number;
        for (group, &layout) in self.layouts.iter().enumerate() {
            if index < layout.layers {
                return KvLayer { group, layout, index, group_count: self.layouts.len() };
            }
            index -= layout.layers;
        }
        panic!("the KV pool has no layer {number}");
    }

    /// The layers of all the groups.
    pub(crate) fn layer_count(&self) -> usize {
        self.layouts.iter().map(|layout| layout.layers).sum()
    }

    /// The blocks in the pool.
    pub fn blocks(&self) -> usize {
        self.layouts[0].blocks
    }

    /// Where a block lies in the pool, if each block takes `block_len` elements. Panics if there is no such block.
    pub(crate) fn block_range(&self, block: u32, block_len: usize) -> std::ops::Range<usize> {
        let index = block as usize;
        assert!(index < self.blocks(), "block {block} is outside a pool of {}", self.blocks());
        index * block_len..(index + 1) * block_len
    }

    /// The largest `size` of any group, which is the room that every block must have.
    pub(crate) fn largest(&self, size: impl Fn(KvLayout) -> usize) -> usize {
        self.layouts.iter().copied().map(size).fold(0, usize::max)
    }
}

/// One layer of a KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// The index of its group.
    pub group: usize,
    /// The layout of that group.
    pub layout: KvLayout,
    /// Its index among the layers of that group.
    pub index: usize,
    group_count: usize,
}

impl KvLayer {
    /// This layer's part of a sequence's [`blocks`](crate::Sequence::blocks).
    pub fn block_table<'a>(&self, blocks: &'a [u32]) -> &'a [u32] {
        let len = blocks.len() / self.group_count;
        &blocks[self.group * len..][..len]
    }

    /// Whether both layers have the same block tables, and so keep each token in the same slot.
    pub(crate) fn shares_slots_with(&self, other: &Self) -> bool {
        *self == Self { index: self.index, ..*other }
    }
}
