//! Mamba-2, the state-space layer of Nemotron-H and Granite 4.

use hilt_kernels::{Convolution, Device, GatedNorm, Recurrence, UpdateRule, Write};

use super::Mixer;
use super::recurrent::{load_convolution, load_recurrence};
use crate::error::StartError;
use crate::model::layers::linear::Linear;
use crate::model::layers::loader::Loader;
use crate::model::layers::scratch::{BufferId, Context};
use crate::model::spec::Mamba2Spec;

pub(super) struct Mamba2<D: Device> {
    /// Gives the output's gates, then `x`, `B` and `C`, and then each head's time step.
    in_proj: Linear<D>,
    conv1d: Convolution<D::Vector>,
    recurrence: Recurrence<D::Vector>,
    norm: GatedNorm<D::Vector>,
    out_proj: Linear<D>,
    /// The output of `in_proj`.
    projected: BufferId,
    /// `[tokens, x + B + C]`.
    convolved: BufferId,
    /// `[tokens, x]`.
    mixed: BufferId,
}

impl<D: Device> Mamba2<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: Mamba2Spec, state_offset: usize) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let heads = spec.heads;
        let inner = heads.value_width();
        let channels = heads.qkv_width();
        let projected_width = inner + channels + heads.value;
        let conv1d =
            load_convolution(&mut loader.within("conv1d"), [channels, spec.taps], spec.conv_bias, state_offset)?;
        let rule = UpdateRule::Mamba2 { skip: loader.vector("D", heads.value)?, time_step_limit: spec.time_step_limit };
        Ok(Self {
            in_proj: Linear::load(loader, &[("in_proj", projected_width)], hidden, spec.proj_bias, None)?,
            recurrence: load_recurrence(loader, (heads, rule), inner + channels, &conv1d)?,
            conv1d: Convolution { first_column: inner, ..conv1d },
            norm: GatedNorm {
                weight: loader.vector("norm.weight", inner)?,
                width: inner / heads.key,
                eps: spec.norm_eps,
                first_gate: 0,
                gates_first: true,
            },
            out_proj: Linear::load(loader, &[("out_proj", hidden)], inner, spec.proj_bias, None)?,
            projected: loader.scratch.buffer("projected", projected_width),
            convolved: loader.scratch.buffer("convolved", channels),
            mixed: loader.scratch.buffer("mixed", inner),
        })
    }
}

impl<D: Device> Mixer<D> for Mamba2<D> {
    fn update_cache(&self, Context { device, kv, scratch }: &mut Context<'_, D>, x: &D::Buffer) {
        let [projected, convolved, mixed] = scratch.get([self.projected, self.convolved, self.mixed]);
        self.in_proj.forward(device, x, Write::Replace, projected);
        device.convolve(projected, &self.conv1d, kv, convolved);
        device.recur(convolved, projected, &self.recurrence, kv, mixed);
        device.gated_norm(mixed, projected, &self.norm);
    }

    fn carried_over(&self) -> Vec<BufferId> {
        vec![self.mixed]
    }

    fn write_output(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [mixed] = context.scratch.get([self.mixed]);
        self.out_proj.forward(context.device, mixed, write, out);
    }
}
