//! The functions of one vector that are built on an exponential.

use std::f32::consts::LOG2_E;

use super::simd::Simd;
use crate::{Activation, Gate};

/// Every gated activation has the form `gate · sigmoid(slope · gate) · up`.
#[inline(always)]
pub(super) fn activate<S: Simd>(simd: S, activation: Activation, gate: S::V, up: S::V) -> S::V {
    // The slopes are negated and in units of log 2, as the exponential takes them.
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
    // A number less itself is 0 unless it is not finite, so a broken logit stays broken.
    simd.add(capped, simd.sub(x, x))
}
