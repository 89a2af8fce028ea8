//! Quantization, with a group in each lane. It does the reference's arithmetic in its order, and gives its bits.

use super::simd::Simd;
use crate::quantize::{Codebook, GROUP, INT4, INT4_PLACES};

/// An element of each lane's group, for each place in a group.
pub(crate) type Groups<S> = [<S as Simd>::V; GROUP];

/// Replaces inputs with whole numbers, and gives their scales.
#[inline(always)]
pub(crate) fn inputs<S: Simd>(simd: S, codebook: Codebook, x: &mut Groups<S>) -> S::V {
    let zero = simd.splat(0.0);
    let mut heaviest = zero;
    for run in x.chunks_exact(codebook.run()) {
        let mut sums = [zero; 4];
        for step in run.as_chunks::<4>().0 {
            for (index, &x) in step.iter().enumerate() {
                let [positive, negative] = &mut sums.as_chunks_mut().0[index / 2];
                (*positive, *negative) =
                    (simd.add(*positive, simd.max(x, zero)), simd.sub(*negative, simd.min(x, zero)));
            }
        }
        for sum in sums {
            heaviest = simd.max(heaviest, sum);
        }
    }
    let by_sums = simd.div(heaviest, simd.splat(codebook.sum_limit()));
    let scale = simd.max(by_sums, simd.div(size(simd, extreme(simd, x)), simd.splat(127.0)));
    divide_and_round(simd, x, scale);
    scale
}

/// Replaces weights with their codes, and gives their scales.
#[inline(always)]
pub(crate) fn weights<S: Simd>(simd: S, codebook: Codebook, weights: &mut Groups<S>) -> S::V {
    let extreme = extreme(simd, weights);
    if codebook == Codebook::Int8 {
        let scale = to_bf16(simd, simd.div(size(simd, extreme), simd.splat(127.0)));
        divide_and_round(simd, weights, scale);
        return scale;
    }

    let zero = simd.splat(0.0);
    let inverse = invert(simd, extreme);
    let mut best_gain = zero;
    let mut best_scale = zero;
    for place in INT4_PLACES {
        let mut cross = zero;
        let mut energy = zero;
        for &weight in &*weights {
            let unit = simd.mul(weight, inverse);
            let value = nearest(simd, simd.mul(unit, simd.splat(place)), const { &floats(INT4) });
            (cross, energy) = (simd.add(cross, simd.mul(unit, value)), simd.add(energy, simd.mul(value, value)));
        }
        let scale = simd.div(cross, energy);
        let gain = simd.mul(cross, scale);
        best_scale = simd.if_greater(gain, best_gain, scale, best_scale);
        best_gain = simd.max(gain, best_gain);
    }
    let scale = to_bf16(simd, simd.mul(best_scale, extreme));
    let inverse = invert(simd, scale);
    for weight in weights {
        const CODES: [f32; 16] = floats([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
        *weight = nearest(simd, simd.mul(*weight, inverse), &CODES);
    }
    scale
}

const fn floats(integers: [i8; 16]) -> [f32; 16] {
    let (mut floats, mut index) = ([0.0; 16], 0);
    while index < 16 {
        floats[index] = integers[index] as f32;
        index += 1;
    }
    floats
}

/// The entry of `results` for the value of [`INT4`] that is nearest `x`.
#[inline(always)]
fn nearest<S: Simd>(simd: S, x: S::V, results: &[f32; 16]) -> S::V {
    let mut result = simd.splat(results[0]);
    for code in 1..INT4.len() {
        let boundary = simd.splat(f32::from(INT4[code - 1] + INT4[code]) / 2.0);
        result = simd.if_greater(x, boundary, simd.splat(results[code]), result);
    }
    result
}

#[inline(always)]
fn extreme<S: Simd>(simd: S, x: &Groups<S>) -> S::V {
    let zero = simd.splat(0.0);
    let mut high = zero;
    let mut low = zero;
    let mut fault = zero;
    for &x in x {
        (high, low, fault) = (simd.max(x, high), simd.min(x, low), simd.add(fault, simd.sub(x, x)));
    }
    simd.add(simd.if_greater(simd.sub(zero, low), high, low, high), fault)
}

#[inline(always)]
fn size<S: Simd>(simd: S, x: S::V) -> S::V {
    simd.max(x, simd.sub(simd.splat(0.0), x))
}

#[inline(always)]
fn invert<S: Simd>(simd: S, x: S::V) -> S::V {
    simd.if_greater(size(simd, x), simd.splat(f32::MIN_POSITIVE), simd.div(simd.splat(1.0), x), simd.splat(0.0))
}

#[inline(always)]
fn divide_and_round<S: Simd>(simd: S, x: &mut Groups<S>, scale: S::V) {
    let inverse = invert(simd, scale);
    for x in x {
        *x = simd.round(simd.mul(*x, inverse));
    }
}

#[inline(always)]
fn to_bf16<S: Simd>(simd: S, x: S::V) -> S::V {
    let mut lanes = [0.0; super::simd::MAX_LANES];
    simd.write(&mut lanes, x);
    lanes[..S::LANES].iter_mut().for_each(|lane| *lane = half::bf16::from_f32(*lane).to_f32());
    simd.read(&lanes)
}
