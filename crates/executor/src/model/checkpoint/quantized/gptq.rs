//! GPTQ: `qweight` is `[inputs * bits / 32, rows]`, `qzeros` is `[groups, rows * bits / 32]`, `scales` is
//! `[groups, rows]`, and `g_idx` gives each input's group.

use super::integers::{GroupedIntegers, column_order, transpose, unpack};
use super::module::Module;
use crate::files::LoadError;
use crate::model::checkpoint::matrix::StoredMatrix;

pub(super) fn matrix<'a>(module: &Module<'a, '_>, zeros_are_one_less: bool) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let shape = module.peek("qweight")?.shape;
    let row_words = shape.first().copied().unwrap_or(0);
    let bits = module.bits(inputs, row_words).ok_or_else(|| module.shape_error("qweight", &shape))?;
    let scales = module.transposed_scales("scales")?;

    let group_words = (rows * bits).div_ceil(32);
    let zeros = module.words("qzeros", &[scales.groups, group_words])?;
    let mut zero_points = vec![0; scales.groups * rows];
    for (words, points) in zeros.chunks_exact(group_words).zip(zero_points.chunks_exact_mut(rows)) {
        unpack(words, bits, points);
        if zeros_are_one_less {
            add_one(points, bits);
        }
    }

    let column_order = column_order(module, "g_idx", scales.plane.span)?;
    let weights = transpose(&module.words("qweight", &[row_words, rows])?, rows);
    let integers = GroupedIntegers { bits, scales, zero_points: Some(transpose(&zero_points, rows)), column_order };
    Ok(integers.matrix(module, move |row, codes| {
        unpack(&weights[row * row_words..][..row_words], bits, codes);
        Ok(())
    }))
}

/// Adds one to each zero point, undoing the subtraction in version 1 of the format. Its writers subtract from whole
/// packed words, so a zero point of 0 has borrowed from its neighbour, and the carry must be propagated back. Three-bit
/// values do not fill a word evenly, so they are handled one by one.
fn add_one(points: &mut [u8], bits: usize) {
    let per_word = if 32_usize.is_multiple_of(bits) { 32 / bits } else { 1 };
    for word in points.chunks_mut(per_word) {
        let mut carry = 0;
        for point in word {
            let sum = u16::from(*point) + 1 + carry;
            *point = (sum % (1 << bits)) as u8;
            carry = sum >> bits;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zero_point_of_zero_survives_the_first_format() {
        let words = [0x8f30_0170_u32, 0x0000_0000, 0x1111_1111];
        let mut expected = [0; 24];
        unpack(&words, 4, &mut expected);
        let mut points = [0; 24];
        unpack(&words.map(|word| word.wrapping_sub(0x1111_1111)), 4, &mut points);
        add_one(&mut points, 4);
        assert_eq!(points, expected);
    }
}
