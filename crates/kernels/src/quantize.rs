//! Weights and their inputs as integers.
//!
//! A group of 32 weights shares a bf16 scale, and each group of a row of inputs shares an f32 one.
//! `reference/quantize.rs` says how they are rounded.

use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{Format, Quantization};

/// The inputs that share a scale. It divides widths such as 576, 960 and 2,880, which 128 does not.
pub(crate) const GROUP: usize = 32;

/// What a weight's code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codebook {
    /// The code itself, as a signed byte.
    Int8,
    /// An entry of [`INT4`].
    Int4,
    /// Twice an E2M1 value. MXFP4 weights are integers already, and lose nothing.
    Mxfp4,
}

/// Closer together near 0, where most weights are. A group's largest weight takes the negative end, which is longer.
pub(crate) const INT4: [i8; 16] = [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28];
/// Where on that scale the largest weight is tried.
pub(crate) const INT4_PLACES: [f32; 8] = [-29.0, -30.5, -32.0, -33.5, -35.5, -38.0, 28.0, 30.5];
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Codebook {
    pub(crate) fn of(format: Format, quantization: Quantization) -> Option<Self> {
        match (format, quantization) {
            (_, Quantization::None) => None,
            (Format::Mxfp4, _) => Some(Self::Mxfp4),
            (_, Quantization::Int8) => Some(Self::Int8),
            (_, Quantization::Int4) => Some(Self::Int4),
        }
    }

    /// The values of four-bit codes.
    #[inline(always)]
    pub(crate) fn table(self) -> Option<[i8; 16]> {
        match self {
            Self::Int8 => None,
            Self::Int4 => Some(INT4),
            Self::Mxfp4 => Some(DOUBLED_E2M1),
        }
    }

    #[inline(always)]
    pub(crate) fn value(self, code: i8) -> i8 {
        self.table().map_or(code, |table| table[code as usize])
    }

    /// What makes every value unsigned, as x86 needs of one side of a product.
    #[inline(always)]
    pub(crate) fn offset(self) -> u8 {
        if self == Self::Int8 { 128 } else { 32 }
    }

    /// For how many inputs x86 without VNNI may keep its sums in 16 bits. The first two of each four go to one sum, and
    /// the last two to another.
    #[inline(always)]
    pub(crate) fn run(self) -> usize {
        if self == Self::Int8 { 8 } else { GROUP }
    }

    /// The most that the positive inputs of one such sum may add up to, and the negative: what fits 16 bits with the
    /// largest unsigned weight, less half a step for the rounding of each. Inputs are scaled to keep within it, so that
    /// nothing can saturate. On normal inputs it costs int8 two thirds of a bit, and beside an outlier almost nothing.
    #[inline(always)]
    pub(crate) fn sum_limit(self) -> f32 {
        let heaviest = if self == Self::Int8 { i8::MAX } else { INT4[15] };
        (i16::MAX as usize / (heaviest as usize + usize::from(self.offset())) - self.run() / 4) as f32
    }
}

/// The scale and the codes of an MXFP4 block.
#[inline(always)]
pub(crate) fn mxfp4_group([exponent, codes @ ..]: &[u8; MXFP4_BLOCK_BYTES]) -> (f32, [f32; GROUP]) {
    let scale =
        if *exponent == u8::MAX { f32::NAN } else { f32::from_bits(u32::from(exponent.saturating_sub(1)) << 23) };
    (scale, std::array::from_fn(|i| f32::from(codes[i / 2] >> (4 * (i % 2)) & 15)))
}
