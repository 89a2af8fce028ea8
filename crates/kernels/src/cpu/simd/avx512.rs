//! AVX-512, with VNNI and BF16 where the processor has it.
//!
//! Every `unsafe` block here has the same reason: values of these types are made only by `detect`, so the
//! instructions exist, and pointers are vouched for by the caller.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::avx2::{FIRST_PAIRS, HIGH_HALF, NEAREST, SECOND_PAIRS, prefetchw};
use super::{Dot, E4M3_IN_F16, EXP2_FLOOR, PairDot, Simd, forward};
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

    /// Interleaves single lanes, then pairs of lanes, and then quarters.
    #[inline(always)]
    fn transpose(self, vectors: &mut [__m512]) {
        const EVEN: i32 = 0b10_00_10_00;
        const ODD: i32 = 0b11_01_11_01;
        unsafe {
            for four in vectors.as_chunks_mut().0 {
                let [a, b, c, d] = *four;
                let low = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
                let high = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
                *four = [
                    _mm512_shuffle_ps::<FIRST_PAIRS>(low[0], low[1]),
                    _mm512_shuffle_ps::<SECOND_PAIRS>(low[0], low[1]),
                    _mm512_shuffle_ps::<FIRST_PAIRS>(high[0], high[1]),
                    _mm512_shuffle_ps::<SECOND_PAIRS>(high[0], high[1]),
                ];
            }
            for i in 0..4 {
                let [a, b, c, d] = [vectors[i], vectors[i + 4], vectors[i + 8], vectors[i + 12]];
                let even = [_mm512_shuffle_f32x4::<EVEN>(a, b), _mm512_shuffle_f32x4::<EVEN>(c, d)];
                let odd = [_mm512_shuffle_f32x4::<ODD>(a, b), _mm512_shuffle_f32x4::<ODD>(c, d)];
                vectors[i] = _mm512_shuffle_f32x4::<EVEN>(even[0], even[1]);
                vectors[i + 4] = _mm512_shuffle_f32x4::<EVEN>(odd[0], odd[1]);
                vectors[i + 8] = _mm512_shuffle_f32x4::<ODD>(even[0], even[1]);
                vectors[i + 12] = _mm512_shuffle_f32x4::<ODD>(odd[0], odd[1]);
            }
        }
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
    fn prefetch_near(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_to_write(self, address: *const u8) {
        prefetchw(address);
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

/// This is inline assembly because the compiler may split the intrinsic into a product and a sum, which is twice the
/// work. `inlateout` lets the sums share a register with a factor, as they do in the loop that measures the peak rate.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inlateout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    sums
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
    /// With VNNI a row has two integer sums and two float sums. With two vectors of weights and a row's inputs or scales,
    /// six rows fill the 32 registers.
    const ROWS: usize = 6;
    const UNSIGNED: bool = true;
    const WHOLE_SUMS: bool = VNNI;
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
    fn to_halves(self, [low, high]: [__m512; 2]) -> __m512i {
        const HIGH_HALVES: __mmask32 = 0xaaaa_aaaa;
        unsafe {
            _mm512_mask_blend_epi16(
                HIGH_HALVES,
                _mm512_cvtps_epi32(low),
                _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(high)),
            )
        }
    }

    #[inline(always)]
    fn dot_halves(self, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        unsafe {
            let sums = if VNNI { dpwssd(sums, a, b) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) };
            _mm512_castps_si512(self.0.in_order(_mm512_castsi512_ps(sums)))
        }
    }

    #[inline(always)]
    unsafe fn load_bytes_as_halves(self, from: *const i8) -> __m512i {
        unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())) }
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

/// AVX-512's products of bf16 numbers. Every processor that has them has VNNI too.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Bf16(Avx512Dot<true>);

impl Avx512Bf16 {
    pub(crate) fn detect() -> Option<Self> {
        Avx512Dot::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// Intel's cores multiply bf16 in vectors at half the rate of 16-bit integers, or less. AMD's do both at one rate.
    pub(crate) fn is_slower_than_int16(self) -> bool {
        let CpuidResult { ebx, ecx, edx, .. } = __cpuid(0);
        [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
    }
}

impl PairDot for Avx512Bf16 {
    const IS_INTEGER: bool = false;
    type Base = Avx512Dot<true>;

    #[inline(always)]
    fn base(self) -> Self::Base {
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
    fn dot_pairs(self, sums: __m512i, weights: __m512i, x: __m512i) -> __m512i {
        unsafe {
            let [weights, x] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([weights, x]);
            let sums = _mm512_dpbf16_ps(_mm512_castsi512_ps(sums), weights, x);
            _mm512_castps_si512(self.0.floats().in_order(sums))
        }
    }

    #[inline(always)]
    fn sums_to_floats(self, sums: __m512i) -> __m512 {
        unsafe { _mm512_castsi512_ps(sums) }
    }
}
