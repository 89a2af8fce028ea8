//! From the name of a model, a folder or a hub id, to its files on disk.

use std::path::{Path, PathBuf};

use anyhow::bail;

use super::fetch::{NeededFiles, fetch};
use crate::config::Settings;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// A model whose files are on disk.
pub(crate) struct ModelFiles {
    /// The hub id, or the folder's last component.
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    pub(crate) tokenizer_folder: PathBuf,
}

/// Finds the model that the settings name, and downloads what is missing.
pub(crate) async fn locate(settings: &Settings, backend_default: Option<PathBuf>) -> anyhow::Result<ModelFiles> {
    let source = settings.model.as_ref().map(PathBuf::from).or(backend_default).unwrap_or_else(|| DEFAULT_MODEL.into());
    let needed = if settings.tokenizer.is_some() { NeededFiles::Weights } else { NeededFiles::Both };
    let folder = resolve(&source, settings.revision.as_deref(), needed, settings).await?;
    let tokenizer_folder = match &settings.tokenizer {
        Some(tokenizer) => resolve(Path::new(tokenizer), None, NeededFiles::Tokenizer, settings).await?,
        None => folder.clone(),
    };
    Ok(ModelFiles { name: display_name(&source), folder, tokenizer_folder })
}

fn display_name(source: &Path) -> String {
    // A path such as `.` has no last component until it is resolved.
    let folder_name = || match source.file_name() {
        Some(name) => Some(name.to_owned()),
        None => Some(source.canonicalize().ok()?.file_name()?.to_owned()),
    };
    let name = if source.is_dir() { folder_name() } else { None };
    name.as_deref().unwrap_or(source.as_os_str()).to_string_lossy().into()
}

async fn resolve(
    source: &Path,
    revision: Option<&str>,
    needed: NeededFiles,
    settings: &Settings,
) -> anyhow::Result<PathBuf> {
    if source.is_dir() {
        return Ok(source.into());
    }
    if source.exists() {
        bail!("{} is a file; give the folder that holds config.json and the safetensors weights", source.display());
    }
    match source.to_str().filter(|id| is_hub_id(id)) {
        Some(id) => fetch(id, revision, needed, &settings.environment).await,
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
