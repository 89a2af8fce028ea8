//! The codes of a panel of encoded weights, packed to their real width.
//!
//! Integer codes are stored in groups of 32 inputs. Unpacked, a group would be 16 vectors of bytes: two vectors for
//! each of [`STEPS`] steps, in which each lane is a 32-bit word of four inputs. When packed, corresponding bytes of
//! several such vectors share one byte: two vectors for 4-bit codes, and four for 2-bit codes. Codes of three, five or
//! six bits are split into two [`Field`]s, and the vectors of the high field come last.
//!
//! FP8 codes are `[input][2 * lanes]`, as plain weights are.

use bytemuck::{cast_slice, cast_slice_mut};

use super::simd::{Dot, MAX_LANES, Simd};
use crate::input_rounding::InputRounding;
use crate::{CODE_GROUP, Codes};

/// The bytes of a word.
pub(crate) const WORD: usize = 4;
pub(crate) const STEPS: usize = CODE_GROUP / WORD;

/// The bytes of a group of codes of this width.
pub(crate) const fn group_bytes(lanes: usize, bits: usize) -> usize {
    2 * lanes * CODE_GROUP * bits / 8
}

/// Some bits of every code in a group.
#[derive(Clone, Copy)]
struct Field {
    /// 1, 2, 4 or 8.
    width: usize,
    /// The lowest bit of a code that it holds.
    first_bit: usize,
}

impl Field {
    /// The low field of codes of this width, and the high one if they need two.
    #[inline(always)]
    const fn of(bits: usize) -> (Self, Option<Self>) {
        let low = Self { width: 1 << bits.ilog2(), first_bit: 0 };
        let high = Self { width: bits - low.width, first_bit: low.width };
        (low, if high.width == 0 { None } else { Some(high) })
    }

    /// Finds this field's bits of an unpacked vector: the index of the packed vector, and the bit offset in each byte.
    #[inline(always)]
    const fn locate(self, unpacked: usize) -> (usize, usize) {
        let bit = unpacked * self.width;
        (2 * self.first_bit + bit / 8, bit % 8)
    }

    /// A mask of the field's width, in the low bits of a byte.
    #[inline(always)]
    const fn mask(self) -> u8 {
        u8::MAX >> (8 - self.width)
    }

    /// Loads this field's bits of an unpacked vector, shifted to their position in a code.
    ///
    /// # Safety
    /// A group must be readable at `group`.
    #[inline(always)]
    unsafe fn load<D: Dot>(self, dot: D, group: *const u8, unpacked: usize) -> D::Words {
        let (vector, bit) = self.locate(unpacked);
        // SAFETY: the caller's promise.
        let packed = unsafe { dot.load_words(group.add(vector * D::Floats::LANES * WORD)) };
        dot.move_bits(packed, self.first_bit as i32 - bit as i32, self.mask() << self.first_bit)
    }
}

/// The offset added to a code's value to give the byte that `D` multiplies by.
pub(crate) fn shift<D: Dot>(codes: Codes, rounding: InputRounding) -> u8 {
    // A narrow code already fits a signed byte, so it is used unchanged on every instruction set.
    let is_narrow_integer = matches!(codes, Codes::Integer { bits: ..8, .. });
    if D::UNSIGNED || is_narrow_integer { rounding.shift } else { 0 }
}

/// The byte that each code of four bits becomes.
pub(crate) fn table(codes: Codes, shift: u8) -> [u8; 16] {
    match codes {
        Codes::Table(values) => values.map(|value| value.cast_unsigned().wrapping_add(shift)),
        _ => std::array::from_fn(|code| code as u8),
    }
}

/// The two vectors of bytes of one step. `bits` and `step` should be constants, so that this folds to a few instructions.
///
/// # Safety
/// A group of codes of this width must be readable at `group`.
#[inline(always)]
pub(crate) unsafe fn load_step<D: Dot>(
    dot: D,
    bits: usize,
    group: *const u8,
    table: D::Words,
    step: usize,
) -> [D::Words; 2] {
    let vector = D::Floats::LANES * WORD;
    // SAFETY: the caller's promise.
    unsafe {
        match bits {
            8 => [dot.load_words(group.add(2 * step * vector)), dot.load_words(group.add((2 * step + 1) * vector))],
            4 => dot.look_up(table, dot.load_words(group.add(step * vector))),
            _ => [load_fields(dot, bits, group, 2 * step), load_fields(dot, bits, group, 2 * step + 1)],
        }
    }
}

