//! Finds out from a model's files what it is for.

use std::path::Path;

use serde::Deserialize;

use super::modules::{MODULES_FILE, ModelSettings};
use crate::Task;
use crate::files::{LoadError, read_json};
use crate::gguf::is_gguf;
use crate::model::encoder_spec::EncoderSpec;

/// The keys of `config.json` that say what kind of model it is.
#[derive(Deserialize)]
pub(super) struct Identity {
    pub(super) model_type: String,
    architectures: Option<Vec<String>>,
}

impl Identity {
    pub(super) fn is_classifier(&self) -> bool {
        self.architectures.iter().flatten().any(|name| name.ends_with("ForSequenceClassification"))
    }
}

impl Task {
    /// The task of the model in a folder or a GGUF file.
    ///
    /// The files of sentence-transformers decide it, and then the model's architecture. A plain decoder generates, unless another
    /// task is `wanted`. A reranker stays one where embeddings are wanted, and gives its logits as those.
    pub fn of(path: &Path, wanted: Option<Self>) -> Result<Self, LoadError> {
        if wanted == Some(Self::Generate) {
            return Ok(Self::Generate);
        }
        if is_gguf(path) {
            let refusal =
                || LoadError::new(path, "embedding models and rerankers are read from safetensors, and not from GGUF");
            return if wanted.is_some() { Err(refusal()) } else { Ok(Self::Generate) };
        }
        let config = &path.join("config.json");
        let identity: Identity = match read_json(config) {
            Ok(identity) => identity,
            // The decoder's loader explains what is wrong, and another backend may need no config.
            Err(_) if wanted.is_none() => return Ok(Self::Generate),
            Err(error) => return Err(error),
        };
        let found = if path.join(MODULES_FILE).symlink_metadata().is_ok() {
            ModelSettings::read(path)?.task(path)?
        } else if identity.is_classifier() {
            Self::Rerank
        } else if EncoderSpec::is_known(&identity.model_type) {
            Self::Embed
        } else {
            return Ok(wanted.unwrap_or(Self::Generate));
        };
        if (found, wanted) == (Self::Embed, Some(Self::Rerank)) {
            return Err(LoadError::new(config, "this is an embedding model, which has no head to rerank with"));
        }
        Ok(found)
    }
}
