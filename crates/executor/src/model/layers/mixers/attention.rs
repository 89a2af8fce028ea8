//! Causal grouped-query attention over a paged KV cache.

use hilt_kernels::{AttentionOptions, Device, Heads, KvScales, QueryScaling, Write};

use super::head_norms::HeadNorms;
use super::{CachePlace, Mixer};
use crate::error::StartError;
use crate::model::layers::linear::Linear;
use crate::model::layers::loader::Loader;
use crate::model::layers::projection::Projection;
use crate::model::layers::rotary::RotaryEmbeddings;
use crate::model::layers::scratch::{BufferId, Context};
use crate::model::rope::Rope;
use crate::model::selection::Selection;
use crate::model::spec::{AttentionSpec, KvSource};

pub(super) struct Attention<D: Device> {
    /// `q_proj`, `k_proj` and `v_proj`, as one matrix. A layer that reads another's cache has only the first.
    qkv_proj: Linear<D>,
    norms: HeadNorms<D>,
    /// If the output is gated: the rows of `q_proj` that compute the gates, and their buffer of
    /// `[tokens, query_heads * head_dim]`.
    output_gate: Option<(Linear<D>, BufferId)>,
    o_proj: Linear<D>,
    /// This rank's heads.
    heads: Heads,
    query_scaling: Option<QueryScaling>,
    /// The window and the sinks.
    options: AttentionOptions<D::Vector>,
    sees_whole_images: bool,
    /// The layer of the KV pool that holds this layer's keys and values.
    cache_layer: usize,
    /// Whether this layer writes that KV layer, and does not merely read it.
    owns_cache: bool,
    /// Set if this layer writes its keys and values in FP8.
    kv_scales: Option<KvScales>,
    /// `[tokens, rotary width]`.
    angles: BufferId,
    /// `[tokens, outputs of qkv_proj]`.
    qkv: BufferId,
    /// `[tokens, query_heads * head_dim]`.
    attended: BufferId,
}

impl<D: Device> Attention<D> {
    /// Its input has `inputs` columns.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: &AttentionSpec,
        inputs: usize,
        ropes: &mut RotaryEmbeddings<D>,
        place: CachePlace,
    ) -> Result<Self, StartError> {
        let heads = spec.heads;
        let own_heads = loader.shard.heads(heads.query);
        let own_queries = own_heads.widened(heads.dim);
        let own_kv = loader.shard.heads(heads.kv).widened(heads.dim);
        let query_width = heads.query_width();
        let kv_width = heads.kv * heads.dim;

        let queries = ("q_proj", query_width);
        let keys = ("k_proj", kv_width);
        let projections: &[_] = match spec.kv_source {
            KvSource::Projections if loader.model.has_fused_qkv => &[("qkv_proj", heads.qkv_width())],
            KvSource::Projections => &[queries, keys, ("v_proj", kv_width)],
            // Load `k_proj` twice, for keys and for values. The copy adds under half a percent to such a model, and
            // avoids a dedicated device operation.
            KvSource::KeyProjection => &[queries, keys, keys],
            KvSource::Layer(_) => &[queries],
        };
        let mut parts = Vec::new();
        let mut output_gate = None;
        for &(module, outputs) in projections {
            if module == "q_proj" && spec.output_gate {
                // Each head has the rows of its query, and then those of its gate.
                let both = || loader.projection(module, [2 * outputs, inputs], spec.qkv_bias);
                let half = |half: usize| (0..2 * outputs).filter(move |row| row / heads.dim % 2 == half);
                parts.push(both()?.select(half(0)));
                let gates = both()?.select(half(1)).select(own_queries.iter());
                let gate_proj = Linear::fuse(loader, vec![gates], None)?;
                output_gate = Some((gate_proj, loader.scratch.buffer("output gates", own_queries.count())));
            } else {
                parts.push(loader.projection(module, [outputs, inputs], spec.qkv_bias)?);
            }
        }
        let owns_cache = !matches!(spec.kv_source, KvSource::Layer(_));
        let own_qkv =
            if owns_cache { Selection::concat(&[&own_queries, &own_kv, &own_kv]) } else { own_queries.clone() };
        let qkv_proj = Linear::fuse(loader, Projection::select_among(parts, &own_qkv), None)?;
        if !owns_cache {
            // Checkpoints include these tensors even though the layer does not use them.
            ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|module| loader.skip(module));
        }
        let norms = HeadNorms::load(loader, spec, owns_cache)?;
        let sinks = if spec.sinks { Some(loader.part_of_vector("sinks", &own_heads)?) } else { None };
        let o_proj = Linear::load_output(loader, "o_proj", own_queries.clone(), spec.o_bias)?;
        // Devices rotate keys as they store them. A rotation by zero is exact, so NoPE needs no operation of its own.
        let rope = spec.rope.clone().unwrap_or_else(|| Rope::identity(heads.dim));

        Ok(Self {
            qkv_proj,
            norms,
            output_gate,
            o_proj,
            heads: loader.shard.attention_heads(heads),
            query_scaling: spec.query_scaling,
            options: AttentionOptions { window: spec.window, sinks },
            sees_whole_images: spec.sees_whole_images,
            cache_layer: place.kv_layer,
            owns_cache,
            kv_scales: (place.is_fp8 && owns_cache).then(|| load_kv_scales(loader)).transpose()?,
            angles: ropes.angles_of(loader, rope)?,
            qkv: loader.scratch.buffer("qkv", own_qkv.count()),
            attended: loader.scratch.buffer("attended", own_queries.count()),
        })
    }
}

