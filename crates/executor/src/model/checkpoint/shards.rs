//! The files that hold a model's weights: which of a folder's they are, and their headers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::multimodal::is_for_text;
use crate::files::{LoadError, read_json, read_optional_json, refuse_lfs_pointer};

/// The weights of a model that is not sharded.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// Says which shard holds each tensor.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Default, Deserialize)]
struct WeightsKey {
    transformers_weights: Option<String>,
}

/// The files that may list the tensors of the model in `folder`. The first that exists counts, as in `transformers`.
///
/// The single file comes before the index, since saving a model again can leave an old index behind.
pub fn weights_candidates(folder: &Path) -> Result<Vec<String>, LoadError> {
    let config = folder.join("config.json");
    match read_optional_json::<WeightsKey>(&config)?.transformers_weights {
        None => Ok(vec![WEIGHTS_FILE.into(), WEIGHTS_INDEX.into()]),
        Some(name) if is_inside_folder(&name) => Ok(vec![name]),
        Some(name) => Err(LoadError::new(&config, format!("the weights `{name}` are outside the model's folder"))),
    }
}

/// Whether one of the [`weights_candidates`] is a shard index, and so holds no tensors itself.
pub fn is_index(name: &str) -> bool {
    name.ends_with(".index.json")
}

fn is_inside_folder(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[derive(Deserialize)]
pub(super) struct Index {
    /// The shard of each tensor.
    pub(super) weight_map: BTreeMap<String, String>,
}

impl Index {
    pub(super) fn read(file: &Path) -> Result<Self, LoadError> {
        let index: Self = read_json(file)?;
        match index.weight_map.values().find(|name| !is_inside_folder(name)) {
            Some(name) => Err(LoadError::new(file, format!("the shard `{name}` is outside the model's folder"))),
            None => Ok(index),
        }
    }

    /// The same index with only the tensors that are wanted.
    pub(super) fn only(mut self, is_wanted: fn(&str) -> bool) -> Self {
        self.weight_map.retain(|tensor, _| is_wanted(tensor));
        self
    }
}

/// The files that a shard index names.
pub fn shard_files(index: &Path) -> Result<BTreeSet<String>, LoadError> {
    Ok(Index::read(index)?.weight_map.into_values().collect())
}

/// Those of the [`shard_files`] that serving text needs. A shard that holds only a vision encoder is left out.
pub fn text_shard_files(index: &Path) -> Result<BTreeSet<String>, LoadError> {
    Ok(Index::read(index)?.only(is_for_text).weight_map.into_values().collect())
}

/// Checks that a file has a safetensors header, and all the bytes that the header promises.
pub fn check_safetensors(file: &Path) -> Result<(), LoadError> {
    Shard::open(file.into()).map(drop)
}

/// An open safetensors file.
pub(super) struct Shard {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) header: Metadata,
    pub(super) data_start: u64,
}

impl Shard {
    pub(super) fn open(path: PathBuf) -> Result<Self, LoadError> {
        let unreadable = |error: io::Error| LoadError::new(&path, error);
        let file = File::open(&path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let mut start = Vec::new();
        (&file).take(64).read_to_end(&mut start).map_err(unreadable)?;
        refuse_lfs_pointer(&path, &start)?;

        let cut_short = |needed: u64| {
            LoadError::new(&path, format!("the file has {size} bytes but needs {needed}; was its download cut short?"))
        };
        let header_len = u64::from_le_bytes(*start.first_chunk().ok_or_else(|| cut_short(8))?);
        if header_len > MAX_HEADER_BYTES {
            return Err(LoadError::new(&path, "this is not a safetensors file"));
        }
        let data_start = 8 + header_len;
        if size < data_start {
            return Err(cut_short(data_start));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, 8).map_err(unreadable)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| LoadError::new(&path, format!("its safetensors header is broken: {error}")))?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(cut_short(needed));
        }
        Ok(Self { path, file, header, data_start })
    }
}
