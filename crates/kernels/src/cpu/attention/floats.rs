//! Attention's products in `f32`, on keys and values that are floats.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::cast_slice;

use super::latent::{self, FloatElement};
use super::softmax::{self, VALUES};
use super::{Kernel, QUERY_STRIDE, STRIDE, Span, store_tile};
use crate::cpu::kv::{PAGE, Pages};
use crate::cpu::simd::{Simd, vectorized};
use crate::cpu::tile::{Element, accumulate, with_height};

pub(super) struct FloatKv<S, E> {
    simd: S,
    pages: Pages,
    element: PhantomData<E>,
}

impl<S: Simd, E: FloatElement> Kernel for FloatKv<S, E> {
    fn pack_query(&self, query: &[f32], scale: f32, out: &mut [f32]) {
        vectorized!(self.simd, {
            for (to, from) in out.iter_mut().zip(query) {
                *to = from * scale;
            }
        });
    }

    fn reduce(
        &self,
        span: &Span<'_>,
        visible: &[Range<usize>],
        queries: &[f32],
        scores: &mut [f32],
        partials: &mut [f32],
    ) {
        let partial_len = softmax::partial_len(&self.pages);
        if self.pages.holds_latents() {
            with_height!(S, visible.len(), |R| latent::score::<S, E, R>(self.simd, &self.pages, span, queries, scores));
        } else {
            with_height!(S, visible.len(), |R| self.score::<R>(span, queries, scores));
        }
        vectorized!(self.simd, {
            for (row, visible) in visible.iter().enumerate() {
                softmax::exponentiate(
                    self.simd,
                    span,
                    visible,
                    &mut scores[row * STRIDE..],
                    &mut partials[row * partial_len..],
                );
            }
        });
        with_height!(S, visible.len(), |R| self.mix::<R>(span, scores, partials));
    }
}

impl<S: Simd, E: Element> FloatKv<S, E> {
    pub(super) fn new(simd: S, pages: Pages) -> Self {
        Self { simd, pages, element: PhantomData }
    }

    /// `scores[row][position] = query[row] · key[position]`, up to a whole pair of vectors past the span's end.
    #[inline(never)]
    fn score<const R: usize>(&self, span: &Span<'_>, queries: &[f32], scores: &mut [f32]) {
        let simd = self.simd;
        vectorized!(simd, {
            let queries = &queries[..R * QUERY_STRIDE];
            let dim = self.pages.dim;
            for first in (span.start..span.end).step_by(2 * S::LANES) {
                let (keys, values) = span.pages[first / PAGE].split_at(self.pages.values_start);
                let keys = cast_slice::<_, E>(keys)[first % PAGE..].as_ptr();
                let values = cast_slice::<_, E>(values)[first % PAGE * dim..].as_ptr();
                let mut sums = [[simd.splat(0.0); 2]; R];
                for i in 0..dim {
                    simd.prefetch(values.wrapping_add(i * 2 * S::LANES).cast());
                    // SAFETY: a page begins with `[dim][PAGE]` keys, and `PAGE` is a multiple of a pair.
                    // `queries` has `R` rows of at least `dim`.
                    unsafe {
                        let pair = E::load_pair(simd, keys.add(i * PAGE));
                        accumulate(simd, &mut sums, queries.as_ptr().add(i), QUERY_STRIDE, pair);
                    }
                }
                store_tile(simd, sums, &mut scores[first..], STRIDE);
            }
        });
    }

    /// Sets the values of each row's partial to `Σ weight[row][position] * value[position]`.
    #[inline(never)]
    fn mix<const R: usize>(&self, span: &Span<'_>, weights: &[f32], partials: &mut [f32]) {
        let simd = self.simd;
        vectorized!(simd, {
            let weights = &weights[..R * STRIDE];
            let Pages { dim, value_stride, values_start, .. } = self.pages;
            let next = span.next.unwrap_or(span.pages);
            for column in (0..dim).step_by(2 * S::LANES) {
                let mut sums = [[simd.splat(0.0); 2]; R];
                for first in (span.start..span.end).step_by(PAGE) {
                    let values = cast_slice::<_, E>(&span.pages[first / PAGE][values_start..])[column..].as_ptr();
                    let keys = next[first / PAGE].as_ptr().cast::<E>().wrapping_add(column * PAGE);
                    for token in 0..PAGE.min(span.end - first) {
                        simd.prefetch(keys.wrapping_add(token * 2 * S::LANES).cast());
                        // SAFETY: a page ends with `[PAGE][value_stride]` values, and `value_stride` is a multiple
                        // of a pair. `weights` has `R` rows that reach the span's end.
                        unsafe {
                            let pair = E::load_pair(simd, values.add(token * value_stride));
                            accumulate(simd, &mut sums, weights.as_ptr().add(first + token), STRIDE, pair);
                        }
                    }
                }
                store_tile(simd, sums, &mut partials[VALUES + column..], softmax::partial_len(&self.pages));
            }
        });
    }
}
