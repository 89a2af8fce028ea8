//! The KV pool: the layout of its blocks.

use half::bf16;

use super::driver::{Array, Gpu, Ptr};
use super::states::States;
use super::{ALIGN, Buffer, KvView, LATENT, LatentView, PAGE, ROPE_KEY};
use crate::{DeviceError, Dtype, Heads, KvGroups, KvLayer, KvLayout, KvScales, StateLayout};

const MAX_HEAD_DIM: usize = 512;
const _: () = assert!(PAGE as usize == KvLayout::TOKEN_GRANULE);
const _: () = assert!(LATENT as usize == KvGroups::MAX_LATENT && ROPE_KEY as usize == KvGroups::MAX_ROPE_KEY);

/// The GPU's KV pool. It is never cleared: attention reads only what was written.
pub struct KvCache {
    pub(super) data: Array<u8>,
    pub(super) groups: KvGroups,
    pub(super) states: States,
    /// The KV scales of each layer. They stay 1 unless the pool holds FP8.
    pub(super) scales: Vec<KvScales>,
    /// A block has room for any of the groups.
    block_bytes: usize,
}

/// The elements that a head takes in a pool of keys and values.
pub(super) fn padded_dim(heads: Heads) -> usize {
    heads.dim.next_power_of_two().max(ALIGN as usize)
}

/// The elements that the latent and the rope key take in a pool of latents. Each is copied 16 bytes at a time.
fn padded_latent_and_rope(heads: Heads, latent: usize) -> [usize; 2] {
    [latent, heads.dim - latent].map(|width| width.next_multiple_of(8))
}

/// The elements of a block that the layers of this layout use.
pub(super) fn len_used(layout: KvLayout, latent: Option<usize>) -> usize {
    let per_token = match latent {
        Some(latent) => padded_latent_and_rope(layout.heads, latent).iter().sum(),
        None => 2 * layout.heads.kv * padded_dim(layout.heads),
    };
    layout.layers * layout.tokens_per_block * per_token
}

impl KvCache {
    pub(super) fn new(gpu: &Gpu, groups: &KvGroups) -> Result<Self, DeviceError> {
        for &layout in groups.layouts() {
            Self::check(layout, groups.latent())?;
        }
        let block_bytes = groups.largest(|layout| Self::bytes_used(layout, groups));
        Ok(Self {
            data: gpu.alloc(groups.blocks() * block_bytes)?,
            groups: groups.clone(),
            states: States::new(gpu, StateLayout::NONE)?,
            scales: vec![KvScales::ONE; groups.layer_count()],
            block_bytes,
        })
    }

    fn check(layout: KvLayout, latent: Option<usize>) -> Result<(), DeviceError> {
        if layout.dtype != Dtype::Bf16 {
            return Err(DeviceError::Unsupported(format!("CUDA keeps KV in bf16 or FP8, not {:?}", layout.dtype)));
        }
        if latent.is_none() && layout.heads.dim > MAX_HEAD_DIM {
            return Err(DeviceError::Unsupported(format!(
                "attention heads of {} elements are above CUDA's limit of {MAX_HEAD_DIM}",
                layout.heads.dim
            )));
        }
        let tokens = layout.blocks * layout.tokens_per_block;
        if u32::try_from(tokens).is_err() {
            return Err(DeviceError::Unsupported(format!("a KV pool of {tokens} tokens is above CUDA's limit of 2³²")));
        }
        Ok(())
    }

    /// The bytes of a block that the layers of this layout use, in a pool like `groups`.
    pub(super) fn bytes_used(layout: KvLayout, groups: &KvGroups) -> usize {
        len_used(layout, groups.latent()) * if groups.is_fp8() { 1 } else { size_of::<bf16>() }
    }

    /// Where a block begins, and how many bytes it has.
    pub(super) fn bytes_of(&self, block: u32) -> (Ptr<u8>, usize) {
        let block = self.groups.block_range(block, self.block_bytes);
        (self.data.ptr.add(block.start), block.len())
    }

    /// Where in the pool a layer of block 0 begins, in bytes.
    pub(super) fn offset_of(&self, layer: KvLayer) -> usize {
        Self::bytes_used(KvLayout { layers: layer.index, ..layer.layout }, &self.groups)
    }

    /// For the layer with this number.
    pub(super) fn view(&self, number: usize, qkv: &Buffer) -> KvView {
        let layer = self.groups.layer(number);
        assert!(self.groups.latent().is_none(), "the pool holds latents, not keys and values");
        let KvLayout { heads, tokens_per_block, .. } = layer.layout;
        KvView {
            layer: self.data.ptr.add(self.offset_of(layer)),
            block_stride: self.block_bytes as u64,
            key_scale: self.scales[number].key,
            value_scale: self.scales[number].value,
            tokens_per_block: tokens_per_block as u32,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            dim: heads.dim as u32,
            padded_dim: padded_dim(heads) as u32,
            qkv_stride: qkv.stride() as u32,
        }
    }

    pub(super) fn latent_view(&self, layer: KvLayer) -> LatentView {
        let latent = self.groups.latent().expect("the pool holds latents");
        let KvLayout { heads, tokens_per_block, .. } = layer.layout;
        let [padded_latent, padded_rope] = padded_latent_and_rope(heads, latent);
        LatentView {
            layer: self.data.ptr.add(self.offset_of(layer)).cast(),
            block_stride: (self.block_bytes / size_of::<bf16>()) as u64,
            tokens_per_block: tokens_per_block as u32,
            query_heads: heads.query as u32,
            latent: latent as u32,
            rope: (heads.dim - latent) as u32,
            padded_latent: padded_latent as u32,
            padded_rope: padded_rope as u32,
        }
    }
}