/// # Safety
/// As for [`load_step`].
#[inline(always)]
unsafe fn load_fields<D: Dot>(dot: D, bits: usize, group: *const u8, unpacked: usize) -> D::Words {
    let (low, high) = Field::of(bits);
    // SAFETY: the caller's promise.
    unsafe {
        let bytes = low.load(dot, group, unpacked);
        match high {
            Some(high) => dot.or(bytes, high.load(dot, group, unpacked)),
            None => bytes,
        }
    }
}

/// Puts rows of codes in the lanes of one of a panel's vectors. The panel starts as zeros.
pub(crate) fn insert<D: Dot>(_: D, codes: Codes, half: usize, rows: &[&[u8]], panel: &mut [u8]) {
    let lanes = D::Floats::LANES;
    let (low, high) = Field::of(codes.bits());
    let flip = flip::<D>(codes);
    for (index, group) in panel.chunks_exact_mut(group_bytes(lanes, codes.bits())).enumerate() {
        let groups_of_rows = rows.iter().map(|row| &row.as_chunks::<CODE_GROUP>().0[index]);
        if codes == Codes::E4m3 {
            for (lane, own) in groups_of_rows.enumerate() {
                for (pair, &code) in group.chunks_exact_mut(2 * lanes).zip(own) {
                    pair[half * lanes + lane] = code;
                }
            }
            continue;
        }
        let mut steps = [[0; MAX_LANES]; STEPS];
        for (lane, own) in groups_of_rows.enumerate() {
            for (words, &word) in steps.iter_mut().zip(own.as_chunks().0) {
                words[lane] = u32::from_ne_bytes(word) ^ flip;
            }
        }
        let group = cast_slice_mut::<_, u32>(group);
        for field in [Some(low), high].into_iter().flatten() {
            let mask = u32::from_ne_bytes([field.mask(); WORD]);
            for (step, words) in steps.iter().enumerate() {
                let (vector, bit) = field.locate(2 * step + half);
                for (packed, word) in group[vector * lanes..][..lanes].iter_mut().zip(words) {
                    *packed |= (word >> field.first_bit & mask) << bit;
                }
            }
        }
    }
}

/// Copies out the codes of one lane of one of a panel's vectors.
pub(crate) fn extract<D: Dot>(_: D, codes: Codes, [half, lane]: [usize; 2], panel: &[u8], row: &mut [u8]) {
    let lanes = D::Floats::LANES;
    if codes == Codes::E4m3 {
        for (code, pair) in row.iter_mut().zip(panel.chunks_exact(2 * lanes)) {
            *code = pair[half * lanes + lane];
        }
        return;
    }
    let (low, high) = Field::of(codes.bits());
    for (own, group) in row.chunks_exact_mut(CODE_GROUP).zip(panel.chunks_exact(group_bytes(lanes, codes.bits()))) {
        for (step, own) in own.as_chunks_mut().0.iter_mut().enumerate() {
            let bits_of = |field: Field| {
                let (vector, bit) = field.locate(2 * step + half);
                let packed = cast_slice::<_, u32>(group)[vector * lanes + lane];
                (packed >> bit & u32::from_ne_bytes([field.mask(); WORD])) << field.first_bit
            };
            let word = bits_of(low) | high.map_or(0, bits_of);
            *own = (word ^ flip::<D>(codes)).to_ne_bytes();
        }
    }
}

/// The XOR mask for a word of codes. 8-bit codes have a bias of 128, and where `D` takes signed weights, flipping the
/// top bit removes it.
fn flip<D: Dot>(codes: Codes) -> u32 {
    if !D::UNSIGNED && codes.bits() == 8 { 0x8080_8080 } else { 0 }
}
