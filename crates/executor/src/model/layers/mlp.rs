//! The feed-forward network.

use hilt_kernels::{Device, Expert, Write};

use super::loader::Loader;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::spec::{DenseSpec, MlpActivation};

pub(super) struct DenseMlp<D: Device> {
    weights: Expert<D::Matrix>,
    activation: MlpActivation,
    /// `[tokens, intermediate]`.
    activated: BufferId,
}

impl<D: Device> DenseMlp<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: DenseSpec) -> Result<Self, StartError> {
        let weights = load_projections(loader, spec, loader.model.hidden, loader.model.has_fused_gate_up)?;
        Ok(Self {
            weights,
            activation: spec.activation,
            activated: loader.scratch.buffer("activated", spec.intermediate),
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
        context.device.linear(x, &self.weights.gate_up, Write::Replace, activated);
        if self.activation == MlpActivation::ReluSquared {
            context.device.relu_squared(activated);
        }
    }

    fn project_down(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [activated] = context.scratch.get([self.activated]);
        context.device.linear(activated, &self.weights.down, write, out);
        context.device.discard(activated);
    }
}

/// Loads an MLP or one expert, whose input and output have this `width`.
///
/// `gate_proj` and `up_proj` become one matrix, which applies the activation too. If it `is_fused`, they are stored that way.
pub(super) fn load_projections<D: Device>(
    loader: &mut Loader<'_, D>,
    DenseSpec { intermediate, activation, has_bias }: DenseSpec,
    width: usize,
    is_fused: bool,
) -> Result<Expert<D::Matrix>, StartError> {
    let gate_and_up: &[_] = match activation {
        MlpActivation::ReluSquared => &[("up_proj", intermediate)],
        MlpActivation::Gated(_) if is_fused => &[("gate_up_proj", 2 * intermediate)],
        MlpActivation::Gated(_) => &[("gate_proj", intermediate), ("up_proj", intermediate)],
    };
    Ok(Expert {
        gate_up: loader.linear(gate_and_up, width, has_bias, activation.gate())?,
        down: loader.linear(&[("down_proj", width)], intermediate, has_bias, None)?,
    })
}
