//! The GGUF types whose blocks have 256 values. A block has an f16 scale, which each sub-block multiplies by its own
//! scale of a few bits. Each function's comment lists a block's fields, with their sizes in bytes.

use super::{Planes, merge_fields};

/// A nibble of scale and a nibble of min for each sub-block (16), codes (64), a scale (2), and a min (2).
pub(super) fn q2_k(block: &[u8], codes: &mut [u8], [scale, sub_scales, min, sub_mins]: Planes<'_>) {
    for (pair, &[first, second]) in block[..16].as_chunks().0.iter().enumerate() {
        sub_scales[pair] = first & 15 | second << 4;
        sub_mins[pair] = first >> 4 | second & 0xf0;
    }
    merge_runs::<32>(&block[16..80], 2, 0, codes);
    scale.copy_from_slice(&block[80..82]);
    write_negated(&block[82..84], min);
}

/// The codes' third bits (32), their low bits (64), the sub-scales' low bits (8), their high bits (4), and a scale (2).
pub(super) fn q3_k(block: &[u8], codes: &mut [u8], [scale, sub_scales, ..]: Planes<'_>) {
    merge_runs::<32>(&block[32..96], 2, 0, codes);
    merge_runs::<32>(&block[..32], 1, 2, codes);
    merge_fields(&block[96..104], 4, 0, sub_scales);
    merge_fields(&block[104..108], 2, 4, sub_scales);
    centre(sub_scales);
    scale.copy_from_slice(&block[108..110]);
}

/// A scale (2), a min (2), sub-scales and sub-mins (12), and codes (128).
pub(super) fn q4_k(block: &[u8], codes: &mut [u8], planes: Planes<'_>) {
    scales_and_mins(&block[..16], planes);
    merge_runs::<32>(&block[16..144], 4, 0, codes);
}

/// A scale (2), a min (2), sub-scales and sub-mins (12), the codes' fifth bits (32), and their low bits (128).
pub(super) fn q5_k(block: &[u8], codes: &mut [u8], planes: Planes<'_>) {
    scales_and_mins(&block[..16], planes);
    merge_runs::<32>(&block[48..176], 4, 0, codes);
    merge_runs::<32>(&block[16..48], 1, 4, codes);
}

/// The codes' low bits (128), their high bits (64), signed sub-scales (16), and a scale (2).
pub(super) fn q6_k(block: &[u8], codes: &mut [u8], [scale, sub_scales, ..]: Planes<'_>) {
    merge_runs::<64>(&block[..128], 4, 0, codes);
    merge_runs::<32>(&block[128..192], 2, 4, codes);
    sub_scales.copy_from_slice(&block[192..208]);
    scale.copy_from_slice(&block[208..210]);
}

/// A scale (2), the sub-scales' high bits (2), their low bits (4), and codes (128).
pub(super) fn iq4_xs(block: &[u8], codes: &mut [u8], [scale, sub_scales, ..]: Planes<'_>) {
    scale.copy_from_slice(&block[..2]);
    merge_runs::<1>(&block[4..8], 4, 0, sub_scales);
    merge_runs::<1>(&block[2..4], 2, 4, sub_scales);
    centre(sub_scales);
    merge_runs::<16>(&block[8..136], 4, 0, codes);
}

/// [`merge_fields`] for each run of `BYTES` packed bytes in turn.
#[inline(always)]
fn merge_runs<const BYTES: usize>(packed: &[u8], width: usize, first_bit: usize, codes: &mut [u8]) {
    for (run, codes) in packed.as_chunks::<BYTES>().0.iter().zip(codes.chunks_exact_mut(BYTES * 8 / width)) {
        merge_fields(run, width, first_bit, codes);
    }
}

/// Decodes the start of a Q4_K or Q5_K block. Sub-scales and sub-mins have six bits each. The first four of each kind
/// take a byte each, whose two spare bits are the high bits of the last four.
fn scales_and_mins(start: &[u8], [scale, sub_scales, min, sub_mins]: Planes<'_>) {
    scale.copy_from_slice(&start[..2]);
    write_negated(&start[2..4], min);
    let packed = &start[4..16];
    for index in 0..4 {
        let scale_byte = packed[index];
        let min_byte = packed[index + 4];
        let low_bits = packed[index + 8];
        sub_scales[index] = scale_byte & 63;
        sub_mins[index] = min_byte & 63;
        sub_scales[index + 4] = low_bits & 15 | (scale_byte >> 6) << 4;
        sub_mins[index + 4] = low_bits >> 4 | (min_byte >> 6) << 4;
    }
}

/// Makes signed bytes of six-bit numbers that have a bias of 32.
fn centre(sub_scales: &mut [u8]) {
    for sub_scale in sub_scales {
        *sub_scale = sub_scale.wrapping_sub(32);
    }
}

/// Writes an f16 min with its sign flipped. These types subtract their min, whereas an `Encoding` adds it.
fn write_negated(f16: &[u8], out: &mut [u8]) {
    out.copy_from_slice(&[f16[0], f16[1] ^ 0x80]);
}
