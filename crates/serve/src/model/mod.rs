//! Finding a model's files, and loading the parts of it that deal in text.

mod hub;
mod templates;
mod text;

use std::path::{Path, PathBuf};

use anyhow::bail;

use self::hub::Needs;
pub(crate) use self::text::ModelText;
use crate::config::Settings;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// A model whose files are on disk.
pub(crate) struct Model {
    /// The hub id, or the folder's last component.
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    pub(crate) tokenizer_folder: PathBuf,
}

/// Finds the model that the settings name, and downloads what is missing.
pub(crate) async fn locate(settings: &Settings, backend_default: Option<PathBuf>) -> anyhow::Result<Model> {
    let source = settings.model.as_ref().map(PathBuf::from).or(backend_default).unwrap_or_else(|| DEFAULT_MODEL.into());
    let needs = if settings.tokenizer.is_some() { Needs::Weights } else { Needs::Both };
    let folder = resolve(&source, settings.revision.as_deref(), needs, settings).await?;
    let tokenizer_folder = match &settings.tokenizer {
        Some(tokenizer) => resolve(Path::new(tokenizer), None, Needs::Tokenizer, settings).await?,
        None => folder.clone(),
    };
    let name = match source.is_dir() {
        true => source.file_name().map(PathBuf::from).or_else(|| Some(source.canonicalize().ok()?.file_name()?.into())),
        false => None,
    };
    Ok(Model { name: name.unwrap_or(source).to_string_lossy().into(), folder, tokenizer_folder })
}

async fn resolve(source: &Path, revision: Option<&str>, needs: Needs, settings: &Settings) -> anyhow::Result<PathBuf> {
    if source.is_dir() {
        return Ok(source.into());
    }
    if source.exists() {
        bail!("{} is a file; give the folder that holds config.json and the safetensors weights", source.display());
    }
    match source.to_str().filter(|id| is_hub_id(id)) {
        Some(id) => hub::fetch(id, revision, needs, &settings.environment).await,
        None => bail!("{} is neither a folder nor a hub id such as {DEFAULT_MODEL}", source.display()),
    }
}

fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}
