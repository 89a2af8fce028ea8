//! Panels of quantized weights.
//!
//! A panel is a run of groups. A group is a vector of scales, then [`STEPS`] steps of four inputs. All are vectors of
//! 32-bit words, a word for each lane. A scale word is the bf16 scales of the pair's first and second vector. A step
//! of bytes is the pair's two vectors. A step of nibbles is one, whose low nibbles are the first's.

use bytemuck::{cast_slice, cast_slice_mut};

use super::round::{self, Groups};
use super::simd::{Dot, MAX_LANES, Simd, vectorized};
use crate::Format;
use crate::quantize::{Codebook, GROUP, mxfp4_group};

/// The bytes of a word.
pub(crate) const WORD: usize = 4;
pub(crate) const STEPS: usize = GROUP / WORD;

/// The bytes of a group whose steps are `vectors` vectors each.
pub(crate) const fn group_bytes(lanes: usize, vectors: usize) -> usize {
    (1 + STEPS * vectors) * lanes * WORD
}

pub(crate) fn vectors_per_step(codebook: Codebook) -> usize {
    if codebook.table().is_some() { 1 } else { 2 }
}

/// What `D` wants added to each weight's value.
#[inline(always)]
pub(crate) fn offset<D: Dot>(codebook: Codebook) -> u8 {
    if D::UNSIGNED { codebook.offset() } else { 0 }
}

/// Groups side by side, on their way into vectors.
pub(crate) struct Columns([[f32; MAX_LANES]; GROUP]);

impl Columns {
    pub(crate) const EMPTY: Self = Self([[0.0; MAX_LANES]; GROUP]);

    #[inline(always)]
    pub(crate) fn set(&mut self, lane: usize, group: &[f32; GROUP]) {
        self.0.iter_mut().zip(group).for_each(|(lanes, &element)| lanes[lane] = element);
    }

    #[inline(always)]
    pub(crate) fn load<S: Simd>(&self, simd: S) -> Groups<S> {
        let mut vectors = [simd.splat(0.0); GROUP];
        for (vector, lanes) in vectors.iter_mut().zip(&self.0) {
            *vector = simd.read(lanes);
        }
        vectors
    }
}

/// The words of each step, from whole numbers.
#[inline(always)]
pub(crate) fn steps<D: Dot>(dot: D, groups: &Groups<D::Floats>) -> [[u32; MAX_LANES]; STEPS] {
    let mut steps = [[0; MAX_LANES]; STEPS];
    for (words, &step) in steps.iter_mut().zip(groups.as_chunks().0) {
        // SAFETY: no vector has more words.
        unsafe { dot.store_words(words.as_mut_ptr().cast(), dot.to_bytes(step)) };
    }
    steps
}

/// Rounds source rows, and spreads them over the lanes of one of a panel's vectors. The panel starts as zeros.
pub(crate) fn transpose<D: Dot>(
    dot: D,
    rows: &[u8],
    format: Format,
    inputs: usize,
    codebook: Codebook,
    half: usize,
    panel: &mut [u8],
) {
    let simd = dot.floats();
    let lanes = D::Floats::LANES;
    let vectors = vectors_per_step(codebook);
    vectorized!(dot, {
        let (mut columns, mut scales) = (Columns::EMPTY, [0.0; MAX_LANES]);
        for (index, group) in panel.chunks_exact_mut(group_bytes(lanes, vectors)).enumerate() {
            for (lane, row) in rows.chunks_exact(format.row_bytes(inputs)).enumerate() {
                let mut elements = [0.0; GROUP];
                match format {
                    Format::Float(dtype) => dtype.decode_into(&row[index * GROUP * dtype.size()..], &mut elements),
                    Format::Mxfp4 => (scales[lane], elements) = mxfp4_group(&row.as_chunks().0[index]),
                }
                columns.set(lane, &elements);
            }
            let mut codes = columns.load(simd);
            if codebook != Codebook::Mxfp4 {
                simd.write(&mut scales, round::weights(simd, codebook, &mut codes));
            }

            let group = cast_slice_mut::<_, u32>(group);
            let mut merge = |vector: usize, words: [u32; MAX_LANES]| {
                group[vector * lanes..][..lanes].iter_mut().zip(words).for_each(|(to, word)| *to |= word);
            };
            merge(0, scales.map(|scale| scale.to_bits() >> 16 << (16 * half)));
            for (step, words) in steps(dot, &codes).into_iter().enumerate() {
                match vectors {
                    1 => merge(1 + step, words.map(|word| word << (4 * half))),
                    _ => merge(1 + 2 * step + half, words.map(|word| word ^ flip::<D>())),
                }
            }
        }
    });
}

/// Restores the weights of one lane of one of a panel's vectors.
pub(crate) fn restore<D: Dot>(_: D, panel: &[u8], codebook: Codebook, (half, lane): (usize, usize), out: &mut [f32]) {
    let lanes = D::Floats::LANES;
    let vectors = vectors_per_step(codebook);
    for (group, out) in panel.chunks_exact(group_bytes(lanes, vectors)).zip(out.chunks_mut(GROUP)) {
        let word = |vector: usize| cast_slice::<_, u32>(group)[vector * lanes + lane];
        let scale = f32::from_bits(word(0) >> (16 * half) << 16);
        for (step, out) in out.chunks_mut(WORD).enumerate() {
            let codes = match vectors {
                1 => word(1 + step) >> (4 * half) & 0x0f0f_0f0f,
                _ => word(1 + 2 * step + half) ^ flip::<D>(),
            };
            for (out, code) in out.iter_mut().zip(codes.to_ne_bytes()) {
                *out = scale * f32::from(codebook.value(code.cast_signed()));
            }
        }
    }
}

/// Adds the offset to a word of signed bytes, or takes it away: 128 flips the top bit.
#[inline(always)]
fn flip<D: Dot>() -> u32 {
    u32::from_ne_bytes([offset::<D>(Codebook::Int8); WORD])
}
