//! The integer formats of compressed-tensors. `weight_scale` is `[rows, groups]`, and `weight_g_idx` may give each
//! input's group.

use super::integers::{GroupedIntegers, column_order, transpose, unpack};
use super::module::Module;
use crate::files::LoadError;
use crate::model::checkpoint::matrix::StoredMatrix;
use crate::model::checkpoint::tensor::ElementType;

const ZERO_POINT: &str = "weight_zero_point";

/// `pack-quantized`, as in W4A16: `weight_packed` is `[rows, inputs * bits / 32]`, and the zero points are packed along the rows.
pub(super) fn packed<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let shape = module.peek("weight_packed")?.shape;
    let row_words = shape.last().copied().unwrap_or(0);
    let bits = module.bits(inputs, row_words).ok_or_else(|| module.shape_error("weight_packed", &shape))?;
    let weights = module.take("weight_packed", ElementType::I32, &[rows, row_words])?;
    let scales = module.scales("weight_scale")?;

    let mut zero_points = None;
    if module.has(ZERO_POINT) || module.scheme.needs_zero_points {
        let group_words = (rows * bits).div_ceil(32);
        let zeros = transpose(&module.words(ZERO_POINT, &[group_words, scales.groups])?, scales.groups);
        let mut by_group = vec![0; scales.groups * rows];
        for (words, points) in zeros.chunks_exact(group_words).zip(by_group.chunks_exact_mut(rows)) {
            unpack(words, bits, points);
        }
        zero_points = Some(transpose(&by_group, rows));
    }

    let column_order = column_order(module, "weight_g_idx", scales.plane.span)?;
    Ok(GroupedIntegers { bits, scales, zero_points, column_order }.matrix(module, move |row, codes| {
        let bytes = weights.part(row, rows).read_all()?;
        let words: Vec<u32> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        unpack(&words, bits, codes);
        Ok(())
    }))
}

/// `int-quantized`, as in W8A8: `weight` and any zero points are signed bytes.
pub(super) fn bytes<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let weights = module.take("weight", ElementType::I8, &[rows, inputs])?;
    let scales = module.scales("weight_scale")?;

    let mut zero_points = None;
    if module.has(ZERO_POINT) || module.scheme.needs_zero_points {
        let stored = module.take(ZERO_POINT, ElementType::I8, &module.peek("weight_scale")?.shape)?.read_all()?;
        let of_row = |row: usize| &stored[row / scales.block_rows * scales.groups..][..scales.groups];
        zero_points = Some((0..rows).flat_map(of_row).map(|&point| unsigned(point)).collect());
    }

    let column_order = column_order(module, "weight_g_idx", scales.plane.span)?;
    Ok(GroupedIntegers { bits: 8, scales, zero_points, column_order }.matrix(module, move |row, codes| {
        weights.read_into(row * inputs, codes)?;
        for code in codes {
            *code = unsigned(*code);
        }
        Ok(())
    }))
}

/// Adds 128 to a signed byte.
fn unsigned(byte: u8) -> u8 {
    byte ^ 0x80
}
