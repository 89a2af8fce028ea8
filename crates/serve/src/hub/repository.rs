//! The files of one commit of a model, from the cache where it has them and otherwise from the hub.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use hilt_executor::gguf::strip_extension;

use super::cache::{Cache, is_relative_path};
use super::client::{Client, Listing, Lookup, Metadata};
use super::download::Download;
use super::integrity::{SHA256_DIGITS, has_hash, is_usable, looks_like_hash};
use super::retry::{Failure, with_retries};

pub(super) struct Repository {
    cache: Cache,
    /// Without a client, only the cache is used.
    client: Option<Client>,
    /// The reason that there is no client.
    offline_cause: String,
    revision: String,
    /// Every file comes from this commit, even if the branch moves meanwhile.
    commit: String,
    /// Whether ETags are content hashes. The hub's are, but a mirror's may not be, so this is detected from the first
    /// file.
    etags_are_hashes: bool,
}

/// The error for a file that the model lacks, as opposed to one that failed to arrive.
#[derive(Debug)]
pub(super) struct Missing(pub(super) String);

impl fmt::Display for Missing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl Repository {
    /// Starts at the cached commit, until `start_with` or `list_all` queries the hub.
    pub(super) fn new(cache: Cache, client: Option<Client>, revision: &str) -> anyhow::Result<Self> {
        ensure!(is_relative_path(revision), "`{revision}` is not a branch, tag or commit; check --revision");
        Ok(Self {
            commit: cache.commit_of(revision),
            cache,
            client,
            offline_cause: "see HF_HUB_OFFLINE".into(),
            revision: revision.into(),
            etags_are_hashes: false,
        })
    }

    /// Finds the commit that the revision stands for, and gets `first_file` from it.
    pub(super) async fn start_with(&mut self, first_file: &str) -> anyhow::Result<()> {
        let cached_commit = self.commit.clone();
        let is_cached = self.is_cached(first_file);
        match self.update(first_file, is_cached).await {
            Ok(()) => {}
            // The hub may be out of reach, or the cache may be read-only.
            Err(cause) if is_cached => {
                self.commit = cached_commit;
                self.go_offline(&cause);
            }
            Err(cause) => return Err(cause),
        }
        self.required(first_file).await.map(drop)
    }

    /// Resolves the revision to a commit, and returns the paths of all its files.
    ///
    /// Offline, this returns the cached files. If the model `is_cached`, it also returns them when the hub fails,
    /// without retrying.
    pub(super) async fn list_all(&mut self, is_cached: bool) -> anyhow::Result<Vec<String>> {
        const WHAT: &str = "the list of files";
        let Some(client) = &self.client else { return Ok(self.cached_files()) };
        let list = || client.list_all(&self.revision);
        let listing = if is_cached { list().await.map_err(Failure::cause) } else { with_retries(WHAT, list).await };
        match listing.context(WHAT) {
            Ok(Listing { commit, paths }) => {
                self.commit = commit;
                Ok(paths)
            }
            Err(cause) if is_cached => {
                self.go_offline(&cause);
                Ok(self.cached_files())
            }
            Err(cause) => Err(cause),
        }
    }

    fn go_offline(&mut self, cause: &anyhow::Error) {
        tracing::warn!("the cached model is used as it is, and may not be current: {cause:#}");
        self.client = None;
        self.offline_cause = format!("{cause:#}");
    }

