//! A tensor that has been found but not yet read, and the trait of the formats that hold tensors.
//!
//! Files are read with plain reads and are not mapped. Mapped pages would count as resident memory a second time,
//! beside the weights that the device has packed.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use hilt_kernels::Dtype;

use super::ggml::BlockType;
use crate::files::LoadError;

/// A format that holds named tensors.
pub(super) trait TensorSource: Send + Sync {
    /// The file to blame when a tensor is missing.
    fn path(&self) -> &Path;

    /// The names of the tensors that it stores.
    fn names(&self) -> BTreeSet<String>;

    /// The stored name of the tensor that `transformers` calls `name`, whether or not that tensor exists.
    fn stored_name(&self, name: &str) -> String;

    /// A substring that identifies a module's tensors: with a dot prepended, their stored names contain it and no
    /// others do.
    fn mark_of_module(&self, module: &str) -> String {
        format!(".{}.", module.strip_prefix("model.").unwrap_or(module))
    }

    /// Finds a tensor by its `transformers` name or its stored name. Only a source that generates tensors uses
    /// `wanted_shape`.
    fn find(&self, name: &str, wanted_shape: &[usize]) -> Option<StoredTensor<'_>>;
}

pub(super) struct StoredTensor<'a> {
    /// Row-major, with the outermost dimension first.
    pub(super) shape: Vec<usize>,
    pub(super) element: ElementType,
    pub(super) bytes: TensorBytes<'a>,
}

impl StoredTensor<'_> {
    /// Selects one expert's slice, if `expert` is set and this tensor stacks all the experts. If the tensor has no such
    /// expert, it is left whole and later fails the shape check.
    pub(super) fn of_expert(mut self, expert: Option<usize>) -> Self {
        if let Some(index) = expert
            && self.shape.first().is_some_and(|&count| index < count)
        {
            self.bytes = self.bytes.part(index, self.shape.remove(0));
        }
        self
    }
}

#[derive(PartialEq)]
pub(super) enum ElementType {
    Float(Dtype),
    Byte,
    I8,
    I32,
    E4m3,
    /// One of GGUF's quantized types.
    Blocks(BlockType),
    /// A type that Hilt cannot read, by the name that its format gives it.
    Unsupported(String),
}

impl fmt::Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Float(Dtype::Bf16) => "BF16",
            Self::Float(Dtype::F16) => "F16",
            Self::Float(Dtype::F32) => "F32",
            Self::Byte => "U8",
            Self::I8 => "I8",
            Self::I32 => "I32",
            Self::E4m3 => "F8_E4M3",
            Self::Blocks(blocks) => blocks.name,
            Self::Unsupported(name) => name,
        })
    }
}

/// Where the bytes of a tensor, or of a part of one, can be read.
#[derive(Clone)]
pub(crate) struct TensorBytes<'a> {
    /// The file to blame for an error.
    path: &'a Path,
    storage: Storage<'a>,
    /// Where in the storage the bytes begin.
    start: u64,
    len: usize,
    interleaving: Option<Interleaving>,
}

/// Describes interleaved heads: the rows of each head's first half are stored at even indices, and those of its second
/// half at odd ones.
#[derive(Clone, Copy)]
struct Interleaving {
    row_bytes: usize,
    head_rows: usize,
}

#[derive(Clone)]
enum Storage<'a> {
    File(&'a File),
    /// These bytes, over and over.
    Repeated(Arc<[u8]>),
}

impl<'a> TensorBytes<'a> {
    pub(super) fn in_file(path: &'a Path, file: &'a File, start: u64, len: usize) -> Self {
        Self { path, storage: Storage::File(file), start, len, interleaving: None }
    }

