//! A model's tensors by name, whatever files they are in.
//!
//! A file format is a [`TensorSource`]. [`Checkpoint`] adds what all formats share: it checks shapes and types, allows
//! for the ways that models are saved, and notices tensors that were never asked for.

mod matrix;
mod random;
mod safetensors;
mod shards;
mod tensor;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

pub(super) use self::matrix::{StoredMatrix, interleaved_row};
use self::random::RandomTensors;
use self::safetensors::SafetensorsFiles;
pub use self::shards::{WEIGHTS_FILE, WEIGHTS_INDEX, check_safetensors, is_index, shard_files, weights_candidates};
use self::tensor::{ElementType, StoredTensor, TensorSource};
pub(super) use self::tensor::{FloatTensor, TensorBytes};
use crate::files::LoadError;

pub(crate) struct Checkpoint {
    source: Box<dyn TensorSource>,
    /// The name of every stored tensor.
    names: BTreeSet<String>,
    /// Those that the model has not asked for yet.
    unused: RefCell<BTreeSet<String>>,
}

impl Checkpoint {
    /// Opens the weights in a model's folder.
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let checkpoint = Self::new(SafetensorsFiles::open(folder)?);
        if folder.join("adapter_config.json").exists() {
            tracing::warn!("the adapter in {} is not applied; merge it into the weights first", folder.display());
        }
        Ok(checkpoint)
    }

    /// One that makes up any tensor that it is asked for. Its embeddings are no larger than `largest_embedding`.
    pub(crate) fn random(largest_embedding: f32) -> Self {
        Self::new(RandomTensors { largest_embedding })
    }

    fn new(source: impl TensorSource + 'static) -> Self {
        let names = source.names();
        Self { source: Box::new(source), unused: RefCell::new(names.clone()), names }
    }

    /// Whether the files hold this tensor.
    pub(super) fn has(&self, name: &str) -> bool {
        self.stored_name(name).is_some()
    }

    /// The weights of a linear module, such as `lm_head`, however they are stored.
    pub(super) fn matrix(&self, module: &str, rows: usize, inputs: usize) -> Result<StoredMatrix<'_>, LoadError> {
        let tensor = self.floats(&format!("{module}.weight"), &[rows, inputs])?;
        Ok(StoredMatrix::row_major(tensor, rows, inputs))
    }

    /// A tensor of any floating-point type, which must have this shape.
    pub(super) fn floats(&self, name: &str, shape: &[usize]) -> Result<FloatTensor<'_>, LoadError> {
        let StoredTensor { bytes, element, .. } = self.take(name, shape)?;
        match element {
            ElementType::Float(dtype) => Ok(FloatTensor { bytes, dtype }),
            other => Err(bytes.error(format!("`{name}` has the type {other}; supported: BF16, F16, F32"))),
        }
    }

    /// A tensor of bytes, which must have this shape.
    pub(super) fn bytes(&self, name: &str, shape: &[usize]) -> Result<TensorBytes<'_>, LoadError> {
        let StoredTensor { bytes, element, .. } = self.take(name, shape)?;
        match element {
            ElementType::Byte => Ok(bytes),
            other => Err(bytes.error(format!("`{name}` has the type {other}; supported: U8"))),
        }
    }

    /// A few bytes from the middle of tensors all over the model. They tell fine-tunes apart, and are quick to read.
    pub(super) fn samples(&self) -> Result<Vec<u8>, LoadError> {
        const MAX_TENSORS: usize = 1024;
        const SAMPLE_BYTES: usize = 256;
        let step = self.names.len().div_ceil(MAX_TENSORS).max(1);
        let mut samples = Vec::new();
        for name in self.names.iter().step_by(step) {
            if let Some(tensor) = self.source.find(name, &[]) {
                let middle = tensor.bytes.len() / 2;
                samples.extend(tensor.bytes.read(middle, SAMPLE_BYTES.min(middle))?);
            }
        }
        Ok(samples)
    }

    /// Tensors that are left over after loading suggest that `config.json` belongs to another model.
    pub(super) fn warn_of_unused_tensors(&self) {
        let unused = self.unused.borrow();
        // Old checkpoints hold the rope's frequencies, which are always computed again.
        let unused: Vec<_> = unused.iter().filter(|name| !name.ends_with("rotary_emb.inv_freq")).collect();
        if let Some(first) = unused.first() {
            tracing::warn!("config.json has no place for {} of the stored tensors, such as `{first}`", unused.len());
        }
    }

    /// A model that was saved without its head lacks `model.` before its names, and a wrapped one has it twice.
    fn stored_name(&self, name: &str) -> Option<&str> {
        let spellings = [name, name.strip_prefix("model.").unwrap_or(name), &format!("model.{name}")];
        let stored = spellings.iter().find_map(|&spelling| self.names.get(spelling))?;
        Some(stored)
    }

    /// Finds a tensor, checks its shape, and notes that it has been used.
    fn take(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, LoadError> {
        let name = self.stored_name(name).unwrap_or(name);
        let Some(tensor) = self.source.find(name, shape) else {
            return Err(LoadError::new(self.source.path(), format!("the tensor `{name}` is missing")));
        };
        if tensor.shape != shape {
            let message = format!("`{name}` has the shape {:?}, but config.json implies {shape:?}", tensor.shape);
            return Err(tensor.bytes.error(message));
        }
        self.unused.borrow_mut().remove(name);
        Ok(tensor)
    }
}
