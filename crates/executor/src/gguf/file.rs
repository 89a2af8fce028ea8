//! Opening a model's GGUF file, or all the parts of one that is split.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::header::{Header, MAGIC, TensorInfo};
use super::metadata::Metadata;
use super::names::{split_names, strip_extension};
use crate::files::{LoadError, refuse_lfs_pointer};

/// A model in one GGUF file, or in several.
pub struct Gguf {
    /// The first part's metadata. The other parts record only their position in the split.
    pub metadata: Metadata,
    /// The files, in order.
    pub parts: Vec<Part>,
    /// The tensors of all the parts.
    pub tensors: BTreeMap<String, TensorInfo>,
}

/// One file of a model.
pub struct Part {
    /// Where it is.
    pub path: PathBuf,
    /// It is open for reading, at no particular position.
    pub file: File,
}

/// Whether `path` is meant as a GGUF file: it has that extension, or it starts as one does.
///
/// The extension alone is enough, so that opening a broken file reports what is wrong with it. The contents are checked
/// too, because Ollama's files have no extension.
pub fn is_gguf(path: &Path) -> bool {
    let has_magic = || {
        let mut start = [0; MAGIC.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC
    };
    let has_extension = strip_extension(&path.to_string_lossy()).is_some();
    if has_extension { !path.is_dir() } else { path.is_file() && has_magic() }
}

/// Checks that one file is whole and consistent. The other parts of its split need not be there.
pub fn check_part(path: &Path) -> Result<(), LoadError> {
    open_part(path).map(drop)
}

impl Metadata {
    /// Reads a model's settings. `path` may be any part of a split, and only the first part is opened.
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        let (_, header) = open_part(&part_paths(path)[0])?;
        Ok(header.metadata)
    }
}

impl Gguf {
    /// Opens a model. `path` may be any part of a split.
    pub fn open(path: &Path) -> Result<Self, LoadError> {
        let paths = part_paths(path);
        let count = paths.len();
        let open = |index: usize| {
            let path = &paths[index];
            if count > 1 && path.symlink_metadata().is_err() {
                let cause = format!("part {} of {count} is missing; all the parts must be in one folder", index + 1);
                return Err(LoadError::new(path, cause));
            }
            let (part, header) = open_part(path)?;
            check_place(&header.metadata, index, count).map_err(|cause| LoadError::new(path, cause))?;
            Ok((part, header))
        };

        let (first, Header { metadata, tensors }) = open(0)?;
        let mut model = Self { metadata, parts: vec![first], tensors };
        for index in 1..count {
            let (part, header) = open(index)?;
            model.add_part(part, header)?;
        }
        if count > 1 {
            model.check_tensor_count().map_err(|cause| LoadError::new(&paths[0], cause))?;
        }
        Ok(model)
    }

    fn add_part(&mut self, part: Part, header: Header) -> Result<(), LoadError> {
        for (name, tensor) in header.tensors {
            if let Some(earlier) = self.tensors.get(&name) {
                return Err(LoadError::new(&part.path, format!("tensor {name}: part {} has it too", earlier.part + 1)));
            }
            self.tensors.insert(name, TensorInfo { part: self.parts.len(), ..tensor });
        }
        self.parts.push(part);
        Ok(())
    }

    fn check_tensor_count(&self) -> Result<(), String> {
        let found = self.tensors.len();
        match self.metadata.integer("split.tensors.count")? {
            Some(declared) if declared != found as u64 => Err(format!(
                "split.tensors.count is {declared}, but the parts hold {found} tensors; they may be of different models"
            )),
            _ => Ok(()),
        }
    }
}

/// The paths of all the parts. There is at least one.
fn part_paths(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(OsStr::to_str) {
        Some(name) => split_names(name).iter().map(|name| path.with_file_name(name)).collect(),
        None => vec![path.into()],
    }
}

fn open_part(path: &Path) -> Result<(Part, Header), LoadError> {
    let io_error = |error| LoadError::new(path, error);
    let file = File::open(path).map_err(io_error)?;
    let file_len = file.metadata().map_err(io_error)?.len();
    let mut source = BufReader::with_capacity(64 << 10, &file);
    refuse_lfs_pointer(path, source.fill_buf().map_err(io_error)?)?;
    let header = Header::parse(source, file_len).map_err(|cause| LoadError::new(path, cause))?;
    Ok((Part { path: path.into(), file }, header))
}

/// Checks that a file's header agrees with its name on which part it is.
fn check_place(metadata: &Metadata, index: usize, count: usize) -> Result<(), String> {
    // A file that was merged from parts has a count of zero.
    let declared_count = metadata.integer("split.count")?.unwrap_or(1).max(1);
    let declared_index = metadata.integer("split.no")?.unwrap_or(0);
    if declared_count != count as u64 {
        return Err(format!(
            "split.count is {declared_count}, but the file's name implies {count}; \
             the parts of a split must keep their names, such as NAME-00001-of-00003.gguf"
        ));
    }
    if declared_index != index as u64 {
        return Err(format!("split.no is {declared_index}, but the file's name implies {index}"));
    }
    Ok(())
}