    pub(super) fn repeating(path: &'a Path, pattern: Vec<u8>, len: usize) -> Self {
        Self { path, storage: Storage::Repeated(pattern.into()), start: 0, len, interleaving: None }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Part `index` of `count` equal parts. If the outermost dimension has size `count`, that is one index of it.
    pub(crate) fn part(&self, index: usize, count: usize) -> Self {
        let len = self.len / count;
        Self { start: self.start + (index * len) as u64, len, ..self.clone() }
    }

    /// The same bytes, read as if the two halves of each head had not been interleaved. Only whole rows can then be read.
    pub(super) fn with_interleaved_heads(self, rows: usize, head_rows: usize) -> Self {
        let row_bytes = self.len.checked_div(rows).unwrap_or(0);
        Self { interleaving: Some(Interleaving { row_bytes, head_rows }), ..self }
    }

    /// Whether the bytes are stored in order, so that a part of a row can be read.
    pub(super) fn is_in_order(&self) -> bool {
        self.interleaving.is_none()
    }

    /// Fills `out` with the bytes from `offset` on.
    pub(super) fn read_into(&self, offset: usize, out: &mut [u8]) -> Result<(), LoadError> {
        let Some(Interleaving { row_bytes, head_rows }) = self.interleaving else {
            return self.read_stored(offset, out);
        };
        for (row, out) in (offset / row_bytes..).zip(out.chunks_mut(row_bytes)) {
            let head_start = row - row % head_rows;
            self.read_stored((head_start + interleaved_row(row % head_rows, head_rows)) * row_bytes, out)?;
        }
        Ok(())
    }

    fn read_stored(&self, offset: usize, out: &mut [u8]) -> Result<(), LoadError> {
        let position = self.start + offset as u64;
        match &self.storage {
            Storage::File(file) => file.read_exact_at(out, position).map_err(|error| self.error(error)),
            Storage::Repeated(pattern) => {
                let rest_of_pattern = &pattern[position as usize % pattern.len()..];
                let (first, later) = out.split_at_mut(rest_of_pattern.len().min(out.len()));
                first.copy_from_slice(&rest_of_pattern[..first.len()]);
                for repeat in later.chunks_mut(pattern.len()) {
                    repeat.copy_from_slice(&pattern[..repeat.len()]);
                }
                Ok(())
            }
        }
    }

    pub(super) fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>, LoadError> {
        let mut bytes = vec![0; len];
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn read_all(&self) -> Result<Vec<u8>, LoadError> {
        self.read(0, self.len)
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> LoadError {
        LoadError::new(self.path, cause)
    }
}

/// Where `row` is stored, if the first half of `rows` is in the even places and the second half in the odd ones.
pub(crate) fn interleaved_row(row: usize, rows: usize) -> usize {
    let half = rows / 2;
    if row < half { 2 * row } else { 2 * (row - half) + 1 }
}

/// A tensor that has been read into memory, and is kept in its stored type.
pub(crate) struct Floats {
    pub(crate) bytes: Vec<u8>,
    pub(crate) dtype: Dtype,
}

impl Floats {
    pub(crate) fn to_f32(&self) -> Vec<f32> {
        self.dtype.decode(&self.bytes)
    }
}

/// A tensor of floating-point numbers, whose shape has been checked.
#[derive(Clone)]
pub(crate) struct FloatTensor<'a> {
    pub(super) bytes: TensorBytes<'a>,
    pub(super) dtype: Dtype,
}

impl FloatTensor<'_> {
    /// One of `count` equal parts.
    pub(crate) fn part(&self, index: usize, count: usize) -> Self {
        Self { bytes: self.bytes.part(index, count), dtype: self.dtype }
    }

    pub(crate) fn read(&self) -> Result<Floats, LoadError> {
        Ok(Floats { bytes: self.bytes.read_all()?, dtype: self.dtype })
    }

    pub(crate) fn to_f32(&self) -> Result<Vec<f32>, LoadError> {
        Ok(self.read()?.to_f32())
    }

    /// Whether two tensors of one shape have the same type and the same bytes.
    pub(crate) fn is_identical_to(&self, other: &Self) -> Result<bool, LoadError> {
        const CHUNK_BYTES: usize = 1 << 20;
        if self.dtype != other.dtype {
            return Ok(false);
        }
        for offset in (0..self.bytes.len).step_by(CHUNK_BYTES) {
            let len = CHUNK_BYTES.min(self.bytes.len - offset);
            if self.bytes.read(offset, len)? != other.bytes.read(offset, len)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
