//! From the name of a model, which is a folder, a GGUF file or a hub id, to its files on disk.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use hilt_executor::gguf::{is_gguf, split_names, strip_extension};

use super::fetch::{HubModel, fetch, fetch_adapter};
use super::gguf_names::{gguf_models, has_safetensors};
use super::needed::NeededFiles;
use crate::config::Settings;

pub(super) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// A model whose files are on disk.
#[derive(Clone)]
pub(crate) struct ModelFiles {
    /// The hub id, or the last component of the path.
    pub(crate) name: String,
    /// A folder or a GGUF file. For a split GGUF model, this is the first part.
    pub(crate) path: PathBuf,
    /// The folder or GGUF file that holds the tokenizer and the chat templates.
    pub(crate) tokenizer_path: PathBuf,
    /// The folder or GGUF file of the draft model or Eagle3 head, if there is one.
    pub(crate) draft_path: Option<PathBuf>,
}

/// Finds the model that the settings name, and downloads what is missing.
pub(crate) async fn locate(settings: &Settings, backend_default: Option<PathBuf>) -> anyhow::Result<ModelFiles> {
    let source = settings.model.as_ref().map(PathBuf::from).or(backend_default).unwrap_or_else(|| DEFAULT_MODEL.into());
    let needed = if settings.tokenizer.is_some() { NeededFiles::Weights } else { NeededFiles::Both };
    let path = resolve(&source, settings.revision.as_deref(), needed, settings).await?;
    let tokenizer_path = match &settings.tokenizer {
        Some(tokenizer) => resolve(Path::new(tokenizer), None, NeededFiles::Tokenizer, settings).await?,
        None => path.clone(),
    };
    let mut draft_path = None;
    if let Some(draft) = &settings.engine.draft_model {
        let found = resolve(&draft.path, None, NeededFiles::Both, settings).await;
        draft_path = Some(found.context("the draft model cannot be loaded")?);
    }
    if let Some(head) = settings.engine.draft_head.as_ref().and_then(|head| head.eagle3_path.as_ref()) {
        let found = resolve(head, None, NeededFiles::DraftHead, settings).await;
        let found = found.context("the Eagle3 head cannot be loaded")?;
        if !found.is_dir() {
            bail!("the Eagle3 head {} is a GGUF file, and only safetensors are read for a head", head.display());
        }
        draft_path = Some(found);
    }
    Ok(ModelFiles { name: display_name(&source), path, tokenizer_path, draft_path })
}

/// The folder of a LoRA adapter, from its path or its hub id.
pub(crate) async fn locate_adapter(source: &str, settings: &Settings) -> anyhow::Result<PathBuf> {
    if Path::new(source).is_dir() {
        return Ok(source.into());
    }
    match parse_hub_model(source) {
        Some(HubModel { id, tag: None }) if !Path::new(source).exists() => fetch_adapter(id, settings).await,
        _ => bail!("{source} is neither a folder nor a hub id; give the folder that holds adapter_config.json"),
    }
}

pub(super) fn display_name(source: &Path) -> String {
    // A path such as `.` has no last component until it is resolved.
    let last_component = || match source.file_name() {
        Some(name) => Some(name.to_owned()),
        None => Some(source.canonicalize().ok()?.file_name()?.to_owned()),
    };
    let name = if source.exists() { last_component() } else { None };
    name.as_deref().unwrap_or(source.as_os_str()).to_string_lossy().into()
}

pub(super) async fn resolve(
    source: &Path,
    revision: Option<&str>,
    needed: NeededFiles,
    settings: &Settings,
) -> anyhow::Result<PathBuf> {
    if source.is_dir() {
        let gguf = if needed.may_be_gguf() { only_gguf_in(source)? } else { None };
        return Ok(gguf.unwrap_or_else(|| source.into()));
    }
    if source.exists() {
        if is_gguf(source) {
            return Ok(first_part(source));
        }
        bail!(
            "{} is a file, and not a GGUF file; give the folder that holds config.json and the safetensors weights",
            source.display()
        );
    }
    match source.to_str().and_then(parse_hub_model) {
        // A name ending in `.gguf` is probably a mistyped path, so do not report only a hub failure. Some repositories
        // do have such names.
        Some(model) if strip_extension(model.id).is_some() => {
            let fetched = fetch(model, revision, needed, settings).await;
            fetched.map_err(|error| error.context(format!("there is no file {}", source.display())))
        }
        Some(model) => fetch(model, revision, needed, settings).await,
        None if is_gguf(source) => bail!("there is no file {}", source.display()),
        None => bail!("{} is neither a folder nor a hub id such as {DEFAULT_MODEL}", source.display()),
    }
}

/// The GGUF model of a folder that has no safetensors.
fn only_gguf_in(folder: &Path) -> anyhow::Result<Option<PathBuf>> {
    // A folder may allow its files to be read but not listed.
    let Ok(entries) = std::fs::read_dir(folder) else { return Ok(None) };
    let names = Vec::from_iter(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()));
    if has_safetensors(&names) {
        return Ok(None);
    }
    match gguf_models(&names).as_slice() {
        [] => Ok(None),
        [only] => Ok(Some(folder.join(only))),
        several => {
            bail!("{} holds several GGUF models; give the path of one: {}", folder.display(), several.join(", "))
        }
    }
}

fn first_part(file: &Path) -> PathBuf {
    let first = file.file_name().and_then(|name| split_names(name.to_str()?).into_iter().next());
    first.map_or_else(|| file.into(), |name| file.with_file_name(name))
}

/// Reads `ORG/NAME` or `ORG/NAME:TAG`.
pub(super) fn parse_hub_model(text: &str) -> Option<HubModel<'_>> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (id, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
    let is_id = id.split('/').count() <= 2 && id.split('/').all(is_name);
    let is_tag = tag.is_none_or(|tag| tag.split('/').all(is_name));
    (is_id && is_tag).then_some(HubModel { id, tag })
}
