//! Keys and values as integers, with a scale for each head of each token.

use std::fmt;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::quantize::{invert, largest_size};
use crate::{CODE_GROUP, hadamard, int16};

/// The integers that a KV pool can hold in place of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvIntegers {
    /// As large and nearly as accurate as f16, and faster to multiply on x86.
    Int16,
    /// Half as large.
    Int8,
}

impl KvIntegers {
    /// The positions whose weighted values can be summed in 32 bits, if the weights are rounded as in `int16`.
    pub(crate) const MAX_POSITIONS: usize = 256;

    /// Whether the pool's blocks are exported and imported as those of a pool in f16 are. A block that it exported comes back the same,
    /// and one from a pool in f16 is rounded as its keys and values would have been here.
    pub fn is_exchanged_as_f16(self) -> bool {
        self == Self::Int16
    }

    /// Bytes per element.
    pub(crate) fn size(self) -> usize {
        match self {
            Self::Int16 => 2,
            Self::Int8 => 1,
        }
    }

    /// Whether queries and keys go through the Hadamard transform. Without it, keys have outlier channels that are too
    /// large for 8 bits.
    pub(crate) fn rotates_keys(self) -> bool {
        self == Self::Int8
    }

    /// Readies a key to be rounded, and gives its scale. It is padded with zeros to a whole number of groups.
    #[inline(always)]
    pub(crate) fn prepare_key(self, key: &mut [f32]) -> f32 {
        if self.rotates_keys() {
            hadamard::rotate_back(key);
        }
        self.prepare(key, key.len())
    }

    /// Like `prepare_key`, for a value.
    #[inline(always)]
    pub(crate) fn prepare_value(self, value: &mut [f32]) -> f32 {
        self.prepare(value, Self::MAX_POSITIONS)
    }

    /// Divides `head` by its scale, and returns the scale. `terms` is how many of the resulting integers a dot product
    /// sums.
    #[inline(always)]
    fn prepare(self, head: &mut [f32], terms: usize) -> f32 {
        let scale = match self {
            Self::Int8 => largest_size(head) / f32::from(i8::MAX),
            Self::Int16 => {
                // An f16 number that is rounded to a multiple of a power of two is still an f16 number. The largest does
                // not change, so rounding the result again finds the same scale and the same integers.
                round_to_f16(head);
                // With a norm of up to twice `MAX_NORM` on this side, a dot product still fits 32 bits.
                let limit = 2.0 * int16::MAX_NORM / (terms as f32).sqrt();
                int16::next_power_of_two(largest_size(head) / limit)
            }
        };
        let inverse = invert(scale);
        for element in head {
            *element *= inverse;
        }
        scale
    }
}

impl fmt::Display for KvIntegers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "int{}", 8 * self.size())
    }
}

/// Rounds to f16, and saturates `values` on the way. An infinity would turn the zero weight of a masked position into NaN.
#[inline(always)]
pub(crate) fn to_f16(values: &mut [f32], halves: &mut [f16]) {
    let limit = f16::MAX.to_f32_const();
    values.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
    halves.convert_from_f32_slice(values);
}

#[inline(always)]
fn round_to_f16(values: &mut [f32]) {
    for group in values.as_chunks_mut::<CODE_GROUP>().0 {
        let mut halves = [f16::ZERO; CODE_GROUP];
        to_f16(group, &mut halves);
        halves.convert_to_f32_slice(group);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int16_survives_being_exchanged_as_f16() {
        let mut rng = fastrand::Rng::with_seed(1);
        for size in [0.0, 1e-9, 3e-6, 1e-3, 1.0, 900.0, 1e9].repeat(300) {
            let mut head: Vec<f32> =
                (0..rng.usize(1..9) * CODE_GROUP).map(|_| size * (rng.f32() - 0.5).powi(3)).collect();
            let prepare = rng.choice([KvIntegers::prepare_key, KvIntegers::prepare_value]).unwrap();
            let store = |head: &mut [f32]| {
                let scale = prepare(KvIntegers::Int16, head);
                let integers: Vec<i16> = head.iter().map(|&element| int16::round(element)).collect();
                head.iter_mut().zip(&integers).for_each(|(element, &integer)| *element = f32::from(integer) * scale);
                (scale, integers)
            };
            let stored = store(&mut head);
            assert!(head.iter().all(|&element| f16::from_f32(element).to_f32() == element));
            assert_eq!(store(&mut head), stored);
        }
    }
}
