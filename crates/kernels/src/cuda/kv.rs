//! The KV pool: the layout of its blocks, and their export and import.

use half::bf16;

use super::driver::{Array, Gpu, Ptr};
use super::states::States;
use super::{ALIGN, Buffer, KvView, LATENT, LatentView, PAGE, ROPE_KEY};
use crate::{DeviceError, Dtype, Heads, KvGroups, KvLayer, KvLayout, StateLayout};

const MAX_HEAD_DIM: usize = 512;
const _: () = assert!(PAGE as usize == KvLayout::TOKEN_GRANULE);
const _: () = assert!(LATENT as usize == KvGroups::MAX_LATENT && ROPE_KEY as usize == KvGroups::MAX_ROPE_KEY);

/// The GPU's KV pool. It is never cleared: attention reads only what was written.
pub struct KvCache {
    pub(super) data: Array<bf16>,
    pub(super) groups: KvGroups,
    pub(super) states: States,
    /// The elements of a block, which has room for any of the groups.
    block_len: usize,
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
fn len_used(layout: KvLayout, latent: Option<usize>) -> usize {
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
        let block_len = groups.largest(|layout| len_used(layout, groups.latent()));
        Ok(Self {
            data: gpu.alloc(groups.blocks() * block_len)?,
            groups: groups.clone(),
            states: States::new(gpu, StateLayout::NONE)?,
            block_len,
        })
    }

    fn check(layout: KvLayout, latent: Option<usize>) -> Result<(), DeviceError> {
        if layout.dtype != Dtype::Bf16 {
            return Err(DeviceError::Unsupported(format!("CUDA keeps KV in bf16, not {:?}", layout.dtype)));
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

    /// The bytes of a block that the layers of this layout use.
    pub(super) fn bytes_used(layout: KvLayout, latent: Option<usize>) -> usize {
        len_used(layout, latent) * size_of::<bf16>()
    }

    /// Waits for all queued work.
    pub(super) fn export(&self, block: u32) -> Result<Vec<u8>, DeviceError> {
        let block = self.groups.block_range(block, self.block_len);
        Ok(bytemuck::cast_slice(&self.data.read(block.start, block.len())?).to_vec())
    }

    pub(super) fn import(&mut self, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let block = self.groups.block_range(block, self.block_len);
        DeviceError::check_block_size(block.len() * size_of::<bf16>(), bytes)?;
        self.data.write_bytes(block.start, bytes)
    }

    /// Where a layer begins in block 0.
    fn start_of(&self, layer: KvLayer) -> Ptr<bf16> {
        let earlier_layers = KvLayout { layers: layer.index, ..layer.layout };
        self.data.ptr.add(len_used(earlier_layers, self.groups.latent()))
    }

    pub(super) fn view(&self, layer: KvLayer, qkv: &Buffer) -> KvView {
        assert!(self.groups.latent().is_none(), "the pool holds latents, not keys and values");
        let KvLayout { heads, tokens_per_block, .. } = layer.layout;
        KvView {
            layer: self.start_of(layer),
            block_stride: self.block_len as u64,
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
            layer: self.start_of(layer),
            block_stride: self.block_len as u64,
            tokens_per_block: tokens_per_block as u32,
            query_heads: heads.query as u32,
            latent: latent as u32,
            rope: (heads.dim - latent) as u32,
            padded_latent: padded_latent as u32,
            padded_rope: padded_rope as u32,
        }
    }
}
