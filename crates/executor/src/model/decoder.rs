//! The decoder graph. It owns weights only: the cache and the activations are handed to it.

use hilt_kernels::{Batch, Device, DeviceError, Gate, Write};

use super::loader::Loader;
use super::{Checkpoint, ModelConfig};
use crate::StartError;

pub(crate) struct Decoder<D: Device> {
    embed_tokens: D::Matrix,
    layers: Vec<Layer<D>>,
    norm: D::Vector,
    /// `None` when tied to the embeddings.
    lm_head: Option<D::Matrix>,
    rope_frequencies: D::Vector,
    norm_eps: f32,
}

struct Layer<D: Device> {
    input_layernorm: D::Vector,
    qkv_proj: D::Matrix,
    o_proj: D::Matrix,
    post_attention_layernorm: D::Vector,
    gate_up_proj: D::Matrix,
    down_proj: D::Matrix,
}

/// The activations of one step, allocated once. Each is `[tokens, width]`.
pub(crate) struct Workspace<D: Device> {
    residual: D::Buffer,
    normed: D::Buffer,
    angles: D::Buffer,
    qkv: D::Buffer,
    attended: D::Buffer,
    gated: D::Buffer,
}

impl<D: Device> Workspace<D> {
    pub(crate) fn new(device: &mut D, config: &ModelConfig, tokens: usize) -> Result<Self, DeviceError> {
        let heads = config.heads;
        Ok(Self {
            residual: device.alloc_buffer(tokens, config.hidden)?,
            normed: device.alloc_buffer(tokens, config.hidden)?,
            angles: device.alloc_buffer(tokens, heads.dim)?,
            qkv: device.alloc_buffer(tokens, heads.qkv_width())?,
            attended: device.alloc_buffer(tokens, heads.query * heads.dim)?,
            gated: device.alloc_buffer(tokens, config.intermediate)?,
        })
    }
}

impl<D: Device> Decoder<D> {
    /// Submits one step. Its picks come from [`Device::wait`].
    pub(crate) fn forward(&self, device: &mut D, batch: Batch, kv: &mut D::KvCache, workspace: &mut Workspace<D>) {
        let Workspace { residual, normed, angles, qkv, attended, gated } = workspace;
        device.begin(batch);
        device.embed(&self.embed_tokens, residual);
        device.rope_angles(&self.rope_frequencies, angles);
        for (index, layer) in self.layers.iter().enumerate() {
            device.rms_norm(residual, &layer.input_layernorm, self.norm_eps, normed);
            device.linear(normed, &layer.qkv_proj, Write::Replace, qkv);
            device.rope_and_store(qkv, angles, kv, index);
            device.attention(qkv, kv, index, attended);
            device.linear(attended, &layer.o_proj, Write::Add, residual);

            device.rms_norm(residual, &layer.post_attention_layernorm, self.norm_eps, normed);
            device.linear(normed, &layer.gate_up_proj, Write::Replace, gated);
            device.linear(gated, &layer.down_proj, Write::Add, residual);
        }
        device.rms_norm(residual, &self.norm, self.norm_eps, normed);
        device.submit(normed, self.lm_head.as_ref().unwrap_or(&self.embed_tokens));
    }

    pub(crate) fn load(device: &mut D, config: &ModelConfig, checkpoint: &Checkpoint) -> Result<Self, StartError> {
        let rope_frequencies = device.load_vector(&config.rope_frequencies)?;
        let mut loader = Loader { device, checkpoint, prefix: String::new() };
        let mut table = |name| loader.linear(&[(name, config.vocab)], config.hidden, false, None);
        Ok(Self {
            embed_tokens: table("model.embed_tokens")?,
            lm_head: if config.tied_embeddings { None } else { Some(table("lm_head")?) },
            norm: loader.vector("model.norm.weight", config.hidden)?,
            layers: (0..config.layers)
                .map(|index| Layer::load(&mut loader.within(&format!("model.layers.{index}")), config))
                .collect::<Result<_, _>>()?,
            rope_frequencies,
            norm_eps: config.norm_eps,
        })
    }
}

impl<D: Device> Layer<D> {
    fn load(loader: &mut Loader<'_, D>, config: &ModelConfig) -> Result<Self, StartError> {
        let ModelConfig { hidden, intermediate, heads, attention_bias, mlp_bias, .. } = *config;
        let (query, kv) = (heads.query * heads.dim, heads.kv * heads.dim);
        let qkv = [("self_attn.q_proj", query), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
        let gate_up = [("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)];
        Ok(Self {
            input_layernorm: loader.vector("input_layernorm.weight", hidden)?,
            qkv_proj: loader.linear(&qkv, hidden, attention_bias, None)?,
            o_proj: loader.linear(&[("self_attn.o_proj", hidden)], query, attention_bias, None)?,
            post_attention_layernorm: loader.vector("post_attention_layernorm.weight", hidden)?,
            gate_up_proj: loader.linear(&gate_up, hidden, mlp_bias, Some(Gate::SwiGlu))?,
            down_proj: loader.linear(&[("mlp.down_proj", hidden)], intermediate, mlp_bias, None)?,
        })
    }
}
