//! Gets a model's config without its weights, for `hilt inspect`. The config of a GGUF model is its header.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hilt_executor::model::QUANTIZATION_FILES;

use super::fetch::{HubModel, fetch_modules, not_fetched, open_repository};
use super::gguf_files::{GgufFiles, are_the_only_weights};
use super::gguf_names::has_safetensors;
use super::locate::{DEFAULT_MODEL, display_name, parse_hub_model, resolve};
use super::needed::NeededFiles;
use super::preview::TemporaryFolder;
use crate::config::Settings;

pub(crate) struct ModelConfigFiles {
    /// The hub id, or the last component of the path.
    pub(crate) name: String,
    /// A folder with a `config.json`, or a GGUF file of which only the header can be relied on.
    pub(crate) path: PathBuf,
    /// The folder that such a file is in.
    temporary: Option<TemporaryFolder>,
}

impl ModelConfigFiles {
    /// Rewrites an error about these files so that it names no temporary folder.
    pub(crate) fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.temporary {
            Some(folder) => folder.without_path(&error),
            None => error,
        }
    }
}

pub(crate) async fn locate_config(settings: &Settings) -> anyhow::Result<ModelConfigFiles> {
    let source = settings.model.as_deref().unwrap_or(DEFAULT_MODEL);
    let source = if source == "config.json" { "." } else { source.strip_suffix("/config.json").unwrap_or(source) };
    let (path, temporary) = match parse_hub_model(source).filter(|_| !Path::new(source).exists()) {
        Some(model) => fetch_config(model, settings).await.with_context(|| not_fetched(model.id))?,
        None => (resolve(Path::new(source), None, NeededFiles::Weights, settings).await?, None),
    };
    Ok(ModelConfigFiles { name: display_name(Path::new(source)), path, temporary })
}

async fn fetch_config(model: HubModel<'_>, settings: &Settings) -> anyhow::Result<(PathBuf, Option<TemporaryFolder>)> {
    let repository = || open_repository(model.id, settings.revision.as_deref().unwrap_or("main"), settings);
    // Some mirrors cannot list a repository's files. Its config can then still be read.
    let listing = match repository()?.client() {
        Some(client) => client.list_all(settings.revision.as_deref().unwrap_or("main")).await.ok(),
        None => None,
    };
    let paths = match &listing {
        Some(listing) => listing.paths.clone(),
        None => repository()?.cached_files(),
    };
    if model.tag.is_some() || are_the_only_weights(&paths) {
        let (path, folder) = GgufFiles::list(repository()?, model.tag).await?.fetch_headers().await?;
        return Ok((path, Some(folder)));
    }
    ensure!(
        listing.is_none() || has_safetensors(&paths),
        "it has no safetensors or GGUF weights, and Hilt reads no others"
    );

    let mut repository = repository()?;
    repository.start_with("config.json").await?;
    for file in QUANTIZATION_FILES {
        repository.optional(file).await?;
    }
    fetch_modules(&repository).await?;
    Ok((repository.folder(), None))
}
