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
    let spec = ModelConfig::read(path)?.into_original();
    Ok((spec, Checkpoint::in_folder(path)?))
}
