//! Refusing a GGUF model from its header, before its gigabytes are downloaded.
//!
//! Each part's header is written to a sparse file of the part's full size. The loader's own checks then run on those
//! files, so there is no second list of what is supported.

use std::fs::{self, File};
use std::io::{self, Cursor};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use hilt_executor::gguf::{Gguf, Header};
use hilt_executor::model::{LoadError, ModelConfig};
use reqwest::{Response, StatusCode};

use super::cache::create_parent;
use super::client::{Client, Lookup};
use super::needed::NeededFiles;
use super::repository::Repository;
use super::retry::{Failure, with_retries};
use crate::text::gguf::check_supported;

/// A GGUF header's length is not stored, so this much is read first and the amount is doubled until the header fits.
const FIRST_READ_BYTES: usize = 1 << 20;
/// The tensors with this prefix are settings, which `ModelConfig::read` may look at. They have a few hundred bytes.
const SETTINGS_TENSOR_PREFIX: &str = "rope_";

/// The byte ranges of a file that the loader's checks read.
struct Preview {
    file_len: u64,
    /// Each range's offset in the file, and its bytes.
    stretches: Vec<(u64, Vec<u8>)>,
}

/// Fails if the model in `parts` could not be served. If that cannot be found out cheaply, it is left to the loader.
pub(super) async fn check_before_download(
    repository: &Repository,
    parts: &[String],
    needed: NeededFiles,
) -> anyhow::Result<()> {
    if repository.client().is_none() || parts.iter().all(|part| repository.is_cached(part)) {
        return Ok(());
    }
    let Some(folder) = download_headers(repository, parts).await? else { return Ok(()) };
    check(&folder.path().join(&parts[0]), needed).map_err(|error| folder.without_path(&error))
}

/// Gives a folder with a stand-in for each part. `None` if the server or the file system does not allow that.
pub(super) async fn download_headers(
    repository: &Repository,
    parts: &[String],
) -> anyhow::Result<Option<TemporaryFolder>> {
    let folder = match TemporaryFolder::new() {
        Ok(folder) => folder,
        Err(error) => return skip_check(&error),
    };
    for part in parts {
        let path = folder.0.join(part);
        let written = if repository.is_cached(part) {
            link(&repository.folder().join(part), &path)
        } else {
            let Some(client) = repository.client() else { return Ok(None) };
            let preview = with_retries(part, || Preview::download(client, repository.commit(), part)).await;
            let Some(preview) = preview.context(part.clone())? else { return Ok(None) };
            preview.write(&path)
        };
        if let Err(error) = written {
            return skip_check(&error);
        }
    }
    Ok(Some(folder))
}

fn check(path: &Path, needed: NeededFiles) -> Result<(), LoadError> {
    let model = Gguf::open(path)?;
    if needed.has_weights() {
        ModelConfig::read(path)?;
    }
    if needed.has_tokenizer() {
        check_supported(&model.metadata).map_err(|cause| LoadError::new(path, cause))?;
    }
    Ok(())
}

fn skip_check(error: &io::Error) -> anyhow::Result<Option<TemporaryFolder>> {
    tracing::warn!("the model is checked only after its download, since a temporary file failed (see TMPDIR): {error}");
    Ok(None)
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    create_parent(path)?;
    symlink(std::path::absolute(target)?, path)
}

impl Preview {
    /// Gives `None` if the server does not give the file's size, or ignores ranges.
    async fn download(client: &Client, commit: &str, file: &str) -> Result<Option<Self>, Failure> {
        let Lookup::Found(metadata) = client.look_up(commit, file).await? else { return Ok(None) };
        let Some(file_len) = metadata.size else { return Ok(None) };
        let (header, start) = download_header(client, commit, file, file_len).await?;
        let start_len = start.len() as u64;
        let mut stretches = vec![(0, start)];
        for (name, tensor) in &header.tensors {
            let is_settings = name.starts_with(SETTINGS_TENSOR_PREFIX) && tensor.len <= FIRST_READ_BYTES;
            if is_settings && tensor.start + tensor.len as u64 > start_len {
                let mut response = client.get(commit, file, tensor.start).await?;
                if response.status() != StatusCode::PARTIAL_CONTENT {
                    return Ok(None);
                }
                let mut bytes = Vec::new();
                read_at_least(client, &mut response, tensor.len, &mut bytes).await?;
                stretches.push((tensor.start, bytes));
            }
        }
        Ok(Some(Self { file_len, stretches }))
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        create_parent(path)?;
        let file = File::create(path)?;
        for (offset, bytes) in &self.stretches {
            file.write_all_at(bytes, *offset)?;
        }
        file.set_len(self.file_len)
    }
}

/// Downloads a GGUF header, and returns it with the leading bytes of the file that contain it. Dropping the response
/// ends the transfer.
async fn download_header(
    client: &Client,
    commit: &str,
    file: &str,
    file_len: u64,
) -> Result<(Header, Vec<u8>), Failure> {
    let mut response = client.get(commit, file, 0).await?;
    if response.content_length().is_some_and(|sent| sent != file_len) {
        return Err(anyhow!("the answer is not the file's size; a proxy may have sent a page of its own").into());
    }
    let mut start = Vec::new();
    loop {
        let wanted = FIRST_READ_BYTES.max(2 * start.len()).min(file_len.try_into().unwrap_or(usize::MAX));
        read_at_least(client, &mut response, wanted, &mut start).await?;
        let mut source = Cursor::new(&start);
        let parsed = Header::parse(&mut source, file_len);
        let needs_more = source.position() >= start.len() as u64 && (start.len() as u64) < file_len;
        match parsed {
            Ok(header) => return Ok((header, start)),
            Err(_) if needs_more => {}
            Err(cause) => return Err(anyhow!(cause).into()),
        }
    }
}

async fn read_at_least(
    client: &Client,
    response: &mut Response,
    len: usize,
    bytes: &mut Vec<u8>,
) -> Result<(), Failure> {
    while bytes.len() < len {
        let Some(chunk) = client.read(response).await? else {
            return Err(Failure::transient(anyhow!("the answer ended after {} bytes", bytes.len())));
        };
        bytes.extend_from_slice(&chunk);
    }
    Ok(())
}

/// A new folder that is removed when this is dropped.
pub(super) struct TemporaryFolder(PathBuf);

impl TemporaryFolder {
    fn new() -> io::Result<Self> {
        let path = std::env::temp_dir().join(format!("hilt-{:016x}", fastrand::u64(..)));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    /// The user knows the files by their names in the repository, so this takes the folder's path out of an error.
    pub(super) fn without_path(&self, error: &impl std::fmt::Display) -> anyhow::Error {
        anyhow!(format!("{error:#}").replace(&format!("{}/", self.0.display()), ""))
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        // Ignore errors: at worst a few megabytes remain in the system's temporary folder.
        let _ = fs::remove_dir_all(&self.0);
    }
}
