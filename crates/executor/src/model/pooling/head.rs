//! From the hidden states of an input's tokens to its vector.
//!
//! The device pools the rows. The few small layers after that take one vector for each input, so they run on the host, in f32.

use hilt_kernels::{Reduction, RowPool, gelu};
use serde::Deserialize;

use crate::PoolingInput;

/// How token states are pooled. The variants have sentence-transformers' names.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) enum PoolingMode {
    #[serde(rename = "cls")]
    Cls,
    #[serde(rename = "lasttoken")]
    LastToken,
    #[serde(rename = "max")]
    Max,
    #[serde(rename = "mean")]
    Mean,
    /// The sum, divided by the square root of the number of tokens.
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    /// Each token counts as much as its position, from 1.
    #[serde(rename = "weightedmean")]
    WeightedMean,
}

#[derive(Clone, Copy)]
pub(super) enum Nonlinearity {
    Tanh,
    Relu,
    Gelu,
    Sigmoid,
    Silu,
}

/// What is done to a pooled vector.
pub(super) enum HeadLayer {
    /// `weights` is `[outputs][inputs]`, and `bias` has one for each output.
    Linear {
        weights: Vec<f32>,
        bias: Vec<f32>,
    },
    Activation(Nonlinearity),
    LayerNorm {
        weight: Vec<f32>,
        bias: Vec<f32>,
        eps: f32,
    },
    Normalize,
    Truncate(usize),
}

pub(crate) struct PoolingHead {
    /// The pooling modes, whose results are concatenated in this order.
    pub(super) modes: Vec<PoolingMode>,
    pub(super) includes_prompt: bool,
    /// If set, tokens with this id at the end of an input are not pooled.
    pub(super) padding_token: Option<u32>,
    pub(super) layers: Vec<HeadLayer>,
    /// The length of a vector after the layers so far.
    pub(super) dimensions: usize,
}

impl PoolingHead {
    /// A head with no layers yet, for a model whose residual stream is `hidden` wide.
    pub(super) fn new(modes: Vec<PoolingMode>, hidden: usize) -> Self {
        Self { dimensions: modes.len() * hidden, modes, includes_prompt: true, padding_token: None, layers: Vec::new() }
    }

    pub(super) fn push_linear(&mut self, weights: Vec<f32>, bias: Option<Vec<f32>>) {
        self.dimensions = weights.len() / self.dimensions;
        self.layers.push(HeadLayer::Linear { weights, bias: bias.unwrap_or_else(|| vec![0.0; self.dimensions]) });
    }

    pub(crate) fn dimensions(&self) -> usize {
        self.dimensions
    }

    pub(crate) fn is_normalized(&self) -> bool {
        matches!(self.layers.last(), Some(HeadLayer::Normalize))
    }

    /// Whether it needs the hidden state of only one token of each input.
    pub(crate) fn needs_one_row(&self) -> bool {
        matches!(self.modes[..], [PoolingMode::Cls | PoolingMode::LastToken])
    }

    /// What the device is to pool for one input. Rows are counted from the input's first token.
    pub(crate) fn pools(&self, input: &PoolingInput) -> impl Iterator<Item = RowPool> {
        let is_real = |token: &u32| Some(*token) != self.padding_token;
        let end = input.tokens.iter().rposition(is_real).map_or(1, |last| last + 1);
        // An input that is all prompt keeps its last token.
        let start = if self.includes_prompt { 0 } else { input.prompt_len.min(end - 1) };
        self.modes.iter().map(move |mode| {
            let (rows, reduction) = match mode {
                PoolingMode::Cls => (start..start + 1, Reduction::Mean),
                PoolingMode::LastToken => (end - 1..end, Reduction::Mean),
                PoolingMode::Max => (start..end, Reduction::Max),
                PoolingMode::Mean | PoolingMode::MeanSqrtLen => (start..end, Reduction::Mean),
                PoolingMode::WeightedMean => (start..end, Reduction::WeightedMean { first_weight: start + 1 }),
            };
            RowPool { rows, reduction }
        })
    }

    /// Gives an input's vector, from the results of its [`pools`](Self::pools).
    pub(crate) fn finish(&self, input: &PoolingInput, pooled: &[f32]) -> Vec<f32> {
        let mut x = pooled.to_vec();
        let parts = x.chunks_exact_mut(pooled.len() / self.modes.len());
        for ((part, &mode), pool) in parts.zip(&self.modes).zip(self.pools(input)) {
            if mode == PoolingMode::MeanSqrtLen {
                scale(part, (pool.rows.len() as f32).sqrt());
            }
        }
        let skipped = usize::from(input.skips_normalization && self.is_normalized());
        for layer in &self.layers[..self.layers.len() - skipped] {
            layer.apply(&mut x);
        }
        x
    }
}

impl HeadLayer {
    fn apply(&self, x: &mut Vec<f32>) {
        match self {
            Self::Linear { weights, bias } => {
                *x = weights.chunks_exact(x.len()).zip(bias).map(|(row, bias)| dot(row, x) + bias).collect();
            }
            Self::Activation(activation) => {
                for x in x {
                    *x = activation.apply(*x);
                }
            }
            Self::LayerNorm { weight, bias, eps } => {
                let mean = x.iter().sum::<f32>() / x.len() as f32;
                let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / x.len() as f32;
                for ((x, weight), bias) in x.iter_mut().zip(weight).zip(bias) {
                    *x = (*x - mean) / (variance + eps).sqrt() * weight + bias;
                }
            }
            Self::Normalize => normalize(x),
            Self::Truncate(len) => x.truncate(*len),
        }
    }
}

impl Nonlinearity {
    fn apply(self, x: f32) -> f32 {
        match self {
            Self::Tanh => x.tanh(),
            Self::Relu => x.max(0.0),
            Self::Gelu => gelu(x.into()) as f32,
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Silu => x / (1.0 + (-x).exp()),
        }
    }
}

/// Scales a vector to a length of 1. As in PyTorch, one that is all zeros stays so.
pub fn normalize(x: &mut [f32]) {
    let length = dot(x, x).sqrt();
    scale(x, 1.0 / length.max(1e-12));
}

fn scale(x: &mut [f32], factor: f32) {
    for x in x {
        *x *= factor;
    }
}

/// The dot product of two slices of the same length. It uses separate sums in a fixed order, which can be vectorized.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
