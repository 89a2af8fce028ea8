//! The block types of GGUF files, each lowered to an [`Encoding`] with the same values.
//!
//! To add a type, write a function that unpacks one block, and list it in [`BlockType::named`].

mod k_quants;
mod simple;

use hilt_kernels::{Codes, Dtype, Encoding, Factor, Number, Offset, Plane};

use crate::gguf::GgmlType;

/// The supported types, as listed in error messages.
pub(super) const SUPPORTED: &str = "F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL, IQ4_XS, MXFP4";

/// The values of IQ4_NL's and IQ4_XS's codes.
const IQ4: Codes = Codes::Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
const F16: Number = Number::Float(Dtype::F16);

/// One block's share of each plane of a row.
type Planes<'a> = [&'a mut [u8]; Encoding::MAX_PLANES];
/// Writes a block's codes and its planes.
type Unpack = fn(block: &[u8], codes: &mut [u8], planes: Planes<'_>);

/// A way of storing a row as blocks, each with its own scales.
#[derive(Clone, Copy)]
pub(crate) struct BlockType {
    pub(super) name: &'static str,
    pub(super) encoding: Encoding,
    values: usize,
    bytes: usize,
    unpack: Unpack,
}

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl BlockType {
    /// `None` for a type that Hilt cannot compute with. The floats are not block types.
    pub(super) fn of(ggml_type: GgmlType) -> Option<Self> {
        let (encoding, unpack) = Self::named(ggml_type.name)?;
        Some(Self {
            name: ggml_type.name,
            encoding,
            values: ggml_type.block_values,
            bytes: ggml_type.block_bytes,
            unpack,
        })
    }

    fn named(name: &str) -> Option<(Encoding, Unpack)> {
        let integers = |bits, bias| Codes::Integer { bits, bias };
        let one_level = |codes| Encoding::symmetric(codes, F16, 32);
        let two_levels = |codes, number, span| Encoding {
            codes,
            scale: Factor::Product(Plane { number: F16, span: 256 }, Plane { number, span }),
            offset: Offset::None,
        };
        // Every type with a min stores it in the same way as its scale.
        let with_min = |encoding: Encoding| Encoding { offset: Offset::Min(encoding.scale), ..encoding };
        Some(match name {
            "Q8_0" => (one_level(integers(8, 128)), simple::q8_0),
            "Q4_0" => (one_level(integers(4, 8)), simple::q4_0),
            "Q4_1" => (with_min(one_level(integers(4, 0))), simple::q4_1),
            "Q5_0" => (one_level(integers(5, 16)), simple::q5_0),
            "Q5_1" => (with_min(one_level(integers(5, 0))), simple::q5_1),
            "IQ4_NL" => (one_level(IQ4), simple::q4_0),
            "MXFP4" => (Encoding::symmetric(Codes::DOUBLED_E2M1, Number::E8m0, 32), simple::mxfp4),
            "Q2_K" => (with_min(two_levels(integers(2, 0), Number::U4, 16)), k_quants::q2_k),
            "Q3_K" => (two_levels(integers(3, 4), Number::I8, 16), k_quants::q3_k),
            "Q4_K" => (with_min(two_levels(integers(4, 0), Number::I8, 32)), k_quants::q4_k),
            "Q5_K" => (with_min(two_levels(integers(5, 0), Number::I8, 32)), k_quants::q5_k),
            "Q6_K" => (two_levels(integers(6, 32), Number::I8, 16), k_quants::q6_k),
            "IQ4_XS" => (two_levels(IQ4, Number::I8, 32), k_quants::iq4_xs),
            _ => return None,
        })
    }

    /// The bytes of a row in the file. `inputs` is a whole number of blocks.
    pub(super) fn row_bytes(&self, inputs: usize) -> usize {
        inputs / self.values * self.bytes
    }

    /// Turns whole rows of blocks into rows of the encoding.
    pub(super) fn unpack_rows(&self, stored: &[u8], inputs: usize, out: &mut [u8]) {
        let mut shares = [0; Encoding::MAX_PLANES];
        for (share, plane) in shares.iter_mut().zip(self.encoding.planes()) {
            *share = plane.bytes(self.values);
        }
        let rows = stored.chunks_exact(self.row_bytes(inputs));
        for (row, out) in rows.zip(out.chunks_exact_mut(self.encoding.row_bytes(inputs))) {
            let (codes, mut planes) = self.encoding.split_row_mut(out, inputs);
            for (block, codes) in row.chunks_exact(self.bytes).zip(codes.chunks_exact_mut(self.values)) {
                let take_share = |plane: usize| planes[plane].split_off_mut(..shares[plane]).unwrap_or_default();
                (self.unpack)(block, codes, std::array::from_fn(take_share));
            }
        }
    }

    /// Whether every scale in these unpacked rows is finite.
    pub(super) fn has_finite_scales(&self, rows: &[u8], inputs: usize) -> bool {
        // A float is not finite if its exponent is all ones.
        const F16_EXPONENT: u16 = 0x7c00;
        let is_finite = |(plane, bytes): (Plane, &[u8])| match plane.number {
            F16 => bytes.as_chunks().0.iter().all(|&scale| u16::from_le_bytes(scale) & F16_EXPONENT != F16_EXPONENT),
            Number::E8m0 => !bytes.contains(&u8::MAX),
            _ => true,
        };
        rows.chunks_exact(self.encoding.row_bytes(inputs)).all(|row| {
            let (_, planes) = self.encoding.split_row(row, inputs);
            self.encoding.planes().zip(planes).all(is_finite)
        })
    }
}

/// Extracts fields of `width` bits from `packed`, shifts them up to `first_bit`, and merges them into `codes`.
///
/// This is how ggml packs everything: the lowest field of every byte comes first, then the next field of every byte.
#[inline(always)]
fn merge_fields(packed: &[u8], width: usize, first_bit: usize, codes: &mut [u8]) {
    let mask = u8::MAX >> (8 - width);
    // The lowest field overwrites the whole code, since the buffer holds stale data.
    let kept = if first_bit == 0 { 0 } else { u8::MAX };
    for (field, codes) in codes.chunks_exact_mut(packed.len()).enumerate() {
        for (code, byte) in codes.iter_mut().zip(packed) {
            *code = *code & kept | (byte >> (field * width) & mask) << first_bit;
        }
    }
}
