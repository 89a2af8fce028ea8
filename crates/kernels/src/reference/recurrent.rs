//! The reference's recurrent layers, one token at a time.

use super::arithmetic::{dot, rms_norm, sigmoid};
use crate::recurrent::L2_NORM_EPS;
use crate::{Convolution, ConvolutionKind, GatedNorm, Recurrence, UpdateRule};

/// One token's outputs. `history` is `[tap][channel]`, oldest first, and gains this token's inputs.
pub(super) fn convolve(convolution: &Convolution<Vec<f32>>, x: &[f32], history: &mut [f32], out: &mut [f32]) {
    let Convolution { weight, bias, channels, taps, first_column, kind, .. } = convolution;
    for (channel, out) in out.iter_mut().enumerate() {
        let input = match *kind {
            ConvolutionKind::Silu => x[first_column + channel],
            ConvolutionKind::Gated { input_gate, .. } => x[first_column + channel] * x[input_gate + channel],
        };
        let mut window: Vec<f32> = (0..taps - 1).map(|tap| history[tap * channels + channel]).collect();
        window.push(input);
        let weights: Vec<f32> = (0..*taps).map(|tap| weight[tap * channels + channel]).collect();
        let sum = dot(&window, &weights) + f64::from(bias[channel]);
        *out = match *kind {
            ConvolutionKind::Silu => silu(sum) as f32,
            ConvolutionKind::Gated { output_gate, .. } => sum as f32 * x[output_gate + channel],
        };
        for (tap, &input) in window[1..].iter().enumerate() {
            history[tap * channels + channel] = input;
        }
    }
}

/// One token's outputs. `state` is `[value head][value_dim][key_dim]`.
pub(super) fn recur(recurrence: &Recurrence<Vec<f32>>, qkv: &[f32], gates: &[f32], state: &mut [f32], out: &mut [f32]) {
    let heads = recurrence.heads;
    let [queries, keys, values] = recurrence.columns().map(|columns| &qkv[columns]);
    for head in 0..heads.value {
        let own = |all: &[f32]| all[heads.key_head_of(head) * heads.key_dim..][..heads.key_dim].to_vec();
        let mut query = own(queries);
        let mut key = own(keys);
        let mut time_step =
            softplus(f64::from(gates[recurrence.time_step_column + head] + recurrence.time_step_bias[head]));
        match recurrence.rule {
            UpdateRule::Delta { .. } => {
                normalize(&mut query, 1.0 / (heads.key_dim as f64).sqrt());
                normalize(&mut key, 1.0);
            }
            UpdateRule::Mamba2 { time_step_limit: [least, most], .. } => {
                time_step = time_step.max(least.into()).min(most.into());
            }
        }
        let decay = (-f64::from(recurrence.decay_rate[head]) * time_step).exp();

        for column in head * heads.value_dim..(head + 1) * heads.value_dim {
            let state = &mut state[column * heads.key_dim..][..heads.key_dim];
            let value = f64::from(values[column]);
            let (update, skipped) = match &recurrence.rule {
                UpdateRule::Delta { beta_column } => {
                    let remembered = decay * dot(state, &key);
                    (sigmoid(gates[beta_column + head].into()) * (value - remembered), 0.0)
                }
                UpdateRule::Mamba2 { skip, .. } => (time_step * value, f64::from(skip[head]) * value),
            };
            for (state, &key) in state.iter_mut().zip(&key) {
                *state = (decay * f64::from(*state) + f64::from(key) * update) as f32;
            }
            out[column] = (dot(state, &query) + skipped) as f32;
        }
    }
}

pub(super) fn gated_norm(norm: &GatedNorm<Vec<f32>>, gates: &[f32], x: &mut [f32]) {
    let gate = |x: &mut [f32]| {
        for (x, &gate) in x.iter_mut().zip(&gates[norm.first_gate..]) {
            *x *= silu(gate.into()) as f32;
        }
    };
    if norm.gates_first {
        gate(x);
    }
    for (segment, weight) in x.chunks_mut(norm.width).zip(norm.weight.chunks(norm.width)) {
        segment.copy_from_slice(&rms_norm(segment, weight, norm.eps));
    }
    if !norm.gates_first {
        gate(x);
    }
}

/// Scales `x` to this length.
fn normalize(x: &mut [f32], length: f64) {
    let factor = length / (dot(x, x) + f64::from(L2_NORM_EPS)).sqrt();
    for x in x {
        *x = (f64::from(*x) * factor) as f32;
    }
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
