//! Tensors of plain integers, such as a table of token ids.

use super::Checkpoint;
use super::tensor::{ElementType, StoredTensor};
use crate::files::LoadError;

impl Checkpoint {
    /// A list of `len` integers of 32 or 64 bits. `None` if the files lack it.
    pub(in crate::model) fn indices(&self, name: &str, len: usize) -> Result<Option<Vec<i64>>, LoadError> {
        if !self.has(name) {
            return Ok(None);
        }
        let StoredTensor { bytes, element, .. } = self.tensors.take(name, &[len])?;
        let bytes = bytes.read_all()?;
        let indices = match element {
            ElementType::I32 => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
            ElementType::Unsupported(name) if name == "I64" => {
                bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()
            }
            other => return Err(self.tensors.error(name, format!("has the type {other}; supported: I32, I64"))),
        };
        Ok(Some(indices))
    }
}
