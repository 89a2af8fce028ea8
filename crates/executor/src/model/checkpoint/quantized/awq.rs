//! AWQ in its GEMM layout: `qweight` is `[inputs, rows / 8]`, `qzeros` is `[groups, rows / 8]`, and `scales` is
//! `[groups, rows]`.

use super::integers::{GroupedIntegers, transpose};
use super::module::Module;
use crate::files::LoadError;
use crate::model::checkpoint::matrix::StoredMatrix;

/// Each 32-bit word packs eight rows. This maps each row to the nibble that holds it.
const NIBBLE_OF_ROW: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub(super) fn matrix<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let word_columns = rows.div_ceil(NIBBLE_OF_ROW.len());
    let scales = module.transposed_scales("scales")?;
    let zeros = transpose(&module.words("qzeros", &[scales.groups, word_columns])?, word_columns);
    let mut zero_points = vec![0; rows * scales.groups];
    for (row, points) in zero_points.chunks_exact_mut(scales.groups).enumerate() {
        unpack_row(&zeros, row, points);
    }

    let weights = transpose(&module.words("qweight", &[inputs, word_columns])?, word_columns);
    let integers = GroupedIntegers { bits: 4, scales, zero_points: Some(zero_points), column_order: None };
    Ok(integers.matrix(module, move |row, codes| {
        unpack_row(&weights, row, codes);
        Ok(())
    }))
}

/// `words` is `[rows / 8][codes]`.
fn unpack_row(words: &[u32], row: usize, codes: &mut [u8]) {
    let words = &words[row / 8 * codes.len()..];
    let shift = 4 * NIBBLE_OF_ROW[row % 8];
    for (code, word) in codes.iter_mut().zip(words) {
        *code = (word >> shift) as u8 & 15;
    }
}
