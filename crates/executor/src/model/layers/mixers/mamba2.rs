//! Mamba-2, the state-space layer of Nemotron-H and Granite 4.

use hilt_kernels::{Activation, Convolution, Device, Gate, GatedNorm, Recurrence, SegmentNorm, UpdateRule, Write};

use super::Mixer;
use super::recurrent::{load_convolution, load_recurrence};
use crate::error::StartError;
use crate::model::layers::linear::Linear;
use crate::model::layers::loader::Loader;
use crate::model::layers::scratch::{BufferId, Context};
use crate::model::selection::Selection;
use crate::model::spec::Mamba2Spec;

pub(super) struct Mamba2<D: Device> {
    /// The input projection. Its outputs are the output gates (unless the norm projects those itself), then `x`, `B`
    /// and `C`, and then each head's time step.
    in_proj: Linear<D>,
    conv1d: Convolution<D::Vector>,
    recurrence: Recurrence<D::Vector>,
    norm: OutputNorm<D>,
    out_proj: Linear<D>,
    /// The output of `in_proj`.
    projected: BufferId,
    /// `[tokens, x + B + C]`.
    convolved: BufferId,
    /// `[tokens, x]`.
    mixed: BufferId,
}

/// `norm(x * silu(gates))`, over each group of heads.
enum OutputNorm<D: Device> {
    WholeGroups(GatedNorm<D::Vector>),
    /// There are fewer groups than ranks, so each group is split across this many `ranks`.
    AcrossRanks {
        /// The gates' rows of `in_proj`.
        gate_proj: Linear<D>,
        norm: SegmentNorm<D::Vector>,
        ranks: usize,
        /// `[tokens, x]`: the output of the recurrence.
        ungated: BufferId,
    },
}

impl<D: Device> Mamba2<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: Mamba2Spec, state_offset: usize) -> Result<Self, StartError> {
        let heads = spec.heads;
        let own_heads = loader.shard.value_heads(heads);
        let inner = own_heads.widened(heads.value_dim);
        let groups = loader.shard.heads(heads.key).widened(heads.key_dim);
        let channels = Selection::concat(&[&inner, &groups, &groups]);
        let shape = [heads.value_width() + heads.qkv_width() + heads.value, loader.model.hidden];

        let weight = loader.part_of_vector("norm.weight", &inner)?;
        let eps = spec.norm_eps;
        let (norm, gates) = match loader.shard.rank.count / heads.key {
            0 | 1 => {
                let norm =
                    GatedNorm { weight, width: heads.value_width() / heads.key, eps, first_gate: 0, gates_first: true };
                (OutputNorm::WholeGroups(norm), inner.clone())
            }
            ranks => {
                let gate_proj = loader.projection("in_proj", shape, spec.proj_bias)?.select(inner.iter());
                let norm = OutputNorm::AcrossRanks {
                    gate_proj: Linear::fuse(loader, vec![gate_proj], None)?,
                    norm: SegmentNorm { weight, width: inner.count(), eps },
                    ranks,
                    ungated: loader.scratch.buffer("ungated", inner.count()),
                };
                (norm, Selection::none(inner.whole_len()))
            }
        };
        let projected = Selection::concat(&[&gates, &channels, &own_heads]);
        let in_proj = loader.projection("in_proj", shape, spec.proj_bias)?.select(projected.iter());
        let conv1d =
            load_convolution(&mut loader.within("conv1d"), (&channels, spec.taps), spec.conv_bias, state_offset)?;
        let rule =
            UpdateRule::Mamba2 { skip: loader.part_of_vector("D", &own_heads)?, time_step_limit: spec.time_step_limit };
        Ok(Self {
            in_proj: Linear::fuse(loader, vec![in_proj], None)?,
            recurrence: load_recurrence(loader, (heads, rule), gates.count() + channels.count(), &conv1d)?,
            conv1d: Convolution { first_column: gates.count(), ..conv1d },
            norm,
            projected: loader.scratch.buffer("projected", projected.count()),
            convolved: loader.scratch.buffer("convolved", channels.count()),
            mixed: loader.scratch.buffer("mixed", inner.count()),
            out_proj: Linear::load_output(loader, "out_proj", inner, spec.proj_bias)?,
        })
    }
}

impl<D: Device> Mixer<D> for Mamba2<D> {
    fn update_cache(&self, Context { device, kv, scratch }: &mut Context<'_, D>, x: &D::Buffer) {
        let [projected, convolved, mixed] = scratch.get([self.projected, self.convolved, self.mixed]);
        self.in_proj.forward(device, x, Write::Replace, projected);
        device.convolve(projected, &self.conv1d, kv, convolved);
        match &self.norm {
            OutputNorm::WholeGroups(norm) => {
                device.recur(convolved, projected, &self.recurrence, kv, mixed);
                device.gated_norm(mixed, projected, norm);
            }
            OutputNorm::AcrossRanks { gate_proj, norm, ranks, ungated } => {
                let [projected, convolved, mixed, ungated] =
                    scratch.get([self.projected, self.convolved, self.mixed, *ungated]);
                device.recur(convolved, projected, &self.recurrence, kv, ungated);
                gate_proj.forward(device, x, Write::Replace, mixed);
                device.apply_gate(mixed, Activation::Gate(Gate::SwiGlu), ungated, 0);
                device.norm_across_ranks(mixed, 0..norm.width, norm, *ranks);
            }
        }
    }

    fn carried_over(&self) -> Vec<BufferId> {
        vec![self.mixed]
    }

    fn write_output(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [mixed] = context.scratch.get([self.mixed]);
        self.out_proj.forward(context.device, mixed, write, out);
    }
}
