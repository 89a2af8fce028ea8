//! Causal grouped-query attention over a paged KV cache.

use hilt_kernels::{AttentionOptions, Device, Heads, Write};

use super::loader::Loader;
use super::rotary::RotaryEmbeddings;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::rope::Rope;
use crate::model::spec::AttentionSpec;

pub(super) struct Attention<D: Device> {
    /// `q_proj`, `k_proj` and `v_proj`, as one matrix.
    qkv_proj: D::Matrix,
    /// `q_norm` and `k_norm`.
    qk_norm: Option<[D::Vector; 2]>,
    o_proj: D::Matrix,
    heads: Heads,
    norm_eps: f32,
    /// The window and the sinks.
    options: AttentionOptions<D::Vector>,
    /// The layer of the KV pool that holds this layer's keys and values.
    cache_layer: usize,
    /// `[tokens, head_dim]`.
    angles: BufferId,
    /// `[tokens, (query_heads + 2 * kv_heads) * head_dim]`.
    qkv: BufferId,
    /// `[tokens, query_heads * head_dim]`.
    attended: BufferId,
}

impl<D: Device> Attention<D> {
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: &AttentionSpec,
        ropes: &mut RotaryEmbeddings<D>,
        cache_layer: usize,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let heads = spec.heads;
        let query_width = heads.query * heads.dim;
        let kv_width = heads.kv * heads.dim;

        let projections = [("q_proj", query_width), ("k_proj", kv_width), ("v_proj", kv_width)];
        let qkv_proj = loader.linear(&projections, hidden, spec.qkv_bias, None)?;
        let qk_norm = if spec.qk_norm {
            Some([loader.vector("q_norm.weight", heads.dim)?, loader.vector("k_norm.weight", heads.dim)?])
        } else {
            None
        };
        let sinks = if spec.sinks { Some(loader.vector("sinks", heads.query)?) } else { None };
        let o_proj = loader.linear(&[("o_proj", hidden)], query_width, spec.o_bias, None)?;
        // Devices rotate keys as they store them. A rotation by zero is exact, so NoPE needs no operation of its own.
        let rope = spec.rope.clone().unwrap_or_else(|| Rope::identity(heads.dim));

        Ok(Self {
            qkv_proj,
            qk_norm,
            o_proj,
            heads,
            norm_eps: loader.model.norm_eps,
            options: AttentionOptions { window: spec.window, sinks },
            cache_layer,
            angles: ropes.angles_of(loader, rope)?,
            qkv: loader.scratch.buffer("qkv", heads.qkv_width()),
            attended: loader.scratch.buffer("attended", query_width),
        })
    }

    /// Projects `x` to queries, keys and values, rotates the first two, and writes the last two to the cache.
    pub(super) fn update_cache(&self, Context { device, kv, scratch }: &mut Context<'_, D>, x: &D::Buffer) {
        let [qkv, angles] = scratch.get([self.qkv, self.angles]);
        device.linear(x, &self.qkv_proj, Write::Replace, qkv);
        if let Some(weights) = &self.qk_norm {
            device.qk_norm(qkv, self.heads, weights, self.norm_eps);
        }
        device.rope_and_store(qkv, angles, kv, self.cache_layer);
    }

    /// The buffer in which [`update_cache`](Self::update_cache) leaves the queries.
    pub(super) fn queries(&self) -> BufferId {
        self.qkv
    }

    /// `residual += o_proj(softmax(q·kᵀ / sqrt(head_dim))·v)`.
    pub(super) fn attend(&self, Context { device, kv, scratch }: &mut Context<'_, D>, residual: &mut D::Buffer) {
        let [qkv, attended] = scratch.get([self.qkv, self.attended]);
        device.attention(qkv, kv, self.cache_layer, &self.options, attended);
        device.linear(attended, &self.o_proj, Write::Add, residual);
    }
}
