//! E4M3, the 8-bit float, for weights that are rounded as they load, for activations, and for keys and values.

use crate::int16::ROUNDER;

/// The largest finite number.
pub(crate) const MAX: f32 = 448.0;
/// A device that multiplies in FP8 has one scale for this many inputs, or for a multiple of them.
pub(crate) const GROUP: usize = 128;

/// What the keys and the values of one layer are divided by before they are rounded to FP8. Both are positive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvScales {
    /// For the keys, once they have been rotated.
    pub key: f32,
    /// For the values.
    pub value: f32,
}

impl KvScales {
    /// The scales for a checkpoint that has none.
    pub const ONE: Self = Self { key: 1.0, value: 1.0 };
}

/// The nearest code, with ties to the even one. Larger numbers saturate, and so does NaN.
#[inline(always)]
pub(crate) fn round(x: f32) -> u8 {
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    const DROPPED_BITS: u32 = 20;
    /// The difference between the biases of the two exponents, in the place of a code's exponent.
    const BIAS_DIFFERENCE: u32 = (127 - 7) << 3;
    let size = x.abs().min(MAX);
    let bits = size.to_bits();
    let just_under_half = (1 << (DROPPED_BITS - 1)) - 1;
    let normal = (bits + just_under_half + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    // Below the normal range, codes count in steps of 2⁻⁹.
    let subnormal = (size * 512.0 + ROUNDER).to_bits();
    let code = if size < SMALLEST_NORMAL { subnormal } else { normal.wrapping_sub(BIAS_DIFFERENCE) };
    code as u8 | (x.to_bits() >> 24) as u8 & 0x80
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Codes;

    #[test]
    fn every_number_goes_to_the_nearest_code_and_ties_to_the_even_one() {
        for code in 0..0x7e {
            let [low, high] = [code, code + 1].map(|code| Codes::E4m3.value(code));
            let middle = low.midpoint(high);
            let rounded = [low, middle.next_down(), middle, middle.next_up(), -high].map(round);
            assert_eq!(rounded, [code, code, code + code % 2, code + 1, (code + 1) | 0x80]);
        }
        assert_eq!([449.0, f32::INFINITY, -1e9].map(round), [0x7e, 0x7e, 0xfe]);
    }
}
