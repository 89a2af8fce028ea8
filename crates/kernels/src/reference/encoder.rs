//! The operations of an encoder.

use super::arithmetic::{dot, softmax};
use crate::{BidirectionalAttention, LayerNorm, RowPool};

pub(super) fn layer_norm(x: &[f32], norm: &LayerNorm<Vec<f32>>) -> Vec<f32> {
    let mean = x.iter().copied().map(f64::from).sum::<f64>() / x.len() as f64;
    let centered: Vec<f64> = x.iter().map(|&x| f64::from(x) - mean).collect();
    let variance = centered.iter().map(|x| x * x).sum::<f64>() / x.len() as f64;
    let deviation = (variance + f64::from(norm.eps)).sqrt();
    let scale = |(i, x): (usize, &f64)| x / deviation * f64::from(norm.weight[i]) + f64::from(norm.bias[i]);
    centered.iter().enumerate().map(scale).map(|y| y as f32).collect()
}

/// The output of the token at `position`. `qkv` has the rows of its sequence.
pub(super) fn attend(qkv: &[Vec<f32>], position: usize, shape: BidirectionalAttention) -> Vec<f32> {
    let visible = &qkv[shape.visible(position..position + 1, qkv.len())];
    let mut out = Vec::new();
    for head in 0..shape.heads {
        let [query, key, value] = [0, 1, 2].map(|part| part * shape.width() + head * shape.dim);
        let query = &qkv[position][query..][..shape.dim];
        let scores = visible.iter().map(|row| dot(query, &row[key..][..shape.dim]) / (shape.dim as f64).sqrt());
        let weights = softmax(&scores.collect::<Vec<_>>());
        for column in value..value + shape.dim {
            out.push(
                weights.iter().zip(visible).map(|(weight, row)| weight * f64::from(row[column])).sum::<f64>() as f32
            );
        }
    }
    out
}

pub(super) fn pool(x: &[Vec<f32>], pool: &RowPool) -> Vec<f32> {
    let rows = &x[pool.rows.clone()];
    let reduce = |column: usize| {
        let values = rows.iter().map(|row| f64::from(row[column]));
        let Some([first, step]) = pool.reduction.weights() else { return values.fold(f64::NEG_INFINITY, f64::max) };
        let weights = (0..rows.len()).map(|index| (first + index * step) as f64);
        values.zip(weights.clone()).map(|(value, weight)| value * weight).sum::<f64>() / weights.sum::<f64>()
    };
    (0..rows[0].len()).map(|column| reduce(column) as f32).collect()
}
