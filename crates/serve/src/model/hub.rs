//! Downloading a model into the cache that the Python client uses too.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use hilt_executor::model::{WEIGHTS_FILE, WEIGHTS_INDEX, shard_files};
use indicatif::{ProgressBar, ProgressStyle};

use super::text::{OPTIONAL_TOKENIZER_FILES, TOKENIZER_FILE};
use crate::config::Environment;

/// How long the hub has to say whether a cached model is current. The Python client waits as long.
const FRESHNESS_TIMEOUT: Duration = Duration::from_secs(10);
/// Smaller files arrive too fast for a bar.
const BAR_BYTES: u64 = 1 << 20;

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
    let mut client = HFClient::builder();
    if let Some(cache) = &environment.hub_cache {
        client = client.cache_dir(cache);
    }
    let client = client.build().context("could not set up the hub client; check HF_ENDPOINT")?;
    let (owner, name) = hf_hub::split_id(id);
    let revision = revision.unwrap_or("main").into();
    let mut repository = Repository { hub: client.model(owner, name), revision, offline: environment.hub_offline };
    repository
        .fetch(needs)
        .await
        .with_context(|| format!("could not get {id}, which is not a local folder, from the hub"))
}

struct Repository {
    hub: HFRepository<RepoTypeModel>,
    revision: String,
    offline: bool,
}

impl Repository {
    async fn fetch(&mut self, needs: Needs) -> anyhow::Result<PathBuf> {
        let folder = self.pin(if needs == Needs::Tokenizer { TOKENIZER_FILE } else { "config.json" }).await?;
        if needs != Needs::Weights {
            self.required(TOKENIZER_FILE).await?;
            for file in OPTIONAL_TOKENIZER_FILES {
                self.optional(file).await?;
            }
        }
        if needs != Needs::Tokenizer {
            // Before gigabytes are downloaded for a model that cannot be served.
            hilt_executor::model::ModelConfig::read(&folder)?;
            self.optional("generation_config.json").await?;
            let shards = match self.optional(WEIGHTS_INDEX).await? {
                Some(index) => shard_files(&index)?,
                None => [WEIGHTS_FILE.into()].into(),
            };
            for shard in shards {
                self.required(&shard).await?;
            }
        }
        Ok(folder)
    }

    /// Fetches a first file, and holds the rest to its commit. Gives the snapshot's folder.
    async fn pin(&mut self, file: &str) -> anyhow::Result<PathBuf> {
        let path = match self.download(file, true).await {
            Ok(cached) if !self.offline => match tokio::time::timeout(FRESHNESS_TIMEOUT, self.download(file, false))
                .await
            {
                Ok(Ok(current)) => current,
                _ => {
                    tracing::warn!("the hub did not say whether the cached model is current, so it is used as it is");
                    self.offline = true;
                    cached
                }
            },
            _ => self.download(file, self.offline).await.map_err(|error| explain(file, error))?,
        };
        let folder = path.parent().context("the cache has no snapshot folder")?;
        self.revision = folder.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(folder.into())
    }

    async fn required(&self, file: &str) -> anyhow::Result<PathBuf> {
        self.download(file, self.offline).await.map_err(|error| explain(file, error))
    }

    async fn optional(&self, file: &str) -> anyhow::Result<Option<PathBuf>> {
        // The cache also remembers which files a commit lacks.
        let found = match self.download(file, true).await {
            Err(HFError::LocalEntryNotFound { .. }) if !self.offline => self.download(file, false).await,
            known => known,
        };
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(explain(file, error)),
        }
    }

    async fn download(&self, file: &str, cache_only: bool) -> Result<PathBuf, HFError> {
        let request = self.hub.download_file().filename(file).revision(&self.revision).local_files_only(cache_only);
        request.progress(Bar::new(file)).send().await
    }
}

fn explain(file: &str, error: HFError) -> anyhow::Error {
    match error {
        HFError::LocalEntryNotFound { .. } => {
            anyhow!("{file} is not in the cache, and the hub is not used (see HF_HUB_OFFLINE)")
        }
        HFError::EntryNotFound { .. } => anyhow!("{file} was not found; check the id and --revision"),
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow!("{file}: {error}; check the id, and set HF_TOKEN if the model is private or gated")
        }
        error => anyhow::Error::new(error).context(file.to_owned()),
    }
}

/// A progress bar on a terminal, and one line in a log.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        Self(ProgressBar::hidden().with_style(style.expect("the template is valid")).with_message(file.to_owned()))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if *total_bytes >= BAR_BYTES => {
                self.0.set_length(*total_bytes);
                if std::io::stderr().is_terminal() {
                    self.0.set_draw_target(indicatif::ProgressDrawTarget::stderr());
                } else {
                    tracing::info!("downloading {} ({} MB)", self.0.message(), total_bytes / 1_000_000);
                }
            }
            DownloadEvent::Start { .. } => {}
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish(),
        }
    }
}
