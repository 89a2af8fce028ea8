//! Opens a model, which is a folder in the Hugging Face layout or a GGUF file.

use std::path::Path;

use super::checkpoint::Checkpoint;
use super::config::ModelConfig;
use super::gguf_config;
use super::spec::ModelSpec;
use crate::files::LoadError;
use crate::gguf::{Gguf, is_gguf};

/// What the model computes, and its weights.
pub(crate) fn open(path: &Path) -> Result<(ModelSpec, Checkpoint), LoadError> {
    if is_gguf(path) {
        let file = Gguf::open(path)?;
        let (spec, layout) = gguf_config::read(&file)?;
        return Ok((spec, Checkpoint::in_gguf(file, layout)));
    }
    let mut spec = ModelConfig::read(path)?.into_original();
    let checkpoint = Checkpoint::in_folder(path)?;
    // `transformers` and some quantizers can save a model under the usual names, in place of its family's own.
    spec.renames.retain(|(usual, own)| checkpoint.has_name_with(own) || !checkpoint.has_name_with(usual));
    Ok((spec, checkpoint))
}
