//! Reading a model's files, with errors that name the file and the cause.

pub(crate) mod json;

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
    /// An error that names `file` as its source.
    pub fn new(file: &Path, cause: impl Display) -> Self {
        Self { file: file.into(), cause: cause.to_string() }
    }
}

/// Refuses what `git clone` leaves in place of a large file when Git LFS is not installed.
pub(crate) fn refuse_lfs_pointer(file: &Path, start: &[u8]) -> Result<(), LoadError> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(LoadError::new(file, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}

/// Reads UTF-8 text, without the byte-order mark that some editors add.
pub fn read_text(file: &Path) -> Result<String, LoadError> {
    let bytes = std::fs::read(file).map_err(|error| LoadError::new(file, error))?;
    refuse_lfs_pointer(file, &bytes)?;
    // Windows PowerShell's `>` writes UTF-16. Without a byte-order mark, it is known by the zero in an ASCII character.
    let wide_encoding = match bytes[..] {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Some("UTF-32"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=255, 0, 1..=255, 0, ..] | [0, 1..=255, 0, 1..=255, ..] => {
            Some("UTF-16")
        }
        _ => None,
    };
    if let Some(encoding) = wide_encoding {
        return Err(LoadError::new(file, format!("this file is in {encoding}; save it as UTF-8")));
    }
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        LoadError::new(file, format!("line {line} is not valid UTF-8; save the file as UTF-8"))
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Reads JSON. An error names the key at fault.
///
/// A whole number may be written as `1e3`, `1000.0` or `"1000"`, and a float may be Python's `Infinity` or `NaN`.
pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T, LoadError> {
    json::from_str(&read_text(file)?).map_err(|cause| LoadError::new(file, cause))
}

/// Reads JSON from a file that a model need not have.
pub fn read_optional_json<T: DeserializeOwned + Default>(file: &Path) -> Result<T, LoadError> {
    // A dangling link is a broken file, not an absent one.
    if file.symlink_metadata().is_ok() { read_json(file) } else { Ok(T::default()) }
}