impl<D: Device> Mixer<D> for Attention<D> {
    /// Projects `x` to queries, keys and values, rotates the first two, and writes the last two to the cache.
    fn update_cache(&self, Context { device, kv, scratch }: &mut Context<'_, D>, x: &D::Buffer) {
        let [qkv, angles] = scratch.get([self.qkv, self.angles]);
        self.qkv_proj.forward(device, x, Write::Replace, qkv);
        self.norms.forward(device, qkv);
        if let Some(scales) = self.kv_scales {
            device.set_kv_scales(kv, self.cache_layer, scales);
        }
        if self.owns_cache {
            device.rope_and_store(qkv, angles, kv, self.cache_layer);
        } else {
            device.rope_queries(qkv, angles, self.heads);
        }
        if let Some(scaling) = self.query_scaling {
            device.scale_queries(qkv, self.heads, scaling);
        }
        if let Some((gate_proj, gates)) = &self.output_gate {
            let [gates] = scratch.get([*gates]);
            gate_proj.forward(device, x, Write::Replace, gates);
        }
    }

    fn carried_over(&self) -> Vec<BufferId> {
        self.output_gate.iter().map(|&(_, gates)| gates).chain([self.qkv]).collect()
    }

    /// Writes `o_proj(softmax(q·kᵀ / sqrt(head_dim))·v)` to `out`.
    fn write_output(&self, Context { device, kv, scratch }: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [qkv, attended] = scratch.get([self.qkv, self.attended]);
        if self.sees_whole_images {
            device.image_attention(qkv, kv, self.cache_layer, &self.options, attended);
        } else {
            device.attention(qkv, kv, self.cache_layer, &self.options, attended);
        }
        if let Some((_, gates)) = self.output_gate {
            let [attended, gates] = scratch.get([self.attended, gates]);
            device.sigmoid_gate(attended, gates);
        }
        let [attended] = scratch.get([self.attended]);
        self.o_proj.forward(device, attended, write, out);
        device.discard(attended);
    }
}

/// Checkpoints keep the scales beside the projections, or as ModelOpt does, inside them. Older ones have one for both.
fn load_kv_scales<D: Device>(loader: &Loader<'_, D>) -> Result<KvScales, StartError> {
    let scale = |letter: char| {
        let own = format!("{letter}_scale");
        let names = [format!("{letter}_proj.{own}"), format!("attn.{own}"), own, "kv_scale".into()];
        names.iter().find(|name| loader.has_tensor(name)).map_or(Ok(1.0), |name| loader.kv_scale(name))
    };
    Ok(KvScales { key: scale('k')?, value: scale('v')? })
}
