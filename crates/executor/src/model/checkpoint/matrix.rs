//! The layouts that checkpoints keep a matrix in, each presented as the rows that a device reads.

use std::io;

use hilt_kernels::{Dtype, Format, MXFP4_BLOCK, MatrixPart, ReadRows, Storage};

use super::ggml::BlockType;
use super::tensor::{FloatTensor, TensorBytes};
use crate::files::LoadError;

/// A matrix of `[rows, inputs]`, whose rows can be read in any order.
pub(crate) struct StoredMatrix<'a> {
    pub(crate) storage: Storage,
    pub(crate) rows: usize,
    pub(crate) inputs: usize,
    pub(crate) read: Box<ReadRows<'a>>,
    /// The input that each stored column multiplies, if they are not in order.
    pub(crate) column_order: Option<Vec<u32>>,
    /// Set if the matrix is exactly this tensor as stored in the file, so that partial rows can be read.
    pub(super) tensor: Option<FloatTensor<'a>>,
}

impl<'a> StoredMatrix<'a> {
    /// A matrix that is stored as `[rows, inputs]`.
    ///
    /// Rows come straight from the file as they are asked for, so no second copy of the weights is ever in memory.
    pub(crate) fn row_major(tensor: FloatTensor<'a>, rows: usize, inputs: usize) -> Self {
        let format = Format::Float(tensor.dtype);
        let bytes = tensor.bytes.clone();
        let read = move |first_row: usize, out: &mut [u8]| {
            bytes.read_into(first_row * format.row_bytes(inputs), out).map_err(io::Error::other)
        };
        let tensor = tensor.bytes.is_in_order().then_some(tensor);
        Self { tensor, ..Self::new(Storage::Plain(format), rows, inputs, read) }
    }

    /// Like `row_major`, for one of GGUF's quantized types.
    pub(super) fn of_blocks(
        name: String,
        blocks: BlockType,
        bytes: TensorBytes<'a>,
        [rows, inputs]: [usize; 2],
    ) -> Self {
        let storage = Storage::Encoded(blocks.encoding);
        Self::new(storage, rows, inputs, move |first_row, out| {
            let row_bytes = blocks.row_bytes(inputs);
            let count = out.len() / storage.row_bytes(inputs);
            let stored = bytes.read(first_row * row_bytes, count * row_bytes).map_err(io::Error::other)?;
            blocks.unpack_rows(&stored, inputs, out);
            if !blocks.has_finite_scales(out, inputs) {
                return Err(io::Error::other(bytes.error(format!("`{name}` has a scale that is not finite"))));
            }
            Ok(())
        })
    }

