//! NEON, with the dot product of Armv8.2.
//!
//! Every `unsafe` block here has the same reason: a value of `Neon` is made only by `detect`, so the instructions
//! exist, and pointers are vouched for by the caller. Instructions with no stable intrinsic are written out.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::f16;

use super::{Dot, E2M1_BYTES, E4M3_IN_F16, EXP2_FLOOR, Simd, forward};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        (cfg!(target_endian = "little") && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }

    #[inline(always)]
    fn split_bf16(self, words: uint32x4_t) -> [float32x4_t; 2] {
        unsafe {
            let high = vandq_u32(words, vdupq_n_u32(0xffff_0000));
            [vreinterpretq_f32_u32(vshlq_n_u32::<16>(words)), vreinterpretq_f32_u32(high)]
        }
    }

    #[inline(always)]
    fn widen_f16(self, halves: uint16x4_t) -> float32x4_t {
        let floats;
        unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
        floats
    }

    /// Extends their signs to 16 bits.
    #[inline(always)]
    unsafe fn load_four_bytes(self, from: *const u8) -> int16x4_t {
        unsafe { vget_low_s16(vmovl_s8(vcreate_s8(from.cast::<u32>().read_unaligned().into()))) }
    }

    /// Makes bf16 numbers of their bytes. Lane `l` of vector `v` comes from byte `v` of word `l`.
    #[inline(always)]
    fn join_bf16(self, low: uint8x16_t, high: uint8x16_t) -> [float32x4_t; 4] {
        unsafe {
            let [a, c] = self.split_bf16(vreinterpretq_u32_u8(vtrn1q_u8(low, high)));
            let [b, d] = self.split_bf16(vreinterpretq_u32_u8(vtrn2q_u8(low, high)));
            [a, b, c, d]
        }
    }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint8x16_t, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

