//! Selects some of a matrix's input columns, for a tensor-parallel rank that computes a partial sum of the product.

use std::io;
use std::ops::Range;
use std::sync::Once;

use hilt_kernels::{ColumnSelection, Dtype, Format, Rank, Storage};

use super::matrix::StoredMatrix;
use super::tensor::FloatTensor;
use crate::model::selection::Selection;

/// To keep the groups of a quantized matrix whole, a rank may get up to this multiple of an even share.
const MOST_UNEVEN: f64 = 1.05;
/// Files are read in pages, so reading a part of a row that is no longer than this saves nothing.
const PAGE_BYTES: usize = 4096;

impl<'a> StoredMatrix<'a> {
    /// The stored columns to assign to a rank, when the caller does not need particular inputs.
    pub(crate) fn share_of_columns(&self, rank: Rank) -> Range<usize> {
        let (least, whole_groups) = self.storage.good_cuts(self.inputs).into_inner();
        let mut granule = whole_groups;
        let largest_share = |granule: usize| self.inputs.div_ceil(granule).div_ceil(rank.count) * granule;
        while granule > least && (largest_share(granule) * rank.count) as f64 > self.inputs as f64 * MOST_UNEVEN {
            granule = (granule / 2).next_multiple_of(least);
        }
        if self.inputs.div_ceil(granule) < rank.count {
            granule = 1;
        }
        if granule < whole_groups && rank.count > 1 && !matches!(self.storage, Storage::Plain(Format::Float(_))) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                let (inputs, ranks) = (self.inputs, rank.count);
                tracing::warn!(
                    "an MLP of width {inputs} is cut through its groups of {whole_groups} to fit {ranks} ranks, which may need slower kernels; \
                     a smaller tp_size avoids that, and for experts so does a larger ep_size"
                );
            });
        }
        let cut = |index: usize| (index * self.inputs.div_ceil(granule) / rank.count * granule).min(self.inputs);
        cut(rank.index)..cut(rank.index + 1)
    }

    /// The inputs that these stored columns multiply. If that is all of them, they stay in their order.
    pub(crate) fn inputs_of(&self, columns: Range<usize>) -> Selection {
        if columns.len() == self.inputs {
            return Selection::all(self.inputs);
        }
        Selection::new(self.inputs, columns.map(|column| self.input_of(column)))
    }

    fn input_of(&self, column: usize) -> usize {
        self.column_order.as_ref().map_or(column, |order| order[column] as usize)
    }

    /// Selects these inputs of the matrix, without changing their weights. If the selection splits the smallest
    /// quantization groups, the weights are dequantized to the float type `widened`.
    pub(crate) fn select_inputs(self, inputs: &Selection, widened: Dtype) -> Self {
        if inputs.is_all() {
            return self;
        }
        let mut column_of = vec![0; self.inputs];
        (0..self.inputs).for_each(|column| column_of[self.input_of(column)] = column);
        let columns: Vec<usize> = inputs.iter().map(|input| column_of[input]).collect();
        if let Some(tensor) = &self.tensor {
            return self.read_only(tensor.clone(), &columns);
        }
        let Some(selection) = ColumnSelection::new(self.storage, self.inputs, columns) else {
            return self.converted(widened).select_inputs(inputs, widened);
        };
        let whole_row = self.storage.row_bytes(self.inputs);
        let own_row = selection.storage().row_bytes(inputs.count());
        Self::new(selection.storage(), self.rows, inputs.count(), move |first_row, out| {
            // Rows are read a few at a time, so that the columns of other ranks never take much memory.
            const ROWS: usize = 64;
            for (first_row, out) in (first_row..).step_by(ROWS).zip(out.chunks_mut(ROWS * own_row)) {
                let mut whole = vec![0; out.len() / own_row * whole_row];
                (self.read)(first_row, &mut whole)?;
                for (row, out) in whole.chunks(whole_row).zip(out.chunks_mut(own_row)) {
                    selection.copy(row, out);
                }
            }
            Ok(())
        })
    }

    /// Reads only these columns of `tensor`, the float tensor that backs this matrix.
    fn read_only(&self, tensor: FloatTensor<'a>, columns: &[usize]) -> Self {
        let size = tensor.dtype.size();
        let whole_row = self.inputs * size;
        let own_row = columns.len() * size;
        let runs: Vec<_> = columns.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0] * size, run.len() * size)).collect();
        Self::new(Storage::Plain(Format::Float(tensor.dtype)), self.rows, columns.len(), move |first_row, out| {
            let read_all_rows = || tensor.bytes.read(first_row * whole_row, out.len() / own_row * whole_row);
            let short_rows = (whole_row <= PAGE_BYTES).then(read_all_rows).transpose().map_err(io::Error::other)?;
            for (row, mut out) in out.chunks_exact_mut(own_row).enumerate() {
                for &(offset, len) in &runs {
                    let (own, later) = out.split_at_mut(len);
                    match &short_rows {
                        Some(rows) => own.copy_from_slice(&rows[row * whole_row + offset..][..len]),
                        None => tensor
                            .bytes
                            .read_into((first_row + row) * whole_row + offset, own)
                            .map_err(io::Error::other)?,
                    }
                    out = later;
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::model::checkpoint::TensorBytes;

    #[test]
    fn the_chosen_columns_of_short_rows_and_of_long_ones_are_read() {
        for inputs in [10, 2000] {
            let values = Vec::from_iter((0..3 * inputs).map(|index| index as f32));
            let bytes = TensorBytes::repeating(Path::new(""), Dtype::F32.encode(&values), size_of_val(&values[..]));
            let whole = StoredMatrix::row_major(FloatTensor { bytes, dtype: Dtype::F32 }, 3, inputs);
            let own = Selection::new(inputs, [7, 8, 2]);
            let later_rows = whole.select_inputs(&own, Dtype::F32).select_rows(vec![1, 2]);
            assert_eq!(
                later_rows.to_f32().unwrap(),
                Vec::from_iter(values.chunks(inputs).skip(1).flat_map(|row| own.of(row)))
            );
        }
    }

    #[test]
    fn shares_are_about_even_and_end_between_blocks() {
        let shares = |format, inputs, ranks| {
            let matrix = StoredMatrix::new(Storage::Plain(format), 1, inputs, |_, _| Ok(()));
            Vec::from_iter(Rank::all(ranks).map(|rank| matrix.share_of_columns(rank)))
        };
        // gpt-oss has 90 blocks.
        assert_eq!(shares(Format::Mxfp4, 2880, 4), [0..704, 704..1440, 1440..2144, 2144..2880]);
        assert_eq!(shares(Format::Mxfp4, 64, 4), [0..16, 16..32, 32..48, 48..64]);
        assert_eq!(shares(Format::Float(Dtype::Bf16), 80, 2), [0..40, 40..80]);
    }
}
