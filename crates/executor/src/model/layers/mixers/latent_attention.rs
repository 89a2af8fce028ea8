//! Multi-head latent attention (MLA), as in DeepSeek-V3.
//!
//! `kv_b_proj` turns a token's latent into each head's key and value. That is never done here. Its two halves are absorbed into
//! the queries and into the output instead, so attention works on the latents themselves:
//!
//! ```text
//! query·(W_key·latent)          = (W_keyᵀ·query)·latent
//! Σ weight * (W_value·latent)   = W_value·(Σ weight * latent)
//! ```
//!
//! Prefill uses the same absorbed form, since results would otherwise depend on how a prompt was chunked.

use hilt_kernels::{Device, DeviceError, Dtype, Format, Heads, SegmentNorm, Storage, Write};

use super::Mixer;
use crate::error::StartError;
use crate::model::checkpoint::interleaved_row;
use crate::model::layers::linear::Linear;
use crate::model::layers::loader::Loader;
use crate::model::layers::projection::widened_type;
use crate::model::layers::rotary::RotaryEmbeddings;
use crate::model::layers::scratch::{BufferId, Context};
use crate::model::selection::Selection;
use crate::model::spec::LatentAttentionSpec;

/// The norms of the latents have this epsilon, whatever the model's other norms have.
const LATENT_NORM_EPS: f32 = 1e-6;

pub(super) struct LatentAttention<D: Device> {
    query_latent: Option<QueryLatent<D>>,
    /// The rows of `q_b_proj` or `q_proj` that give the part of each head that is not rotated, and those that give the rest.
    q_nope_proj: Linear<D>,
    q_rope_proj: Linear<D>,
    kv_a_proj_with_mqa: Linear<D>,
    kv_a_layernorm: SegmentNorm<D::Vector>,
    /// Each head's `W_keyᵀ` and `W_value`.
    absorbed_keys: D::Matrix,
    absorbed_values: D::Matrix,
    o_proj: Linear<D>,
    /// The heads of the rotated part of the queries.
    rope_heads: Heads,
    score_scale: f32,
    /// The layer of the KV pool that holds this layer's latents.
    cache_layer: usize,
    /// `[tokens, rope width]`.
    angles: BufferId,
    /// `[tokens, latent + rope width]`.
    keys: BufferId,
    /// The rest are `[tokens, heads * width]`, for the width that they are named after.
    nope_queries: BufferId,
    rope_queries: BufferId,
    latent_queries: BufferId,
    attended_latents: BufferId,
    values: BufferId,
}

/// The latent that queries are projected through.
struct QueryLatent<D: Device> {
    q_a_proj: Linear<D>,
    q_a_layernorm: SegmentNorm<D::Vector>,
    latents: BufferId,
}

impl<D: Device> LatentAttention<D> {
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: &LatentAttentionSpec,
        ropes: &mut RotaryEmbeddings<D>,
        cache_layer: usize,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let LatentAttentionSpec { latent, nope_dim, value_dim, has_bias, .. } = *spec;
        // Every rank computes the latents and keeps all of them, since each head reads them whole.
        let own_heads = loader.shard.heads(spec.heads);
        let heads = own_heads.count();
        let rope_dim = spec.rope.width();
        // Devices pair each element of a rope's first half with one of its second half, so interleaved pairs are
        // separated as the weights load.
        let stored_rope_row = |row: usize| if spec.interleaves_rope { interleaved_row(row, rope_dim) } else { row };

        let query_latent = spec.query_latent.map(|width| QueryLatent::load(loader, width, has_bias)).transpose()?;
        let (q_module, q_inputs) = spec.query_latent.map_or(("q_proj", hidden), |width| ("q_b_proj", width));
        let head_dim = nope_dim + rope_dim;
        let queries = || loader.projection(q_module, [spec.heads * head_dim, q_inputs], false);
        let nope_rows = own_heads.iter().flat_map(|head| (0..nope_dim).map(move |row| head * head_dim + row));
        let rope_rows = own_heads
            .iter()
            .flat_map(|head| (0..rope_dim).map(move |row| head * head_dim + nope_dim + stored_rope_row(row)));
        let q_nope_proj = queries()?.select(nope_rows);
        let q_rope_proj = queries()?.select(rope_rows);

        let key_rows = (0..latent).chain((0..rope_dim).map(|row| latent + stored_rope_row(row)));
        let kv_a_proj =
            loader.projection("kv_a_proj_with_mqa", [latent + rope_dim, hidden], has_bias)?.select(key_rows);
        let [absorbed_keys, absorbed_values] = load_absorbed(loader, spec, &own_heads)?;

