//! What AWQ, GPTQ and compressed-tensors share: integers packed in words, with a scale and a zero point for each group.

use hilt_kernels::{Codes, Encoding, Factor, Number, Offset, Plane};

use super::module::Module;
use super::rows::{PlaneRows, encoded_matrix};
use crate::files::LoadError;
use crate::model::checkpoint::matrix::StoredMatrix;

/// A matrix in which `weight = scale * (code - zero point)`. Codes and zero points are unsigned.
pub(super) struct GroupedIntegers {
    pub(super) bits: usize,
    pub(super) scales: PlaneRows,
    /// `[row][group]`. Without them, the zero point is the middle code.
    pub(super) zero_points: Option<Vec<u8>>,
    /// The columns, sorted by group.
    pub(super) column_order: Option<Vec<u32>>,
}

impl GroupedIntegers {
    /// `read_codes` writes the codes of the given row, in the order of the inputs.
    pub(super) fn matrix<'a>(
        self,
        module: &Module<'a, '_>,
        read_codes: impl Fn(usize, &mut [u8]) -> Result<(), LoadError> + Sync + 'a,
    ) -> StoredMatrix<'a> {
        let Self { bits, scales, zero_points, column_order } = self;
        let middle = 1 << (bits - 1);
        let codes = Codes::Integer { bits: bits as u8, bias: middle };
        let mut encoding = Encoding { codes, scale: Factor::Single(scales.plane), offset: Offset::None };
        let plane = Plane { number: Number::I8, ..scales.plane };
        let groups = scales.groups;
        let mut planes = vec![scales];
        // Symmetric checkpoints store zero points too. Leaving those out saves memory and work.
        if let Some(zero_points) = zero_points.filter(|points| points.iter().any(|&point| point != middle)) {
            let bytes = zero_points.into_iter().map(|point| point.wrapping_sub(middle)).collect();
            planes.push(PlaneRows { plane, groups, block_rows: 1, bytes });
            encoding.offset = Offset::ZeroPoint(plane);
        }

        let order = column_order.clone();
        let read_sorted = move |row: usize, codes: &mut [u8]| {
            read_codes(row, codes)?;
            if let Some(order) = &order {
                let unsorted = codes.to_vec();
                for (code, &input) in codes.iter_mut().zip(order) {
                    *code = unsorted[input as usize];
                }
            }
            Ok(())
        };
        StoredMatrix { column_order, ..encoded_matrix(encoding, [module.rows, module.inputs], planes, read_sorted) }
    }
}

/// The column order that sorts the columns by their group index in `tensor`. `None` if there is no such tensor, or the
/// columns are already sorted.
pub(super) fn column_order(module: &Module<'_, '_>, tensor: &str, span: usize) -> Result<Option<Vec<u32>>, LoadError> {
    if !module.has(tensor) && !module.scheme.needs_group_index {
        return Ok(None);
    }
    let groups = module.words(tensor, &[module.inputs])?;
    let mut order: Vec<u32> = (0..module.inputs as u32).collect();
    order.sort_by_key(|&input| groups[input as usize]);
    let is_in_place = |(column, &input): (usize, &u32)| groups[input as usize] as usize == column / span;
    if !order.iter().enumerate().all(is_in_place) {
        return Err(module.error(tensor, format!("does not put the columns in groups of {}", span.min(module.inputs))));
    }
    Ok(Some(order).filter(|order| !order.is_sorted()))
}

/// Reads codes that are packed end to end, from the lowest bit of the first word on. One may straddle two words.
pub(super) fn unpack(words: &[u32], bits: usize, codes: &mut [u8]) {
    for (index, code) in codes.iter_mut().enumerate() {
        let word = index * bits / 32;
        let next = words.get(word + 1).copied().unwrap_or(0);
        let both = u64::from(next) << 32 | u64::from(words[word]);
        *code = (both >> (index * bits % 32)) as u8 & (u8::MAX >> (8 - bits));
    }
}

/// Turns `[rows][columns]` into `[columns][rows]`, a few rows at a time so that reads and writes both stay in cache.
pub(super) fn transpose<T: Copy + Default>(values: &[T], columns: usize) -> Vec<T> {
    const ROWS_AT_ONCE: usize = 16;
    let rows = values.len() / columns;
    let mut transposed = vec![T::default(); values.len()];
    for (first_row, band) in (0..).step_by(ROWS_AT_ONCE).zip(values.chunks(ROWS_AT_ONCE * columns)) {
        for (column, out) in transposed.chunks_exact_mut(rows).enumerate() {
            for (out, row) in out[first_row..].iter_mut().zip(band.chunks_exact(columns)) {
                *out = row[column];
            }
        }
    }
    transposed
}
