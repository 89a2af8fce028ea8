//! The tensors of one quantized linear layer, and the checks that all formats make on them.

use std::fmt::Display;

use hilt_kernels::{CODE_GROUP, Number, Plane};

use super::rows::PlaneRows;
use super::scheme::Scheme;
use crate::files::LoadError;
use crate::model::checkpoint::store::TensorStore;
use crate::model::checkpoint::tensor::{ElementType, StoredTensor, TensorBytes};

/// A linear module of `[rows, inputs]`. The methods take tensor names relative to the module.
pub(crate) struct Module<'a, 'n> {
    pub(crate) tensors: &'a TensorStore,
    pub(crate) scheme: &'a Scheme,
    pub(crate) name: &'n str,
    pub(crate) rows: usize,
    pub(crate) inputs: usize,
}

impl<'a> Module<'a, '_> {
    fn full_name(&self, tensor: &str) -> String {
        format!("{}.{tensor}", self.name)
    }

    pub(super) fn has(&self, tensor: &str) -> bool {
        self.tensors.has(&self.full_name(tensor))
    }

    /// A tensor whose shape and type have not been checked.
    pub(super) fn peek(&self, tensor: &str) -> Result<StoredTensor<'a>, LoadError> {
        self.tensors.peek(&self.full_name(tensor), &[])
    }

    /// A tensor that must have this type and this shape.
    pub(super) fn take(
        &self,
        tensor: &str,
        wanted: ElementType,
        shape: &[usize],
    ) -> Result<TensorBytes<'a>, LoadError> {
        self.tensors.typed(&self.full_name(tensor), &wanted, shape)
    }

    /// All the 32-bit words of a tensor.
    pub(super) fn words(&self, tensor: &str, shape: &[usize]) -> Result<Vec<u32>, LoadError> {
        let bytes = self.take(tensor, ElementType::I32, shape)?.read_all()?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    /// `cause` continues a sentence that starts with the tensor's name.
    pub(super) fn error(&self, tensor: &str, cause: impl Display) -> LoadError {
        self.tensors.error(&self.full_name(tensor), cause)
    }

    pub(super) fn shape_error(&self, tensor: &str, shape: &[usize]) -> LoadError {
        let Self { rows, inputs, .. } = self;
        let layer = format!("a layer of {rows} outputs by {inputs} inputs");
        self.error(tensor, format!("has the shape {shape:?}, which does not fit {layer} and the quantization config"))
    }

    /// The bit width, among those that the config allows, at which `count` codes fill `words` words.
    pub(super) fn bits(&self, count: usize, words: usize) -> Option<usize> {
        self.scheme.bits.iter().copied().find(|bits| (count * bits).div_ceil(32) == words)
    }

    /// The inputs in a group, if a row has this many groups.
    fn span(&self, groups: usize) -> Option<usize> {
        let whole_row = self.inputs.next_multiple_of(CODE_GROUP);
        let size = piece_len(self.inputs, groups, &self.scheme.group_sizes)?;
        Some(if groups == 1 { whole_row } else { size })
    }

    /// Scales of `[rows, groups]`. They may also be shared by blocks of rows, or by the whole tensor.
    pub(super) fn scales(&self, tensor: &str) -> Result<PlaneRows, LoadError> {
        let shape = self.peek(tensor)?.shape;
        let [row_blocks, groups] = match shape[..] {
            [] => [1, 1],
            [rows] => [rows, 1],
            // The longer form is ModelOpt's, for blocks.
            [rows, groups] | [rows, 1, groups, 1] => [rows, groups],
            _ => return Err(self.shape_error(tensor, &shape)),
        };
        let block_rows = self.block_rows(row_blocks).ok_or_else(|| self.shape_error(tensor, &shape))?;
        let (plane, bytes) = self.read_scales(tensor, &shape, groups)?;
        Ok(PlaneRows { plane, groups, block_rows, bytes })
    }

    /// Reads scales of `[groups, rows]`. They may also be shared by blocks of rows.
    pub(super) fn transposed_scales(&self, tensor: &str) -> Result<PlaneRows, LoadError> {
        let shape = self.peek(tensor)?.shape;
        let [groups, row_blocks] = shape[..] else { return Err(self.shape_error(tensor, &shape)) };
        let block_rows = self.block_rows(row_blocks).ok_or_else(|| self.shape_error(tensor, &shape))?;
        let (plane, stored) = self.read_scales(tensor, &shape, groups)?;
        let size = stored.len() / (groups * row_blocks);
        let mut bytes = Vec::with_capacity(stored.len());
        for block in 0..row_blocks {
            for group in 0..groups {
                bytes.extend(&stored[(group * row_blocks + block) * size..][..size]);
            }
        }
        Ok(PlaneRows { plane, groups, block_rows, bytes })
    }

    /// How many rows share a scale, if the matrix has `row_blocks` blocks of rows.
    fn block_rows(&self, row_blocks: usize) -> Option<usize> {
        if row_blocks == self.rows { Some(1) } else { piece_len(self.rows, row_blocks, &self.scheme.block_rows) }
    }

    fn read_scales(&self, tensor: &str, shape: &[usize], groups: usize) -> Result<(Plane, Vec<u8>), LoadError> {
        let span = self.span(groups).ok_or_else(|| self.shape_error(tensor, shape))?;
        let StoredTensor { element, bytes, .. } = self.tensors.take(&self.full_name(tensor), shape)?;
        let bytes = bytes.read_all()?;
        let (number, is_finite) = match element {
            ElementType::Float(dtype) => {
                (Number::Float(dtype), dtype.decode(&bytes).iter().all(|scale| scale.is_finite()))
            }
            ElementType::E4m3 => (Number::E4m3, !has_e4m3_nan(&bytes)),
            other => {
                return Err(self.error(tensor, format!("has the type {other}; supported: BF16, F16, F32, F8_E4M3")));
            }
        };
        if !is_finite {
            return Err(self.error(tensor, "has a scale that is not finite"));
        }
        Ok((Plane { number, span }, bytes))
    }
}

/// Which of `sizes` cuts `len` into `count` pieces. The last piece may be short, but a size that fits exactly wins.
fn piece_len(len: usize, count: usize, sizes: &[usize]) -> Option<usize> {
    if count == 1 {
        return Some(len);
    }
    let fitting = sizes.iter().copied().filter(|&size| len.div_ceil(size) == count);
    fitting.min_by_key(|&size| !len.is_multiple_of(size))
}

pub(super) fn has_e4m3_nan(bytes: &[u8]) -> bool {
    // The fold does not stop at the first match, so that it can be vectorized.
    bytes.iter().fold(false, |found, byte| found | (byte & 0x7f == 0x7f))
}
