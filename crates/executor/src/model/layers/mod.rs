//! The parts of a model. Each loads its own weights, and has a forward pass that is written for any [`Device`].
//!
//! Fields have the names of their modules in `transformers`. Buffers are `[tokens, width]`.

mod draft_head;
mod embeddings;
mod encoder;
mod experts;
mod feed_forward;
mod image_rows;
mod linear;
mod loader;
mod mixers;
mod mlp;
mod norm;
mod per_layer_embeddings;
mod projection;
mod residual;
mod rotary;
mod scratch;
mod sum;
mod vision;

use hilt_kernels::Device;

pub(super) use self::draft_head::DraftHead;
pub(crate) use self::draft_head::{HeadStep, HiddenSource};
pub(super) use self::embeddings::Embeddings;
pub(crate) use self::encoder::Encoder;
use self::feed_forward::FeedForward;
pub(crate) use self::image_rows::{ImageEmbeddings, ImageRows};
pub(super) use self::loader::Loader;
pub(crate) use self::loader::WeightTotals;
pub(crate) use self::mixers::CachePlace;
use self::mixers::Mixer;
pub(super) use self::norm::RmsNorm;
pub(super) use self::per_layer_embeddings::PerLayerEmbeddings;
use self::per_layer_embeddings::PerLayerInput;
use self::residual::ResidualConnection;
pub(super) use self::rotary::RotaryEmbeddings;
pub(super) use self::scratch::{BufferId, Context, Scratch, ScratchPlan};
pub(crate) use self::vision::{ImageProgress, Lane, TowerLimits, VisionTower};
use super::spec::{LayerSpec, MixerSpec, NormPlacement};
use crate::error::StartError;

/// One layer: `x += mixer(norm(x))`, and then `x += mlp(norm(x))`. Either half may be absent.
pub(super) struct DecoderLayer<D: Device> {
    /// `input_layernorm`, and the mixer that it feeds.
    mixer: Option<(RmsNorm<D>, Box<dyn Mixer<D>>)>,
    after_mixer: ResidualConnection<D>,
    feed_forward: Option<FeedForward<D>>,
    after_feed_forward: ResidualConnection<D>,
    per_layer_input: Option<PerLayerInput<D>>,
}

impl<D: Device> DecoderLayer<D> {
    /// Loads the model's layer at `index`, which `spec` describes.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        (index, spec): (usize, &LayerSpec),
        ropes: &mut RotaryEmbeddings<D>,
        place: CachePlace,
    ) -> Result<Self, StartError> {
        let model = loader.model;
        let input_layernorm =
            (spec.mixer != MixerSpec::None).then(|| RmsNorm::load(loader, "input_layernorm")).transpose()?;
        let has_layer_scalar = spec.norms == NormPlacement::Sandwich { has_layer_scalar: true };
        let layer_scalar = if has_layer_scalar { loader.values("layer_scalar", &[1])?[0] } else { 1.0 };
        let load_input = |embeddings| PerLayerInput::load(loader, embeddings, index, layer_scalar);
        let per_layer_input = model.per_layer_embeddings.map(load_input).transpose()?;

        // In Llama the norm that is named `post_attention_layernorm` is that of the MLP's input.
        let (after_mixer, input_norm, after_feed_forward) = match spec.norms {
            NormPlacement::Pre => (ResidualConnection::Plain, "post_attention_layernorm", ResidualConnection::Plain),
            NormPlacement::Sandwich { .. } => {
                // The layer's last branch applies its scalar.
                let scale = if per_layer_input.is_some() { 1.0 } else { layer_scalar };
                let after_mixer = ResidualConnection::normed(loader, "post_attention_layernorm", 1.0)?;
                let after_feed_forward = ResidualConnection::normed(loader, "post_feedforward_layernorm", scale)?;
                (after_mixer, "pre_feedforward_layernorm", after_feed_forward)
            }
        };
        let feed_forward = FeedForward::load(loader, spec.mlp, input_norm)?;
        let mixer = input_layernorm.zip(mixers::load(loader, &spec.mixer, ropes, place)?);
        Ok(Self { mixer, after_mixer, feed_forward, after_feed_forward, per_layer_input })
    }

    /// Writes this layer's KV or recurrent state for the step's tokens. `normed` is working space.
    ///
    /// This is the first half of the forward pass. In the last layer that has a cache, later tokens depend only on this
    /// half.
    pub(super) fn update_cache(&self, context: &mut Context<'_, D>, residual: &D::Buffer, normed: &mut D::Buffer) {
        if let Some((input_layernorm, mixer)) = &self.mixer {
            input_layernorm.forward(context.device, residual, normed);
            mixer.update_cache(context, normed);
        }
    }

    /// The buffers that the first half of the forward pass leaves for the second.
    pub(super) fn carried_over(&self) -> Vec<BufferId> {
        self.mixer.as_ref().map_or_else(Vec::new, |(_, mixer)| mixer.carried_over())
    }

    /// Adds the outputs of the mixer and of the MLP to the residual stream.
    pub(super) fn add_outputs(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer, normed: &mut D::Buffer) {
        if let Some((_, mixer)) = &self.mixer {
            self.after_mixer.add(context, residual, |context, write, out| mixer.write_output(context, write, out));
        }
        if let Some(feed_forward) = &self.feed_forward {
            feed_forward.read_input(context, residual, normed);
            self.after_feed_forward.add(context, residual, |context, write, out| {
                feed_forward.forward(context, normed, write, out);
            });
        }
        if let Some(per_layer_input) = &self.per_layer_input {
            per_layer_input.forward(context, residual);
        }
    }
}
