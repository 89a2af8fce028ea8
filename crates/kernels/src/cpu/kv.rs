//! The KV pool's layout.
//!
//! A page is [`PAGE`] tokens of one head of one layer. The pages of a block are contiguous, so memory is touched a
//! block at a time. If layers are in groups, a block holds the pages of one group. A page is laid out so that
//! attention's SIMD lanes run along its outputs:
//!
//! | Type | A page is |
//! |---|---|
//! | Floats | Keys as `[dim][token]`, and values as `[token][dim]` |
//! | Integers | A scale for each key, one for each value, keys as `[pair of dims][token][2]`, and values as `[pair of tokens][dim][2]` |
//! | Latents | `[token][latent, then rope key]`, which serves as both keys and values |
//!
//! Pairs are those of [`pairs`](super::pairs).

use bytemuck::{Pod, cast_slice};

use super::memory::{Buffer, Slab};
use super::simd::Dot;
use super::states::States;
use crate::{Batch, CODE_GROUP, DeviceError, Dtype, KvGroups, KvIntegers, KvLayer, KvLayout, StateLayout, int16};

pub(crate) const PAGE: usize = KvLayout::TOKEN_GRANULE;
const _: () = assert!(PAGE == CODE_GROUP, "the tokens of a page are paired as the inputs of a group are");
pub(crate) const MAX_HEAD_DIM: usize = 512;

/// The CPU's KV pool.
pub struct KvCache {
    pub(crate) data: Slab,
    pub(crate) groups: KvGroups,
    pub(crate) states: States,
    /// The bytes from one run of [`PAGE`] tokens to the next. All groups have the same, since they share blocks.
    run_stride: usize,
    block_bytes: usize,
}

/// What keys and values are kept in.
#[derive(Clone, Copy)]
pub(crate) enum PageType {
    F32,
    F16,
    Integers(KvIntegers),
}

/// Where the pages of one layer are in the pool, and what is in them. Offsets are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    pub(crate) kind: PageType,
    /// The elements of a head, or of a latent.
    pub(crate) dim: usize,
    /// `dim`, padded to whole pairs of vectors.
    pub(crate) padded_dim: usize,
    /// The elements from one token's floating-point value to the next. After a latent, they include its padded rope key.
    pub(crate) value_stride: usize,
    pub(crate) keys_start: usize,
    pub(crate) values_start: usize,
    pub(crate) page_bytes: usize,
    /// From the start of a run to the layer's first page.
    layer_offset: usize,
    /// From one run of [`PAGE`] tokens to the next.
    run_stride: usize,
}

impl Pages {
    /// The scales that a page of integers begins with.
    pub(crate) const SCALE_BYTES: usize = 2 * PAGE * size_of::<f32>();

