//! What all file formats share: checks of shapes and types, and a note of the tensors that were never asked for.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::tensor::{ElementType, StoredTensor, TensorBytes, TensorSource};
use crate::LoadProgress;
use crate::files::LoadError;

pub(crate) struct TensorStore {
    source: Box<dyn TensorSource>,
    /// The name of every stored tensor.
    names: BTreeSet<String>,
    /// The tensors that the model has not asked for yet. The mutex is needed because ranks load concurrently.
    unused: Mutex<BTreeSet<String>>,
    /// The source of the expected shapes, for error messages.
    settings: &'static str,
    progress: LoadProgress,
}

impl TensorStore {
    pub(super) fn new(source: impl TensorSource + 'static, settings: &'static str) -> Self {
        let names = source.names();
        Self {
            source: Box::new(source),
            unused: Mutex::new(names.clone()),
            names,
            settings,
            progress: LoadProgress::default(),
        }
    }

    /// From now on, adds each tensor to `progress` when it is first taken.
    pub(super) fn report_to(&mut self, progress: LoadProgress) {
        let tensors = self.names().filter_map(|name| self.source.find(name, &[]));
        progress.begin(tensors.map(|tensor| tensor.bytes.len()).sum());
        self.progress = progress;
    }

    pub(super) fn path(&self) -> &Path {
        self.source.path()
    }

    /// The names of the stored tensors.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// What the files call the tensor that `transformers` gives this name.
    pub(super) fn stored_name(&self, name: &str) -> String {
        self.source.stored_name(name)
    }

    /// Whether the files hold this tensor.
    pub(super) fn has(&self, name: &str) -> bool {
        self.names.contains(&self.stored_name(name))
    }

    /// Finds a tensor, and checks nothing.
    pub(super) fn peek(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, LoadError> {
        let missing = || LoadError::new(self.path(), format!("the tensor `{}` is missing", self.stored_name(name)));
        self.source.find(name, shape).ok_or_else(missing)
    }

    /// Finds a tensor, checks its shape, and notes that it has been used.
    pub(super) fn take(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, LoadError> {
        let tensor = self.peek(name, shape)?;
        if tensor.shape != shape {
            return Err(
                self.error(name, format!("has the shape {:?}, but {} implies {shape:?}", tensor.shape, self.settings))
            );
        }
        if self.lock_unused().remove(&self.stored_name(name)) {
            self.progress.advance(tensor.bytes.len());
        }
        Ok(tensor)
    }

    /// Like `take`, but also checks the tensor's type.
    pub(super) fn typed(
        &self,
        name: &str,
        wanted: &ElementType,
        shape: &[usize],
    ) -> Result<TensorBytes<'_>, LoadError> {
        let StoredTensor { bytes, element, .. } = self.take(name, shape)?;
        if element != *wanted {
            return Err(self.error(name, format!("has the type {element}; supported: {wanted}")));
        }
        Ok(bytes)
    }

    /// An error that names the file which holds a tensor. `cause` continues a sentence that starts with the tensor's
    /// name.
    pub(super) fn error(&self, name: &str, cause: impl Display) -> LoadError {
        let message = format!("`{}` {cause}", self.stored_name(name));
        match self.source.find(name, &[]) {
            Some(tensor) => tensor.bytes.error(message),
            None => LoadError::new(self.path(), message),
        }
    }

    /// Marks this module's tensors as used.
    pub(super) fn skip(&self, module: &str) {
        let mark = self.source.mark_of_module(module);
        self.lock_unused().retain(|name| !format!(".{name}").contains(&mark));
    }

    /// The tensors that have not been taken.
    pub(super) fn unused(&self) -> Vec<String> {
        self.lock_unused().iter().cloned().collect()
    }

    fn lock_unused(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.unused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each tensor's name and type, and a CRC-32 of each piece of it.
    pub(super) fn checksums(&self) -> Result<Vec<u8>, LoadError> {
        let mut piece = vec![0; 1 << 20];
        let mut checksums = Vec::new();
        for name in &self.names {
            let StoredTensor { bytes, element, .. } = self.peek(name, &[])?;
            checksums.extend(format!("{name} {element}").bytes());
            for offset in (0..bytes.len()).step_by(piece.len()) {
                let len = piece.len().min(bytes.len() - offset);
                bytes.read_into(offset, &mut piece[..len])?;
                checksums.extend(crc32fast::hash(&piece[..len]).to_le_bytes());
            }
        }
        Ok(checksums)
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
}
