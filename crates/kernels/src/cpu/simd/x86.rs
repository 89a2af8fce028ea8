//! AVX2 with FMA, and AVX-512.
//!
//! Every `unsafe` block here has the same reason: a value of `Avx2` or `Avx512` is made only by `detect`,
//! so the instructions exist, and pointers are vouched for by the caller.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use half::f16;

use super::{EXP2_FLOOR, Simd};
use crate::weights::E2M1;

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
const HIGH_HALF: i32 = 0xffff_0000_u32 as i32;

/// The low and the high byte of each E2M1 value as bf16, which holds it exactly.
const E2M1_BYTES: [[u8; 16]; 2] = {
    let (mut tables, mut code) = ([[0; 16]; 2], 0);
    while code < 16 {
        [_, _, tables[0][code], tables[1][code]] = E2M1[code].to_le_bytes();
        code += 1;
    }
    tables
};

/// Methods that are one intrinsic each.
macro_rules! forward {
    ($($name:ident($($arg:ident),*) => $intrinsic:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self::V),*) -> Self::V {
            unsafe { $intrinsic($($arg),*) }
        }
    )*};
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }

    #[inline(always)]
    fn split_bf16(self, words: __m256i) -> [__m256; 2] {
        unsafe {
            let high = _mm256_and_si256(words, _mm256_set1_epi32(HIGH_HALF));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)), _mm256_castsi256_ps(high)]
        }
    }

    /// A byte shuffle works on each half of a vector alone, so both get the table.
    #[inline(always)]
    fn table(self, bytes: &[u8; 16]) -> __m256i {
        unsafe { _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast())) }
    }

    /// Widens the low nibble of each byte, by way of bf16.
    #[inline(always)]
    fn widen_e2m1(self, bytes: __m256i) -> [__m256; 4] {
        unsafe {
            let codes = _mm256_and_si256(bytes, _mm256_set1_epi8(15));
            let low = _mm256_shuffle_epi8(self.table(&E2M1_BYTES[0]), codes);
            let high = _mm256_shuffle_epi8(self.table(&E2M1_BYTES[1]), codes);
            let [a, b] = self.split_bf16(_mm256_unpacklo_epi8(low, high));
            let [c, d] = self.split_bf16(_mm256_unpackhi_epi8(low, high));
            [a, b, c, d]
        }
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const ROWS: usize = 6;
    type V = __m256;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        unsafe { run(work) }
    }

    forward! {
        add(a, b) => _mm256_add_ps;
        sub(a, b) => _mm256_sub_ps;
        mul(a, b) => _mm256_mul_ps;
        div(a, b) => _mm256_div_ps;
        mul_add(a, b, c) => _mm256_fmadd_ps;
        max(a, b) => _mm256_max_ps;
        min(a, b) => _mm256_min_ps;
        round(a) => _mm256_round_ps::<NEAREST>;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn scale_or_zero(self, a: __m256, n: __m256) -> __m256 {
        unsafe {
            let exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
            let power = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponent));
            _mm256_mul_ps(a, _mm256_and_ps(power, _mm256_cmp_ps::<_CMP_NLT_UQ>(n, self.splat(EXP2_FLOOR))))
        }
    }

    #[inline(always)]
    fn reduce_sum(self, a: __m256) -> f32 {
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn reduce_max(self, a: __m256) -> f32 {
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m256 {
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> __m256 {
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(self, from: *const u32) -> [__m256; 2] {
        unsafe { self.split_bf16(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> [__m256; 8] {
        // Unpacking spreads bytes 2l and 2l + 1 of each 8 into lane l, so each word's bytes are put there first.
        const ORDER: [u8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
        unsafe {
            let bytes = _mm256_shuffle_epi8(_mm256_loadu_si256(from.cast()), self.table(&ORDER));
            let (even, odd) = (self.widen_e2m1(bytes), self.widen_e2m1(_mm256_srli_epi16::<4>(bytes)));
            [even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]]
        }
    }

    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> __m256 {
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, a: __m256) {
        unsafe { _mm256_storeu_ps(to, a) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")).then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const ROWS: usize = 12;
    type V = __m512;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f")]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        unsafe { run(work) }
    }

    forward! {
        add(a, b) => _mm512_add_ps;
        sub(a, b) => _mm512_sub_ps;
        mul(a, b) => _mm512_mul_ps;
        div(a, b) => _mm512_div_ps;
        mul_add(a, b, c) => _mm512_fmadd_ps;
        max(a, b) => _mm512_max_ps;
        min(a, b) => _mm512_min_ps;
        round(a) => _mm512_roundscale_ps::<NEAREST>;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn scale_or_zero(self, a: __m512, n: __m512) -> __m512 {
        unsafe { _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(n, self.splat(EXP2_FLOOR)), a, n) }
    }

    #[inline(always)]
    fn reduce_sum(self, a: __m512) -> f32 {
        unsafe { _mm512_reduce_add_ps(a) }
    }

    #[inline(always)]
    fn reduce_max(self, a: __m512) -> f32 {
        unsafe { _mm512_reduce_max_ps(a) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> __m512 {
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(self, from: *const u32) -> [__m512; 2] {
        unsafe {
            let words = _mm512_loadu_si512(from.cast());
            let high = _mm512_and_si512(words, _mm512_set1_epi32(HIGH_HALF));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)), _mm512_castsi512_ps(high)]
        }
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> [__m512; 8] {
        unsafe {
            let (table, mut words) = (_mm512_loadu_ps(E2M1.as_ptr()), _mm512_loadu_si512(from.cast()));
            let mut vectors = [table; 8];
            for vector in &mut vectors {
                // The permutation looks only at the low four bits of each index.
                *vector = _mm512_permutexvar_ps(words, table);
                words = _mm512_srli_epi32::<4>(words);
            }
            vectors
        }
    }

    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> __m512 {
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, a: __m512) {
        unsafe { _mm512_storeu_ps(to, a) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
