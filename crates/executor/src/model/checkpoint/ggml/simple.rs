//! The GGUF types whose blocks have 32 values. Each function's comment lists a block's fields, with their sizes in
//! bytes.

use super::{Planes, merge_fields};

/// A scale (2), and signed values (32).
pub(super) fn q8_0(block: &[u8], codes: &mut [u8], [scale, ..]: Planes<'_>) {
    scale.copy_from_slice(&block[..2]);
    for (code, value) in codes.iter_mut().zip(&block[2..34]) {
        // Flipping the sign bit adds the bias of 128.
        *code = value ^ 0x80;
    }
}

/// A scale (2), and codes (16). IQ4_NL is laid out alike.
pub(super) fn q4_0(block: &[u8], codes: &mut [u8], [scale, ..]: Planes<'_>) {
    scale.copy_from_slice(&block[..2]);
    merge_fields(&block[2..18], 4, 0, &mut codes[..32]);
}

/// A scale (2), a min (2), and codes (16).
pub(super) fn q4_1(block: &[u8], codes: &mut [u8], [scale, min, ..]: Planes<'_>) {
    scale.copy_from_slice(&block[..2]);
    min.copy_from_slice(&block[2..4]);
    merge_fields(&block[4..20], 4, 0, &mut codes[..32]);
}

/// A scale (2), the codes' fifth bits (4), and their low bits (16).
pub(super) fn q5_0(block: &[u8], codes: &mut [u8], [scale, ..]: Planes<'_>) {
    scale.copy_from_slice(&block[..2]);
    five_bit_codes(&block[2..22], &mut codes[..32]);
}

/// A scale (2), a min (2), the codes' fifth bits (4), and their low bits (16).
pub(super) fn q5_1(block: &[u8], codes: &mut [u8], [scale, min, ..]: Planes<'_>) {
    scale.copy_from_slice(&block[..2]);
    min.copy_from_slice(&block[2..4]);
    five_bit_codes(&block[4..24], &mut codes[..32]);
}

/// An exponent (1), and codes (16).
pub(super) fn mxfp4(block: &[u8], codes: &mut [u8], [scale, ..]: Planes<'_>) {
    // The values are doubled, so the scale is halved. 255 stands for NaN, and must not become a finite number.
    scale[0] = if block[0] == u8::MAX { u8::MAX } else { block[0].saturating_sub(1) };
    merge_fields(&block[1..17], 4, 0, &mut codes[..32]);
}

/// Unlike other fields, the fifth bits are in the order of their codes.
#[inline(always)]
fn five_bit_codes(packed: &[u8], codes: &mut [u8]) {
    let (fifth_bits, low_bits) = packed.split_at(4);
    merge_fields(low_bits, 4, 0, codes);
    for (codes, byte) in codes.as_chunks_mut::<8>().0.iter_mut().zip(fifth_bits) {
        for (bit, code) in codes.iter_mut().enumerate() {
            *code |= if byte & 1 << bit == 0 { 0 } else { 16 };
        }
    }
}
