//! Downloading a model into the cache that the Python client, `huggingface_hub`, uses too.

mod cache;
mod client;
mod download;
mod integrity;
mod repository;
mod retry;

use std::path::PathBuf;

use anyhow::{Context, bail};
use hilt_executor::model::{ModelConfig, is_index, shard_files, weights_candidates};

use self::cache::Cache;
use self::client::Client;
use self::repository::Repository;
use super::text::{OPTIONAL_TOKENIZER_FILES, TOKENIZER_FILE};
use crate::config::{Environment, HubEnvironment};

/// The folder of a model's named chat templates, such as `tool_use.jinja`.
const TEMPLATES_FOLDER: &str = "additional_chat_templates";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    Weights,
    Tokenizer,
    Both,
}

/// Gives the snapshot folder of `id`, with the files that Hilt reads in it and no others.
pub(super) async fn fetch(
    id: &str,
    revision: Option<&str>,
    needs: Needs,
    environment: &Environment,
) -> anyhow::Result<PathBuf> {
    fetch_files(id, revision.unwrap_or("main"), needs, environment)
        .await
        .with_context(|| format!("could not get {id}, which is not a local folder, from the hub"))
}

async fn fetch_files(id: &str, revision: &str, needs: Needs, environment: &Environment) -> anyhow::Result<PathBuf> {
    let hub = HubEnvironment::read();
    let cache = Cache::new(environment.hub_cache.as_ref().unwrap_or(&hub.cache), id);
    let client = if environment.hub_offline { None } else { Some(Client::new(id, &hub)?) };
    let first_file = if needs == Needs::Tokenizer { TOKENIZER_FILE } else { "config.json" };
    let repository = Repository::open(cache, client, revision, first_file).await?;

    if needs != Needs::Tokenizer {
        // This comes first, so that gigabytes are not downloaded for a model that cannot be served.
        ModelConfig::read(&repository.folder())?;
        repository.optional("generation_config.json").await?;
    }
    if needs != Needs::Weights {
        fetch_tokenizer(&repository).await?;
    }
    if needs != Needs::Tokenizer {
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
    for file in repository.list(TEMPLATES_FOLDER).await? {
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
