//! The operations that take one row at a time: norms, scales, gates and pooling.

use super::activation::{activate, gelu_each, sigmoid, silu, softcap};
use super::memory::Buffer;
use super::simd::{MAX_LANES, Simd, vectorized};
use crate::{Activation, GatedNorm, LayerNorm, RowPool, SegmentNorm};

pub(super) fn rms_norm<S: Simd>(simd: S, x: &mut [f32], weight: &[f32], eps: f32) {
    vectorized!(simd, {
        let inverse = inverse_rms(simd, x, eps);
        for (x, weight) in x.iter_mut().zip(weight) {
            *x = *x * inverse * weight;
        }
    });
}

/// `x` and `out` are rows with their padding.
pub(super) fn layer_norm<S: Simd>(simd: S, x: &[f32], norm: &LayerNorm<Vec<f32>>, out: &mut [f32]) {
    vectorized!(simd, {
        // The padding is zero, so it adds nothing to the sum.
        let mut sums = simd.splat(0.0);
        for x in x.chunks_exact(S::LANES) {
            sums = simd.add(sums, simd.read(x));
        }
        let out = &mut out[..norm.weight.len()];
        let mean = simd.reduce_sum(sums) / out.len() as f32;
        for (out, x) in out.iter_mut().zip(x) {
            *out = x - mean;
        }
        let inverse = inverse_rms(simd, out, norm.eps);
        for ((out, weight), bias) in out.iter_mut().zip(&norm.weight).zip(&norm.bias) {
            *out = *out * inverse * weight + bias;
        }
    });
}

/// `x` and `ups` are rows with their padding, which is a multiple of two vectors.
pub(super) fn gelu<S: Simd>(simd: S, x: &mut [f32], ups: Option<&[f32]>) {
    vectorized!(simd, {
        let mut fours = x.chunks_exact_mut(4 * S::LANES);
        for x in &mut fours {
            gelu_in_place::<S, 4>(simd, x);
        }
        for x in fours.into_remainder().chunks_exact_mut(2 * S::LANES) {
            gelu_in_place::<S, 2>(simd, x);
        }
        for (x, up) in x.iter_mut().zip(ups.unwrap_or_default()) {
            *x *= up;
        }
    });
}

#[inline(always)]
fn gelu_in_place<S: Simd, const N: usize>(simd: S, x: &mut [f32]) {
    let mut vectors = [simd.splat(0.0); N];
    for (vector, x) in vectors.iter_mut().zip(x.chunks_exact(S::LANES)) {
        *vector = simd.read(x);
    }
    for (y, x) in gelu_each(simd, vectors).into_iter().zip(x.chunks_exact_mut(S::LANES)) {
        simd.write(x, y);
    }
}

pub(super) fn add<S: Simd>(simd: S, x: &[f32], out: &mut [f32]) {
    vectorized!(simd, {
        for (out, x) in out.iter_mut().zip(x) {
            *out += x;
        }
    });
}

/// `out` is all zeros, and has no padding. Rows are taken in order, so the result does not depend on the rest of the batch.
pub(super) fn pool<S: Simd>(simd: S, x: &Buffer, pool: &RowPool, out: &mut [f32]) {
    vectorized!(simd, {
        let Some([first_weight, step]) = pool.reduction.weights() else {
            out.fill(f32::NEG_INFINITY);
            for row in pool.rows.clone() {
                for (out, &x) in out.iter_mut().zip(x.row(row)) {
                    *out = out.max(x);
                }
            }
            return;
        };
        let weights = (0..pool.rows.len()).map(|index| first_weight + index * step);
        let total = weights.clone().sum::<usize>() as f32;
        for (row, weight) in pool.rows.clone().zip(weights) {
            let share = weight as f32 / total;
            for (out, x) in out.iter_mut().zip(x.row(row)) {
                *out += x * share;
            }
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

/// The dot product of two slices of the same length.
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
pub(super) fn read_padded<S: Simd>(simd: S, values: &[f32]) -> S::V {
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

/// `x` is a row with its padding.
pub(super) fn gelu_tanh<S: Simd>(simd: S, x: &mut [f32]) {
    vectorized!(simd, {
        for x in x.chunks_exact_mut(S::LANES) {
            let activated = activate(simd, Activation::GeGlu, simd.read(x), simd.splat(1.0));
            simd.write(x, activated);
        }
    });
}

pub(super) fn clamp<S: Simd>(simd: S, x: &[f32], [least, greatest]: [f32; 2], out: &mut [f32]) {
    vectorized!(simd, {
        for (out, x) in out.iter_mut().zip(x) {
            *out = x.clamp(least, greatest);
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