    /// The matrix in the form that a device loads.
    pub(crate) fn as_part(&self) -> MatrixPart<'_> {
        let column_order = self.column_order.as_deref();
        MatrixPart { storage: self.storage, rows: self.rows, read: &self.read, column_order }
    }

    /// Merges adjacent parts into as few as possible, without changing how any row is stored. All parts must have the
    /// same inputs.
    pub(crate) fn merge_neighbours(parts: Vec<Self>) -> Vec<Self> {
        let mut runs: Vec<Vec<Self>> = Vec::new();
        for part in parts {
            match runs.last_mut() {
                Some(run) if run[0].storage == part.storage && run[0].column_order == part.column_order => {
                    run.push(part)
                }
                _ => runs.push(vec![part]),
            }
        }
        runs.into_iter().map(Self::concatenated).collect()
    }

    /// Concatenates the rows of the parts, which must all have the same inputs. If the parts are stored differently,
    /// they are widened to f32.
    pub(crate) fn concatenated(mut parts: Vec<Self>) -> Self {
        if parts.iter().any(|part| part.storage != parts[0].storage) {
            parts = parts.into_iter().map(|part| part.converted(Dtype::F32)).collect();
        }
        let Self { storage, inputs, .. } = parts[0];
        let column_order = parts[0].column_order.clone();
        let row_bytes = storage.row_bytes(inputs);
        let rows = parts.iter().map(|part| part.rows).sum();
        let read = move |first_row: usize, mut out: &mut [u8]| {
            let mut rows_to_skip = first_row;
            for part in &parts {
                let own_rows = part.rows.saturating_sub(rows_to_skip).min(out.len() / row_bytes);
                let (own, later) = out.split_at_mut(own_rows * row_bytes);
                if own_rows > 0 {
                    (part.read)(rows_to_skip, own)?;
                }
                out = later;
                rows_to_skip = rows_to_skip.saturating_sub(part.rows);
            }
            Ok(())
        };
        Self { column_order, ..Self::new(storage, rows, inputs, read) }
    }

    /// The same values in another type of float.
    pub(crate) fn converted(self, dtype: Dtype) -> Self {
        let Self { storage, rows, inputs, read, column_order, .. } = self;
        let converted = Self::row_by_row(Storage::Plain(Format::Float(dtype)), rows, inputs, move |row, out| {
            let mut stored = vec![0; storage.row_bytes(inputs)];
            read(row, &mut stored)?;
            out.copy_from_slice(&dtype.encode(&storage.decode(&stored, inputs)));
            Ok(())
        });
        Self { column_order, ..converted }
    }

    /// A matrix that is stored as `[inputs, rows]`. It is read into memory whole.
    pub(crate) fn transposed(tensor: &FloatTensor<'_>, rows: usize, inputs: usize) -> Result<Self, LoadError> {
        let stored = tensor.bytes.read_all()?;
        let size = tensor.dtype.size();
        Ok(Self::row_by_row(Storage::Plain(Format::Float(tensor.dtype)), rows, inputs, move |row, out| {
            let column = stored.chunks_exact(size).skip(row).step_by(rows);
            for (to, from) in out.chunks_exact_mut(size).zip(column) {
                to.copy_from_slice(from);
            }
            Ok(())
        }))
    }

    /// An MXFP4 matrix whose codes and scales are stored apart. It is read into memory whole.
    pub(crate) fn mxfp4(
        codes: &TensorBytes<'_>,
        scales: &TensorBytes<'_>,
        rows: usize,
        inputs: usize,
    ) -> Result<Self, LoadError> {
        const CODE_BYTES: usize = MXFP4_BLOCK / 2;
        let codes = codes.read_all()?;
        let scales = scales.read_all()?;
        Ok(Self::row_by_row(Storage::Plain(Format::Mxfp4), rows, inputs, move |row, out| {
            let (codes, _) = codes.as_chunks::<CODE_BYTES>();
            let (out_blocks, _) = out.as_chunks_mut::<{ 1 + CODE_BYTES }>();
            let first_block = row * out_blocks.len();
            for (block, [out_scale, out_codes @ ..]) in (first_block..).zip(out_blocks) {
                *out_scale = scales[block];
                *out_codes = codes[block];
            }
            Ok(())
        }))
    }

    /// A matrix made of the selected rows of this one, in the given order.
    pub(crate) fn select_rows(self, selection: Vec<usize>) -> Self {
        let Self { storage, inputs, read, column_order, .. } = self;
        let row_bytes = storage.row_bytes(inputs);
        let rows = selection.len();
        let read = move |first_row: usize, mut out: &mut [u8]| {
            let wanted = &selection[first_row..][..out.len() / row_bytes];
            for neighbours in wanted.chunk_by(|a, b| a + 1 == *b) {
                let (own, later) = out.split_at_mut(neighbours.len() * row_bytes);
                read(neighbours[0], own)?;
                out = later;
            }
            Ok(())
        };
        Self { column_order, ..Self::new(storage, rows, inputs, read) }
    }

    /// Reads all its weights, row by row and in the order of the inputs.
    pub(crate) fn to_f32(&self) -> io::Result<Vec<f32>> {
        let row_bytes = self.storage.row_bytes(self.inputs);
        let mut stored = vec![0; self.rows * row_bytes];
        (self.read)(0, &mut stored)?;
        let mut weights = vec![0.0; self.rows * self.inputs];
        for (weights, stored) in weights.chunks_exact_mut(self.inputs).zip(stored.chunks_exact(row_bytes)) {
            for (column, weight) in self.storage.decode(stored, self.inputs).into_iter().take(self.inputs).enumerate() {
                weights[self.column_order.as_ref().map_or(column, |order| order[column] as usize)] = weight;
            }
        }
        Ok(weights)
    }

    pub(super) fn row_by_row(
        storage: Storage,
        rows: usize,
        inputs: usize,
        read_row: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync + 'a,
    ) -> Self {
        let read = move |first_row: usize, out: &mut [u8]| {
            for (row, out) in (first_row..).zip(out.chunks_exact_mut(storage.row_bytes(inputs))) {
                read_row(row, out)?;
            }
            Ok(())
        };
        Self::new(storage, rows, inputs, read)
    }

    pub(super) fn new(
        storage: Storage,
        rows: usize,
        inputs: usize,
        read: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync + 'a,
    ) -> Self {
        Self { storage, rows, inputs, read: Box::new(read), column_order: None, tensor: None }
    }
}
