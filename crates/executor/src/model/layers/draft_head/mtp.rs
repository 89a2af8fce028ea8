//! The layer of an MTP head: one of the model's own kind, after a projection of `[norm(embedding), norm(hidden)]`.

use hilt_kernels::{Device, Write};

use super::HeadLayer;
use super::inputs::NormedInputs;
use crate::error::StartError;
use crate::model::draft_head::MtpNames;
use crate::model::layers::DecoderLayer;
use crate::model::layers::loader::Loader;
use crate::model::layers::mixers::CachePlace;
use crate::model::layers::rotary::RotaryEmbeddings;
use crate::model::layers::scratch::Context;

pub(super) struct MtpLayer<D: Device> {
    inputs: NormedInputs<D>,
    eh_proj: D::Matrix,
    layer: DecoderLayer<D>,
}

impl<D: Device> MtpLayer<D> {
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        names: &MtpNames,
        ropes: &mut RotaryEmbeddings<D>,
        place: CachePlace,
    ) -> Result<Self, StartError> {
        let model = loader.model;
        let hidden = model.hidden;
        Ok(Self {
            inputs: NormedInputs::load(loader, &names.embedding_norm, &names.hidden_norm)?,
            eh_proj: loader.linear(&[(&names.projection, hidden)], 2 * hidden, false, None)?,
            layer: DecoderLayer::load(&mut loader.within(&names.layer), (0, &model.layers[0]), ropes, place)?,
        })
    }
}

impl<D: Device> HeadLayer<D> for MtpLayer<D> {
    fn update_cache(&self, context: &mut Context<'_, D>, hidden: &mut D::Buffer, embeddings: &mut D::Buffer) {
        let joined = self.inputs.join(context, embeddings, hidden);
        let [joined] = context.scratch.get([joined]);
        context.device.linear(joined, &self.eh_proj, Write::Replace, hidden);
        self.layer.update_cache(context, hidden, embeddings);
    }

    fn add_outputs(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer, normed: &mut D::Buffer) {
        self.layer.add_outputs(context, residual, normed);
    }
}
