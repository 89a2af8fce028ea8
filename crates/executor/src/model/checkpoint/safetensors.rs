//! The tensors of a folder of safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hilt_kernels::Dtype;

use super::multimodal::wrapped_names;
use super::shards::{Index, Shard, is_index, weights_candidates};
use super::tensor::{ElementType, StoredTensor, TensorBytes, TensorSource};
use crate::files::LoadError;

pub(super) struct SafetensorsFiles {
    /// The file that lists the tensors: the index, or the only shard.
    path: PathBuf,
    shards: Vec<Shard>,
    /// For each tensor, an index into `shards`.
    shard_of: BTreeMap<String, usize>,
}

impl SafetensorsFiles {
    /// Opens the single file, or else the shards that the index names. Other weight files are ignored, and so are tensors that are
    /// not wanted.
    pub(super) fn open(folder: &Path, is_wanted: fn(&str) -> bool) -> Result<Self, LoadError> {
        let main_file = find_main_file(folder)?;
        let path = folder.join(&main_file);
        let mut weight_map = BTreeMap::new();
        let mut files = BTreeSet::from([&main_file]);
        if is_index(&main_file) {
            weight_map = Index::read(&path)?.only(is_wanted).weight_map;
            files = weight_map.values().collect();
        }

        // As in `transformers`, every tensor in these files is used. The index matters only when two files hold the
        // same tensor.
        let mut shards = Vec::new();
        let mut shard_of = BTreeMap::new();
        for file in files {
            let shard = Shard::open(folder.join(file))?;
            for tensor in shard.header.offset_keys().into_iter().filter(|tensor| is_wanted(tensor)) {
                if !shard_of.contains_key(&tensor) || weight_map.get(&tensor) == Some(file) {
                    shard_of.insert(tensor, shards.len());
                }
            }
            shards.push(shard);
        }
        Ok(Self { path, shards, shard_of })
    }

    /// Opens one file, with all its tensors.
    pub(super) fn open_one(file: &Path) -> Result<Self, LoadError> {
        let shard = Shard::open(file.into())?;
        let shard_of = shard.header.offset_keys().into_iter().map(|tensor| (tensor, 0)).collect();
        Ok(Self { path: file.into(), shards: vec![shard], shard_of })
    }

    /// The name of the stored tensor that holds this one, and the expert's index if that tensor stacks all the experts.
    fn locate(&self, name: &str) -> Option<(String, Option<usize>)> {
        if let Some(stored) = self.spelling(name) {
            return Some((stored, None));
        }
        let (stacked, expert) = stacked_names(name)?;
        Some((stacked.iter().find_map(|stacked| self.spelling(stacked))?, Some(expert)))
    }

    /// Finds the name under which the files store a tensor. A model that was saved without its head lacks the `model.`
    /// prefix, and a wrapped one has it twice. A multimodal model has its decoder in a submodule.
    fn spelling(&self, name: &str) -> Option<String> {
        let [on_the_hub, in_memory, in_idefics] = &wrapped_names(name);
        let without_prefix = name.strip_prefix("model.").unwrap_or(name);
        let spellings = [name, without_prefix, &format!("model.{name}"), on_the_hub, in_memory, in_idefics];
        spellings.into_iter().find(|&spelling| self.shard_of.contains_key(spelling)).map(Into::into)
    }
}

/// The names that an expert's tensor may have when experts are stacked, and the expert's index. In `transformers` 5,
/// `experts.3.down_proj.weight_scale` is index 3 of `experts.down_proj_scale`. In Granite it is index 3 of
/// `output_linear.weight_scale`.
fn stacked_names(name: &str) -> Option<([String; 2], usize)> {
    let (layer, rest) = name.split_once(".experts.")?;
    let (expert, rest) = rest.split_once('.')?;
    let (projection, suffix) = rest.split_once(".weight")?;
    let in_granite = projection.replace("gate_up_proj", "input_linear").replace("down_proj", "output_linear");
    let names = [format!("{layer}.experts.{projection}{suffix}"), format!("{layer}.{in_granite}.weight{suffix}")];
    Some((names, expert.parse().ok()?))
}

impl TensorSource for SafetensorsFiles {
    fn path(&self) -> &Path {
        &self.path
    }

    fn names(&self) -> BTreeSet<String> {
        self.shard_of.keys().cloned().collect()
    }

    fn stored_name(&self, name: &str) -> String {
        self.locate(name).map_or_else(|| name.into(), |(stored, _)| stored)
    }

    fn find(&self, name: &str, _: &[usize]) -> Option<StoredTensor<'_>> {
        let (name, expert) = &self.locate(name)?;
        let shard = &self.shards[*self.shard_of.get(name)?];
        let info = shard.header.info(name)?;
        let element = match info.dtype {
            safetensors::Dtype::BF16 => ElementType::Float(Dtype::Bf16),
            safetensors::Dtype::F16 => ElementType::Float(Dtype::F16),
            safetensors::Dtype::F32 => ElementType::Float(Dtype::F32),
            safetensors::Dtype::U8 => ElementType::Byte,
            safetensors::Dtype::I8 => ElementType::I8,
            safetensors::Dtype::I32 => ElementType::I32,
            safetensors::Dtype::F8_E4M3 => ElementType::E4m3,
            other => ElementType::Unsupported(other.to_string()),
        };
        let (start, end) = info.data_offsets;
        let bytes = TensorBytes::in_file(&shard.path, &shard.file, shard.data_start + start as u64, end - start);
        Some(StoredTensor { shape: info.shape.clone(), element, bytes }.of_expert(*expert))
    }
}

/// The name of the file that lists the model's tensors.
fn find_main_file(folder: &Path) -> Result<String, LoadError> {
    let candidates = weights_candidates(folder)?;
    let is_file = |name: &&String| folder.join(name).is_file();
    // A dangling link is a broken file, and opening it says so.
    let is_link = |name: &&String| folder.join(name).is_symlink();
    if let Some(name) = candidates.iter().find(is_file).or(candidates.iter().find(is_link)) {
        return Ok(name.clone());
    }
    let others: String = candidates[1..].iter().map(|name| format!(", and neither is {name}")).collect();
    Err(LoadError::new(
        &folder.join(&candidates[0]),
        format!("not found{others}; Hilt reads only safetensors weights and GGUF files"),
    ))
}
