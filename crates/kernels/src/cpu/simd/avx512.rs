//! AVX-512, with VNNI and BF16 where the processor has it.
//!
//! Every `unsafe` block here has the same reason: values of these types are made only by `detect`, so the
//! instructions exist, and pointers are vouched for by the caller.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::avx2::{HIGH_HALF, NEAREST};
use super::{Bf16Dot, Dot, E4M3_IN_F16, EXP2_FLOOR, Simd, forward};
use crate::weights::E2M1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const ROWS: usize = 12;
    type V = __m512;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw")]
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
    fn in_order(self, a: __m512) -> __m512 {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn pin(mut a: __m512) -> __m512 {
            unsafe { asm!("/* {} */", inout(zmm_reg) a, options(nomem, nostack, preserves_flags)) };
            a
        }
        unsafe { pin(a) }
    }

    #[inline(always)]
    fn if_greater(self, a: __m512, b: __m512, yes: __m512, no: __m512) -> __m512 {
        unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), no, yes) }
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
            let table = _mm512_loadu_ps(E2M1.as_ptr());
            let mut words = _mm512_loadu_si512(from.cast());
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
    unsafe fn load_e4m3(self, from: *const u8) -> __m512 {
        unsafe {
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(halves, _mm256_set1_epi16(E4M3_IN_F16)))
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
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

/// AVX-512's integer products: in one instruction with VNNI, and else as AVX2 does them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Dot<const VNNI: bool>(Avx512);

impl<const VNNI: bool> Avx512Dot<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| !VNNI || is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

impl<const VNNI: bool> Dot for Avx512Dot<VNNI> {
    const ROWS: usize = 6;
    const UNSIGNED: bool = true;
    const ROOMY: bool = VNNI;
    type Floats = Avx512;
    type Words = __m512i;

    #[inline(always)]
    fn floats(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if VNNI { unsafe { run(work) } } else { self.0.vectorize(work) }
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> __m512i {
        unsafe { _mm512_set1_epi32(word.cast_signed()) }
    }

    #[inline(always)]
    fn to_floats(self, sums: __m512i) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn to_bytes(self, vectors: [__m512; 4]) -> __m512i {
        let mut words = self.splat_word(0);
        for vector in vectors {
            words = unsafe {
                _mm512_or_si512(_mm512_srli_epi32::<8>(words), _mm512_slli_epi32::<24>(_mm512_cvtps_epi32(vector)))
            };
        }
        words
    }

    #[inline(always)]
    fn table(self, bytes: &[u8; 16]) -> __m512i {
        unsafe { _mm512_broadcast_i32x4(_mm_loadu_si128(bytes.as_ptr().cast())) }
    }

    #[inline(always)]
    fn look_up(self, table: __m512i, nibbles: __m512i) -> [__m512i; 2] {
        unsafe {
            let low = _mm512_set1_epi8(15);
            let high = _mm512_srli_epi16::<4>(nibbles);
            [
                _mm512_shuffle_epi8(table, _mm512_and_si512(nibbles, low)),
                _mm512_shuffle_epi8(table, _mm512_and_si512(high, low)),
            ]
        }
    }

    #[inline(always)]
    fn move_bits(self, bytes: __m512i, distance: i32, mask: u8) -> __m512i {
        unsafe {
            _mm512_and_si512(
                _mm512_rolv_epi32(bytes, _mm512_set1_epi32(distance)),
                _mm512_set1_epi8(mask.cast_signed()),
            )
        }
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn dot(self, sums: __m512i, weights: __m512i, x: __m512i) -> __m512i {
        unsafe {
            if VNNI {
                _mm512_castps_si512(self.0.in_order(_mm512_castsi512_ps(_mm512_dpbusd_epi32(sums, weights, x))))
            } else {
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, x))
            }
        }
    }

    #[inline(always)]
    fn widen(self, sums: __m512i) -> __m512i {
        if VNNI { sums } else { unsafe { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) } }
    }

    #[inline(always)]
    fn dot_wide(self, sums: __m512i, weights: [__m512i; 2], x: [__m512i; 2]) -> __m512i {
        let both = self.dot(self.dot(self.splat_word(0), weights[0], x[0]), weights[1], x[1]);
        unsafe { _mm512_add_epi32(sums, self.widen(both)) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u8) -> __m512i {
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store_words(self, to: *mut u8, words: __m512i) {
        unsafe { _mm512_storeu_si512(to.cast(), words) }
    }
}

/// AVX-512's products of bf16 numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }
}

impl Bf16Dot for Avx512Bf16 {
    type Floats = Avx512;
    type Weights = __m512i;

    #[inline(always)]
    fn floats(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        unsafe { run(work) }
    }

    #[inline(always)]
    fn narrow(self, values: &[f32; 16]) -> [u32; 8] {
        unsafe { std::mem::transmute::<__m256bh, [u32; 8]>(_mm512_cvtneps_pbh(self.0.read(values))) }
    }

    #[inline(always)]
    unsafe fn load_two(self, from: *const u32) -> [__m512i; 2] {
        const HIGH_HALVES: __mmask32 = 0xaaaa_aaaa;
        unsafe {
            let first = _mm512_loadu_si512(from.cast());
            let second = _mm512_loadu_si512(from.add(Avx512::LANES).cast());
            [
                _mm512_mask_blend_epi16(HIGH_HALVES, first, _mm512_slli_epi32::<16>(second)),
                _mm512_mask_blend_epi16(HIGH_HALVES, _mm512_srli_epi32::<16>(first), second),
            ]
        }
    }

    #[inline(always)]
    fn dot(self, sums: __m512, weights: __m512i, x: u32) -> __m512 {
        unsafe {
            let [weights, x] =
                std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([weights, _mm512_set1_epi32(x.cast_signed())]);
            self.0.in_order(_mm512_dpbf16_ps(sums, weights, x))
        }
    }
}
