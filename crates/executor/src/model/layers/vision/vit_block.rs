//! The block of the original vision transformer, which SigLIP and Qwen's encoders have.

use hilt_kernels::{Device, LayerNorm, Write};

use super::block::Block;
use super::weights::VisionLoader;
use crate::error::StartError;
use crate::model::layers::scratch::{BufferId, Scratch};
use crate::model::vision_spec::{Gelu, VitNames};

pub(super) struct VitBlock<D: Device> {
    attention_norm: LayerNorm<D::Vector>,
    qkv_proj: D::Matrix,
    o_proj: D::Matrix,
    mlp_norm: LayerNorm<D::Vector>,
    fc1: D::Matrix,
    activation: Gelu,
    fc2: D::Matrix,
    /// `[patches, hidden]`.
    normed: BufferId,
    /// `[patches, intermediate]`.
    activated: BufferId,
}

impl<D: Device> VitBlock<D> {
    pub(super) fn load(
        loader: &mut VisionLoader<'_, D>,
        names: &VitNames,
        intermediate: usize,
        activation: Gelu,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let qkv_modules = Vec::from_iter(names.qkv.iter().map(|&module| (module, 3 * hidden / names.qkv.len())));
        Ok(Self {
            attention_norm: loader.layer_norm(names.attention_norm, hidden)?,
            qkv_proj: loader.linear(&qkv_modules, hidden, true, None)?,
            o_proj: loader.linear(&[(names.attention_output, hidden)], hidden, true, None)?,
            mlp_norm: loader.layer_norm(names.mlp_norm, hidden)?,
            fc1: loader.linear(&[(names.mlp_input, intermediate)], hidden, true, None)?,
            activation,
            fc2: loader.linear(&[(names.mlp_output, hidden)], intermediate, true, None)?,
            normed: loader.scratch.buffer("normed", hidden),
            activated: loader.scratch.buffer("activated", intermediate),
        })
    }
}

impl<D: Device> Block<D> for VitBlock<D> {
    fn project(&self, device: &mut D, scratch: &mut Scratch<D>, hidden: &D::Buffer, qkv: &mut D::Buffer) {
        let [normed] = scratch.get([self.normed]);
        device.layer_norm(hidden, &self.attention_norm, normed);
        device.linear(normed, &self.qkv_proj, Write::Replace, qkv);
    }

    fn add_outputs(&self, device: &mut D, scratch: &mut Scratch<D>, attended: &D::Buffer, hidden: &mut D::Buffer) {
        let [normed, activated] = scratch.get([self.normed, self.activated]);
        device.linear(attended, &self.o_proj, Write::Add, hidden);
        device.layer_norm(hidden, &self.mlp_norm, normed);
        device.linear(normed, &self.fc1, Write::Replace, activated);
        match self.activation {
            Gelu::Exact => device.gelu(activated, None),
            Gelu::Tanh => device.gelu_tanh(activated),
        }
        device.linear(activated, &self.fc2, Write::Add, hidden);
    }
}
