//! Tensors in safetensors files, read with plain reads.
//!
//! The files are not mapped: mapped pages would count as resident memory beside the packed weights.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use hilt_kernels::Dtype;
use sha2::{Digest, Sha256};

use super::ModelConfig;
use super::files::LoadError;
use super::shards::{Index, Shard, is_index, weights_candidates};

pub(crate) struct Checkpoint {
    /// The file that lists the tensors: the index, or the only shard.
    catalogue: PathBuf,
    shards: HashMap<String, Shard>,
    shard_of: BTreeMap<String, String>,
    /// The tensors that the model has not asked for yet.
    unused: Mutex<BTreeSet<String>>,
    /// If set, tensors are made up as they are asked for, and the embeddings go up to this.
    synthetic: Option<f32>,
}

/// A tensor whose shape has been checked.
#[derive(Clone)]
pub(crate) struct Tensor<'a> {
    /// The file to blame.
    path: &'a Path,
    source: Source<'a>,
    len: usize,
}

#[derive(Clone)]
enum Source<'a> {
    File(&'a File, u64),
    /// These bytes, over and over.
    Repeated(Vec<u8>),
}

impl Checkpoint {
    /// Opens the single file, or else the shards that the index names. Other weight files are ignored.
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let catalogue = find_catalogue(folder)?;
        let mut weight_map = BTreeMap::new();
        let mut files = BTreeSet::from([&catalogue]);
        if is_index(&catalogue) {
            weight_map = Index::read(&folder.join(&catalogue))?.weight_map;
            files = weight_map.values().collect();
        }

        // As in `transformers`, every tensor of these files counts. The index decides only where two have the same one.
        let mut shards = HashMap::new();
        let mut shard_of = BTreeMap::new();
        for file in files {
            let shard = Shard::open(folder.join(file))?;
            for tensor in shard.header.offset_keys() {
                if !shard_of.contains_key(&tensor) || weight_map.get(&tensor) == Some(file) {
                    shard_of.insert(tensor, file.clone());
                }
            }
            shards.insert(file.clone(), shard);
        }
        if folder.join("adapter_config.json").exists() {
            tracing::warn!("the adapter in {} is not applied; merge it into the weights first", folder.display());
        }
        let unused = Mutex::new(shard_of.keys().cloned().collect());
        Ok(Self { catalogue: folder.join(catalogue), shards, shard_of, unused, synthetic: None })
    }

    /// One that has any tensor, with random values.
    pub(crate) fn synthetic(largest_embedding: f32) -> Self {
        Self {
            catalogue: "a synthetic model".into(),
            shards: HashMap::new(),
            shard_of: BTreeMap::new(),
            unused: Mutex::default(),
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

    /// Whether the files hold this tensor.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.stored_name(name).is_some()
    }

    /// Whether two tensors of floats have the same type and the same bytes.
    pub(crate) fn are_identical(&self, first: &str, second: &str, shape: &[usize]) -> Result<bool, LoadError> {
        const CHUNK_BYTES: usize = 1 << 20;
        let (first, first_dtype) = self.floats(first, shape)?;
        let (second, second_dtype) = self.floats(second, shape)?;
        if first_dtype != second_dtype {
            return Ok(false);
        }
        for offset in (0..first.len).step_by(CHUNK_BYTES) {
            let len = CHUNK_BYTES.min(first.len - offset);
            if first.read(offset, len)? != second.read(offset, len)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Tensors that are left over after loading suggest that `config.json` belongs to another model.
    pub(crate) fn warn_of_unused_tensors(&self) {
        let unused = self.unused.lock().unwrap_or_else(PoisonError::into_inner);
        // Old checkpoints hold the rope's frequencies, which are always computed again.
        let unused: Vec<_> = unused.iter().filter(|name| !name.ends_with("rotary_emb.inv_freq")).collect();
        if let Some(first) = unused.first() {
            tracing::warn!("config.json has no place for {} of the stored tensors, such as `{first}`", unused.len());
        }
    }

    /// A tensor of a floating-point type.
    pub(crate) fn floats(&self, name: &str, shape: &[usize]) -> Result<(Tensor<'_>, Dtype), LoadError> {
        match self.take(name, shape)? {
            (tensor, safetensors::Dtype::BF16) => Ok((tensor, Dtype::Bf16)),
            (tensor, safetensors::Dtype::F16) => Ok((tensor, Dtype::F16)),
            (tensor, safetensors::Dtype::F32) => Ok((tensor, Dtype::F32)),
            (tensor, other) => Err(tensor.error(format!("`{name}` has the type {other}; supported: BF16, F16, F32"))),
        }
    }

    pub(crate) fn bytes(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, LoadError> {
        match self.take(name, shape)? {
            (tensor, safetensors::Dtype::U8) => Ok(tensor),
            (tensor, other) => Err(tensor.error(format!("`{name}` has the type {other}; supported: U8"))),
        }
    }

    /// A model that was saved without its head lacks `model.` before its names, and a wrapped one has it twice.
    fn stored_name(&self, name: &str) -> Option<&str> {
        let spellings = [name, name.strip_prefix("model.").unwrap_or(name), &format!("model.{name}")];
        let (stored, _) = spellings.iter().find_map(|&spelling| self.shard_of.get_key_value(spelling))?;
        Some(stored)
    }

    /// Gives a tensor to the model.
    fn take(&self, name: &str, shape: &[usize]) -> Result<(Tensor<'_>, safetensors::Dtype), LoadError> {
        let name = self.stored_name(name).unwrap_or(name);
        self.unused.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
        self.tensor(name, shape)
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Tensor<'_>, safetensors::Dtype), LoadError> {
        if let Some(largest_embedding) = self.synthetic {
            let (bytes, dtype) = super::synthetic::values(name, shape, largest_embedding);
            let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            return Ok((Tensor { path: &self.catalogue, len, source: Source::Repeated(bytes) }, dtype));
        }
        let missing = || format!("the tensor `{name}` is missing");
        let shard = &self.shards[self.shard_of.get(name).ok_or_else(|| LoadError::new(&self.catalogue, missing()))?];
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

/// The name of the file that lists the model's tensors.
fn find_catalogue(folder: &Path) -> Result<String, LoadError> {
    let candidates = weights_candidates(folder)?;
    let is_file = |name: &&String| folder.join(name).is_file();
    // A dangling link is a broken file, and opening it says so.
    let is_link = |name: &&String| folder.join(name).is_symlink();
    if let Some(name) = candidates.iter().find(is_file).or(candidates.iter().find(is_link)) {
        return Ok(name.clone());
    }
    let others: String = candidates[1..].iter().map(|name| format!(", and neither is {name}")).collect();
    Err(LoadError::new(&folder.join(&candidates[0]), format!("not found{others}; Hilt reads only safetensors weights")))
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

    pub(crate) fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>, LoadError> {
        let mut bytes = vec![0; len];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// One of `count` equal parts.
    pub(crate) fn part(&self, index: usize, count: usize) -> Self {
        let len = self.len / count;
        let mut source = self.source.clone();
        match &mut source {
            Source::File(_, start) => *start += (index * len) as u64,
            Source::Repeated(bytes) => {
                let shift = index * len % bytes.len();
                bytes.rotate_left(shift);
            }
        }
        Self { path: self.path, source, len }
    }

    /// Reads one of `count` equal parts.
    pub(crate) fn read_part(&self, index: usize, count: usize) -> Result<Vec<u8>, LoadError> {
        let len = self.len / count;
        self.read(index * len, len)
    }

    fn error(&self, cause: impl std::fmt::Display) -> LoadError {
        LoadError::new(self.path, cause)
    }
}
