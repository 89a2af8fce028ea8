//! The layer of an Eagle3 head: Llama's, but its attention reads `[norm(embedding), norm(hidden)]`.

use hilt_kernels::{Device, Write};

use super::HeadLayer;
use super::inputs::NormedInputs;
use crate::error::StartError;
use crate::model::draft_head::Eagle3Spec;
use crate::model::layers::feed_forward::FeedForward;
use crate::model::layers::loader::Loader;
use crate::model::layers::mixers::{self, CachePlace, Mixer};
use crate::model::layers::rotary::RotaryEmbeddings;
use crate::model::layers::scratch::Context;

pub(super) struct Eagle3Layer<D: Device> {
    inputs: NormedInputs<D>,
    /// Whether the residual stream begins with the normed hidden state.
    norm_before_residual: bool,
    self_attn: Box<dyn Mixer<D>>,
    feed_forward: FeedForward<D>,
}

impl<D: Device> Eagle3Layer<D> {
    /// `loader` is scoped to the layer's module.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: &Eagle3Spec,
        ropes: &mut RotaryEmbeddings<D>,
        place: CachePlace,
    ) -> Result<Self, StartError> {
        let model = loader.model;
        let layer = &model.layers[0];
        let attention = layer.attention().expect("Llama's layer has attention");
        let feed_forward = FeedForward::load(loader, layer.mlp, "post_attention_layernorm")?;
        Ok(Self {
            inputs: NormedInputs::load(loader, "input_layernorm", "hidden_norm")?,
            norm_before_residual: spec.norms.norm_before_residual,
            self_attn: mixers::load_attention(loader, attention, 2 * model.hidden, ropes, place)?,
            feed_forward: feed_forward.expect("Llama's layer has an MLP"),
        })
    }
}

impl<D: Device> HeadLayer<D> for Eagle3Layer<D> {
    fn update_cache(&self, context: &mut Context<'_, D>, hidden: &mut D::Buffer, embeddings: &mut D::Buffer) {
        let joined = self.inputs.join(context, embeddings, hidden);
        if self.norm_before_residual {
            let [normed_hidden] = context.scratch.get([self.inputs.normed_hidden()]);
            context.device.copy_columns(normed_hidden, 0, hidden);
        }
        context.with_buffer(joined, |context, joined| self.self_attn.update_cache(context, joined));
    }

    fn add_outputs(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer, normed: &mut D::Buffer) {
        self.self_attn.write_output(context, Write::Add, residual);
        self.feed_forward.read_input(context, residual, normed);
        self.feed_forward.forward(context, normed, Write::Add, residual);
    }
}
