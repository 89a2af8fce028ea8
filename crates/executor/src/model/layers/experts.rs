//! A mixture of experts: a router, and many MLPs of which each token uses a few.

use hilt_kernels::{Device, Expert, MXFP4_BLOCK, Quantization, Router, Scoring, SigmoidScoring, Write};

use super::linear::Linear;
use super::loader::Loader;
use super::mlp::{DenseMlp, MlpProjections};
use super::projection::Projection;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::files::LoadError;
use crate::model::adapter::TargetModule;
use crate::model::checkpoint::{StoredMatrix, interleaved_row};
use crate::model::spec::{ExpertStorage, ExpertsSpec, LatentExpertsSpec, MlpActivation, RouterSpec};

pub(super) struct MixtureOfExperts<D: Device> {
    router: D::Matrix,
    experts: D::Experts,
    latent: Option<LatentProjections<D>>,
    shared_experts: Option<DenseMlp<D>>,
    /// If the shared expert is gated: the layer that computes its score, and the score's buffer of `[tokens, 1]`.
    shared_expert_gate: Option<(Linear<D>, BufferId)>,
    /// `[tokens, experts]`.
    scores: BufferId,
}

/// The projections into and out of the narrower latent width that the routed experts work in.
struct LatentProjections<D: Device> {
    fc1_latent_proj: Linear<D>,
    fc2_latent_proj: Linear<D>,
    /// Both are `[tokens, latent width]`.
    input: BufferId,
    output: BufferId,
}

impl<D: Device> LatentProjections<D> {
    fn load(
        loader: &mut Loader<'_, D>,
        LatentExpertsSpec { width, has_bias }: LatentExpertsSpec,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        // This projection is linear, so each rank can apply it to its own partial sum of the experts' output.
        let fc2_latent_proj =
            loader.projection("fc2_latent_proj", [hidden, width], has_bias)?.with_bias_if(loader.shard.is_first());
        Ok(Self {
            fc1_latent_proj: Linear::load(loader, &[("fc1_latent_proj", width)], hidden, has_bias, None)?,
            fc2_latent_proj: Linear::fuse(loader, vec![fc2_latent_proj], None)?,
            input: loader.scratch.buffer("experts' latent input", width),
            output: loader.scratch.buffer("experts' latent output", width),
        })
    }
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
        let mut experts = if experts.len() == spec.count {
            loader.device.group_experts(experts, spec.routing)?
        } else {
            loader.device.group_expert_share(
                experts,
                loader.shard.experts(spec.count).start,
                spec.count,
                spec.routing,
            )?
        };
        if let Some(router) = load_router(loader, spec)? {
            loader.device.set_router(&mut experts, &router)?;
        }
        if spec.expert.activation == MlpActivation::ReluSquared {
            loader.device.set_relu_squared(&mut experts)?;
        }
        let latent = spec.latent.map(|latent| LatentProjections::load(loader, latent)).transpose()?;
        let load_shared = |spec| DenseMlp::load(&mut loader.within("shared_experts"), spec);
        let shared_experts = spec.shared_expert.map(load_shared).transpose()?;
        let mut shared_expert_gate = None;
        if spec.gates_shared_expert {
            let loader = &mut loader.with_quantization(Quantization::None);
            let gate = Linear::load(loader, &[("shared_expert_gate", 1)], hidden, false, None)?;
            shared_expert_gate = Some((gate, loader.scratch.buffer("shared expert's score", 1)));
        }
        let scores = loader.scratch.buffer("expert scores", spec.count);
        Ok(Self { router, experts, latent, shared_experts, shared_expert_gate, scores })
    }

    /// Scores the experts for each row of `x`.
    pub(super) fn route(&self, context: &mut Context<'_, D>, x: &D::Buffer) {
        let [scores] = context.scratch.get([self.scores]);
        context.device.linear(x, &self.router, Write::Replace, scores);
    }

    /// Writes `Σ weight[e] * expert[e](x)` to `out`, over the experts `e` that [`route`](Self::route) scored best.
    pub(super) fn mix(&self, context: &mut Context<'_, D>, x: &D::Buffer, write: Write, out: &mut D::Buffer) {
        self.mix_routed(context, x, write, out);
        let Some(shared) = &self.shared_experts else { return };
        match &self.shared_expert_gate {
            Some((gate, score)) => {
                let [buffer] = context.scratch.get([*score]);
                gate.forward(context.device, x, Write::Replace, buffer);
                shared.add_weighted(context, x, *score, out);
            }
            None => shared.forward(context, x, Write::Add, out),
        }
    }

    fn mix_routed(
        &self,
        Context { device, scratch, .. }: &mut Context<'_, D>,
        x: &D::Buffer,
        write: Write,
        out: &mut D::Buffer,
    ) {
        let Some(latent) = &self.latent else {
            if write == Write::Replace {
                device.clear(out);
            }
            let [scores] = scratch.get([self.scores]);
            return device.mix_experts(x, scores, &self.experts, out);
        };
        let [scores, input, output] = scratch.get([self.scores, latent.input, latent.output]);
        latent.fc1_latent_proj.forward(device, x, Write::Replace, input);
        device.clear(output);
        device.mix_experts(input, scores, &self.experts, output);
        latent.fc2_latent_proj.forward(device, output, write, out);
    }
}

