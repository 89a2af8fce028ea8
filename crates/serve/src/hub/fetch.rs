//! Which of a repository's files are downloaded, and in what order.

use std::path::PathBuf;

use anyhow::{Context, bail};
use hilt_executor::model::{
    LoadError, MODULES_FILE, QUANTIZATION_FILES, SETTINGS_FILES, check_config, check_eagle3_config, is_index,
    module_files, shard_files, text_shard_files, weights_candidates,
};

use super::cache::Cache;
use super::client::Client;
use super::gguf_files::{GgufFiles, are_the_only_weights};
use super::needed::NeededFiles;
use super::repository::{Missing, Repository};
use crate::config::{HubEnvironment, Settings};
use crate::images::{PROCESSOR_FILES, has_vision_encoder};
use crate::text::files::{NAMED_TEMPLATES_FOLDER, OPTIONAL_TOKENIZER_FILES, TIKTOKEN_FILE, TOKENIZER_FILE};

/// `ORG/NAME`, or `ORG/NAME:TAG`.
#[derive(Clone, Copy)]
pub(super) struct HubModel<'a> {
    pub(super) id: &'a str,
    /// Selects one of the repository's GGUF models, such as `Q4_K_M`.
    pub(super) tag: Option<&'a str>,
}

/// Gives the model's snapshot folder or its GGUF file. Only the files that Hilt reads are downloaded.
pub(super) async fn fetch(
    model: HubModel<'_>,
    revision: Option<&str>,
    needed: NeededFiles,
    settings: &Settings,
) -> anyhow::Result<PathBuf> {
    fetch_any_format(model, revision.unwrap_or("main"), needed, settings).await.with_context(|| not_fetched(model.id))
}

/// Gives the snapshot folder of a LoRA adapter. Its repository may hold much else, such as a trainer's checkpoints.
pub(super) async fn fetch_adapter(id: &str, settings: &Settings) -> anyhow::Result<PathBuf> {
    let fetch = async {
        let mut repository = open_repository(id, "main", settings)?;
        repository.start_with("adapter_config.json").await?;
        repository.required("adapter_model.safetensors").await?;
        repository.mark_complete();
        anyhow::Ok(repository.folder())
    };
    fetch.await.with_context(|| not_fetched(id))
}

pub(super) fn not_fetched(id: &str) -> String {
    format!("could not get {id}, which is not a local folder, from the hub")
}

pub(super) fn open_repository(id: &str, revision: &str, settings: &Settings) -> anyhow::Result<Repository> {
    let environment = &settings.environment;
    let hub = HubEnvironment::read();
    let cache = Cache::new(environment.hub_cache.as_ref().unwrap_or(&hub.cache), id);
    let client = if environment.hub_offline { None } else { Some(Client::new(id, &hub)?) };
    Repository::new(cache, client, revision)
}

async fn fetch_any_format(
    HubModel { id, tag }: HubModel<'_>,
    revision: &str,
    needed: NeededFiles,
    settings: &Settings,
) -> anyhow::Result<PathBuf> {
    let wants_images = settings.images.max_images > 0;
    let repository = || open_repository(id, revision, settings);
    if tag.is_some() {
        return GgufFiles::list(repository()?, tag).await?.fetch(needed).await;
    }
    if !needed.may_be_gguf() {
        return fetch_folder(repository()?, needed, wants_images).await;
    }

    // Use a cached GGUF model without waiting for `config.json` from a hub that may be unreachable.
    if are_the_only_weights(&repository()?.cached_files()) {
        let files = GgufFiles::list(repository()?, None).await?;
        if files.are_the_only_weights() {
            return files.fetch(needed).await;
        }
    }
    // Safetensors come first, since they need no list of files, which some mirrors cannot give. A repository of GGUF
    // files may have no `config.json`, a stub of one, or a whole one with nothing beside it.
    let error = match fetch_folder(repository()?, needed, wants_images).await {
        Err(error) if error.is::<Missing>() || error.is::<LoadError>() => error,
        outcome => return outcome,
    };
    match GgufFiles::list(repository()?, None).await {
        Ok(files) if files.are_the_only_weights() => files.fetch(needed).await,
        Ok(_) => Err(error),
        Err(cause) => {
            tracing::warn!("could not look for GGUF files: {cause:#}");
            Err(error)
        }
    }
}

