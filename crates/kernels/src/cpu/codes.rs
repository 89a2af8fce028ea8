//! Panels of quantized weights.
//!
//! A panel is a run of groups. A group is a vector of scales, then [`STEPS`] steps of four inputs. All are vectors of
//! 32-bit words, a word for each lane. A scale word is the bf16 scales of the pair's first and second vector. A step
//! of bytes is the pair's two vectors. A step of nibbles is one, whose low nibbles are the first's.

use super::matrix::Shape;
use super::simd::{Dot, Simd, vectorized};
use crate::quantize::{Codebook, GROUP, Weights};

/// Inputs in a word.
pub(crate) const STEP: usize = 4;
pub(crate) const STEPS: usize = GROUP / STEP;

/// The bytes of a group whose steps are `vectors` vectors each.
pub(crate) const fn group_bytes(lanes: usize, vectors: usize) -> usize {
    (1 + STEPS * vectors) * lanes * STEP
}

pub(crate) fn vectors_per_step(codebook: Codebook) -> usize {
    if codebook.table().is_some() { 1 } else { 2 }
}

/// The byte that `D` multiplies by in place of a weight's value.
#[inline(always)]
pub(crate) fn operand<D: Dot>(codebook: Codebook, value: i8) -> u8 {
    (value as u8).wrapping_add(if D::UNSIGNED { codebook.offset() } else { 0 })
}

/// Rounds source rows, and spreads them over the lanes of one of a panel's vectors. The panel starts as zeros.
pub(crate) fn transpose<D: Dot>(dot: D, rows: &[u8], shape: Shape, codebook: Codebook, half: usize, panel: &mut [u8]) {
    let (lanes, vectors) = (D::Floats::LANES, vectors_per_step(codebook));
    vectorized!(dot, {
        for (lane, row) in rows.chunks_exact(shape.format.row_bytes(shape.inputs)).enumerate() {
            for (index, group) in panel.chunks_exact_mut(group_bytes(lanes, vectors)).enumerate() {
                let Weights { scale, codes } = codebook.weights(shape.format, row, index);
                let words = group.as_chunks_mut::<STEP>().0;
                let merge = |word: &mut [u8; STEP], bits: u32| *word = (u32::from_ne_bytes(*word) | bits).to_ne_bytes();
                merge(&mut words[lane], scale.to_bits() >> (16 * (1 - half)));
                for (step, &codes) in codes.as_chunks::<STEP>().0.iter().enumerate() {
                    if vectors == 1 {
                        merge(&mut words[(1 + step) * lanes + lane], u32::from_ne_bytes(codes) << (4 * half));
                    } else {
                        words[(1 + 2 * step + half) * lanes + lane] = codes.map(|c| operand::<D>(codebook, c as i8));
                    }
                }
            }
        }
    });
}

/// Restores the weights of one lane of one of a panel's vectors.
pub(crate) fn restore<D: Dot>(_: D, panel: &[u8], codebook: Codebook, (half, lane): (usize, usize), out: &mut [f32]) {
    let (lanes, vectors) = (D::Floats::LANES, vectors_per_step(codebook));
    for (group, out) in panel.chunks_exact(group_bytes(lanes, vectors)).zip(out.chunks_mut(GROUP)) {
        let words = group.as_chunks::<STEP>().0;
        let scale = f32::from_bits(u32::from_ne_bytes(words[lane]) >> (16 * half) << 16);
        for (input, out) in out.iter_mut().enumerate() {
            let byte = |vector: usize| words[(1 + input / STEP * vectors + vector) * lanes + lane][input % STEP];
            let code = match vectors {
                1 => byte(0) >> (4 * half) & 15,
                _ => byte(half).wrapping_sub(operand::<D>(codebook, 0)),
            };
            *out = scale * f32::from(codebook.value(code));
        }
    }
}
