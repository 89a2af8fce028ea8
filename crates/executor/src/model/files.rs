//! Reading a model's files, with errors that name the file and the cause.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

/// A file of the model is missing, broken or unsupported.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", file.display())]
pub struct LoadError {
    file: PathBuf,
    cause: String,
}

impl LoadError {
    /// Blames `file`.
    pub fn new(file: &Path, cause: impl Display) -> Self {
        Self { file: file.into(), cause: cause.to_string() }
    }
}

/// Refuses what `git clone` leaves in place of a large file when Git LFS is not installed.
pub(super) fn refuse_lfs_pointer(file: &Path, start: &[u8]) -> Result<(), LoadError> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(LoadError::new(file, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}

/// Reads UTF-8 text, without the byte-order mark that some editors add.
pub fn read_text(file: &Path) -> Result<String, LoadError> {
    let mut text = std::fs::read_to_string(file).map_err(|error| LoadError::new(file, error))?;
    refuse_lfs_pointer(file, text.as_bytes())?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Reads JSON. An error names the key at fault.
pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T, LoadError> {
    let text = read_text(file)?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))
        .map_err(|error| LoadError::new(file, error))
}

/// Reads JSON from a file that a model need not have.
pub fn read_optional_json<T: DeserializeOwned + Default>(file: &Path) -> Result<T, LoadError> {
    // A dangling link is a broken file, not an absent one.
    if file.symlink_metadata().is_ok() { read_json(file) } else { Ok(T::default()) }
}
