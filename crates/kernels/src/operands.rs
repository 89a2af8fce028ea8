//! Small types that a [`Device`](crate::Device) is handed, or describes itself with.

use std::ops::Range;

use crate::Heads;

/// The ways in which a device may round the operands of its linear layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rounding {
    /// Whether 16-bit weights and their inputs become scaled 16-bit integers. It does not apply to bf16 weights on a device
    /// whose [`precision`](crate::Device::precision) is bf16.
    pub multiplies_in_int16: bool,
    /// Whether the inputs of integer weights use the whole range of a byte. Otherwise they leave room for 16-bit sums.
    pub has_full_range_bytes: bool,
    /// Whether weights that are rounded to `int8` as they load go through a Hadamard transform, with their inputs.
    pub rotates_int8: bool,
    /// Whether a layer whose weights are all in FP8, with scales for whole rows or for multiples of 128 inputs, rounds its
    /// inputs to FP8 too. Their scales are powers of two.
    pub multiplies_in_fp8: bool,
    /// Whether the common encodings in 4 and 8 bits have their scales and mins rounded to bf16, as their weights are.
    pub rounds_scales: bool,
}

/// How one layer's attention departs from the plain causal kind.
pub struct AttentionOptions<V> {
    /// A token sees only this many positions, its own included. Not 0.
    pub window: Option<usize>,
    /// For each query head, a score that takes part in the softmax but has no value.
    pub sinks: Option<V>,
}

impl<V> AttentionOptions<V> {
    /// Neither a window nor sinks.
    pub const PLAIN: Self = Self { window: None, sinks: None };

    /// The positions that the token at `position` sees.
    #[inline(always)]
    pub(crate) fn visible(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1
    }
}

/// An RMS norm that takes each run of `width` columns by itself, such as each head of a row.
pub struct SegmentNorm<V> {
    /// One for each column of a segment. All segments have the same.
    pub weight: V,
    /// The columns in a segment.
    pub width: usize,
    /// Added to the mean of the squares.
    pub eps: f32,
}

/// Sharpens attention far into a sequence, as Llama 4 and Ministral 3 do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    /// How fast the factor grows.
    pub beta: f32,
    /// The factor changes once in this many positions. Not 0.
    pub interval: u32,
}

impl QueryScaling {
    /// `1 + beta * ln(1 + floor(position / interval))`.
    pub fn factor(self, position: usize) -> f32 {
        let intervals = position / self.interval as usize;
        1.0 + self.beta * (intervals as f32).ln_1p()
    }
}

/// The bounds on every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepLimits {
    /// Tokens, and picks.
    pub rows: usize,
    /// Sequences.
    pub sequences: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// The attention heads.
    pub heads: Heads,
    /// The inputs of the output head.
    pub hidden: usize,
    /// Its outputs.
    pub vocab: usize,
}
