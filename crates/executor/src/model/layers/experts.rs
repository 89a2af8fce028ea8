//! A mixture of experts: a router, and many MLPs of which each token uses a few.

use hilt_kernels::{Device, Expert, Gate, MXFP4_BLOCK, Quantization, Write};

use super::loader::Loader;
use super::mlp::load_projections;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::checkpoint::{StoredMatrix, interleaved_row};
use crate::model::spec::{ExpertStorage, ExpertsSpec};

pub(super) struct MixtureOfExperts<D: Device> {
    router: D::Matrix,
    experts: D::Experts,
    /// `[tokens, experts]`.
    scores: BufferId,
}

impl<D: Device> MixtureOfExperts<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: ExpertsSpec) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        // A router is never quantized: it is small, and a small error in it changes which experts run.
        let router = loader.with_quantization(Quantization::None).linear(
            &[("gate", spec.count)],
            hidden,
            spec.router_bias,
            None,
        )?;
        let mut experts_loader = loader.within("experts");
        experts_loader.usage = spec.routing.top_k as f64 / spec.count as f64;
        let experts = load_experts(&mut experts_loader, spec)?;
        Ok(Self {
            router,
            experts: loader.device.group_experts(experts, spec.routing)?,
            scores: loader.scratch.buffer("expert scores", spec.count),
        })
    }

    /// `residual += Σ weight[e] * expert[e](x)`, over the experts `e` that the router scores best.
    pub(super) fn forward(&self, context: &mut Context<'_, D>, x: &D::Buffer, residual: &mut D::Buffer) {
        let [scores] = context.scratch.get([self.scores]);
        context.device.linear(x, &self.router, Write::Replace, scores);
        context.device.mix_experts(x, scores, &self.experts, residual);
    }
}

fn load_experts<D: Device>(
    loader: &mut Loader<'_, D>,
    spec: ExpertsSpec,
) -> Result<Vec<Expert<D::Matrix>>, StartError> {
    let is_stacked = spec.storage != ExpertStorage::Modules || loader.has("gate_up_proj");
    if !is_stacked {
        // A checkpoint may leave some experts unquantized.
        let modules = |index: usize| ["gate_proj", "up_proj", "down_proj"].map(|name| format!("{index}.{name}"));
        let loader = &mut loader.for_one_kernel((0..spec.count).flat_map(modules));
        let load = |index: usize| load_projections(&mut loader.within(&index.to_string()), spec.expert);
        return (0..spec.count).map(load).collect();
    }
    let hidden = loader.model.hidden;
    let intermediate = spec.expert.intermediate;
    let gate_ups = load_stacked(loader, spec, "gate_up_proj", [2 * intermediate, hidden], Some(spec.expert.gate))?;
    let downs = load_stacked(loader, spec, "down_proj", [hidden, intermediate], None)?;
    Ok(gate_ups.into_iter().zip(downs).map(|(gate_up, down)| Expert { gate_up, down }).collect())
}

/// Loads one projection of every expert, from tensors whose first dimension is the expert.
fn load_stacked<D: Device>(
    loader: &mut Loader<'_, D>,
    ExpertsSpec { count, expert, storage, .. }: ExpertsSpec,
    name: &str,
    [rows, inputs]: [usize; 2],
    gate: Option<Gate>,
) -> Result<Vec<D::Matrix>, StartError> {
    let biases = if expert.has_bias { Some(loader.values(&format!("{name}_bias"), &[count, rows])?) } else { None };
    let is_interleaved = gate.is_some() && storage != ExpertStorage::Modules;

    let mut matrices = Vec::new();
    for index in 0..count {
        let mut matrix = match storage {
            ExpertStorage::Modules => {
                let weights = loader.floats(name, &[count, rows, inputs])?;
                StoredMatrix::row_major(weights.part(index, count), rows, inputs)
            }
            ExpertStorage::Interleaved => {
                let weights = loader.floats(name, &[count, inputs, rows])?;
                StoredMatrix::transposed(&weights.part(index, count), rows, inputs)?
            }
            ExpertStorage::InterleavedMxfp4 => {
                let blocks = inputs / MXFP4_BLOCK;
                let codes = loader.bytes(&format!("{name}_blocks"), &[count, rows, blocks, MXFP4_BLOCK / 2])?;
                let scales = loader.bytes(&format!("{name}_scales"), &[count, rows, blocks])?;
                StoredMatrix::mxfp4(&codes.part(index, count), &scales.part(index, count), rows, inputs)?
            }
        };
        let mut bias = biases.as_ref().map(|biases| biases[index * rows..][..rows].to_vec());
        if is_interleaved {
            matrix = matrix.deinterleaved();
            bias = bias.map(|bias| (0..rows).map(|row| bias[interleaved_row(row, rows)]).collect());
        }
        matrices.push(loader.matrix(&[matrix], bias.as_deref(), gate)?);
    }
    Ok(matrices)
}
