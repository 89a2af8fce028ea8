//! How weights and their inputs become integers. Every device rounds with these functions, so all agree.
//!
//! A group of 32 weights shares a bf16 scale, and so does each group of a row of inputs, in f32. The loops here have
//! fixed lengths and a fixed order of sums, so that they vectorise and give the same bits on any processor.

use std::array::from_fn;

use crate::Format;
use crate::weights::MXFP4_BLOCK_BYTES;

/// The inputs that share a scale. It divides widths such as 576, 960 and 2,880, which 128 does not.
pub(crate) const GROUP: usize = 32;

/// What a linear layer's weights are rounded to as they load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// They stay as they are, and their inputs are floats.
    #[default]
    None,
    /// Eight bits each. Inputs are rounded to eight bits too.
    Int8,
    /// Four bits each, which choose among 16 integers. Inputs are rounded to eight bits.
    Int4,
}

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
const INT4: [i8; 16] = [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28];
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A group of weights: `scale * value(code)`. The scale is a bf16 number.
pub(crate) struct Weights {
    pub(crate) scale: f32,
    pub(crate) codes: [u8; GROUP],
}

/// A group of inputs: `scale * value`.
pub(crate) struct Inputs {
    pub(crate) scale: f32,
    pub(crate) values: [i8; GROUP],
}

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
    pub(crate) fn value(self, code: u8) -> i8 {
        self.table().map_or(code as i8, |table| table[usize::from(code)])
    }

    /// What makes every value unsigned, as x86 needs of one side of a product.
    #[inline(always)]
    pub(crate) fn offset(self) -> u8 {
        if self == Self::Int8 { 128 } else { 32 }
    }

    /// Rounds the `index`th group of a stored row. Weights past the row's end are 0.
    #[inline(always)]
    pub(crate) fn weights(self, format: Format, row: &[u8], index: usize) -> Weights {
        let Format::Float(dtype) = format else { return mxfp4(&row.as_chunks().0[index]) };
        let mut weights = [0.0; GROUP];
        dtype.decode_into(&row[index * GROUP * dtype.size()..], &mut weights);
        if self == Self::Int8 { int8(&weights) } else { int4(&weights) }
    }

    /// Rounds a group of inputs as finely as x86's 16-bit partial sums allow.
    ///
    /// `vpmaddubsw` adds the products of two neighbours in 16 bits, and saturates. With four-bit codes the kernel
    /// stays in 16 bits for the whole group. So the positive inputs of one such sum, times the largest unsigned weight,
    /// must fit, and so must the negative. The scale sees to that. It costs a third of a bit on normal inputs, and
    /// nothing in a group with an outlier.
    #[inline(always)]
    pub(crate) fn inputs(self, x: &[f32; GROUP]) -> Inputs {
        // Each limit leaves half a step for the rounding of each term.
        let scale = if self == Self::Int8 {
            let pairs: [f32; GROUP / 2] = from_fn(|i| x[2 * i] + x[2 * i + 1]);
            largest(&[largest(x), largest(&pairs)]) / 127.0
        } else {
            let (mut positive, mut negative) = ([0.0; 4], [0.0; 4]);
            for x in x.as_chunks::<4>().0 {
                positive = from_fn(|i| positive[i] + if x[i] > 0.0 { x[i] } else { 0.0 });
                negative = from_fn(|i| negative[i] + if x[i] < 0.0 { x[i] } else { 0.0 });
            }
            let sums = [positive, negative].map(|sums| [sums[0] + sums[1], sums[2] + sums[3]]);
            largest(&[largest(x) / 127.0, largest(sums.as_flattened()) / 538.0])
        };
        let inverse = invert(scale);
        Inputs { scale, values: from_fn(|i| round(x[i] * inverse)) }
    }
}

#[inline(always)]
fn int8(weights: &[f32; GROUP]) -> Weights {
    // Rounded up, so that no code passes 127.
    let scale = f32::from_bits(((largest(weights) / 127.0).to_bits() + 0xffff).min(0x7fc0_0000) & 0xffff_0000);
    let inverse = invert(scale);
    Weights { scale, codes: from_fn(|i| round(weights[i] * inverse) as u8) }
}

/// Tries several places in the codebook for the largest weight, and keeps the one with the least squared error.
#[inline(always)]
fn int4(weights: &[f32; GROUP]) -> Weights {
    const PLACES: [f32; 8] = [-29.0, -30.5, -32.0, -33.5, -35.5, -38.0, 28.0, 30.5];
    let size = largest(weights);
    let extreme = if weights.iter().fold(false, |found, &weight| found | (weight == size)) { size } else { -size };
    let inverse = invert(extreme);
    let unit: [f32; GROUP] = from_fn(|i| weights[i] * inverse);

    let (mut best_gain, mut best_scale) = (0.0, 0.0);
    for place in PLACES {
        let values = climb(&unit, place, f32::from(INT4[0]), |code| f32::from(INT4[code] - INT4[code - 1]));
        // The least-squares scale for these values, and how much of the weights' energy it explains.
        let (cross, energy) = (dot(&unit, &values), dot(&values, &values));
        if cross * cross > best_gain * energy {
            (best_gain, best_scale) = (cross * cross / energy, cross / energy);
        }
    }
    let scale = half::bf16::from_f32(best_scale * extreme).to_f32();
    let codes = climb(weights, invert(scale), 0.0, |_| 1.0);
    Weights { scale, codes: from_fn(|i| round(codes[i]) as u8) }
}

