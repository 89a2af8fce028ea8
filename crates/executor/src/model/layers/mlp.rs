//! The feed-forward network.

use std::ops::Range;

use hilt_kernels::{Device, Rank, Write};

use super::linear::Linear;
use super::loader::Loader;
use super::projection::Projection;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::files::LoadError;
use crate::model::selection::Selection;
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
        let rank = loader.shard.rank;
        let whole = MlpProjections::find(loader, spec, loader.model.hidden, loader.model.has_fused_gate_up)?;
        let columns = whole.down.weights.share_of_columns(rank);
        let MlpProjections { gate_up, down } = whole.share(columns.clone(), rank, loader.device);
        Ok(Self {
            gate_up_proj: Linear::fuse(loader, gate_up, spec.activation.gate())?,
            down_proj: Linear::fuse(loader, vec![down], None)?,
            activation: spec.activation,
            activated: loader.scratch.buffer("activated", columns.len()),
        })
    }

    /// Writes `down_proj(activation(gate_proj(x), up_proj(x)))` to `out`.
    pub(super) fn forward(&self, context: &mut Context<'_, D>, x: &D::Buffer, write: Write, out: &mut D::Buffer) {
        self.activate(context, x);
        self.project_down(context, write, out);
    }

    /// Adds the MLP's output to `out`, weighted by the sigmoid of each row's score. `down_proj` must have no bias.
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

/// The modules of an MLP or of an expert, before they are loaded.
pub(super) struct MlpProjections<'a> {
    /// The projections that hold the gate's rows, if there is a gate, followed by the rows of `up_proj`.
    pub(super) gate_up: Vec<Projection<'a>>,
    pub(super) down: Projection<'a>,
}

impl<'a> MlpProjections<'a> {
    /// Finds the projections of an MLP whose input and output have this `width`.
    pub(super) fn find<D: Device>(
        loader: &Loader<'a, D>,
        spec: DenseSpec,
        width: usize,
        is_fused: bool,
    ) -> Result<Self, LoadError> {
        Ok(Self {
            gate_up: loader.projections(&gate_and_up_modules(spec, is_fused), width, spec.has_bias)?,
            down: loader.projection("down_proj", [width, spec.intermediate], spec.has_bias)?,
        })
    }

    /// The shard of the MLP for a `rank` that has these stored `columns` of `down_proj`. Its output is a partial sum of
    /// the whole MLP's.
    pub(super) fn share(self, columns: Range<usize>, rank: Rank, device: &impl Device) -> Self {
        let own = self.down.weights.inputs_of(columns);
        let rows: usize = self.gate_up.iter().map(|projection| projection.weights.rows).sum();
        let own_rows = Selection::concat(&vec![&own; rows / own.whole_len()]);
        Self {
            gate_up: Projection::select_among(self.gate_up, &own_rows),
            down: self.down.select_inputs(own, device).with_bias_if(rank.index == 0),
        }
    }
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
