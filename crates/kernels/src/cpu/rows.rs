//! The operations that take one row at a time: norms, scales and gates.

use super::activation::{activate, softcap};
use super::simd::{MAX_LANES, Simd, vectorized};
use crate::{Activation, SegmentNorm};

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
    let mut squares = simd.splat(0.0);
    let vectors = x.chunks_exact(S::LANES);
    let rest: f32 = vectors.remainder().iter().map(|x| x * x).sum();
    for x in vectors {
        squares = simd.mul_add(simd.read(x), simd.read(x), squares);
    }
    1.0 / ((simd.reduce_sum(squares) + rest) / x.len() as f32 + eps).sqrt()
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
            let ups = if ups.len() == S::LANES {
                simd.read(ups)
            } else {
                let mut padded = [0.0; MAX_LANES];
                padded[..ups.len()].copy_from_slice(ups);
                simd.read(&padded)
            };
            let activated = activate(simd, activation, simd.read(gates), ups);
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