/// For each `x * factor`: `start`, plus the `step` of each code of [`INT4`] up to the nearest.
#[inline(always)]
fn climb(x: &[f32; GROUP], factor: f32, start: f32, step: impl Fn(usize) -> f32) -> [f32; GROUP] {
    let mut sums = [start; GROUP];
    for code in 1..INT4.len() {
        let (boundary, step) = (f32::from(INT4[code - 1] + INT4[code]) / 2.0, step(code));
        for (sum, x) in sums.iter_mut().zip(x) {
            *sum += if x * factor > boundary { step } else { 0.0 };
        }
    }
    sums
}

#[inline(always)]
fn mxfp4([exponent, codes @ ..]: &[u8; MXFP4_BLOCK_BYTES]) -> Weights {
    let scale = f32::from_bits(u32::from(exponent.saturating_sub(1)) << 23);
    Weights { scale, codes: from_fn(|i| codes[i / 2] >> (4 * (i % 2)) & 15) }
}

#[inline(always)]
fn dot(a: &[f32; GROUP], b: &[f32; GROUP]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = from_fn(|i| sums[i] + a[i] * b[i]);
    }
    let sums: [f32; 4] = from_fn(|i| sums[i] + sums[i + 4]);
    (sums[0] + sums[2]) + (sums[1] + sums[3])
}

/// The largest magnitude, or NaN if there is one, so that it reaches the logits and is noticed.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// 0 for a scale too small to matter, whose inverse would overflow.
#[inline(always)]
fn invert(scale: f32) -> f32 {
    if scale.abs() < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale }
}

/// Adding 1.5 * 2²³ leaves the nearest integer in the low bits. Unlike a cast, this vectorises.
#[inline(always)]
fn round(x: f32) -> i8 {
    (x + 12_582_912.0).to_bits() as i8
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::Dtype;

    fn normal(rng: &mut Rng) -> [f32; GROUP] {
        from_fn(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0)
    }

    fn restored(codebook: Codebook, format: Format, row: &[u8]) -> [f32; GROUP] {
        let Weights { scale, codes } = codebook.weights(format, row, 0);
        assert_eq!(scale.to_bits() & 0xffff, 0, "{scale} is not a bf16 number");
        codes.map(|code| scale * f32::from(codebook.value(code)))
    }

    fn rounded(codebook: Codebook, weights: &[f32]) -> [f32; GROUP] {
        restored(codebook, Format::Float(Dtype::F32), &Dtype::F32.encode(weights))
    }

    #[test]
    fn normal_weights_lose_what_their_bits_imply() {
        // Evenly spaced four-bit codes, scaled by the largest weight, lose 0.086.
        for (codebook, bound) in [(Codebook::Int8, 0.0056), (Codebook::Int4, 0.078)] {
            let rng = &mut Rng::with_seed(1);
            let errors = (0..2000).flat_map(|_| {
                let weights = normal(rng);
                rounded(codebook, &weights).into_iter().zip(weights).map(|(got, weight)| (got - weight).powi(2))
            });
            let error = (errors.sum::<f32>() / (2000 * GROUP) as f32).sqrt();
            assert!(error < bound, "{codebook:?} is off by {error}");
        }
    }

    #[test]
    fn weights_of_any_size_survive_and_nan_is_kept() {
        for codebook in [Codebook::Int8, Codebook::Int4] {
            for size in [0.0, 1e-30, -1e-8, 7e4, -1e30] {
                let got = rounded(codebook, &[size, 0.0, size]);
                assert!((got[0] - size).abs() <= size.abs() / 100.0, "{codebook:?} made {size} into {}", got[0]);
                assert!(got[2] == got[0] && got[1] == 0.0 && got[3..] == [0.0; GROUP - 3]);
            }
            assert!(rounded(codebook, &[1.0, f32::NAN])[0].is_nan());
            assert!(codebook.inputs(&from_fn(|i| if i == 5 { -f32::NAN } else { 1.0 })).scale.is_nan());
        }
    }

    #[test]
    fn mxfp4_loses_nothing() {
        let mut rng = Rng::with_seed(2);
        for exponent in 2..250 {
            let block: [u8; MXFP4_BLOCK_BYTES] = from_fn(|i| if i == 0 { exponent } else { rng.u8(..) });
            assert_eq!(restored(Codebook::Mxfp4, Format::Mxfp4, &block)[..], Format::Mxfp4.decode(&block));
        }
    }

    #[test]
    fn no_inputs_can_overflow_a_16_bit_sum() {
        let mut rng = Rng::with_seed(3);
        for (codebook, span, heaviest) in [(Codebook::Int8, 4, 255), (Codebook::Int4, GROUP, 60)] {
            for _ in 0..20_000 {
                let (size, spread) = (rng.choice([-1e20, -1.0, 0.3, 1e-20]).unwrap(), rng.f32().powi(3) * 3.0);
                let x = from_fn(|_| size * (1.0 - spread * rng.f32()));
                let Inputs { scale, values } = codebook.inputs(&x);
                assert!(x.iter().zip(values).all(|(x, value)| (x - scale * f32::from(value)).abs() <= 0.501 * scale));
                for (values, half) in values.chunks(span).flat_map(|values| [(values, 0), (values, 1)]) {
                    let terms = values.chunks(2).skip(half).step_by(2).flatten().map(|&x| heaviest * i32::from(x));
                    let (positive, negative): (Vec<_>, Vec<_>) = terms.partition(|&term| term > 0);
                    assert!([positive, negative].iter().all(|terms| i16::try_from(terms.iter().sum::<i32>()).is_ok()));
                }
            }
        }
    }
}
