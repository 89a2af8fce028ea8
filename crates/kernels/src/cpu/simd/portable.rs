//! Vectors as plain arrays, for any processor. The compiler maps them to what the target has.

use std::array::from_fn;

use half::f16;

use super::{Dot, EXP2_FLOOR, Simd};
use crate::encoding::e4m3_as_f16;
use crate::int16;
use crate::weights::E2M1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type V = [f32; 4];

impl Simd for Portable {
    const LANES: usize = 4;
    const ROWS: usize = if cfg!(target_arch = "aarch64") { 12 } else { 4 };
    type V = V;

    #[inline(never)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> V {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: V, b: V) -> V {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: V, b: V) -> V {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: V, b: V) -> V {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: V, b: V) -> V {
        from_fn(|i| a[i] / b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: V, b: V, c: V) -> V {
        // Where the baseline has no fused instruction, `mul_add` is a slow library call.
        from_fn(|i| if cfg!(target_arch = "aarch64") { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] })
    }

    #[inline(always)]
    fn max(self, a: V, b: V) -> V {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn min(self, a: V, b: V) -> V {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn if_greater(self, a: V, b: V, yes: V, no: V) -> V {
        from_fn(|i| if a[i] > b[i] { yes[i] } else { no[i] })
    }

    #[inline(always)]
    fn round(self, a: V) -> V {
        // Adding 1.5 * 2²³ leaves no bits for a fraction.
        const SHIFT: f32 = 12_582_912.0;
        from_fn(|i| (a[i] + SHIFT) - SHIFT)
    }

    #[inline(always)]
    fn scale_or_zero(self, a: V, n: V) -> V {
        from_fn(|i| if n[i] < EXP2_FLOOR { 0.0 } else { a[i] * f32::from_bits(((n[i] as i32 + 127) as u32) << 23) })
    }

    #[inline(always)]
    fn reduce_sum(self, a: V) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn reduce_max(self, a: V) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[inline(always)]
    fn transpose(self, vectors: &mut [V]) {
        let columns: [V; 4] = from_fn(|column| from_fn(|row| vectors[row][column]));
        vectors.copy_from_slice(&columns);
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> V {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<V>().read() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> V {
        // SAFETY: the caller vouches for the pointer.
        let halves = unsafe { from.cast::<[f16; 4]>().read() };
        from_fn(|i| halves[i].to_f32())
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(self, from: *const u32) -> [V; 2] {
        // SAFETY: the caller vouches for the pointer.
        let words = unsafe { from.cast::<[u32; 4]>().read_unaligned() };
        [from_fn(|i| f32::from_bits(words[i] << 16)), from_fn(|i| f32::from_bits(words[i] & 0xffff_0000))]
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> [V; 8] {
        // SAFETY: the caller vouches for the pointer.
        let words = unsafe { from.cast::<[[u8; 4]; 4]>().read() }.map(u32::from_le_bytes);
        from_fn(|nibble| from_fn(|i| E2M1[(words[i] >> (4 * nibble)) as usize & 15]))
    }

    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> V {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<[u8; 4]>().read() }.map(|exponent| f32::from_bits(u32::from(exponent) << 23))
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> V {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<[u8; 4]>().read() }.map(|byte| e4m3_as_f16(byte).to_f32())
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> V {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<[i8; 4]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, a: V) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<V>().write(a) }
    }

    #[inline(always)]
    fn prefetch_near(self, _: *const u8) {}

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}
}

impl Dot for Portable {
    const ROWS: usize = 2;
    const UNSIGNED: bool = false;
    const WHOLE_SUMS: bool = true;
    const UNPACKS_IN_REGISTERS: bool = false;
    type Floats = Self;
    type Words = [[u8; 4]; 4];

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        Simd::vectorize(self, work)
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Self::Words {
        [word.to_ne_bytes(); 4]
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Words) -> V {
        sums.map(|sum| i32::from_ne_bytes(sum) as f32)
    }

    #[inline(always)]
    fn to_bytes(self, vectors: [V; 4]) -> Self::Words {
        from_fn(|lane| vectors.map(|vector| (vector[lane] as i8).cast_unsigned()))
    }

    #[inline(always)]
    fn table(self, bytes: &[u8; 16]) -> Self::Words {
        from_fn(|lane| bytes.as_chunks().0[lane])
    }

    #[inline(always)]
    fn look_up(self, table: Self::Words, nibbles: Self::Words) -> [Self::Words; 2] {
        [0, 4].map(|shift| nibbles.map(|word| word.map(|byte| table.as_flattened()[usize::from(byte >> shift & 15)])))
    }

    #[inline(always)]
    fn move_bits(self, bytes: Self::Words, distance: i32, mask: u8) -> Self::Words {
        bytes.map(|word| word.map(|byte| byte.rotate_left(distance.rem_euclid(8).cast_unsigned()) & mask))
    }

    #[inline(always)]
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| from_fn(|byte| a[lane][byte] | b[lane][byte]))
    }

    #[inline(always)]
    fn dot(self, sums: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words {
        let product = |lane: usize, i: usize| i32::from(weights[lane][i] as i8) * i32::from(x[lane][i] as i8);
        from_fn(|lane| (i32::from_ne_bytes(sums[lane]) + (0..4).map(|i| product(lane, i)).sum::<i32>()).to_ne_bytes())
    }

    #[inline(always)]
    fn to_halves(self, [low, high]: [V; 2]) -> Self::Words {
        let bits = |value: f32| u32::from(int16::round(value).cast_unsigned());
        from_fn(|lane| (bits(low[lane]) | (bits(high[lane]) << 16)).to_ne_bytes())
    }

    #[inline(always)]
    fn dot_halves(self, sums: Self::Words, a: Self::Words, b: Self::Words) -> Self::Words {
        let [a, b]: [[[i16; 2]; 4]; 2] = bytemuck::cast([a, b]);
        let product = |lane: usize, half: usize| i32::from(a[lane][half]) * i32::from(b[lane][half]);
        // As in hardware, sums wrap. Those of positions that attention masks may be anything.
        let sum = |lane| i32::from_ne_bytes(sums[lane]).wrapping_add(product(lane, 0)).wrapping_add(product(lane, 1));
        from_fn(|lane| sum(lane).to_ne_bytes())
    }

    #[inline(always)]
    unsafe fn load_bytes_as_halves(self, from: *const i8) -> Self::Words {
        // SAFETY: the caller vouches for the pointer.
        let bytes = unsafe { from.cast::<[i8; 8]>().read() };
        bytemuck::cast(bytes.map(i16::from))
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u8) -> Self::Words {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<Self::Words>().read() }
    }

    #[inline(always)]
    unsafe fn store_words(self, to: *mut u8, words: Self::Words) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<Self::Words>().write(words) }
    }
}