    /// Moves to the commit that the hub has for the revision, and gets `file` from it.
    async fn update(&mut self, file: &str, is_cached: bool) -> anyhow::Result<()> {
        let Some(client) = &self.client else { return Ok(()) };
        let look_up = || client.look_up(&self.revision, file);
        // A model that is cached does not wait for retries.
        let found = if is_cached { look_up().await.map_err(Failure::cause) } else { with_retries(file, look_up).await };
        let Lookup::Found(metadata) = found.context(file.to_owned())? else { bail!(self.missing(file)) };
        self.commit = metadata.commit;
        let path = self.required(file).await?;
        self.etags_are_hashes = has_hash(&path, &metadata.etag)?;
        Ok(())
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub(super) fn client(&self) -> Option<&Client> {
        self.client.as_ref()
    }

    pub(super) fn commit(&self) -> &str {
        &self.commit
    }

    pub(super) fn is_cached(&self, file: &str) -> bool {
        is_usable(&self.folder().join(file), file)
    }

    /// The paths of the files in this commit's snapshot, whether or not they are usable.
    pub(super) fn cached_files(&self) -> Vec<String> {
        self.cache.snapshot_files(&self.commit)
    }

    /// Points the revision's ref at this commit. This is done last, so that an interrupted update leaves the old commit
    /// usable.
    pub(super) fn mark_complete(&self) {
        if let Err(error) = self.cache.set_commit(&self.revision, &self.commit) {
            tracing::warn!("could not record the commit in {}: {error}", self.cache.root().display());
        }
    }

    pub(super) async fn required(&self, file: &str) -> anyhow::Result<PathBuf> {
        self.optional(file).await?.with_context(|| self.missing(file))
    }

    /// Gives `None` only if the model has no such file, or if it is not cached and the hub is not used.
    pub(super) async fn optional(&self, file: &str) -> anyhow::Result<Option<PathBuf>> {
        let path = self.folder().join(file);
        if is_usable(&path, file) {
            return Ok(Some(path));
        }
        // An earlier release could save an error page in place of a file.
        let is_damaged = path.symlink_metadata().is_ok();
        let Some(client) = &self.client else {
            ensure!(
                !is_damaged,
                "{} is damaged, and cannot be downloaded again because the hub is not used ({})",
                path.display(),
                self.offline_cause
            );
            return Ok(None);
        };
        if is_damaged {
            tracing::warn!("the cached {file} is damaged, so it is downloaded again");
        } else if self.cache.is_known_absent(&self.commit, file) {
            return Ok(None);
        }

        match with_retries(file, || client.look_up(&self.commit, file)).await.context(file.to_owned())? {
            Lookup::Found(metadata) => {
                self.download(client, file, &metadata).await.context(file.to_owned())?;
                Ok(Some(path))
            }
            Lookup::Absent { .. } if is_damaged => bail!("{} is damaged and not on the hub; delete it", path.display()),
            Lookup::Absent { is_certain } => {
                if is_certain {
                    // The marker only saves a request, so a cache that is read-only can do without it.
                    let _ = self.cache.mark_absent(&self.commit, file);
                }
                Ok(None)
            }
        }
    }

    /// The paths of the files in one of the model's folders. Offline, the snapshot holds all that there are.
    pub(super) async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let Some(client) = &self.client else { return Ok(Vec::new()) };
        let was_complete = self.cache.commit_of(&self.revision) == self.commit;
        let list = async || match client.list(&self.commit, folder).await {
            // Fall back to the cache: some mirrors cannot list folders, and a model that was already complete need not
            // wait for a busy hub.
            Err(failure) if was_complete || matches!(failure, Failure::Permanent(_)) => {
                tracing::warn!("could not list {folder}, so only its cached files are used: {:#}", failure.cause());
                Ok(Vec::new())
            }
            outcome => outcome,
        };
        with_retries(folder, list).await.context(folder.to_owned())
    }

    /// Builds the error that explains why a file is missing.
    pub(super) fn missing(&self, file: &str) -> Missing {
        Missing(match self.client {
            Some(_) => format!("{file} was not found; check the id and --revision"),
            None => format!("{file} is not in the cache, and the hub is not used ({})", self.offline_cause),
        })
    }

    async fn download(&self, client: &Client, file: &str, metadata: &Metadata) -> anyhow::Result<()> {
        let etag = &metadata.etag;
        let _lock = self.cache.lock(etag, file).await?;
        // Another process may have got the file while this one waited.
        if self.is_cached(file) {
            return Ok(());
        }
        // Another commit may have the same file.
        let blob = self.cache.blob(etag);
        if !is_usable(&blob, file) {
            // A small file may be a user's edit with a mistake in it, so rename it rather than delete it.
            let aside = blob.with_added_extension("damaged");
            let is_weights = file.ends_with(".safetensors") || strip_extension(file).is_some();
            if !is_weights && std::fs::copy(&blob, &aside).is_ok() {
                tracing::warn!("the damaged {file} is kept as {}", aside.display());
            }
            let is_lfs_hash = metadata.is_linked && etag.len() == SHA256_DIGITS;
            let etag_is_hash = looks_like_hash(etag) && (is_lfs_hash || self.etags_are_hashes);
            let incomplete = self.cache.incomplete_blob(etag);
            Download { client, file, metadata, etag_is_hash, incomplete }.run(&blob).await?;
        }
        let linked = self.cache.link(etag, &self.commit, file);
        linked.with_context(|| format!("could not write in {}", self.folder().display()))
    }
}
