//! Tensors in safetensors files, read with plain reads.
//!
//! The files are not mapped: mapped pages would count as resident memory beside the packed weights.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use hilt_kernels::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::ModelConfig;
use super::files::{LoadError, read_json, refuse_lfs_pointer};

/// The weights of a model that is not sharded.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// Says which shard holds each tensor.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(file: &Path) -> Result<Self, LoadError> {
        let index: Self = read_json(file)?;
        let is_inside = |name: &&String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        match index.weight_map.values().find(|name| !is_inside(name)) {
            Some(name) => Err(LoadError::new(file, format!("the shard `{name}` is outside the model's folder"))),
            None => Ok(index),
        }
    }
}

/// The files that a shard index names.
pub fn shard_files(index: &Path) -> Result<BTreeSet<String>, LoadError> {
    Ok(Index::read(index)?.weight_map.into_values().collect())
}

pub(crate) struct Checkpoint {
    /// The file that lists the tensors: the index, or the only shard.
    catalogue: PathBuf,
    shards: HashMap<String, Shard>,
    shard_of: BTreeMap<String, String>,
    /// If set, tensors are made up as they are asked for, and the embeddings go up to this.
    synthetic: Option<f32>,
}

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

/// A tensor whose shape has been checked.
pub(crate) struct Tensor<'a> {
    /// The file to blame.
    path: &'a Path,
    source: Source<'a>,
    len: usize,
}

enum Source<'a> {
    File(&'a File, u64),
    /// These bytes, over and over.
    Repeated(Vec<u8>),
}

impl Checkpoint {
    /// Opens the shards that the index names, or else the single file. Other weight files are ignored.
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let (index, single) = (folder.join(WEIGHTS_INDEX), folder.join(WEIGHTS_FILE));
        if index.exists() {
            let shard_of = Index::read(&index)?.weight_map;
            let names: BTreeSet<_> = shard_of.values().collect();
            let shards = names.into_iter().map(|name| Ok((name.clone(), Shard::open(folder.join(name))?)));
            return Ok(Self { catalogue: index, shards: shards.collect::<Result<_, _>>()?, shard_of, synthetic: None });
        }
        if single.symlink_metadata().is_err() {
            let cause = format!("not found, and neither is {WEIGHTS_INDEX}; Hilt reads only safetensors weights");
            return Err(LoadError::new(&single, cause));
        }
        let shard = Shard::open(single.clone())?;
        let shard_of = shard.header.offset_keys().into_iter().map(|name| (name, WEIGHTS_FILE.into())).collect();
        Ok(Self { catalogue: single, shards: HashMap::from([(WEIGHTS_FILE.into(), shard)]), shard_of, synthetic: None })
    }

    /// One that has any tensor, with random values.
    pub(crate) fn synthetic(largest_embedding: f32) -> Self {
        Self {
            catalogue: "a synthetic model".into(),
            shards: HashMap::new(),
            shard_of: BTreeMap::new(),
            synthetic: Some(largest_embedding),
        }
    }

    /// Tells models apart, fine-tunes included, by their shape and a sample from the middle of their tensors.
    pub(crate) fn digest(&self, config: &ModelConfig) -> Result<String, LoadError> {
        const MAX_TENSORS: usize = 1024;
        const SAMPLE_BYTES: usize = 256;
        let ModelConfig { layers, heads, norm_eps, rope, experts, .. } = config;
        let windows: Vec<_> = layers.iter().map(|layer| layer.window).collect();
        let routing = experts.map(|experts| (experts.routing.top_k, experts.routing.normalize));
        let shape = (windows, [heads.query, heads.kv, heads.dim], norm_eps, &rope.frequencies, rope.scale, routing);
        let mut digest = Sha256::new_with_prefix(serde_json::json!(shape).to_string());
        for (name, shard) in self.shard_of.iter().step_by(self.shard_of.len().div_ceil(MAX_TENSORS).max(1)) {
            let Some(info) = self.shards[shard].header.info(name) else { continue };
            let (tensor, _) = self.tensor(name, &info.shape)?;
            let mut sample = vec![0; SAMPLE_BYTES.min(tensor.len / 2)];
            tensor.read_at(tensor.len / 2, &mut sample)?;
            digest.update(sample);
        }
        Ok(digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub(crate) fn error(&self, cause: String) -> LoadError {
        LoadError::new(&self.catalogue, cause)
    }

    /// A tensor of a floating-point type.
    pub(crate) fn floats(&self, name: &str, shape: &[usize]) -> Result<(Tensor<'_>, Dtype), LoadError> {
        match self.tensor(name, shape)? {
            (tensor, safetensors::Dtype::BF16) => Ok((tensor, Dtype::Bf16)),
            (tensor, safetensors::Dtype::F16) => Ok((tensor, Dtype::F16)),
            (tensor, safetensors::Dtype::F32) => Ok((tensor, Dtype::F32)),
            (tensor, other) => Err(tensor.error(format!("`{name}` has the type {other}; supported: BF16, F16, F32"))),
        }
    }

    pub(crate) fn bytes(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, LoadError> {
        match self.tensor(name, shape)? {
            (tensor, safetensors::Dtype::U8) => Ok(tensor),
            (tensor, other) => Err(tensor.error(format!("`{name}` has the type {other}; supported: U8"))),
        }
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Tensor<'_>, safetensors::Dtype), LoadError> {
        if let Some(largest_embedding) = self.synthetic {
            let (bytes, dtype) = super::synthetic::values(name, shape, largest_embedding);
            let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            return Ok((Tensor { path: &self.catalogue, len, source: Source::Repeated(bytes) }, dtype));
        }
        let missing = || format!("the tensor `{name}` is missing");
        let shard = &self.shards[self.shard_of.get(name).ok_or_else(|| self.error(missing()))?];
        let error = |cause: String| LoadError::new(&shard.path, cause);
        let info = shard.header.info(name).ok_or_else(|| error(missing()))?;
        if info.shape != shape {
            return Err(error(format!("`{name}` has the shape {:?}, but config.json implies {shape:?}", info.shape)));
        }
        let (start, end) = info.data_offsets;
        let source = Source::File(&shard.file, shard.data_start + start as u64);
        Ok((Tensor { path: &shard.path, source, len: end - start }, info.dtype))
    }
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self, LoadError> {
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

impl Tensor<'_> {
    /// Its size in bytes.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<(), LoadError> {
        match &self.source {
            Source::File(file, start) => {
                file.read_exact_at(out, start + offset as u64).map_err(|error| self.error(error))?
            }
            Source::Repeated(bytes) => {
                let rest = &bytes[offset % bytes.len()..];
                let (first, later) = out.split_at_mut(rest.len().min(out.len()));
                first.copy_from_slice(&rest[..first.len()]);
                later.chunks_mut(bytes.len()).for_each(|part| part.copy_from_slice(&bytes[..part.len()]));
            }
        }
        Ok(())
    }

    /// Reads one of `count` equal parts.
    pub(crate) fn read_part(&self, index: usize, count: usize) -> Result<Vec<u8>, LoadError> {
        let mut bytes = vec![0; self.len / count];
        self.read_at(index * bytes.len(), &mut bytes).map(|()| bytes)
    }

    fn error(&self, cause: impl std::fmt::Display) -> LoadError {
        LoadError::new(self.path, cause)
    }
}
