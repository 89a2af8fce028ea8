//! The half of a layer that works on each token alone, with the norms that come before it.

use hilt_kernels::{Device, Write};

use super::experts::MixtureOfExperts;
use super::loader::Loader;
use super::mlp::DenseMlp;
use super::norm::RmsNorm;
use super::scratch::{BufferId, Context};
use super::sum::sum_over_ranks;
use crate::error::StartError;
use crate::model::shard::Shard;
use crate::model::spec::{DenseSpec, ExpertsSpec, MlpSpec};

pub(super) struct FeedForward<D: Device> {
    norm: RmsNorm<D>,
    mlp: Mlp<D>,
    shard: Shard,
}

enum Mlp<D: Device> {
    Dense(DenseMlp<D>),
    Experts(MixtureOfExperts<D>),
    DenseAndExperts(Box<DenseAndExperts<D>>),
}

impl<D: Device> FeedForward<D> {
    /// `loader` is scoped to the layer, and `norm_module` names the input's norm. Returns `None` if the layer has no
    /// MLP.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: MlpSpec,
        norm_module: &str,
    ) -> Result<Option<Self>, StartError> {
        let mlp = match spec {
            MlpSpec::None => return Ok(None),
            MlpSpec::Dense(spec) => Mlp::Dense(DenseMlp::load(&mut loader.within("mlp"), spec)?),
            MlpSpec::Experts(spec) => Mlp::Experts(MixtureOfExperts::load(&mut loader.within("mlp"), spec)?),
            MlpSpec::DenseAndExperts(dense, experts) => {
                Mlp::DenseAndExperts(Box::new(DenseAndExperts::load(loader, dense, experts)?))
            }
        };
        Ok(Some(Self { norm: RmsNorm::load(loader, norm_module)?, mlp, shard: loader.shard }))
    }

    /// Reads everything needed from the residual stream, so that [`forward`](Self::forward) may then write to the
    /// stream.
    pub(super) fn read_input(&self, context: &mut Context<'_, D>, residual: &D::Buffer, normed: &mut D::Buffer) {
        if let Mlp::DenseAndExperts(both) = &self.mlp {
            both.read_input(context, residual);
        }
        self.norm.forward(context.device, residual, normed);
    }

    pub(super) fn forward(&self, context: &mut Context<'_, D>, normed: &D::Buffer, write: Write, out: &mut D::Buffer) {
        match &self.mlp {
            Mlp::Dense(mlp) => sum_over_ranks(context, self.shard, (write, out), |context, write, out| {
                mlp.forward(context, normed, write, out);
            }),
            Mlp::Experts(experts) => {
                experts.route(context, normed);
                sum_over_ranks(context, self.shard, (write, out), |context, write, out| {
                    experts.mix(context, normed, write, out)
                });
            }
            Mlp::DenseAndExperts(both) => both.forward(context, self.shard, normed, write, out),
        }
    }
}

/// A dense MLP and a mixture of experts, whose outputs are each normalized and then added.
struct DenseAndExperts<D: Device> {
    dense: DenseMlp<D>,
    post_feedforward_layernorm_1: RmsNorm<D>,
    router_norm: RmsNorm<D>,
    pre_feedforward_layernorm_2: RmsNorm<D>,
    experts: MixtureOfExperts<D>,
    post_feedforward_layernorm_2: RmsNorm<D>,
    /// Both are `[tokens, hidden]`.
    experts_input: BufferId,
    one_output: BufferId,
}

impl<D: Device> DenseAndExperts<D> {
    fn load(loader: &mut Loader<'_, D>, dense: DenseSpec, experts: ExpertsSpec) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let router_scales = loader.values("mlp.gate.scale", &[hidden])?;
        let router_weights: Vec<f32> = router_scales.iter().map(|scale| scale / (hidden as f32).sqrt()).collect();
        Ok(Self {
            dense: DenseMlp::load(&mut loader.within("mlp"), dense)?,
            post_feedforward_layernorm_1: RmsNorm::load(loader, "post_feedforward_layernorm_1")?,
            router_norm: RmsNorm::with_weights(loader, &router_weights)?,
            pre_feedforward_layernorm_2: RmsNorm::load(loader, "pre_feedforward_layernorm_2")?,
            experts: MixtureOfExperts::load(&mut loader.within("mlp"), experts)?,
            post_feedforward_layernorm_2: RmsNorm::load(loader, "post_feedforward_layernorm_2")?,
            experts_input: loader.scratch.buffer("experts' input", hidden),
            one_output: loader.scratch.buffer("dense or experts' output", hidden),
        })
    }

    /// Scores the experts, and leaves their input in its buffer.
    fn read_input(&self, context: &mut Context<'_, D>, residual: &D::Buffer) {
        context.with_buffer(self.experts_input, |context, input| {
            self.router_norm.forward(context.device, residual, input);
            self.experts.route(context, input);
            self.pre_feedforward_layernorm_2.forward(context.device, residual, input);
        });
    }

    /// Each of the two outputs must be complete before its norm, so each gets its own all-reduce.
    fn forward(
        &self,
        context: &mut Context<'_, D>,
        shard: Shard,
        dense_input: &D::Buffer,
        write: Write,
        out: &mut D::Buffer,
    ) {
        context.with_buffer(self.one_output, |context, output| {
            sum_over_ranks(context, shard, (Write::Replace, output), |context, write, output| {
                self.dense.forward(context, dense_input, write, output);
            });
            match write {
                Write::Replace => self.post_feedforward_layernorm_1.forward(context.device, output, out),
                Write::Add => self.post_feedforward_layernorm_1.add_to(context.device, output, 1.0, out),
            }
            context.with_buffer(self.experts_input, |context, input| {
                sum_over_ranks(context, shard, (Write::Replace, output), |context, write, output| {
                    self.experts.mix(context, input, write, output);
                });
            });
            self.post_feedforward_layernorm_2.add_to(context.device, output, 1.0, out);
        });
    }
}
