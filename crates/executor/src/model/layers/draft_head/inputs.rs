//! What every draft head begins with: `[norm(embedding), norm(hidden)]`.

use hilt_kernels::Device;

use crate::error::StartError;
use crate::model::layers::loader::Loader;
use crate::model::layers::norm::RmsNorm;
use crate::model::layers::scratch::{BufferId, Context};

pub(super) struct NormedInputs<D: Device> {
    embedding_norm: RmsNorm<D>,
    hidden_norm: RmsNorm<D>,
    hidden: usize,
    /// `[tokens, hidden]`.
    normed: BufferId,
    /// `[tokens, 2 * hidden]`.
    joined: BufferId,
}

impl<D: Device> NormedInputs<D> {
    /// Loads the norms that are in these two modules.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        embedding_norm: &str,
        hidden_norm: &str,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        Ok(Self {
            embedding_norm: RmsNorm::load(loader, embedding_norm)?,
            hidden_norm: RmsNorm::load(loader, hidden_norm)?,
            hidden,
            normed: loader.scratch.buffer("one input of the draft head", hidden),
            joined: loader.scratch.buffer("both inputs of the draft head", 2 * hidden),
        })
    }

    /// Normalizes both, and gives the buffer that has them side by side.
    pub(super) fn join(&self, context: &mut Context<'_, D>, embeddings: &D::Buffer, hidden: &D::Buffer) -> BufferId {
        let [normed, joined] = context.scratch.get([self.normed, self.joined]);
        self.embedding_norm.forward(context.device, embeddings, normed);
        context.device.copy_columns(normed, 0, joined);
        self.hidden_norm.forward(context.device, hidden, normed);
        context.device.copy_columns(normed, self.hidden, joined);
        self.joined
    }

    /// The buffer in which [`join`](Self::join) leaves the normed hidden states alone.
    pub(super) fn normed_hidden(&self) -> BufferId {
        self.normed
    }
}
