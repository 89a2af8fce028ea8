//! How the inputs of a layer with integer weights are rounded to bytes, where activations are `f32`.
//!
//! Each group of 32 inputs shares a scale. Without VNNI, x86 adds products in 16 bits, so the scale is chosen to make
//! those sums fit whatever the weights are. Processors with 32-bit sums use the whole range of a byte.

use std::ops::RangeInclusive;

use crate::{Codes, Encoding};

/// A table whose values all lie in this range is treated as if it reached both ends.
const SMALL_TABLE: RangeInclusive<i8> = -32..=28;
/// With unsigned weights up to this, the products of a whole group can be added in 16 bits at little cost.
const MAX_SMALL_WEIGHT: u8 = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InputRounding {
    /// The offset that makes every code's value unsigned, as x86 requires of one side of a product.
    pub(crate) shift: u8,
    /// The largest value once it is shifted.
    pub(crate) heaviest: u8,
    /// For how many inputs x86 without VNNI may keep its sums in 16 bits. The first two of each four go to one sum, and
    /// the last two to another.
    pub(crate) run: usize,
    /// Whether the processor keeps its sums in 32 bits instead.
    has_whole_sums: bool,
}

impl InputRounding {
    /// `None` for FP8, whose values no byte can hold. Its inputs stay floats.
    pub(crate) fn of(encoding: &Encoding, has_whole_sums: bool) -> Option<Self> {
        let (shift, heaviest) = match encoding.codes {
            Codes::Integer { bits, bias } => (bias, u8::MAX >> (8 - bits)),
            Codes::Table(values) if values.iter().all(|value| SMALL_TABLE.contains(value)) => {
                (SMALL_TABLE.start().unsigned_abs(), SMALL_TABLE.end().abs_diff(*SMALL_TABLE.start()))
            }
            Codes::Table(_) => (128, u8::MAX),
            Codes::E4m3 => return None,
        };
        let run = if heaviest <= MAX_SMALL_WEIGHT { encoding.span() } else { 8 };
        Some(Self { shift, heaviest, run, has_whole_sums })
    }

    /// Whether all the products that share a scale can be added in 16 bits.
    pub(crate) fn has_small_weights(self) -> bool {
        self.heaviest <= MAX_SMALL_WEIGHT
    }

    /// The limit on the total of the positive inputs in one 16-bit sum, and likewise of the negative ones. It is what
    /// fits 16 bits with the largest unsigned weight, minus half a step for the rounding of each input. Inputs are
    /// scaled to stay within it, so nothing can saturate. On normally distributed inputs this costs two thirds of a bit
    /// of precision with 8-bit weights, and almost nothing with others.
    #[inline(always)]
    pub(crate) fn sum_limit(self) -> Option<f32> {
        (!self.has_whole_sums).then(|| (i16::MAX as usize / usize::from(self.heaviest) - self.run / 4) as f32)
    }
}
