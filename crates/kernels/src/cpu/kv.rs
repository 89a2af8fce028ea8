//! The KV pool's layout, and writing to it.
//!
//! A page is [`PAGE`] tokens of one head of one layer: keys as `[dim][token]`, then values as
//! `[token][dim]`. Either way the lanes of attention run along its outputs. The pages of a block lie
//! together, so memory is touched a block at a time. Where layers are in groups, a block has those of one group.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::memory::{Buffer, Disjoint, Slab};
use super::pool::Pool;
use super::simd::{Simd, vectorized};
use super::tile::Element;
use crate::{Batch, DeviceError, Dtype, KvGroups, KvLayer, KvLayout};

pub(crate) const PAGE: usize = KvLayout::TOKEN_GRANULE;
pub(crate) const MAX_HEAD_DIM: usize = 256;

/// The CPU's KV pool.
pub struct KvCache {
    pub(crate) data: Slab,
    pub(crate) groups: KvGroups,
    /// From one run of [`PAGE`] tokens to the next, in elements. All groups have the same, since they share blocks.
    run_stride: usize,
    block_bytes: usize,
}

/// Where the pages of one layer are in the pool, in elements.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    /// From the start of a run to the layer's first page.
    layer_offset: usize,
    /// The keys of a page; its values follow.
    pub(crate) keys_len: usize,
    /// A value row, padded to whole pairs of vectors.
    pub(crate) value_stride: usize,
    pub(crate) page_len: usize,
    /// From one run of [`PAGE`] tokens to the next.
    run_stride: usize,
}

impl Pages {
    fn new(layout: KvLayout, layer: usize, run_stride: usize) -> Self {
        let keys_len = layout.heads.dim * PAGE;
        let value_stride = layout.heads.dim.next_multiple_of(Buffer::ALIGN);
        let page_len = keys_len + PAGE * value_stride;
        Self { layer_offset: layer * layout.heads.kv * page_len, keys_len, value_stride, page_len, run_stride }
    }

    /// The start of the page that holds `slot`.
    #[inline(always)]
    pub(crate) fn offset(&self, slot: usize, head: usize) -> usize {
        slot / PAGE * self.run_stride + self.layer_offset + head * self.page_len
    }
}

/// The elements that a run of [`PAGE`] tokens takes in all of a layout's layers.
fn run_len(layout: KvLayout) -> usize {
    // With an odd number of pages between them, one head's pages spread over all the sets of a cache.
    let pages = (layout.layers * layout.heads.kv) | 1;
    pages * Pages::new(layout, 0, 0).page_len
}

/// The size of a block, with its padding.
pub(crate) fn block_bytes(layout: KvLayout) -> usize {
    layout.tokens_per_block / PAGE * run_len(layout) * layout.dtype.size()
}

impl KvCache {
    pub(crate) fn new(groups: &KvGroups) -> Result<Self, DeviceError> {
        for KvLayout { heads, dtype, .. } in groups.layouts() {
            if *dtype == Dtype::Bf16 {
                return Err(DeviceError::Unsupported("the CPU keeps KV in f16 or f32, not bf16".into()));
            }
            if heads.dim > MAX_HEAD_DIM {
                let message =
                    format!("attention heads of {} elements are above the limit of {MAX_HEAD_DIM}", heads.dim);
                return Err(DeviceError::Unsupported(message));
            }
        }
        let block_bytes = groups.largest(block_bytes);
        let data = Slab::with_huge_pages(groups.blocks().saturating_mul(block_bytes))?;
        Ok(Self { data, groups: groups.clone(), run_stride: groups.largest(run_len), block_bytes })
    }

    pub(crate) fn pages(&self, layer: &KvLayer) -> Pages {
        Pages::new(layer.layout, layer.index, self.run_stride)
    }

    /// Zeroes the pages that `group` does not use, in a copy of one of its blocks.
    pub(crate) fn clear_padding(&self, group: usize, block: &mut [u8]) {
        let layout = self.groups.layouts()[group];
        let used = layout.layers * layout.heads.kv * Pages::new(layout, 0, 0).page_len;
        for run in block.chunks_exact_mut(self.run_stride * layout.dtype.size()) {
            run[used * layout.dtype.size()..].fill(0);
        }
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
}

/// An element that the cache can be kept in.
pub(crate) trait KvElement: Element + Default {
    fn narrow(from: &mut [f32], to: &mut [Self]);
}

impl KvElement for f32 {
    #[inline(always)]
    fn narrow(from: &mut [f32], to: &mut [Self]) {
        to.copy_from_slice(from);
    }
}

impl KvElement for f16 {
    #[inline(always)]
    fn narrow(from: &mut [f32], to: &mut [Self]) {
        // Saturate: an infinity here would turn the zero weight of a masked position into NaN.
        let limit = f16::MAX.to_f32_const();
        from.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
        to.convert_from_f32_slice(from);
    }
}

/// Rotates each row's queries and keys, and writes its keys and values to its slot.
pub(crate) fn rope_and_store<S: Simd, E: KvElement>(
    simd: S,
    pool: &Pool,
    (qkv, angles): (&mut Buffer, &Buffer),
    slots: &Slots,
    (kv, layer): (&mut KvCache, KvLayer),
) {
    let heads = layer.layout.heads;
    let pages = kv.pages(&layer);
    assert!(qkv.width == heads.qkv_width() && angles.width == heads.dim);
    assert!(slots.layer.shares_slots_with(&layer));
    let slots = &slots.slots;
    let qkv = qkv.share();
    let cache = Disjoint::new(kv.data.as_mut_slice::<E>());
    pool.run(slots.len(), 8, &|_, rows| {
        vectorized!(simd, {
            let mut key = [E::default(); MAX_HEAD_DIM];
            for row in rows {
                let (cos, sin) = angles.row(row)[..heads.dim].split_at(heads.dim / 2);
                // SAFETY: each row belongs to one task.
                let values = unsafe { qkv.row(row) };
                let (rotated, values) = values.split_at_mut((heads.query + heads.kv) * heads.dim);
                for head in rotated.chunks_exact_mut(heads.dim) {
                    rotate(head, cos, sin);
                }

                let keys = rotated[heads.query * heads.dim..].chunks_exact_mut(heads.dim);
                let slot = slots[row];
                let token = slots[row] % PAGE;
                for (head, (keys, values)) in keys.zip(values.chunks_exact_mut(heads.dim)).enumerate() {
                    let page = pages.offset(slot, head);
                    E::narrow(keys, &mut key[..heads.dim]);
                    // SAFETY: these elements are this slot's, and `Slots` gives no other row the same slot.
                    unsafe {
                        for (i, &element) in key[..heads.dim].iter().enumerate() {
                            cache.part(page + i * PAGE + token, 1)[0] = element;
                        }
                        E::narrow(values, cache.part(page + pages.keys_len + token * pages.value_stride, heads.dim));
                    }
                }
            }
        });
    });
}

#[inline(always)]
fn rotate(head: &mut [f32], cos: &[f32], sin: &[f32]) {
    let (first, second) = head.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}
