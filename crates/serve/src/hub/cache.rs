//! The cache's layout and its locks, which are those of the Python client.
//!
//! ```text
//! models--ORG--NAME/blobs/ETAG                a file's bytes
//! models--ORG--NAME/blobs/ETAG.incomplete     those that have arrived so far
//! models--ORG--NAME/snapshots/COMMIT/FILE     a link to a blob
//! models--ORG--NAME/refs/REVISION             the commit of a branch or tag
//! models--ORG--NAME/.no_exist/COMMIT/FILE     an empty file: the commit has no such file
//! .locks/models--ORG--NAME/ETAG.lock          held with `flock` while a blob is written
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// One repository's part of the cache.
pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The paths of a snapshot's files, relative to it. A folder that cannot be read has none.
    pub(super) fn snapshot_files(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let mut files = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(snapshot.join(&folder)).into_iter().flatten().flatten() {
                let path = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path);
                } else {
                    files.extend(path.to_str().map(str::to_owned));
                }
            }
        }
        files
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    pub(super) fn incomplete_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// The commit that `revision` resolved to when it was last downloaded. A commit hash resolves to itself.
    pub(super) fn commit_of(&self, revision: &str) -> String {
        match fs::read_to_string(self.root.join("refs").join(revision)) {
            Ok(commit) => commit.trim().into(),
            Err(_) => revision.into(),
        }
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision) == commit {
            return Ok(());
        }
        // Write a temporary file and rename it, so that another process never reads a partial file.
        let reference = self.root.join("refs").join(revision);
        let temporary = reference.with_added_extension(format!("{:08x}.tmp", fastrand::u32(..)));
        create_parent(&reference)?;
        fs::write(&temporary, commit)?;
        fs::rename(&temporary, &reference)
    }

    pub(super) fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    pub(super) fn mark_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let marker = self.absence_marker(commit, file);
        create_parent(&marker)?;
        fs::write(marker, "")
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }

    /// Puts a blob into a snapshot, in place of whatever had its name. The caller holds the blob's lock.
    pub(super) fn link(&self, etag: &str, commit: &str, file: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(file);
        create_parent(&link)?;
        if link.symlink_metadata().is_ok() {
            fs::remove_file(&link)?;
        }
        // The link is relative, so that the cache can be moved or mounted elsewhere.
        let depth = Path::new(file).components().filter(|part| *part != Component::CurDir).count() + 1;
        let target = Path::new(&"../".repeat(depth)).join("blobs").join(etag);
        // Where the file system has no links, the Python client keeps the file itself in the snapshot.
        symlink(target, &link).or_else(|_| fs::rename(self.blob(etag), &link))
    }

    /// Waits until no other process is writing this blob. The lock is held until the file is dropped.
    pub(super) async fn lock(&self, etag: &str, file: &str) -> anyhow::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let mut has_waited = false;
        loop {
            if let Some(lock) = try_lock(&path).with_context(|| format!("could not lock {}", path.display()))? {
                return Ok(lock);
            }
            if !has_waited {
                tracing::info!("waiting for another process that is downloading {file} (it holds {})", path.display());
                has_waited = true;
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }
}

fn try_lock(path: &Path) -> io::Result<Option<File>> {
    create_parent(path)?;
    // In a shared cache, the file may be another user's. It can be locked without being writable.
    let lock = File::options().append(true).create(true).open(path);
    let lock = lock.or_else(|error| File::open(path).map_err(|_| error))?;
    match lock.try_lock() {
        // Some versions of Python's `filelock` delete the file when they release it, and a lock on a deleted file
        // excludes nobody.
        Ok(()) if lock.metadata()?.nlink() == 0 => Ok(None),
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => {
            tracing::warn!("the cache's file system has no locks, so only one process may download at a time");
            Ok(Some(lock))
        }
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Whether a name from the hub or the user stays inside the folder that it is joined to.
pub(super) fn is_relative_path(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