    /// The pages of a group's first layer, in a pool that has a single run.
    pub(crate) fn new(layout: KvLayout, integers: Option<KvIntegers>, latent: Option<usize>) -> Self {
        let dim = latent.unwrap_or(layout.heads.dim);
        let padded_dim = dim.next_multiple_of(Buffer::ALIGN);
        let (kind, size, keys_start, key_len) = match (integers, layout.dtype) {
            (Some(integers), _) => (PageType::Integers(integers), integers.size(), Self::SCALE_BYTES, padded_dim),
            (None, Dtype::F32) => (PageType::F32, size_of::<f32>(), 0, dim),
            (None, dtype) => (PageType::F16, dtype.size(), 0, dim),
        };
        let values_start = if latent.is_some() { keys_start } else { keys_start + PAGE * key_len * size };
        let value_stride = padded_dim + (layout.heads.dim - dim).next_multiple_of(Buffer::ALIGN);
        let page_bytes = values_start + PAGE * value_stride * size;
        Self {
            kind,
            dim,
            padded_dim,
            value_stride,
            keys_start,
            values_start,
            page_bytes,
            layer_offset: 0,
            run_stride: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn holds_latents(&self) -> bool {
        self.value_stride > self.padded_dim
    }

    /// The start of the page that holds `slot`.
    #[inline(always)]
    pub(crate) fn offset(&self, slot: usize, head: usize) -> usize {
        slot / PAGE * self.run_stride + self.layer_offset + head * self.page_bytes
    }

    #[inline(always)]
    pub(crate) fn key_scales(page: &[u8]) -> &[f32] {
        &cast_slice(&page[..Self::SCALE_BYTES])[..PAGE]
    }

    #[inline(always)]
    pub(crate) fn value_scales(page: &[u8]) -> &[f32] {
        &cast_slice(&page[..Self::SCALE_BYTES])[PAGE..]
    }
}

/// The bytes that a run of [`PAGE`] tokens takes in all of a layout's layers.
fn run_bytes(layout: KvLayout, integers: Option<KvIntegers>, latent: Option<usize>) -> usize {
    // With an odd number of pages between them, one head's pages spread over all the sets of a cache.
    let pages = (layout.layers * layout.heads.kv) | 1;
    pages * Pages::new(layout, integers, latent).page_bytes
}

/// The size of a block, with its padding.
pub(crate) fn block_bytes(layout: KvLayout, integers: Option<KvIntegers>, latent: Option<usize>) -> usize {
    layout.tokens_per_block / PAGE * run_bytes(layout, integers, latent)
}

impl KvCache {
    pub(crate) fn new(groups: &KvGroups) -> Result<Self, DeviceError> {
        for KvLayout { heads, dtype, .. } in groups.layouts() {
            if *dtype == Dtype::Bf16 {
                return Err(DeviceError::Unsupported("the CPU keeps KV in f16 or f32, not bf16".into()));
            }
            if groups.latent().is_none() && heads.dim > MAX_HEAD_DIM {
                let message =
                    format!("attention heads of {} elements are above the limit of {MAX_HEAD_DIM}", heads.dim);
                return Err(DeviceError::Unsupported(message));
            }
        }
        let block_bytes = groups.largest(|layout| block_bytes(layout, groups.integers(), groups.latent()));
        let run_stride = groups.largest(|layout| run_bytes(layout, groups.integers(), groups.latent()));
        let data = Slab::with_huge_pages(groups.blocks().saturating_mul(block_bytes))?;
        Ok(Self { data, groups: groups.clone(), states: States::new(StateLayout::NONE)?, run_stride, block_bytes })
    }

    pub(crate) fn pages(&self, layer: &KvLayer) -> Pages {
        let pages = Pages::new(layer.layout, self.groups.integers(), self.groups.latent());
        let layer_offset = layer.index * layer.layout.heads.kv * pages.page_bytes;
        Pages { layer_offset, run_stride: self.run_stride, ..pages }
    }

    pub(crate) fn bytes_of(&self, block: u32) -> std::ops::Range<usize> {
        self.groups.block_range(block, self.block_bytes)
    }
}

/// The slot of each row of a step, in the layers of one group. No two are equal, and all are inside the pool.
pub(crate) struct Slots {
    layer: KvLayer,
    slots: Vec<usize>,
}

impl Slots {
    /// The slots of `batch`. They are found and checked once for each group, and `known` keeps them for later layers.
    pub(crate) fn of<'a>(batch: &Batch, layer: KvLayer, known: &'a mut Vec<Self>) -> &'a Self {
        match known.iter().position(|known| known.layer.shares_slots_with(&layer)) {
            Some(index) => &known[index],
            None => {
                known.push(Self { layer, slots: batch.kv_slots(&layer) });
                &known[known.len() - 1]
            }
        }
    }

    /// The slots, which must be those of this layer.
    pub(crate) fn in_layer(&self, layer: &KvLayer) -> &[usize] {
        assert!(self.layer.shares_slots_with(layer));
        &self.slots
    }
}

/// An integer that the cache can be kept in.
pub(crate) trait IntegerElement: Pod + Send + Sync {
    const KIND: KvIntegers;

    /// Rounds to the nearest integer. `scaled` must already be divided by its scale.
    fn round(scaled: f32) -> Self;

    /// Loads two for each lane, as the halves of its word.
    ///
    /// # Safety
    /// That many must be readable.
    unsafe fn load_pairs<D: Dot>(dot: D, from: *const Self) -> D::Words;
}

impl IntegerElement for i16 {
    const KIND: KvIntegers = KvIntegers::Int16;

    #[inline(always)]
    fn round(scaled: f32) -> Self {
        int16::round(scaled)
    }

    #[inline(always)]
    unsafe fn load_pairs<D: Dot>(dot: D, from: *const Self) -> D::Words {
        // SAFETY: the caller's promise.
        unsafe { dot.load_words(from.cast()) }
    }
}

impl IntegerElement for i8 {
    const KIND: KvIntegers = KvIntegers::Int8;

    #[inline(always)]
    fn round(scaled: f32) -> Self {
        int16::round(scaled) as Self
    }

    #[inline(always)]
    unsafe fn load_pairs<D: Dot>(dot: D, from: *const Self) -> D::Words {
        // SAFETY: the caller's promise.
        unsafe { dot.load_bytes_as_halves(from) }
    }
}