impl Simd for Neon {
    const LANES: usize = 4;
    const ROWS: usize = 12;
    type V = float32x4_t;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        unsafe { run(work) }
    }

    forward! {
        add(a, b) => vaddq_f32;
        sub(a, b) => vsubq_f32;
        mul(a, b) => vmulq_f32;
        div(a, b) => vdivq_f32;
        max(a, b) => vmaxq_f32;
        min(a, b) => vminq_f32;
        round(a) => vrndnq_f32;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        unsafe { vdupq_n_f32(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        unsafe { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn if_greater(self, a: float32x4_t, b: float32x4_t, yes: float32x4_t, no: float32x4_t) -> float32x4_t {
        unsafe { vbslq_f32(vcgtq_f32(a, b), yes, no) }
    }

    #[inline(always)]
    fn scale_or_zero(self, a: float32x4_t, n: float32x4_t) -> float32x4_t {
        let power = unsafe { vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(vcvtq_s32_f32(n), vdupq_n_s32(127)))) };
        self.mul(a, self.if_greater(self.splat(EXP2_FLOOR), n, self.splat(0.0), power))
    }

    #[inline(always)]
    fn reduce_sum(self, a: float32x4_t) -> f32 {
        unsafe { vaddvq_f32(a) }
    }

    #[inline(always)]
    fn reduce_max(self, a: float32x4_t) -> f32 {
        unsafe { vmaxvq_f32(a) }
    }

    #[inline(always)]
    fn transpose(self, vectors: &mut [float32x4_t]) {
        unsafe {
            let low = [vzip1q_f32(vectors[0], vectors[2]), vzip1q_f32(vectors[1], vectors[3])];
            let high = [vzip2q_f32(vectors[0], vectors[2]), vzip2q_f32(vectors[1], vectors[3])];
            vectors[0] = vzip1q_f32(low[0], low[1]);
            vectors[1] = vzip2q_f32(low[0], low[1]);
            vectors[2] = vzip1q_f32(high[0], high[1]);
            vectors[3] = vzip2q_f32(high[0], high[1]);
        }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> float32x4_t {
        unsafe { vld1q_f32(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> float32x4_t {
        self.widen_f16(unsafe { vld1_u16(from.cast()) })
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(self, from: *const u32) -> [float32x4_t; 2] {
        unsafe { self.split_bf16(vreinterpretq_u32_u8(vld1q_u8(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> [float32x4_t; 8] {
        let nibbles = unsafe { vld1q_u8(from) };
        let low = self.look_up(self.table(&E2M1_BYTES[0]), nibbles);
        let high = self.look_up(self.table(&E2M1_BYTES[1]), nibbles);
        let even = self.join_bf16(low[0], high[0]);
        let odd = self.join_bf16(low[1], high[1]);
        [even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]]
    }

    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> float32x4_t {
        unsafe {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> float32x4_t {
        unsafe {
            let halves = vand_s16(vshl_n_s16::<7>(self.load_four_bytes(from)), vdup_n_s16(E4M3_IN_F16));
            self.widen_f16(vreinterpret_u16_s16(halves))
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> float32x4_t {
        unsafe { vcvtq_f32_s32(vmovl_s16(self.load_four_bytes(from))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, a: float32x4_t) {
        unsafe { vst1q_f32(to, a) }
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}

impl Dot for Neon {
    const ROWS: usize = 8;
    const UNSIGNED: bool = false;
    const WHOLE_SUMS: bool = true;
    type Floats = Self;
    type Words = uint8x16_t;

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        Simd::vectorize(self, work)
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> uint8x16_t {
        unsafe { vreinterpretq_u8_u32(vdupq_n_u32(word)) }
    }

    #[inline(always)]
    fn to_floats(self, sums: uint8x16_t) -> float32x4_t {
        unsafe { vcvtq_f32_s32(vreinterpretq_s32_u8(sums)) }
    }

    #[inline(always)]
    fn to_bytes(self, [a, b, c, d]: [float32x4_t; 4]) -> uint8x16_t {
        unsafe {
            let low = vsliq_n_s32::<8>(vcvtq_s32_f32(a), vcvtq_s32_f32(b));
            let high = vsliq_n_s32::<8>(vcvtq_s32_f32(c), vcvtq_s32_f32(d));
            vreinterpretq_u8_s32(vsliq_n_s32::<16>(low, high))
        }
    }

    #[inline(always)]
    fn table(self, bytes: &[u8; 16]) -> uint8x16_t {
        unsafe { vld1q_u8(bytes.as_ptr()) }
    }

    #[inline(always)]
    fn look_up(self, table: uint8x16_t, nibbles: uint8x16_t) -> [uint8x16_t; 2] {
        unsafe { [vqtbl1q_u8(table, vandq_u8(nibbles, vdupq_n_u8(15))), vqtbl1q_u8(table, vshrq_n_u8::<4>(nibbles))] }
    }

    #[inline(always)]
    fn move_bits(self, bytes: uint8x16_t, distance: i32, mask: u8) -> uint8x16_t {
        unsafe { vandq_u8(vshlq_u8(bytes, vdupq_n_s8(distance as i8)), vdupq_n_u8(mask)) }
    }

    #[inline(always)]
    fn or(self, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
        unsafe { vorrq_u8(a, b) }
    }

    #[inline(always)]
    fn dot(self, sums: uint8x16_t, weights: uint8x16_t, x: uint8x16_t) -> uint8x16_t {
        unsafe { sdot(sums, weights, x) }
    }

    #[inline(always)]
    fn to_halves(self, [low, high]: [float32x4_t; 2]) -> uint8x16_t {
        unsafe { vreinterpretq_u8_s32(vsliq_n_s32::<16>(vcvtnq_s32_f32(low), vcvtnq_s32_f32(high))) }
    }

    #[inline(always)]
    fn dot_halves(self, sums: uint8x16_t, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
        unsafe {
            let [a, b] = [vreinterpretq_s16_u8(a), vreinterpretq_s16_u8(b)];
            let products = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
            vreinterpretq_u8_s32(vaddq_s32(vreinterpretq_s32_u8(sums), products))
        }
    }

    #[inline(always)]
    unsafe fn load_bytes_as_halves(self, from: *const i8) -> uint8x16_t {
        unsafe { vreinterpretq_u8_s16(vmovl_s8(vld1_s8(from))) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u8) -> uint8x16_t {
        unsafe { vld1q_u8(from) }
    }

    #[inline(always)]
    unsafe fn store_words(self, to: *mut u8, words: uint8x16_t) {
        unsafe { vst1q_u8(to, words) }
    }
}
