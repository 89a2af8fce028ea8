//! The parts of a model. Each loads its own weights, and has a forward pass that is written for any [`Device`].
//!
//! Fields have the names of their modules in `transformers`. Buffers are `[tokens, width]`.

mod attention;
mod embeddings;
mod experts;
mod loader;
mod mlp;
mod norm;
mod rotary;
mod scratch;

use hilt_kernels::Device;

use self::attention::Attention;
pub(super) use self::embeddings::Embeddings;
use self::experts::MixtureOfExperts;
pub(super) use self::loader::Loader;
pub(crate) use self::loader::WeightTotals;
use self::mlp::DenseMlp;
pub(super) use self::norm::RmsNorm;
pub(super) use self::rotary::RotaryEmbeddings;
pub(super) use self::scratch::{Context, Scratch, ScratchPlan};
use super::spec::{LayerSpec, MixerSpec, MlpSpec};
use crate::error::StartError;

/// One pre-norm layer: `x += mixer(norm(x))`, and then `x += mlp(norm(x))`.
pub(super) struct DecoderLayer<D: Device> {
    input_layernorm: RmsNorm<D>,
    mixer: Mixer<D>,
    post_attention_layernorm: RmsNorm<D>,
    mlp: Mlp<D>,
}

enum Mixer<D: Device> {
    Attention(Attention<D>),
}

enum Mlp<D: Device> {
    Dense(DenseMlp<D>),
    Experts(MixtureOfExperts<D>),
}

impl<D: Device> DecoderLayer<D> {
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: &LayerSpec,
        ropes: &mut RotaryEmbeddings<D>,
        cache_layer: usize,
    ) -> Result<Self, StartError> {
        let input_layernorm = RmsNorm::load(&mut loader.within("input_layernorm"))?;
        let post_attention_layernorm = RmsNorm::load(&mut loader.within("post_attention_layernorm"))?;
        let mlp = match spec.mlp {
            MlpSpec::Dense(spec) => Mlp::Dense(DenseMlp::load(&mut loader.within("mlp"), spec)?),
            MlpSpec::Experts(spec) => Mlp::Experts(MixtureOfExperts::load(&mut loader.within("mlp"), spec)?),
        };
        let mixer = match &spec.mixer {
            MixerSpec::Attention(spec) => {
                Mixer::Attention(Attention::load(&mut loader.within("self_attn"), spec, ropes, cache_layer)?)
            }
        };
        Ok(Self { input_layernorm, mixer, post_attention_layernorm, mlp })
    }

    /// Runs the layer on the residual stream. `normed` is working space.
    ///
    /// The two halves can also be called apart, since later tokens need only the first half of the last layer.
    pub(super) fn forward(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer, normed: &mut D::Buffer) {
        self.update_cache(context, residual, normed);
        self.add_outputs(context, residual, normed);
    }

    /// Stores what later tokens will need from these.
    pub(super) fn update_cache(&self, context: &mut Context<'_, D>, residual: &D::Buffer, normed: &mut D::Buffer) {
        self.input_layernorm.forward(context.device, residual, normed);
        match &self.mixer {
            Mixer::Attention(attention) => attention.update_cache(context, normed),
        }
    }

    /// Lets the device drop the rows that nothing is picked from, between the two halves of the forward pass.
    pub(super) fn keep_picked_rows(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer) {
        let carried_over = match &self.mixer {
            Mixer::Attention(attention) => attention.queries(),
        };
        let [carried_over] = context.scratch.get([carried_over]);
        context.device.keep_picked_rows(&mut [residual, carried_over]);
    }

    /// Adds the outputs of the mixer and of the MLP to the residual stream.
    pub(super) fn add_outputs(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer, normed: &mut D::Buffer) {
        match &self.mixer {
            Mixer::Attention(attention) => attention.attend(context, residual),
        }
        self.post_attention_layernorm.forward(context.device, residual, normed);
        match &self.mlp {
            Mlp::Dense(mlp) => mlp.forward(context, normed, residual),
            Mlp::Experts(mlp) => mlp.forward(context, normed, residual),
        }
    }
}