        Ok(Self {
            query_latent,
            q_nope_proj: Linear::fuse(loader, vec![q_nope_proj], None)?,
            q_rope_proj: Linear::fuse(loader, vec![q_rope_proj], None)?,
            kv_a_proj_with_mqa: Linear::fuse(loader, vec![kv_a_proj], None)?,
            kv_a_layernorm: SegmentNorm { eps: LATENT_NORM_EPS, ..loader.norm("kv_a_layernorm", latent)? },
            absorbed_keys,
            absorbed_values,
            o_proj: Linear::load_output(loader, "o_proj", own_heads.widened(value_dim), has_bias)?,
            rope_heads: Heads { query: heads, kv: 1, dim: rope_dim },
            score_scale: spec.score_scale,
            cache_layer,
            angles: ropes.angles_of(loader, spec.rope.clone())?,
            keys: loader.scratch.buffer("latent keys", latent + rope_dim),
            nope_queries: loader.scratch.buffer("nope queries", heads * nope_dim),
            rope_queries: loader.scratch.buffer("rope queries", heads * rope_dim),
            latent_queries: loader.scratch.buffer("latent queries", heads * latent),
            attended_latents: loader.scratch.buffer("attended latents", heads * latent),
            values: loader.scratch.buffer("attended", heads * value_dim),
        })
    }

    /// `x` is the input of `q_b_proj` or of `q_proj`.
    fn project_queries(&self, Context { device, scratch, .. }: &mut Context<'_, D>, x: &D::Buffer) {
        let [nope_queries, rope_queries, angles] = scratch.get([self.nope_queries, self.rope_queries, self.angles]);
        self.q_nope_proj.forward(device, x, Write::Replace, nope_queries);
        self.q_rope_proj.forward(device, x, Write::Replace, rope_queries);
        device.rope_queries(rope_queries, angles, self.rope_heads);
    }
}

impl<D: Device> Mixer<D> for LatentAttention<D> {
    fn update_cache(&self, context: &mut Context<'_, D>, x: &D::Buffer) {
        let [keys, angles] = context.scratch.get([self.keys, self.angles]);
        self.kv_a_proj_with_mqa.forward(context.device, x, Write::Replace, keys);
        context.device.norm_segments(keys, 0..self.kv_a_layernorm.width, &self.kv_a_layernorm);
        context.device.store_latent(keys, angles, context.kv, self.cache_layer);

        let Some(QueryLatent { q_a_proj, q_a_layernorm, latents }) = &self.query_latent else {
            return self.project_queries(context, x);
        };
        context.with_buffer(*latents, |context, latents| {
            q_a_proj.forward(context.device, x, Write::Replace, latents);
            context.device.norm_segments(latents, 0..q_a_layernorm.width, q_a_layernorm);
            self.project_queries(context, latents);
        });
    }

    fn carried_over(&self) -> Vec<BufferId> {
        vec![self.nope_queries, self.rope_queries]
    }

    fn write_output(&self, Context { device, kv, scratch }: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [nope_queries, rope_queries, latent_queries, attended, values] = scratch.get([
            self.nope_queries,
            self.rope_queries,
            self.latent_queries,
            self.attended_latents,
            self.values,
        ]);
        device.linear_by_head(nope_queries, &self.absorbed_keys, latent_queries);
        device.latent_attention([latent_queries, rope_queries], kv, self.cache_layer, self.score_scale, attended);
        device.linear_by_head(attended, &self.absorbed_values, values);
        self.o_proj.forward(device, values, write, out);
    }
}

impl<D: Device> QueryLatent<D> {
    fn load(loader: &mut Loader<'_, D>, width: usize, has_bias: bool) -> Result<Self, StartError> {
        Ok(Self {
            q_a_proj: Linear::load(loader, &[("q_a_proj", width)], loader.model.hidden, has_bias, None)?,
            q_a_layernorm: SegmentNorm { eps: LATENT_NORM_EPS, ..loader.norm("q_a_layernorm", width)? },
            latents: loader.scratch.buffer("query latents", width),
        })
    }
}

/// Loads each head's `W_keyᵀ` and `W_value`.
fn load_absorbed<D: Device>(
    loader: &mut Loader<'_, D>,
    spec: &LatentAttentionSpec,
    own_heads: &Selection,
) -> Result<[D::Matrix; 2], StartError> {
    let LatentAttentionSpec { latent, nope_dim, value_dim, .. } = *spec;
    let heads = own_heads.count();
    // llama.cpp's converter stores the two apart, and has transposed the keys already.
    if loader.has_matrix("k_b_proj") {
        loader.skip("kv_b_proj");
        let (keys, key_dtype) = read_as_floats(loader, "k_b_proj", &own_heads.widened(latent), nope_dim)?;
        let (values, value_dtype) = read_as_floats(loader, "v_b_proj", &own_heads.widened(value_dim), latent)?;
        return Ok([
            loader.head_matrix(&keys, [heads, nope_dim], key_dtype)?,
            loader.head_matrix(&values, [heads, latent], value_dtype)?,
        ]);
    }
    let (both, dtype) = read_as_floats(loader, "kv_b_proj", &own_heads.widened(nope_dim + value_dim), latent)?;
    let mut keys = Vec::new();
    let mut values = Vec::new();
    for head in both.chunks_exact((nope_dim + value_dim) * latent) {
        let (key_rows, value_rows) = head.split_at(nope_dim * latent);
        keys.extend((0..latent).flat_map(|column| key_rows.iter().skip(column).step_by(latent)));
        values.extend_from_slice(value_rows);
    }
    Ok([loader.head_matrix(&keys, [heads, nope_dim], dtype)?, loader.head_matrix(&values, [heads, latent], dtype)?])
}

/// These rows of a module's weights, and the type to keep them in.
fn read_as_floats<D: Device>(
    loader: &Loader<'_, D>,
    module: &str,
    rows: &Selection,
    inputs: usize,
) -> Result<(Vec<f32>, Dtype), StartError> {
    let stored = loader.projection(module, [rows.whole_len(), inputs], false)?.select(rows.iter()).weights;
    // Quantized weights cannot be transposed, since their scales go along rows. They are widened to the device's precision.
    let dtype = match stored.storage {
        Storage::Plain(Format::Float(dtype)) => dtype,
        _ => widened_type(loader.device),
    };
    Ok((stored.to_f32().map_err(DeviceError::from)?, dtype))
}