/// Returns `None` for a plain softmax router, which is the default for loaded experts.
fn load_router<D: Device>(loader: &Loader<'_, D>, spec: ExpertsSpec) -> Result<Option<Router>, StartError> {
    Ok(match spec.router {
        RouterSpec::Softmax => None,
        RouterSpec::ScaledSoftmax => {
            let expert_scales = loader.values("gate.per_expert_scale", &[spec.count])?;
            Some(Router { scoring: Scoring::Softmax, expert_scales })
        }
        RouterSpec::Sigmoid { groups, top_groups, scale, has_bias } => {
            let selection_bias = if has_bias {
                loader.values("gate.e_score_correction_bias", &[spec.count])?
            } else {
                vec![0.0; spec.count]
            };
            let scoring = Scoring::Sigmoid(SigmoidScoring { selection_bias, groups, top_groups });
            Some(Router { scoring, expert_scales: vec![scale; spec.count] })
        }
    })
}

/// Loads this rank's share of the routed experts.
fn load_experts<D: Device>(
    loader: &mut Loader<'_, D>,
    spec: ExpertsSpec,
) -> Result<Vec<Expert<D::Matrix>>, StartError> {
    let hidden = loader.model.hidden;
    let intermediate = spec.expert.intermediate;
    // A square matrix's shape does not show whether it is transposed, but the two matrices are never both square.
    let is_transposed =
        |name, [rows, inputs]: [usize; 2]| rows != inputs && loader.has_shape(name, &[spec.count, inputs, rows]);
    let has_modules = match spec.storage {
        ExpertStorage::Modules => true,
        ExpertStorage::MaybeTransposed => {
            !is_transposed("gate_up_proj", [2 * intermediate, hidden])
                && !is_transposed("down_proj", [hidden, intermediate])
        }
        ExpertStorage::Interleaved | ExpertStorage::InterleavedMxfp4 => false,
    };
    let is_fused = loader.has_matrix("0.gate_up_proj");
    // A checkpoint may leave some experts unquantized.
    const PROJECTIONS: [&str; 4] = ["gate_proj", "up_proj", "gate_up_proj", "down_proj"];
    let modules = |index: usize| PROJECTIONS.map(|name| format!("{index}.{name}"));
    let loader = &mut loader.for_one_kernel((0..spec.count).flat_map(modules).filter(|_| has_modules));

    let rank = loader.shard.within_expert_group();
    let mut share = None;
    let mut experts = Vec::new();
    for index in loader.shard.experts(spec.count) {
        let mut stacked = loader.with_quantization(loader.quantization);
        let mut module;
        let (whole, loader) = if has_modules {
            module = stacked.within(&index.to_string());
            (MlpProjections::find(&module, spec.expert, spec.width(hidden), is_fused)?, &mut module)
        } else {
            (find_stacked(&stacked, spec, index)?, &mut stacked)
        };
        // All of a rank's experts must have one width, however each is stored.
        let columns = share.get_or_insert_with(|| whole.down.weights.share_of_columns(rank));
        let MlpProjections { gate_up, down } = whole.share(columns.clone(), rank, loader.device);
        experts.push(Expert {
            gate_up: loader.fuse(gate_up, spec.expert.activation.gate())?,
            down: loader.fuse(vec![down], None)?,
        });
    }
    Ok(experts)
}

/// Finds one expert in tensors whose first dimension is the expert.
fn find_stacked<'a, D: Device>(
    loader: &Loader<'a, D>,
    spec: ExpertsSpec,
    index: usize,
) -> Result<MlpProjections<'a>, LoadError> {
    let ExpertsSpec { count, expert, storage, .. } = spec;
    let find = |name: &str, [rows, inputs]: [usize; 2]| {
        let weights = if storage == ExpertStorage::InterleavedMxfp4 {
            let blocks = inputs / MXFP4_BLOCK;
            let codes = loader.bytes(&format!("{name}_blocks"), &[count, rows, blocks, MXFP4_BLOCK / 2])?;
            let scales = loader.bytes(&format!("{name}_scales"), &[count, rows, blocks])?;
            StoredMatrix::mxfp4(&codes.part(index, count), &scales.part(index, count), rows, inputs)?
        } else if storage == ExpertStorage::MaybeTransposed {
            loader.transposed_matrix(&format!("{index}.{name}"), [rows, inputs])?
        } else {
            StoredMatrix::transposed(&loader.floats(name, &[count, inputs, rows])?.part(index, count), rows, inputs)?
        };
        let mut bias = Vec::new();
        if expert.has_bias {
            bias = loader.floats(&format!("{name}_bias"), &[count, rows])?.part(index, count).to_f32()?;
        }
        Ok::<_, LoadError>(Projection {
            weights,
            module: TargetModule::new(name.into(), name.into(), [rows, inputs], bias),
        })
    };
    let hidden = loader.model.hidden;
    let rows = 2 * expert.intermediate;
    let mut gate_up = find("gate_up_proj", [rows, hidden])?;
    if storage != ExpertStorage::MaybeTransposed {
        gate_up = gate_up.select((0..rows).map(|row| interleaved_row(row, rows)));
    }
    Ok(MlpProjections { gate_up: vec![gate_up], down: find("down_proj", [hidden, expert.intermediate])? })
}
