//! The reference's arithmetic on single rows.

use std::f64::consts::FRAC_2_PI;

use crate::{Activation, Gate, SegmentNorm};

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub(crate) fn activate(activation: Activation, gate: f64, up: f64) -> f64 {
    match activation {
        Activation::Gate(Gate::SwiGlu) => gate * sigmoid(gate) * up,
        Activation::Gate(Gate::ClampedSwiGlu { limit }) => {
            let gate = gate.min(limit.into());
            let up = up.clamp((-limit).into(), limit.into());
            gate * sigmoid(f64::from(Gate::GELU_SLOPE) * gate) * (up + 1.0)
        }
        Activation::GeGlu => {
            let inner = FRAC_2_PI.sqrt() * (gate + 0.044_715 * gate.powi(3));
            0.5 * gate * (1.0 + inner.tanh()) * up
        }
    }
}

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / total).collect()
}

pub(super) fn rms_norm(x: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let rms = (dot(x, x) / x.len() as f64 + f64::from(eps)).sqrt();
    x.iter().zip(weight).map(|(&x, &weight)| (f64::from(x) / rms * f64::from(weight)) as f32).collect()
}

pub(super) fn norm_segments(x: &[f32], norm: &SegmentNorm<Vec<f32>>) -> Vec<f32> {
    x.chunks(norm.width).flat_map(|segment| rms_norm(segment, &norm.weight, norm.eps)).collect()
}

/// The cosines, and then the sines.
pub(super) fn rope_angles(position: usize, frequencies: &[f32], scale: f32) -> Vec<f32> {
    let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * scale).collect()
}

/// Rotates as many of a head's leading elements as there are angles.
pub(super) fn rotate(head: &mut [f32], angles: &[f32]) {
    let half = angles.len() / 2;
    for i in 0..half {
        let a = head[i];
        let b = head[i + half];
        let cos = angles[i];
        let sin = angles[i + half];
        (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
    }
}

/// The indices of `values`, largest first. Ties go to the lower index.
pub(super) fn ranked(values: &[f32]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    indices
}

pub(super) fn relu_squared(x: &mut [f32]) {
    for x in x {
        *x = if *x < 0.0 { 0.0 } else { *x * *x };
    }
}
