//! The scores of latent attention.
//!
//! A latent cache stores each token once, laid out like a value, so SIMD lanes cannot run along positions as they do
//! for other keys. They run along the key instead, and are summed at the end. The keys are so long that this costs
//! little.

use bytemuck::cast_slice;
use half::f16;

use super::{QUERY_STRIDE, STRIDE, Span};
use crate::KvGroups;
use crate::cpu::kv::{PAGE, Pages};
use crate::cpu::simd::{Simd, vectorized};
use crate::cpu::tile::Element;

const _: () = assert!(KvGroups::MAX_LATENT + KvGroups::MAX_ROPE_KEY <= QUERY_STRIDE);

/// A float that the cache can be kept in.
pub(super) trait FloatElement: Element {
    /// # Safety
    /// `S::LANES` elements must be readable.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::V;
}

impl FloatElement for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { simd.load(from) }
    }
}

impl FloatElement for f16 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { simd.load_f16(from) }
    }
}

/// `scores[row][position] = query[row] · key[position]`, up to an even number of positions. A query is laid out as a key is.
#[inline(never)]
pub(super) fn score<S: Simd, E: FloatElement, const R: usize>(
    simd: S,
    pages: &Pages,
    span: &Span<'_>,
    queries: &[f32],
    scores: &mut [f32],
) {
    vectorized!(simd, {
        let len = pages.value_stride;
        let queries = queries[..R * QUERY_STRIDE].as_ptr();
        for position in (span.start..span.end).step_by(2) {
            let keys = cast_slice::<_, E>(span.pages[position / PAGE])[position % PAGE * len..][..2 * len].as_ptr();
            let mut sums = [[simd.splat(0.0); 2]; R];
            for i in (0..len).step_by(S::LANES) {
                // SAFETY: the slicing above checked both keys, whose length is a whole number of vectors and at most
                // `QUERY_STRIDE`. `queries` has `R` rows.
                unsafe {
                    let pair = [E::load(simd, keys.add(i)), E::load(simd, keys.add(len + i))];
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let query = simd.load(queries.add(row * QUERY_STRIDE + i));
                        sums[0] = simd.in_order(simd.mul_add(query, pair[0], sums[0]));
                        sums[1] = simd.in_order(simd.mul_add(query, pair[1], sums[1]));
                    }
                }
            }
            for (row, sums) in sums.into_iter().enumerate() {
                scores[row * STRIDE + position] = simd.reduce_sum(sums[0]);
                scores[row * STRIDE + position + 1] = simd.reduce_sum(sums[1]);
            }
        }
    });
}
