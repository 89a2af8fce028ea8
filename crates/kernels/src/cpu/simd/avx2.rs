//! AVX2 with FMA.
//!
//! Every `unsafe` block here has the same reason: a value of `Avx2` is made only by `detect`,
//! so the instructions exist, and pointers are vouched for by the caller.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::{Dot, E2M1_BYTES, E4M3_IN_F16, EXP2_FLOOR, Simd, forward};

pub(super) const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
pub(super) const HIGH_HALF: i32 = 0xffff_0000_u32 as i32;
/// For a shuffle, these choose the first two of each four elements from both vectors, or the second two.
pub(super) const FIRST_PAIRS: i32 = 0b01_00_01_00;
pub(super) const SECOND_PAIRS: i32 = 0b11_10_11_10;

/// See [`Simd::in_order`].
#[inline]
#[target_feature(enable = "avx")]
fn in_order_words(mut words: __m256i) -> __m256i {
    unsafe { asm!("/* {} */", inout(ymm_reg) words, options(nomem, nostack, preserves_flags)) };
    words
}

/// See [`Simd::prefetch_to_write`]. The intrinsic gives a prefetch for reading, unless an unstable feature is enabled.
/// The few processors with AVX2 that lack this instruction ignore it.
#[inline(always)]
pub(super) fn prefetchw(address: *const u8) {
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
}

/// See [`Dot::dot_halves`]. A tile of these needs all 16 registers, and the compiler spills some sums unless each is
/// forced to stay in its own register.
#[inline]
#[target_feature(enable = "avx2")]
fn add_products_of_halves(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    unsafe {
        asm!(
            "vpmaddwd {products}, {a}, {b}",
            "vpaddd {sums}, {sums}, {products}",
            sums = inout(ymm_reg) sums,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            products = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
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
    /// On Zen 3, each doubling of this slows decoding down by a few per cent.
    const STREAM_AHEAD: usize = 256;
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
    fn in_order(self, a: __m256) -> __m256 {
        unsafe { _mm256_castsi256_ps(in_order_words(_mm256_castps_si256(a))) }
    }

    #[inline(always)]
    fn if_greater(self, a: __m256, b: __m256, yes: __m256, no: __m256) -> __m256 {
        unsafe { _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_GT_OQ>(a, b)) }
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

    /// Interleaves single lanes, then pairs of lanes, and then halves.
    #[inline(always)]
    fn transpose(self, vectors: &mut [__m256]) {
        unsafe {
            for four in vectors.as_chunks_mut().0 {
                let [a, b, c, d] = *four;
                let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                *four = [
                    _mm256_shuffle_ps::<FIRST_PAIRS>(low[0], low[1]),
                    _mm256_shuffle_ps::<SECOND_PAIRS>(low[0], low[1]),
                    _mm256_shuffle_ps::<FIRST_PAIRS>(high[0], high[1]),
                    _mm256_shuffle_ps::<SECOND_PAIRS>(high[0], high[1]),
                ];
            }
            for i in 0..4 {
                let [a, b] = [vectors[i], vectors[i + 4]];
                vectors[i] = _mm256_permute2f128_ps::<0x20>(a, b);
                vectors[i + 4] = _mm256_permute2f128_ps::<0x31>(a, b);
            }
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
            let even = self.widen_e2m1(bytes);
            let odd = self.widen_e2m1(_mm256_srli_epi16::<4>(bytes));
            [even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]]
        }
    }

    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> __m256 {
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())))) }
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> __m256 {
        unsafe {
            let halves = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            _mm256_cvtph_ps(_mm_and_si128(halves, _mm_set1_epi16(E4M3_IN_F16)))
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> __m256 {
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, a: __m256) {
        unsafe { _mm256_storeu_ps(to, a) }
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

impl Dot for Avx2 {
    const ROWS: usize = 4;
    const UNSIGNED: bool = true;
    const WHOLE_SUMS: bool = false;
    type Floats = Self;
    type Words = __m256i;

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        Simd::vectorize(self, work)
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> __m256i {
        unsafe { _mm256_set1_epi32(word.cast_signed()) }
    }

    #[inline(always)]
    fn to_floats(self, sums: __m256i) -> __m256 {
        unsafe { _mm256_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn to_bytes(self, vectors: [__m256; 4]) -> __m256i {
        let mut words = self.splat_word(0);
        for vector in vectors {
            words = unsafe {
                _mm256_or_si256(_mm256_srli_epi32::<8>(words), _mm256_slli_epi32::<24>(_mm256_cvtps_epi32(vector)))
            };
        }
        words
    }

    /// A byte shuffle works on each half of a vector alone, so both get the table.
    #[inline(always)]
    fn table(self, bytes: &[u8; 16]) -> __m256i {
        unsafe { _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast())) }
    }

    #[inline(always)]
    fn look_up(self, table: __m256i, nibbles: __m256i) -> [__m256i; 2] {
        unsafe {
            let low = _mm256_set1_epi8(15);
            let high = _mm256_srli_epi16::<4>(nibbles);
            [
                _mm256_shuffle_epi8(table, _mm256_and_si256(nibbles, low)),
                _mm256_shuffle_epi8(table, _mm256_and_si256(high, low)),
            ]
        }
    }

    #[inline(always)]
    fn move_bits(self, bytes: __m256i, distance: i32, mask: u8) -> __m256i {
        unsafe {
            let count = _mm_cvtsi32_si128(distance.abs());
            let moved = if distance < 0 { _mm256_srl_epi32(bytes, count) } else { _mm256_sll_epi32(bytes, count) };
            _mm256_and_si256(moved, _mm256_set1_epi8(mask.cast_signed()))
        }
    }

    #[inline(always)]
    fn or(self, a: __m256i, b: __m256i) -> __m256i {
        unsafe { _mm256_or_si256(a, b) }
    }

    #[inline(always)]
    fn dot(self, sums: __m256i, weights: __m256i, x: __m256i) -> __m256i {
        unsafe { in_order_words(_mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, x))) }
    }

    #[inline(always)]
    fn widen(self, sums: __m256i) -> __m256i {
        unsafe { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
    }

    #[inline(always)]
    fn dot_wide(self, sums: __m256i, weights: [__m256i; 2], x: [__m256i; 2]) -> __m256i {
        unsafe {
            let halves =
                _mm256_add_epi16(_mm256_maddubs_epi16(weights[0], x[0]), _mm256_maddubs_epi16(weights[1], x[1]));
            in_order_words(_mm256_add_epi32(sums, self.widen(halves)))
        }
    }

    #[inline(always)]
    fn to_halves(self, [low, high]: [__m256; 2]) -> __m256i {
        const HIGH_HALVES: i32 = 0xaa;
        unsafe {
            _mm256_blend_epi16::<HIGH_HALVES>(
                _mm256_cvtps_epi32(low),
                _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(high)),
            )
        }
    }

    #[inline(always)]
    fn dot_halves(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        unsafe { add_products_of_halves(sums, a, b) }
    }

    #[inline(always)]
    unsafe fn load_bytes_as_halves(self, from: *const i8) -> __m256i {
        unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u8) -> __m256i {
        unsafe { _mm256_loadu_si256(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store_words(self, to: *mut u8, words: __m256i) {
        unsafe { _mm256_storeu_si256(to.cast(), words) }
    }
}
