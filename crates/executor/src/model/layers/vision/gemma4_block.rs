//! The block of Gemma 4's encoder, which is shaped like a layer of its decoder.

use hilt_kernels::{Activation, BidirectionalAttention, Device, SegmentNorm};

use super::block::Block;
use super::clipped::ClippableLinear;
use super::weights::VisionLoader;
use crate::error::StartError;
use crate::model::layers::scratch::{BufferId, Scratch};

pub(super) struct Gemma4Block<D: Device> {
    input_layernorm: SegmentNorm<D::Vector>,
    qkv_proj: ClippableLinear<D>,
    /// The norms of the queries, the keys and the values.
    head_norms: [SegmentNorm<D::Vector>; 3],
    attention: BidirectionalAttention,
    o_proj: ClippableLinear<D>,
    post_attention_layernorm: SegmentNorm<D::Vector>,
    pre_feedforward_layernorm: SegmentNorm<D::Vector>,
    gate_proj: ClippableLinear<D>,
    up_proj: ClippableLinear<D>,
    down_proj: ClippableLinear<D>,
    post_feedforward_layernorm: SegmentNorm<D::Vector>,
    /// `[patches, hidden]`: the input of a branch, and later its output.
    branch: BufferId,
    /// Both are `[patches, intermediate]`.
    gates: BufferId,
    ups: BufferId,
}

/// The stored index, within a head, of the element that belongs at `index`.
///
/// Gemma 4 rotates each half of a head separately, so it pairs the first quarter with the second. Devices pair the
/// first half with the second. Swapping the two middle quarters in both queries and keys reconciles the two, and
/// changes no score.
fn stored_element(index: usize, dim: usize) -> usize {
    let quarter = dim / 4;
    [0, 2, 1, 3][index / quarter] * quarter + index % quarter
}

impl<D: Device> Gemma4Block<D> {
    pub(super) fn load(
        loader: &mut VisionLoader<'_, D>,
        attention: BidirectionalAttention,
        intermediate: usize,
        is_clipped: bool,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let width = attention.width();
        let dim = attention.dim;
        let find = |module: &str, shape| loader.projection(&format!("{module}.linear"), shape, false);
        let mut qkv = Vec::new();
        for module in ["self_attn.q_proj", "self_attn.k_proj"] {
            let rows = (0..width).map(|row| row / dim * dim + stored_element(row % dim, dim));
            qkv.push((module, find(module, [width, hidden])?.select(rows)));
        }
        qkv.push(("self_attn.v_proj", find("self_attn.v_proj", [width, hidden])?));

        let linear = |loader: &mut VisionLoader<'_, D>, module: &str, shape| {
            let projection = loader.projection(&format!("{module}.linear"), shape, false)?;
            ClippableLinear::load(loader, vec![(module, projection)], is_clipped)
        };
        let norm = |loader: &mut VisionLoader<'_, D>, module: &str| {
            let weights = loader.values(&format!("{module}.weight"), &[hidden])?;
            loader.rms_norm(&weights)
        };
        Ok(Self {
            input_layernorm: norm(loader, "input_layernorm")?,
            qkv_proj: ClippableLinear::load(loader, qkv, is_clipped)?,
            head_norms: load_head_norms(&mut loader.within("self_attn"), dim)?,
            attention,
            o_proj: linear(loader, "self_attn.o_proj", [hidden, width])?,
            post_attention_layernorm: norm(loader, "post_attention_layernorm")?,
            pre_feedforward_layernorm: norm(loader, "pre_feedforward_layernorm")?,
            gate_proj: linear(loader, "mlp.gate_proj", [intermediate, hidden])?,
            up_proj: linear(loader, "mlp.up_proj", [intermediate, hidden])?,
            down_proj: linear(loader, "mlp.down_proj", [hidden, intermediate])?,
            post_feedforward_layernorm: norm(loader, "post_feedforward_layernorm")?,
            branch: loader.scratch.buffer("normed", hidden),
            gates: loader.scratch.buffer("activated", intermediate),
            ups: loader.scratch.buffer("ups", intermediate),
        })
    }
}

fn load_head_norms<D: Device>(
    loader: &mut VisionLoader<'_, D>,
    dim: usize,
) -> Result<[SegmentNorm<D::Vector>; 3], StartError> {
    let mut reordered = |name: &str, factor: f32| {
        let stored = loader.values(name, &[dim])?;
        loader.rms_norm(&Vec::from_iter((0..dim).map(|index| stored[stored_element(index, dim)] * factor)))
    };
    // Devices divide scores by the square root of the head's width, and this model does not.
    let q_norm = reordered("q_norm.weight", (dim as f32).sqrt())?;
    let k_norm = reordered("k_norm.weight", 1.0)?;
    Ok([q_norm, k_norm, loader.rms_norm(&vec![1.0; dim])?])
}

impl<D: Device> Block<D> for Gemma4Block<D> {
    fn project(&self, device: &mut D, scratch: &mut Scratch<D>, hidden: &D::Buffer, qkv: &mut D::Buffer) {
        scratch.with_buffers([self.branch], |scratch, [normed]| {
            device.rms_norm(hidden, &self.input_layernorm.weight, self.input_layernorm.eps, normed);
            self.qkv_proj.forward(device, scratch, normed, qkv);
        });
        let width = self.attention.width();
        for (part, norm) in self.head_norms.iter().enumerate() {
            device.norm_segments(qkv, part * width..(part + 1) * width, norm);
        }
    }

    fn add_outputs(&self, device: &mut D, scratch: &mut Scratch<D>, attended: &D::Buffer, hidden: &mut D::Buffer) {
        scratch.with_buffers([self.branch, self.gates, self.ups], |scratch, [branch, gates, ups]| {
            self.o_proj.forward(device, scratch, attended, branch);
            device.add_norm(branch, &self.post_attention_layernorm, 1.0, hidden);

            let input_norm = &self.pre_feedforward_layernorm;
            device.rms_norm(hidden, &input_norm.weight, input_norm.eps, branch);
            self.gate_proj.forward(device, scratch, branch, gates);
            self.up_proj.forward(device, scratch, branch, ups);
            device.apply_gate(gates, Activation::GeGlu, ups, 0);
            self.down_proj.forward(device, scratch, gates, branch);
            device.add_norm(branch, &self.post_feedforward_layernorm, 1.0, hidden);
        });
    }
}
