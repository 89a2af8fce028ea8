//! The two tables with a row for each token: the input embeddings and the output head.

use hilt_kernels::{Device, Quantization};

use super::loader::Loader;
use crate::error::StartError;

const EMBEDDINGS: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub(crate) struct Embeddings<D: Device> {
    embed_tokens: D::Matrix,
    /// `None` when it is tied to the embeddings.
    lm_head: Option<D::Matrix>,
    /// What embeddings are multiplied by.
    scale: Option<f32>,
    logit_softcap: Option<f32>,
}

impl<D: Device> Embeddings<D> {
    pub(crate) fn load(loader: &mut Loader<'_, D>) -> Result<Self, StartError> {
        let (embeddings, head) = stored_modules(loader)?;
        let model = loader.model;
        let shape = [model.vocab, model.hidden];
        Ok(Self {
            embed_tokens: load_table(loader, embeddings, shape, head.is_none())?,
            lm_head: head.map(|head| load_table(loader, head, shape, true)).transpose()?,
            scale: model.embedding_scale(),
            logit_softcap: model.logit_softcap,
        })
    }

    /// Loads only the input embeddings, for a model that gives no logits.
    pub(crate) fn load_input(loader: &mut Loader<'_, D>) -> Result<Self, StartError> {
        let model = loader.model;
        loader.skip(HEAD);
        let embed_tokens = load_table(loader, EMBEDDINGS, [model.vocab, model.hidden], false)?;
        Ok(Self { embed_tokens, lm_head: None, scale: model.embedding_scale(), logit_softcap: None })
    }

    /// Looks up each token of the step.
    pub(crate) fn embed(&self, device: &mut D, out: &mut D::Buffer) {
        device.embed(&self.embed_tokens, out);
        if let Some(scale) = self.scale {
            device.scale(out, scale);
        }
    }

    /// Ends the step with the logits of `hidden`.
    pub(crate) fn submit(&self, device: &mut D, hidden: &D::Buffer) {
        let head = self.lm_head.as_ref().unwrap_or(&self.embed_tokens);
        match self.logit_softcap {
            Some(cap) => device.submit_softcapped(hidden, head, cap),
            None => device.submit(hidden, head),
        }
    }
}

/// Loads a table with a row for each token. Ranks divide its rows.
pub(super) fn load_table<D: Device>(
    loader: &mut Loader<'_, D>,
    module: &str,
    [tokens, width]: [usize; 2],
    is_head: bool,
) -> Result<D::Matrix, StartError> {
    // An error in the head reaches the logits directly, so these tables never have fewer than eight bits.
    let quantization = match loader.quantization {
        Quantization::None => Quantization::None,
        _ => Quantization::Int8,
    };
    let mut loader = loader.with_quantization(quantization);
    // Every token is multiplied by the whole output head, but reads only one row of a separate embedding table.
    loader.usage = if is_head { 1.0 } else { 0.0 };
    let own = loader.projection(module, [tokens, width], false)?.select(loader.shard.rank.table_rows(tokens));
    let mut table = loader.fuse(vec![own], None)?;
    if !loader.shard.is_whole() {
        loader.device.set_table_share(&mut table, tokens)?;
    }
    Ok(table)
}

/// The modules to read the embeddings and the output head from. The second is `None` if the head is tied to the
/// embeddings.
///
/// As in `transformers`, `tie_word_embeddings` lets either one stand in for the other, and never discards a stored one.
fn stored_modules<D: Device>(loader: &Loader<'_, D>) -> Result<(&'static str, Option<&'static str>), StartError> {
    if !loader.model.tied_embeddings {
        return Ok((EMBEDDINGS, Some(HEAD)));
    }
    if !loader.has_matrix(HEAD) {
        return Ok((EMBEDDINGS, None));
    }
    if !loader.has_matrix(EMBEDDINGS) {
        return Ok((HEAD, None));
    }
    if loader.is_quantized(HEAD) || loader.is_quantized(EMBEDDINGS) {
        return Ok((EMBEDDINGS, Some(HEAD)));
    }
    let shape = [loader.model.vocab, loader.model.hidden];
    let weights = |module| loader.floats(&format!("{module}.weight"), &shape);
    if weights(EMBEDDINGS)?.is_identical_to(&weights(HEAD)?)? {
        return Ok((EMBEDDINGS, None));
    }
    tracing::warn!("tie_word_embeddings is true, but the stored lm_head differs from the embeddings, so it is used");
    Ok((EMBEDDINGS, Some(HEAD)))
}
