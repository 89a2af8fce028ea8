//! 16-bit numbers in pairs, which is how a processor's dot products take them.
//!
//! A group of 32 inputs becomes [`WORDS`] words. Word `i` holds inputs `i` and `i + 16`, which any width of vector can put
//! together without a shuffle. A panel of such weights is `[group][word][2 * lanes]`. If they are integers, their scales
//! come first, as `[span][2 * lanes]`.

use bytemuck::{cast_slice, cast_slice_mut};

use super::simd::{Dot, MAX_LANES, Simd, vectorized};
use crate::{CODE_GROUP, Dtype, int16};

/// The words of a group.
pub(crate) const WORDS: usize = CODE_GROUP / 2;
pub(crate) const GROUPS_PER_SPAN: usize = int16::SPAN / CODE_GROUP;

pub(crate) type PairGroup = [u32; WORDS];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PairType {
    /// Scaled as [`int16`] says.
    Int16,
    Bf16,
}

/// The shape of a panel of pairs.
#[derive(Clone, Copy)]
pub(crate) struct PairLayout {
    pub(crate) kind: PairType,
    pub(crate) inputs: usize,
    pub(crate) lanes: usize,
    /// The bytes of its scales, with their padding.
    pub(crate) words_start: usize,
}

/// Rounds a group to integers. `inverse` is the inverse of its scale.
#[inline(always)]
pub(crate) fn int16_pairs<D: Dot>(dot: D, group: &[f32; CODE_GROUP], inverse: f32) -> PairGroup {
    let simd = dot.floats();
    let mut words = [0; WORDS];
    for first in (0..WORDS).step_by(D::Floats::LANES) {
        let low = simd.mul(simd.read(&group[first..]), simd.splat(inverse));
        let high = simd.mul(simd.read(&group[first + WORDS..]), simd.splat(inverse));
        // SAFETY: `WORDS` is a whole number of vectors.
        unsafe { dot.store_words(words[first..].as_mut_ptr().cast(), dot.to_halves([low, high])) };
    }
    words
}

/// Rounds a group to bf16, with ties to even. Unlike `half`'s rounding, this has no branch, and so is vectorized.
#[inline(always)]
pub(crate) fn bf16_pairs(group: &[f32; CODE_GROUP]) -> PairGroup {
    // Without `black_box`, the compiler may vectorize the caller's loop across groups, with gathers.
    let group = std::hint::black_box(group);
    let bits = |value: f32| {
        let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
        (bits + 0x7fff + ((bits >> 16) & 1)) >> 16
    };
    let mut words = [0; WORDS];
    for (i, word) in words.iter_mut().enumerate() {
        *word = bits(group[i]) | (bits(group[i + WORDS]) << 16);
    }
    words
}

/// Spreads source rows of `dtype` over the lanes of one of a panel's vectors.
pub(crate) fn transpose<D: Dot>(dot: D, rows: &[u8], dtype: Dtype, layout: PairLayout, half: usize, panel: &mut [u8]) {
    let (scales, words) = panel.split_at_mut(layout.words_start);
    let scales = cast_slice_mut::<_, f32>(scales);
    const WORDS_PER_SPAN: usize = int16::SPAN / 2;
    let spans = cast_slice_mut::<_, f32>(words).chunks_mut(WORDS_PER_SPAN * 2 * layout.lanes);
    vectorized!(dot, {
        let simd = dot.floats();
        let lanes = D::Floats::LANES;
        // One span of each lane's row. Lanes that have no row stay 0.
        let mut by_lane = [[[0; WORDS]; GROUPS_PER_SPAN]; MAX_LANES];
        for (span, out) in spans.enumerate() {
            for (lane, row) in rows.chunks_exact(layout.inputs * dtype.size()).enumerate() {
                let mut weights = [0.0; int16::SPAN];
                dtype.decode_into(&row[span * int16::SPAN * dtype.size()..], &mut weights);
                let groups = by_lane[lane].iter_mut().zip(weights.as_chunks().0);
                if layout.kind == PairType::Int16 {
                    let scale = int16::weight_scale(&weights);
                    scales[(2 * span + half) * lanes + lane] = scale;
                    for (words, group) in groups {
                        *words = int16_pairs(dot, group, 1.0 / scale);
                    }
                } else {
                    for (words, group) in groups {
                        *words = bf16_pairs(group);
                    }
                }
            }
            let by_lane = cast_slice::<_, f32>(&by_lane);
            for (square, out) in out.chunks_exact_mut(lanes * 2 * lanes).enumerate() {
                let columns = simd.read_columns(&by_lane[square * lanes..], WORDS_PER_SPAN);
                for (pair, column) in out.chunks_exact_mut(2 * lanes).zip(columns) {
                    simd.write(&mut pair[half * lanes..], column);
                }
            }
        }
    });
}

/// Widens the weights of one of a panel's `2 * lanes` outputs.
pub(crate) fn extract(layout: PairLayout, panel: &[u8], output: usize, weights: &mut [f32]) {
    let (scales, words) = panel.split_at(layout.words_start);
    let (scales, words) = (cast_slice::<_, f32>(scales), cast_slice::<_, u32>(words));
    let width = 2 * layout.lanes;
    for (input, weight) in weights.iter_mut().enumerate() {
        let word = words[(input / CODE_GROUP * WORDS + input % WORDS) * width + output];
        let bits = if input % CODE_GROUP < WORDS { word as u16 } else { (word >> 16) as u16 };
        *weight = match layout.kind {
            PairType::Int16 => f32::from(bits.cast_signed()) * scales[input / int16::SPAN * width + output],
            PairType::Bf16 => half::bf16::from_bits(bits).to_f32(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_rounded_as_the_half_crate_rounds_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let tie = rng.u32(..) << 16 | 0x8000;
            let value = f32::from_bits(rng.choice([rng.clone().u32(..), tie, u32::MAX, 0xff80_0000]).unwrap());
            let got = half::bf16::from_bits(bf16_pairs(&[value; CODE_GROUP])[0] as u16);
            assert!(got == half::bf16::from_f32(value) || (got.is_nan() && value.is_nan()), "{value}");
        }
    }
}
