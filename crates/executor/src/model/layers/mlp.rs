//! The gated feed-forward network.

use hilt_kernels::{Device, Expert, Write};

use super::loader::Loader;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::spec::DenseSpec;

pub(super) struct DenseMlp<D: Device> {
    weights: Expert<D::Matrix>,
    /// `[tokens, intermediate]`.
    gated: BufferId,
}

impl<D: Device> DenseMlp<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: DenseSpec) -> Result<Self, StartError> {
        let weights = load_projections(loader, spec, loader.model.has_fused_projections)?;
        Ok(Self { weights, gated: loader.scratch.buffer("gated", spec.intermediate) })
    }

    /// Writes `down_proj(activation(gate_proj(x)) * up_proj(x))` to `out`.
    pub(super) fn forward(&self, context: &mut Context<'_, D>, x: &D::Buffer, write: Write, out: &mut D::Buffer) {
        let [gated] = context.scratch.get([self.gated]);
        context.device.linear(x, &self.weights.gate_up, Write::Replace, gated);
        context.device.linear(gated, &self.weights.down, write, out);
    }
}

/// Loads an MLP or one expert. `gate_proj` and `up_proj` become one matrix, which applies the activation too.
/// If it `is_fused`, they are stored that way.
pub(super) fn load_projections<D: Device>(
    loader: &mut Loader<'_, D>,
    DenseSpec { intermediate, activation, has_bias }: DenseSpec,
    is_fused: bool,
) -> Result<Expert<D::Matrix>, StartError> {
    let hidden = loader.model.hidden;
    let gate_and_up: &[_] = if is_fused {
        &[("gate_up_proj", 2 * intermediate)]
    } else {
        &[("gate_proj", intermediate), ("up_proj", intermediate)]
    };
    Ok(Expert {
        gate_up: loader.linear(gate_and_up, hidden, has_bias, Some(activation))?,
        down: loader.linear(&[("down_proj", hidden)], intermediate, has_bias, None)?,
    })
}
