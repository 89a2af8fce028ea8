//! Downloading one model of a repository of GGUF files.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use hilt_executor::gguf::split_names;

use super::gguf_names::{choose, gguf_models, has_safetensors, list_tags};
use super::needed::NeededFiles;
use super::preview::{TemporaryFolder, check_before_download, download_headers};
use super::repository::Repository;

/// A repository whose files have been listed.
pub(super) struct GgufFiles<'a> {
    repository: Repository,
    tag: Option<&'a str>,
    /// All the repository's files, or those in the cache if the hub is not used.
    paths: Vec<String>,
    /// The first shard of a fully cached model that matches the tag.
    cached: Option<PathBuf>,
}

impl<'a> GgufFiles<'a> {
    pub(super) async fn list(mut repository: Repository, tag: Option<&'a str>) -> anyhow::Result<Self> {
        let mut cached_models = gguf_models(&repository.cached_files());
        cached_models.retain(|model| split_names(model).iter().all(|part| repository.is_cached(part)));
        let cached = choose(&cached_models, tag).map(|model| repository.folder().join(model));
        let paths = repository.list_all(cached.is_some()).await?;
        Ok(Self { repository, tag, paths, cached })
    }

    pub(super) fn are_the_only_weights(&self) -> bool {
        are_the_only_weights(&self.paths)
    }

    /// Gives the path of the model's first part, with the other parts beside it.
    pub(super) async fn fetch(self, needed: NeededFiles) -> anyhow::Result<PathBuf> {
        let path = match (self.download(needed).await, &self.cached) {
            (Ok(path), _) => path,
            // The branch may have moved while the cache is read-only.
            (Err(cause), Some(cached)) => {
                tracing::warn!("the cached model is used as it is, and may not be current: {cause:#}");
                cached.clone()
            }
            (Err(cause), None) => return Err(cause),
        };
        if self.tag.is_none() {
            let name = path.file_name().unwrap_or_default().display();
            let tags = list_tags(&gguf_models(&self.paths));
            tracing::info!("using {name}; to choose a quantization, put a colon and one of these after the id: {tags}");
        }
        Ok(path)
    }

    async fn download(&self, needed: NeededFiles) -> anyhow::Result<PathBuf> {
        let parts = self.chosen_parts()?;
        check_before_download(&self.repository, &parts, needed).await?;
        for part in &parts {
            self.repository.required(part).await?;
        }
        self.repository.mark_complete();
        Ok(self.repository.folder().join(&parts[0]))
    }

    /// Downloads only the model's headers. Gives the path of a stand-in for its first part, and the folder which that is in.
    pub(super) async fn fetch_headers(self) -> anyhow::Result<(PathBuf, TemporaryFolder)> {
        let parts = self.chosen_parts()?;
        let folder = download_headers(&self.repository, &parts).await?;
        let folder = folder.context("the file's header cannot be downloaded without the rest of it")?;
        Ok((folder.path().join(&parts[0]), folder))
    }

    fn chosen_parts(&self) -> anyhow::Result<Vec<String>> {
        let models = gguf_models(&self.paths);
        let model = choose(&models, self.tag).with_context(|| self.no_such_model(&models))?;
        let parts = split_names(model);
        for part in &parts {
            ensure!(self.paths.contains(part), self.repository.missing(part));
        }
        Ok(parts)
    }

    fn no_such_model(&self, models: &[String]) -> String {
        let missing = self.repository.missing(&format!("a GGUF file for `{}`", self.tag.unwrap_or("any quantization")));
        let place = if self.repository.client().is_some() { "repository" } else { "cache" };
        if models.is_empty() {
            return format!("{missing}; the {place} has no GGUF model");
        }
        format!("{missing}; the {place} has: {}", list_tags(models))
    }
}

/// Whether `paths` hold a GGUF model and no safetensors.
pub(super) fn are_the_only_weights(paths: &[String]) -> bool {
    !gguf_models(paths).is_empty() && !has_safetensors(paths)
}
