//! A linear layer with few outputs and many inputs, such as a router.
//!
//! Such a layer has only one or two panels, enough work for only as many threads. So it is split along its inputs into
//! slices, which are multiplied in parallel, and whose products are then added in order. The split depends only on the
//! layer's shape, so results do not depend on the batch or on the number of threads.

use super::matmul::{Combine, Destination, Matmul};
use super::matrix::Matrix;
use super::memory::{Arena, Buffer, Scratch};
use super::pool::Pool;
use super::simd::Isa;
use crate::{CODE_GROUP, DeviceError, EncodedSource, Format, MatrixPart, Quantization, Storage, Write};

const MAX_OUTPUTS: usize = 256;
const MIN_INPUTS: usize = 1024;
/// The most groups of inputs in a slice.
const MAX_SLICE_GROUPS: usize = 4;
/// Rows multiplied at once, which bounds the memory of the slices' products.
const ROWS_AT_ONCE: usize = 96;

pub(crate) struct Narrow {
    /// All have one shape. The first has the layer's bias.
    slices: Vec<Matrix>,
    pub(crate) inputs: usize,
}

impl Narrow {
    /// Returns `None` if the layer is not narrow. `source` must have been checked.
    pub(crate) fn pack(
        source: &EncodedSource<'_>,
        isa: Isa,
        arena: &mut Arena,
        pool: &Pool,
    ) -> Result<Option<Self>, DeviceError> {
        let &[part @ MatrixPart { storage: Storage::Plain(Format::Float(dtype)), .. }] = source.parts else {
            return Ok(None);
        };
        let is_plain = source.gate.is_none() && source.quantization == Quantization::None;
        if !is_plain || part.rows > MAX_OUTPUTS || source.inputs < MIN_INPUTS {
            return Ok(None);
        }
        let row_bytes = source.inputs * dtype.size();
        let mut weights = vec![0; part.rows * row_bytes];
        (part.read)(0, &mut weights)?;

        // Slices divide a padded row evenly, so that none reaches past its end.
        let groups = source.inputs.div_ceil(CODE_GROUP);
        let slice_groups = (1..=MAX_SLICE_GROUPS).rfind(|&count| groups.is_multiple_of(count)).unwrap_or(1);
        let inputs = slice_groups * CODE_GROUP;
        let slice_bytes = inputs * dtype.size();
        let mut slices = Vec::new();
        for start in (0..row_bytes).step_by(slice_bytes) {
            let read = |first_row: usize, out: &mut [u8]| {
                out.fill(0);
                for (out, row) in out.chunks_exact_mut(slice_bytes).zip(weights.chunks(row_bytes).skip(first_row)) {
                    let own = &row[start..row_bytes.min(start + slice_bytes)];
                    out[..own.len()].copy_from_slice(own);
                }
                Ok(())
            };
            let parts = &[MatrixPart { read: &read, ..part }];
            let bias = source.bias.filter(|_| start == 0);
            slices.push(Matrix::pack(&EncodedSource { parts, inputs, bias, ..*source }, isa, arena, pool)?);
        }
        Ok(Some(Self { slices, inputs: source.inputs }))
    }

    pub(crate) fn outputs(&self) -> usize {
        self.slices[0].shape.outputs
    }

    fn slice_len(&self) -> usize {
        self.slices[0].shape.inputs
    }

    /// The rows and the width of the buffer that [`multiply`](Self::multiply) needs for the slices' products.
    pub(crate) fn needs(&self) -> [usize; 2] {
        [self.slices.len() * ROWS_AT_ONCE, self.outputs()]
    }

    /// Copies out one output's weights. `out` is a padded row.
    pub(crate) fn copy_row(&self, isa: Isa, row: usize, out: &mut [f32]) {
        for (slice, out) in self.slices.iter().zip(out.chunks_exact_mut(self.slice_len())) {
            slice.copy_row(isa, row, out);
        }
    }

    /// Row `i` of `x` gives row `first_row + i` of `out`.
    pub(crate) fn multiply(
        &self,
        (isa, pool, scratch): (Isa, &Pool, &mut Scratch),
        x: &[&[f32]],
        products: &mut Buffer,
        (out, first_row, write): (&mut Buffer, usize, Write),
    ) {
        let len = self.slice_len();
        let out = out.share();
        for (first_row, x) in (first_row..).step_by(ROWS_AT_ONCE).zip(x.chunks(ROWS_AT_ONCE)) {
            let slices_of_rows = |slice: usize| x.iter().map(move |row| &row[slice * len..][..len]);
            let rows: Vec<_> = (0..self.slices.len()).flat_map(slices_of_rows).collect();
            let groups: Vec<_> = self.slices.iter().map(|slice| (slice, x.len())).collect();
            let destination = Destination { first_row: 0, first_column: 0, combine: Combine::Replace };
            Matmul { rows: &rows, groups: &groups, destination, out: products }.run(isa, pool, scratch);

            let products = &*products;
            pool.run(x.len(), 4, &|_, rows| {
                for row in rows {
                    // SAFETY: each row belongs to one task.
                    let out = unsafe { out.row(first_row + row) };
                    if write == Write::Replace {
                        out.fill(0.0);
                    }
                    for slice in 0..self.slices.len() {
                        for (sum, product) in out.iter_mut().zip(products.row(slice * x.len() + row)) {
                            *sum += product;
                        }
                    }
                }
            });
        }
    }
}
