//! Quantizes inputs to bytes, with one group in each SIMD lane. It does the reference's arithmetic in the same order,
//! so the results are bit-identical.

use super::simd::{MAX_LANES, Simd};
use super::tile::unrolled;
use crate::CODE_GROUP;
use crate::input_rounding::InputRounding;

/// An element of each lane's group, for each place in a group.
pub(crate) type Groups<S> = [<S as Simd>::V; CODE_GROUP];

/// Puts each of the first groups in a lane.
#[inline(always)]
pub(crate) fn load<S: Simd>(simd: S, by_lane: &[[f32; CODE_GROUP]; MAX_LANES]) -> Groups<S> {
    let mut groups = [simd.splat(0.0); CODE_GROUP];
    for (square, vectors) in groups.chunks_exact_mut(S::LANES).enumerate() {
        let columns = simd.read_columns(&by_lane.as_flattened()[square * S::LANES..], CODE_GROUP);
        vectors.copy_from_slice(&columns[..S::LANES]);
    }
    groups
}

/// [`crate::hadamard::rotate`].
#[inline(always)]
pub(crate) fn rotate<S: Simd>(simd: S, x: &mut Groups<S>) {
    unrolled!(for distance in [16, 8, 4, 2, 1] {
        for pair in 0..CODE_GROUP / 2 {
            let first = pair / distance * 2 * distance + pair % distance;
            let (a, b) = (x[first], x[first + distance]);
            (x[first], x[first + distance]) = (simd.add(a, b), simd.sub(a, b));
        }
    });
}

/// Replaces inputs with whole numbers, and gives their scales.
#[inline(always)]
pub(crate) fn inputs<S: Simd>(simd: S, rounding: InputRounding, x: &mut Groups<S>) -> S::V {
    let mut scale = simd.div(size(simd, extreme(simd, x)), simd.splat(127.0));
    if let Some(limit) = rounding.sum_limit() {
        scale = simd.max(simd.div(heaviest_sum(simd, rounding.run, x), simd.splat(limit)), scale);
    }
    divide_and_round(simd, x, scale);
    scale
}

/// The most that the positive or the negative inputs of any 16-bit sum add up to.
#[inline(always)]
fn heaviest_sum<S: Simd>(simd: S, run: usize, x: &Groups<S>) -> S::V {
    let zero = simd.splat(0.0);
    let mut heaviest = zero;
    for run in x.chunks_exact(run) {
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
    heaviest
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
