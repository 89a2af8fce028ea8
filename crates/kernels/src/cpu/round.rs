//! Rounds inputs to bytes, with a group in each lane. It does the reference's arithmetic in its order, and gives its bits.

use super::simd::{MAX_LANES, Simd};
use crate::CODE_GROUP;
use crate::input_rounding::InputRounding;

/// An element of each lane's group, for each place in a group.
pub(crate) type Groups<S> = [<S as Simd>::V; CODE_GROUP];

/// Groups side by side, on their way into vectors.
pub(crate) struct Columns([[f32; MAX_LANES]; CODE_GROUP]);

impl Columns {
    pub(crate) const EMPTY: Self = Self([[0.0; MAX_LANES]; CODE_GROUP]);

    #[inline(always)]
    pub(crate) fn set(&mut self, lane: usize, group: &[f32; CODE_GROUP]) {
        self.0.iter_mut().zip(group).for_each(|(lanes, &element)| lanes[lane] = element);
    }

    #[inline(always)]
    pub(crate) fn load<S: Simd>(&self, simd: S) -> Groups<S> {
        let mut vectors = [simd.splat(0.0); CODE_GROUP];
        for (vector, lanes) in vectors.iter_mut().zip(&self.0) {
            *vector = simd.read(lanes);
        }
        vectors
    }
}

/// Replaces inputs with whole numbers, and gives their scales.
#[inline(always)]
pub(crate) fn inputs<S: Simd>(simd: S, rounding: InputRounding, x: &mut Groups<S>) -> S::V {
    let zero = simd.splat(0.0);
    let mut heaviest = zero;
    for run in x.chunks_exact(rounding.run) {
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
    let by_sums = simd.div(heaviest, simd.splat(rounding.sum_limit()));
    let scale = simd.max(by_sums, simd.div(size(simd, extreme(simd, x)), simd.splat(127.0)));
    divide_and_round(simd, x, scale);
    scale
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
