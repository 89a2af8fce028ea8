//! Vectorized activation functions that are built on an exponential.

use std::f32::consts::LOG2_E;

use super::simd::Simd;
use crate::{Activation, Gate};

/// Every gated activation has the form `gate · sigmoid(slope · gate) · up`.
#[inline(always)]
pub(super) fn activate<S: Simd>(simd: S, activation: Activation, gate: S::V, up: S::V) -> S::V {
    // The slopes are negated and converted to base 2, as `exp2` needs them.
    let (gate, slope, up) = match activation {
        Activation::Gate(Gate::SwiGlu) => (gate, simd.splat(-LOG2_E), up),
        Activation::Gate(Gate::ClampedSwiGlu { limit }) => {
            let gate = simd.min(simd.splat(limit), gate);
            let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), up));
            (gate, simd.splat(-Gate::GELU_SLOPE * LOG2_E), simd.add(up, simd.splat(1.0)))
        }
        Activation::GeGlu => {
            let [linear, cubic] = Activation::GELU_COEFFICIENTS;
            let slope = simd.mul_add(simd.mul(gate, gate), simd.splat(-cubic * LOG2_E), simd.splat(-linear * LOG2_E));
            (gate, slope, up)
        }
    };
    let denominator = simd.add(simd.splat(1.0), simd.exp2(simd.mul(gate, slope)));
    simd.mul(simd.div(gate, denominator), up)
}

/// The exact GELU of several vectors, to within 2·10⁻⁷. It is computed as `max(x, 0) - |x| · Φ(-|x|)`.
#[inline(always)]
pub(super) fn gelu_each<S: Simd, const N: usize>(simd: S, x: [S::V; N]) -> [S::V; N] {
    /// Beyond this, `|x| · Φ(-|x|)` is below 10⁻⁸.
    const LARGEST: f32 = 6.0;
    /// A minimax polynomial for `log₂ Φ(-|x|)` up to `LARGEST`, highest power first.
    const COEFFICIENTS: [f32; 7] =
        [3.309_285_6e-5, -7.692_201e-4, 8.080_718e-3, -5.341_210_6e-2, -0.458_770_96, -1.151_201_7, -0.999_993_1];
    let zero = simd.splat(0.0);
    let mut sizes = x;
    for size in &mut sizes {
        *size = simd.min(simd.splat(LARGEST), simd.max(simd.sub(zero, *size), *size));
    }
    let mut exponents = [simd.splat(COEFFICIENTS[0]); N];
    for &coefficient in &COEFFICIENTS[1..] {
        for i in 0..N {
            exponents[i] = simd.in_order(simd.mul_add(exponents[i], sizes[i], simd.splat(coefficient)));
        }
    }
    let mut y = simd.exp2_each(exponents);
    for i in 0..N {
        y[i] = simd.sub(simd.max(zero, x[i]), simd.mul(sizes[i], y[i]));
    }
    y
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(simd: S, x: S::V) -> S::V {
    let one = simd.splat(1.0);
    simd.div(one, simd.add(one, simd.exp2(simd.mul(x, simd.splat(-LOG2_E)))))
}

#[inline(always)]
pub(super) fn silu<S: Simd>(simd: S, x: S::V) -> S::V {
    activate(simd, Activation::Gate(Gate::SwiGlu), x, simd.splat(1.0))
}

/// `cap · tanh(x / cap)`, by way of `tanh(y) = 2 · sigmoid(2y) - 1`.
#[inline(always)]
pub(super) fn softcap<S: Simd>(simd: S, x: S::V, cap: f32) -> S::V {
    let sigmoid = sigmoid(simd, simd.mul(x, simd.splat(2.0 / cap)));
    let capped = simd.mul_add(sigmoid, simd.splat(2.0 * cap), simd.splat(-cap));
    // `x - x` is 0 for a finite `x` and NaN otherwise, so a non-finite logit stays non-finite.
    simd.add(capped, simd.sub(x, x))
}
