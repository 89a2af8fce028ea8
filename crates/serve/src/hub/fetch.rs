//! Which of a repository's files are downloaded, and in what order.

use std::path::PathBuf;

use anyhow::{Context, bail};
use hilt_executor::model::{ModelConfig, is_index, shard_files, weights_candidates};

use super::cache::Cache;
use super::client::Client;
use super::repository::Repository;
use crate::config::{Environment, HubEnvironment};
use crate::text::files::{NAMED_TEMPLATES_FOLDER, OPTIONAL_TOKENIZER_FILES, TOKENIZER_FILE};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NeededFiles {
    Weights,
    Tokenizer,
    Both,
}

/// Gives the snapshot folder of `id`, with the files that Hilt reads in it and no others.
pub(super) async fn fetch(
    id: &str,
    revision: Option<&str>,
    needed: NeededFiles,
    environment: &Environment,
) -> anyhow::Result<PathBuf> {
    fetch_files(id, revision.unwrap_or("main"), needed, environment)
        .await
        .with_context(|| format!("could not get {id}, which is not a local folder, from the hub"))
}

async fn fetch_files(
    id: &str,
    revision: &str,
    needed: NeededFiles,
    environment: &Environment,
) -> anyhow::Result<PathBuf> {
    let hub = HubEnvironment::read();
    let cache = Cache::new(environment.hub_cache.as_ref().unwrap_or(&hub.cache), id);
    let client = if environment.hub_offline { None } else { Some(Client::new(id, &hub)?) };
    let first_file = if needed == NeededFiles::Tokenizer { TOKENIZER_FILE } else { "config.json" };
    let repository = Repository::open(cache, client, revision, first_file).await?;

    if needed != NeededFiles::Tokenizer {
        // This comes first, so that gigabytes are not downloaded for a model that cannot be served.
        ModelConfig::read(&repository.folder())?;
        repository.optional("generation_config.json").await?;
    }
    if needed != NeededFiles::Weights {
        fetch_tokenizer(&repository).await?;
    }
    if needed != NeededFiles::Tokenizer {
        fetch_weights(&repository).await?;
    }
    repository.mark_complete();
    Ok(repository.folder())
}

async fn fetch_tokenizer(repository: &Repository) -> anyhow::Result<()> {
    repository.required(TOKENIZER_FILE).await?;
    for file in OPTIONAL_TOKENIZER_FILES {
        repository.optional(file).await?;
    }
    for file in repository.list(NAMED_TEMPLATES_FOLDER).await? {
        if file.ends_with(".jinja") {
            repository.required(&file).await?;
        }
    }
    Ok(())
}

async fn fetch_weights(repository: &Repository) -> anyhow::Result<()> {
    let candidates = weights_candidates(&repository.folder())?;
    for name in &candidates {
        let Some(path) = repository.optional(name).await? else { continue };
        if is_index(name) {
            for shard in shard_files(&path)? {
                repository.required(&shard).await?;
            }
        }
        return Ok(());
    }
    bail!("{}; Hilt reads only safetensors weights", repository.missing(&candidates.join(" or ")))
}
