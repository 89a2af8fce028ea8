//! A softmax that is computed a span at a time.
//!
//! A row's running softmax is called a "partial". It holds an integer upper bound on the scores, the sum of the
//! weights, and from [`VALUES`] on the weighted sum of values. Scores are in base 2, so merging two partials scales by
//! a power of two, which is exact and needs no exponential.

use std::ops::Range;

use super::Span;
use crate::cpu::kv::Pages;
use crate::cpu::simd::{EXP2_FLOOR, MAX_LANES, Simd};

pub(super) const MAX: usize = 0;
pub(super) const SUM: usize = 1;
pub(super) const VALUES: usize = MAX_LANES;
/// Vectors whose exponentials are computed side by side.
const INTERLEAVED: usize = 4;

pub(super) fn partial_len(pages: &Pages) -> usize {
    VALUES + pages.padded_dim
}

#[inline(always)]
pub(super) fn clear(partial: &mut [f32]) {
    partial.fill(0.0);
    partial[MAX] = f32::NEG_INFINITY;
}

/// Merges the partial `next` into `total`. `next` may be longer than `total`.
#[inline(always)]
pub(super) fn merge(total: &mut [f32], next: &[f32]) {
    if next[MAX] == f32::NEG_INFINITY {
        return;
    }
    let max = total[MAX].max(next[MAX]);
    let old = power_of_two(total[MAX] - max);
    let new = power_of_two(next[MAX] - max);
    total[MAX] = max;
    total[SUM] = total[SUM] * old + next[SUM] * new;
    for (total, next) in total[VALUES..].iter_mut().zip(&next[VALUES..]) {
        *total = *total * old + next * new;
    }
}

/// `2^exponent`, for an integer exponent that is at most 0.
#[inline(always)]
fn power_of_two(exponent: f32) -> f32 {
    if exponent >= EXP2_FLOOR { f32::from_bits((exponent as i32 + 127).cast_unsigned() << 23) } else { 0.0 }
}

/// Turns a row of a span's scores into weights, zero outside `visible`, and notes their maximum and sum.
///
/// It writes whole pages at least. Each lane sums the same positions whatever part of the span is in use.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(
    simd: S,
    span: &Span<'_>,
    visible: &Range<usize>,
    scores: &mut [f32],
    partial: &mut [f32],
) {
    let block = INTERLEAVED * S::LANES;
    let used = span.start / block * block..span.whole_pages().end.next_multiple_of(block);
    if visible.is_empty() {
        scores[used].fill(0.0);
        partial[MAX] = f32::NEG_INFINITY;
        return;
    }
    scores[used.start..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..used.end].fill(f32::NEG_INFINITY);
    let scores = &mut scores[used];
    let max = simd.max_of(scores).ceil();
    let mut sum = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(block) {
        let mut exponents = [simd.splat(0.0); INTERLEAVED];
        for (exponent, scores) in exponents.iter_mut().zip(scores.chunks_exact(S::LANES)) {
            *exponent = simd.sub(simd.read(scores), simd.splat(max));
        }
        let weights = simd.exp2_each(exponents);
        sum = simd.add(sum, simd.add(simd.add(weights[0], weights[1]), simd.add(weights[2], weights[3])));
        for (weights, scores) in weights.into_iter().zip(scores.chunks_exact_mut(S::LANES)) {
            simd.write(scores, weights);
        }
    }
    (partial[MAX], partial[SUM]) = (max, simd.reduce_sum(sum));
}
