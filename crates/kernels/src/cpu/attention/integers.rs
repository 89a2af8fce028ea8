//! Attention's products in 16-bit integers, on keys and values that are integers.
//!
//! A query is rounded as the inputs of a linear layer are. So are a row's attention weights over a span, after each is
//! multiplied by its value's scale. All sums are exact. Bytes are widened as they are loaded, so only the cache has
//! 8-bit error.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::softmax::{self, VALUES};
use super::{Kernel, QUERY_STRIDE, SPAN, STRIDE, Span, store_tile};
use crate::cpu::kv::{IntegerElement, MAX_HEAD_DIM, PAGE, Pages};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::pairs::{WORDS, int16_pairs};
use crate::cpu::simd::{Dot, Simd, vectorized};
use crate::cpu::tile::{Pair, unrolled, with_height};
use crate::{hadamard, int16};

/// Where a row of packed queries or weights has its scale.
const SCALE: usize = SPAN;
const _: () = assert!(MAX_HEAD_DIM / 2 <= SCALE);

pub(super) struct IntegerKv<D, E> {
    dot: D,
    pages: Pages,
    element: PhantomData<E>,
}

type Dots<D, const R: usize> = [[<D as Dot>::Words; 2]; R];

impl<D: Dot, E: IntegerElement> Kernel for IntegerKv<D, E> {
    fn pack_query(&self, query: &[f32], scale: f32, out: &mut [f32]) {
        vectorized!(self.dot, {
            let padded = &mut [0.0; MAX_HEAD_DIM][..self.pages.padded_dim];
            padded[..query.len()].copy_from_slice(query);
            if E::KIND.rotates_keys() {
                hadamard::rotate(padded);
            }
            let step = int16::scale(padded);
            for (words, group) in out.as_chunks_mut::<WORDS>().0.iter_mut().zip(padded.as_chunks().0) {
                *words = cast(int16_pairs(self.dot, group, 1.0 / step));
            }
            out[SCALE] = step * scale;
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
        let simd = self.dot.floats();
        let partial_len = softmax::partial_len(&self.pages);
        with_height!(D::Floats, visible.len(), |R| self.score::<R>(span, queries, scores));
        // Each stage ends in a reduction that the next stage needs. Running each stage on all the rows hides that
        // latency.
        vectorized!(self.dot, {
            let scores = &mut scores[..visible.len() * STRIDE];
            for ((row, scores), visible) in scores.chunks_exact_mut(STRIDE).enumerate().zip(visible) {
                softmax::exponentiate(simd, span, visible, scores, &mut partials[row * partial_len..]);
            }
            for weights in scores.chunks_exact_mut(STRIDE) {
                self.scale_weights(span, weights);
            }
            for weights in scores.chunks_exact_mut(STRIDE) {
                round_weights(self.dot, span, weights);
            }
        });
        with_height!(D::Floats, visible.len(), |R| self.mix::<R>(span, scores, partials));
    }
}

impl<D: Dot, E: IntegerElement> IntegerKv<D, E> {
    /// The bytes of one lane's two elements.
    const PAIR_BYTES: usize = 2 * size_of::<E>();
    /// The bytes that [`add_group`](Self::add_group) reads.
    const GROUP_BYTES: usize = WORDS * 2 * D::Floats::LANES * Self::PAIR_BYTES;

    pub(super) fn new(dot: D, pages: Pages) -> Self {
        Self { dot, pages, element: PhantomData }
    }

    /// `scores[row][position] = query[row] · key[position]`, up to a whole pair of vectors past the span's end.
    #[inline(never)]
    fn score<const R: usize>(&self, span: &Span<'_>, queries: &[f32], scores: &mut [f32]) {
        let dot = self.dot;
        vectorized!(dot, {
            let simd = dot.floats();
            let lanes = D::Floats::LANES;
            let queries = &queries[..R * QUERY_STRIDE];
            let Pages { padded_dim, keys_start, values_start, .. } = self.pages;
            let word_stride = PAGE * Self::PAIR_BYTES;
            for first in (span.start..span.end).step_by(2 * lanes) {
                let page = span.pages[first / PAGE];
                let token = first % PAGE;
                let keys = page[keys_start + token * Self::PAIR_BYTES..].as_ptr();
                let values = page[values_start + token * padded_dim * size_of::<E>()..].as_ptr();
                let mut dots = [[dot.splat_word(0); 2]; R];
                for word in (0..padded_dim / 2).step_by(WORDS) {
                    if span.fetches_values {
                        self.prefetch(values.wrapping_add(word / WORDS * Self::GROUP_BYTES), Self::GROUP_BYTES);
                    }
                    // SAFETY: keys are `[padded_dim / 2][PAGE]` pairs, and `PAGE` is a multiple of two vectors. `queries`
                    // has `R` rows of `padded_dim / 2` words.
                    unsafe {
                        self.add_group::<R, QUERY_STRIDE>(
                            &mut dots,
                            queries.as_ptr().add(word),
                            keys.add(word * word_stride),
                            word_stride,
                        )
                    };
                }
                let key_scales = &Pages::key_scales(page)[token..];
                let key_scales = [simd.read(key_scales), simd.read(&key_scales[lanes..])];
                let mut sums = self.to_floats::<R, QUERY_STRIDE>(dots, queries);
                for sums in &mut sums {
                    *sums = [simd.mul(sums[0], key_scales[0]), simd.mul(sums[1], key_scales[1])];
                }
                store_tile(simd, sums, &mut scores[first..], STRIDE);
            }
        });
    }

    /// Multiplies a row's weights by their values' scales, and computes the scale for rounding the weights to integers.
    #[inline(always)]
    fn scale_weights(&self, span: &Span<'_>, weights: &mut [f32]) {
        let simd = self.dot.floats();
        let lanes = D::Floats::LANES;
        let zero = simd.splat(0.0);
        let mut squares = [simd.splat(int16::LEAST_SQUARES); 2];
        for first in span.whole_pages().step_by(PAGE) {
            let scales = Pages::value_scales(span.pages[first / PAGE]).chunks_exact(lanes);
            for (index, (weights, scales)) in weights[first..][..PAGE].chunks_exact_mut(lanes).zip(scales).enumerate() {
                let weight = simd.read(weights);
                // The scale of a position that has not been written yet may be garbage.
                let scaled = simd.if_greater(weight, zero, simd.mul(weight, simd.read(scales)), zero);
                squares[index % 2] = simd.mul_add(scaled, scaled, squares[index % 2]);
                simd.write(weights, scaled);
            }
        }
        weights[SCALE] = simd.reduce_sum(simd.add(squares[0], squares[1])).sqrt() / int16::MAX_NORM;
    }

    /// Sets the values of each row's partial to `Σ weight[row][position] * value[position]`.
    #[inline(never)]
    fn mix<const R: usize>(&self, span: &Span<'_>, weights: &[f32], partials: &mut [f32]) {
        let dot = self.dot;
        vectorized!(dot, {
            let weights = &weights[..R * STRIDE];
            let Pages { dim, padded_dim, values_start, .. } = self.pages;
            // Prefetch the next span's keys in address order, a piece in each iteration of the inner loop. A page's
            // first piece includes its scales.
            let mut next_page = span.start / PAGE;
            let mut fetched = 0;
            for column in (0..dim).step_by(2 * D::Floats::LANES) {
                let mut dots = [[dot.splat_word(0); 2]; R];
                for first in span.whole_pages().step_by(PAGE) {
                    if let Some(next) = span.next {
                        let bytes = Self::GROUP_BYTES + if fetched == 0 { Pages::SCALE_BYTES } else { 0 };
                        self.prefetch(next[next_page].as_ptr().wrapping_add(fetched), bytes);
                        fetched += bytes;
                        if fetched == values_start {
                            next_page += 1;
                            fetched = 0;
                        }
                    }
                    let values = span.pages[first / PAGE][values_start + column * Self::PAIR_BYTES..].as_ptr();
                    // SAFETY: values are `[WORDS][padded_dim]` pairs, and `padded_dim` is a multiple of two vectors.
                    // `weights` has `R` rows with `WORDS` words for each page.
                    unsafe {
                        self.add_group::<R, STRIDE>(
                            &mut dots,
                            weights.as_ptr().add(first / 2),
                            values,
                            padded_dim * Self::PAIR_BYTES,
                        )
                    };
                }
                let sums = self.to_floats::<R, STRIDE>(dots, weights);
                store_tile(dot.floats(), sums, &mut partials[VALUES + column..], softmax::partial_len(&self.pages));
            }
        });
    }

    /// Adds the products of [`WORDS`] words of each of `rows` with as many pairs of vectors, which are `stride` bytes apart.
    ///
    /// # Safety
    /// All of those must be readable.
    #[inline(always)]
    unsafe fn add_group<const R: usize, const ROW_STRIDE: usize>(
        &self,
        dots: &mut Dots<D, R>,
        rows: *const f32,
        from: *const u8,
        stride: usize,
    ) {
        let dot = self.dot;
        for first in (0..WORDS).step_by(4) {
            unrolled!(for word in [first, first + 1, first + 2, first + 3] {
                // SAFETY: the caller's promise.
                unsafe {
                    let at = from.add(word * stride).cast::<E>();
                    let pair = [E::load_pairs(dot, at), E::load_pairs(dot, at.add(2 * D::Floats::LANES))];
                    for (row, dots) in dots.iter_mut().enumerate() {
                        let x = dot.splat_word(*rows.add(row * ROW_STRIDE + word).cast::<u32>());
                        *dots = [dot.dot_halves(dots[0], pair[0], x), dot.dot_halves(dots[1], pair[1], x)];
                    }
                }
            });
        }
    }

    /// Multiplies each row's sums by the scale of that row of `rows`.
    #[inline(always)]
    fn to_floats<const R: usize, const ROW_STRIDE: usize>(
        &self,
        dots: Dots<D, R>,
        rows: &[f32],
    ) -> [Pair<D::Floats>; R] {
        let simd = self.dot.floats();
        let mut sums = [[simd.splat(0.0); 2]; R];
        for (row, (sums, dots)) in sums.iter_mut().zip(dots).enumerate() {
            let scale = simd.splat(rows[row * ROW_STRIDE + SCALE]);
            *sums = [simd.mul(self.dot.to_floats(dots[0]), scale), simd.mul(self.dot.to_floats(dots[1]), scale)];
        }
        sums
    }

    #[inline(always)]
    fn prefetch(&self, start: *const u8, bytes: usize) {
        for offset in (0..bytes).step_by(CACHE_LINE) {
            self.dot.floats().prefetch(start.wrapping_add(offset));
        }
    }
}

/// Packs a row's weights to the front of that row, with [`WORDS`] words for each page.
#[inline(always)]
fn round_weights<D: Dot>(dot: D, span: &Span<'_>, weights: &mut [f32]) {
    let inverse = 1.0 / weights[SCALE];
    for page in span.whole_pages().step_by(PAGE).map(|first| first / PAGE) {
        let words = int16_pairs(dot, &weights.as_chunks().0[page], inverse);
        weights[page * WORDS..][..WORDS].copy_from_slice(cast_slice(&words));
    }
}
