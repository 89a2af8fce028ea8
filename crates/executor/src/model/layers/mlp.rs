//! The feed-forward network.

use hilt_kernels::{Device, Expert, Write};

use super::linear::Linear;
use super::loader::Loader;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::spec::{DenseSpec, MlpActivation};

pub(super) struct DenseMlp<D: Device> {
    /// `gate_proj` and `up_proj` as one layer, which applies the activation too.
    gate_up_proj: Linear<D>,
    down_proj: Linear<D>,
    activation: MlpActivation,
    /// `[tokens, intermediate]`.
    activated: BufferId,
}

impl<D: Device> DenseMlp<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: DenseSpec) -> Result<Self, StartError> {
        let DenseSpec { intermediate, activation, has_bias } = spec;
        let hidden = loader.model.hidden;
        let gate_and_up = gate_and_up_modules(spec, loader.model.has_fused_gate_up);
        Ok(Self {
            gate_up_proj: Linear::load(loader, &gate_and_up, hidden, has_bias, activation.gate())?,
            down_proj: Linear::load(loader, &[("down_proj", hidden)], intermediate, has_bias, None)?,
            activation,
            activated: loader.scratch.buffer("activated", intermediate),
        })
    }

    /// Writes `down_proj(activation(gate_proj(x), up_proj(x)))` to `out`.
    pub(super) fn forward(&self, context: &mut Context<'_, D>, x: &D::Buffer, write: Write, out: &mut D::Buffer) {
        self.activate(context, x);
        self.project_down(context, write, out);
    }

    /// Adds that to `out`, times the sigmoid of each row's one score. `down_proj` must have no bias.
    pub(super) fn add_weighted(
        &self,
        context: &mut Context<'_, D>,
        x: &D::Buffer,
        scores: BufferId,
        out: &mut D::Buffer,
    ) {
        self.activate(context, x);
        let [activated, scores] = context.scratch.get([self.activated, scores]);
        context.device.sigmoid_gate(activated, scores);
        self.project_down(context, Write::Add, out);
    }

    fn activate(&self, context: &mut Context<'_, D>, x: &D::Buffer) {
        let [activated] = context.scratch.get([self.activated]);
        self.gate_up_proj.forward(context.device, x, Write::Replace, activated);
        if self.activation == MlpActivation::ReluSquared {
            context.device.relu_squared(activated);
        }
    }

    fn project_down(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [activated] = context.scratch.get([self.activated]);
        self.down_proj.forward(context.device, activated, write, out);
        context.device.discard(activated);
    }
}

/// Loads one routed expert, whose input and output have this `width`.
pub(super) fn load_expert<D: Device>(
    loader: &mut Loader<'_, D>,
    spec: DenseSpec,
    width: usize,
    is_fused: bool,
) -> Result<Expert<D::Matrix>, StartError> {
    Ok(Expert {
        gate_up: loader.linear(&gate_and_up_modules(spec, is_fused), width, spec.has_bias, spec.activation.gate())?,
        down: loader.linear(&[("down_proj", width)], spec.intermediate, spec.has_bias, None)?,
    })
}

/// The modules that an MLP's input goes to, with their outputs. If it `is_fused`, `gate_proj` and `up_proj` are stored as one.
fn gate_and_up_modules(
    DenseSpec { intermediate, activation, .. }: DenseSpec,
    is_fused: bool,
) -> Vec<(&'static str, usize)> {
    match activation {
        MlpActivation::ReluSquared => vec![("up_proj", intermediate)],
        MlpActivation::Gated(_) if is_fused => vec![("gate_up_proj", 2 * intermediate)],
        MlpActivation::Gated(_) => vec![("gate_proj", intermediate), ("up_proj", intermediate)],
    }
}
