//! The operations that take one row at a time: norms, scales and gates.

use super::activation::{activate, sigmoid, silu, softcap};
use super::simd::{MAX_LANES, Simd, vectorized};
use crate::{Activation, GatedNorm, SegmentNorm};

pub(super) fn rms_norm<S: Simd>(simd: S, x: &mut [f32], weight: &[f32], eps: f32) {
    vectorized!(simd, {
        let inverse = inverse_rms(simd, x, eps);
        for (x, weight) in x.iter_mut().zip(weight) {
            *x = *x * inverse * weight;
        }
    });
}

/// `out = (out + norm(x)) * scale`.
pub(super) fn add_norm<S: Simd>(simd: S, x: &[f32], norm: &SegmentNorm<Vec<f32>>, scale: f32, out: &mut [f32]) {
    vectorized!(simd, {
        for (x, out) in x.chunks_exact(norm.width).zip(out.chunks_exact_mut(norm.width)) {
            let inverse = inverse_rms(simd, x, norm.eps);
            for ((out, x), weight) in out.iter_mut().zip(x).zip(&norm.weight) {
                *out = (*out + x * inverse * weight) * scale;
            }
        }
    });
}

/// `1 / sqrt(mean(x²) + eps)`.
#[inline(always)]
fn inverse_rms<S: Simd>(simd: S, x: &[f32], eps: f32) -> f32 {
    1.0 / (dot(simd, x, x) / x.len() as f32 + eps).sqrt()
}

/// Both have the same length.
#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let a = a.chunks_exact(S::LANES);
    let b = b.chunks_exact(S::LANES);
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(a, b)| a * b).sum();
    let mut sums = simd.splat(0.0);
    for (a, b) in a.zip(b) {
        sums = simd.mul_add(simd.read(a), simd.read(b), sums);
    }
    simd.reduce_sum(sums) + rest
}

/// `x` is a row with its padding. `gates` has one for each column, and no padding.
pub(super) fn gated_norm<S: Simd>(simd: S, x: &mut [f32], gates: &[f32], norm: &GatedNorm<Vec<f32>>) {
    let gate = |x: &mut [f32]| {
        vectorized!(simd, {
            for (x, gates) in x.chunks_exact_mut(S::LANES).zip(gates.chunks(S::LANES)) {
                let gated = simd.mul(simd.read(x), silu(simd, read_padded(simd, gates)));
                simd.write(x, gated);
            }
        });
    };
    if norm.gates_first {
        gate(x);
    }
    for (segment, weight) in x.chunks_exact_mut(norm.width).zip(norm.weight.chunks_exact(norm.width)) {
        rms_norm(simd, segment, weight, norm.eps);
    }
    if !norm.gates_first {
        gate(x);
    }
}

/// `x` is a row of `width` columns with its padding. `gates` has no padding.
pub(super) fn sigmoid_gate<S: Simd>(simd: S, x: &mut [f32], width: usize, gates: &[f32]) {
    vectorized!(simd, {
        if gates.len() == width {
            for (x, gates) in x.chunks_exact_mut(S::LANES).zip(gates.chunks(S::LANES)) {
                let gated = simd.mul(simd.read(x), sigmoid(simd, read_padded(simd, gates)));
                simd.write(x, gated);
            }
        } else {
            for (columns, gate) in x.chunks_exact_mut(width / gates.len()).zip(gates) {
                scale(simd, columns, 1.0 / (1.0 + (-gate).exp()));
            }
        }
    });
}

/// `x` is a whole number of vectors.
pub(super) fn relu_squared<S: Simd>(simd: S, x: &mut [f32]) {
    vectorized!(simd, {
        for x in x.chunks_exact_mut(S::LANES) {
            let positive = simd.max(simd.splat(0.0), simd.read(x));
            simd.write(x, simd.mul(positive, positive));
        }
    });
}

/// Reads up to a whole vector. The lanes past the end of `values` are zero.
#[inline(always)]
fn read_padded<S: Simd>(simd: S, values: &[f32]) -> S::V {
    if values.len() == S::LANES {
        return simd.read(values);
    }
    let mut padded = [0.0; MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    simd.read(&padded)
}

pub(super) fn scale<S: Simd>(simd: S, x: &mut [f32], factor: f32) {
    vectorized!(simd, {
        for x in x.iter_mut() {
            *x *= factor;
        }
    });
}

/// `gates = activation(gates, ups)`. `gates` is a row with its padding, and `ups` has no padding.
pub(super) fn apply_gate<S: Simd>(simd: S, gates: &mut [f32], activation: Activation, ups: &[f32]) {
    vectorized!(simd, {
        for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks(S::LANES)) {
            let activated = activate(simd, activation, simd.read(gates), read_padded(simd, ups));
            simd.write(gates, activated);
        }
    });
}

/// Caps a whole number of vectors of logits.
pub(super) fn softcap_logits<S: Simd>(simd: S, logits: &mut [f32], cap: f32) {
    vectorized!(simd, {
        for logits in logits.chunks_exact_mut(S::LANES) {
            let capped = softcap(simd, simd.read(logits), cap);
            simd.write(logits, capped);
        }
    });
}