/// Gives the snapshot folder of a model in the Hugging Face layout.
async fn fetch_folder(mut repository: Repository, needed: NeededFiles, wants_images: bool) -> anyhow::Result<PathBuf> {
    if needed.has_weights() {
        repository.start_with("config.json").await?;
        for file in QUANTIZATION_FILES {
            repository.optional(file).await?;
        }
        // Check the config first, so that gigabytes are not downloaded for a model that cannot be served.
        if needed == NeededFiles::DraftHead {
            check_eagle3_config(&repository.folder())?;
        } else {
            check_config(&repository.folder())?;
            repository.optional("generation_config.json").await?;
            fetch_modules(&repository).await?;
        }
    } else {
        start_with_vocabulary(&mut repository).await?;
    }
    if needed.has_tokenizer() {
        fetch_tokenizer(&repository).await?;
    }
    if needed.has_weights() {
        let can_see = wants_images && fetch_processor(&repository).await?;
        fetch_weights(&repository, can_see).await?;
    }
    repository.mark_complete();
    Ok(repository.folder())
}

/// Gets what sentence-transformers keeps beside a model, if the model has that.
pub(super) async fn fetch_modules(repository: &Repository) -> anyhow::Result<()> {
    if repository.optional(MODULES_FILE).await?.is_none() {
        return Ok(());
    }
    for file in SETTINGS_FILES {
        repository.optional(file).await?;
    }
    for file in module_files(&repository.folder())? {
        repository.required(&file).await?;
    }
    Ok(())
}

/// Fetches `tokenizer.json` or `tiktoken.model`, whichever the model has, as the repository's first file.
async fn start_with_vocabulary(repository: &mut Repository) -> anyhow::Result<()> {
    // Use a cached tiktoken file without asking a possibly unreachable hub for `tokenizer.json`.
    if repository.is_cached(TIKTOKEN_FILE) && !repository.is_cached(TOKENIZER_FILE) {
        return repository.start_with(TIKTOKEN_FILE).await;
    }
    let missing = match repository.start_with(TOKENIZER_FILE).await {
        Err(error) if error.is::<Missing>() => error,
        outcome => return outcome,
    };
    repository.start_with(TIKTOKEN_FILE).await.map_err(|error| if error.is::<Missing>() { missing } else { error })
}

async fn fetch_tokenizer(repository: &Repository) -> anyhow::Result<()> {
    if repository.optional(TOKENIZER_FILE).await?.is_none() && repository.optional(TIKTOKEN_FILE).await?.is_none() {
        bail!(repository.missing(TOKENIZER_FILE));
    }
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

/// Fetches a vision model's image processor config, and returns whether there is one.
async fn fetch_processor(repository: &Repository) -> anyhow::Result<bool> {
    let mut is_found = false;
    if has_vision_encoder(&repository.folder())? {
        for file in PROCESSOR_FILES {
            is_found |= repository.optional(file).await?.is_some();
        }
    }
    Ok(is_found)
}

async fn fetch_weights(repository: &Repository, with_vision: bool) -> anyhow::Result<()> {
    let candidates = weights_candidates(&repository.folder())?;
    for name in &candidates {
        let Some(path) = repository.optional(name).await? else { continue };
        if is_index(name) {
            let shards = if with_vision { shard_files(&path)? } else { text_shard_files(&path)? };
            for shard in shards {
                repository.required(&shard).await?;
            }
        }
        return Ok(());
    }
    let missing = repository.missing(&candidates.join(" or "));
    bail!(Missing(format!("{missing}; Hilt reads only safetensors and GGUF weights")))
}
