//! One vector interface over each instruction set, so that every kernel is written once.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dot;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod tiles;

use half::f16;

pub(crate) use self::dot::{Dot, Int16Dot, PairDot};
pub use self::isa::Isa;
pub(crate) use self::isa::{Level, Products, with_dot, with_simd};
pub(crate) use self::tiles::{SimulatedTiles, TILE_ROWS, TileRegisters, TileShape, Tiles};

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// `exp2` gives exactly 0 below this. Masked scores then add nothing, and no product goes subnormal.
pub(crate) const EXP2_FLOOR: f32 = -80.0;

/// An E4M3 number that is sign-extended and shifted left by seven bits is an f16, except for an extra copy of its sign
/// bit. This mask clears that copy.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const E4M3_IN_F16: i16 = !0x4000;

/// The low and the high byte of each E2M1 value as bf16, which holds it exactly.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const E2M1_BYTES: [[u8; 16]; 2] = {
    let (mut tables, mut code) = ([[0; 16]; 2], 0);
    while code < 16 {
        [_, _, tables[0][code], tables[1][code]] = crate::weights::E2M1[code].to_le_bytes();
        code += 1;
    }
    tables
};

/// Vectors of `f32`. Holding a value of the implementing type proves that the processor has the
/// instructions, which is why the arithmetic is safe to call.
pub(crate) trait Simd: Copy + Send + Sync {
    /// Elements in a vector.
    const LANES: usize;
    /// Rows in the largest tile: two accumulators a row must fit in registers, with the operands.
    const ROWS: usize;
    /// The prefetch distance, in bytes, for a lone tile of encoded weights, which is memory-bound.
    const STREAM_AHEAD: usize = 128 * Self::LANES;
    type V: Copy;

    /// Runs `work` compiled for this instruction set. All that it calls must be `#[inline(always)]`.
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// Gives NaN if `b` is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives NaN if `b` is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `yes` where `a > b`, and else `no`.
    fn if_greater(self, a: Self::V, b: Self::V, yes: Self::V, no: Self::V) -> Self::V;
    /// Ties go to the even number.
    fn round(self, a: Self::V) -> Self::V;
    /// `a * 2ⁿ` for whole `n` up to 126, but 0 where `n` is below [`EXP2_FLOOR`].
    fn scale_or_zero(self, a: Self::V, n: Self::V) -> Self::V;
    fn reduce_sum(self, a: Self::V) -> f32;
    fn reduce_max(self, a: Self::V) -> f32;
    /// Swaps lane `i` of vector `j` with lane `j` of vector `i`, bit for bit. There are `LANES` vectors.
    fn transpose(self, vectors: &mut [Self::V]);

    /// # Safety
    /// `LANES` elements must be readable.
    unsafe fn load(self, from: *const f32) -> Self::V;
    /// # Safety
    /// `LANES` elements must be readable.
    unsafe fn load_f16(self, from: *const f16) -> Self::V;
    /// Splits 32-bit words into the bf16 values of their low halves and of their high halves.
    ///
    /// # Safety
    /// `LANES` words must be readable.
    unsafe fn load_bf16_pairs(self, from: *const u32) -> [Self::V; 2];
    /// Widens E2M1 codes. Lane `l` of vector `v` is nibble `v` of little-endian word `l`.
    ///
    /// # Safety
    /// `4 * LANES` bytes must be readable.
    unsafe fn load_e2m1(self, from: *const u8) -> [Self::V; 8];
    /// Widens E8M0 scales. 2⁻¹²⁷, which is subnormal, becomes 0, and NaN becomes infinity.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    unsafe fn load_e8m0(self, from: *const u8) -> Self::V;
    /// Widens E4M3 numbers by way of f16, which makes them [`E4M3_OVER_F16`](crate::encoding::E4M3_OVER_F16) times too small.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    unsafe fn load_e4m3(self, from: *const u8) -> Self::V;
    /// Widens signed bytes.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    unsafe fn load_i8(self, from: *const u8) -> Self::V;
    /// # Safety
    /// `LANES` elements must be writable.
    unsafe fn store(self, to: *mut f32, a: Self::V);

    /// Prefetches a cache line into L2. Any address is allowed, since a prefetch never faults.
    fn prefetch(self, address: *const u8);
    /// Like `prefetch`, into L1.
    fn prefetch_near(self, address: *const u8);
    /// Prefetches a line that is about to be written. Any other core that has read the line must give it up first, and
    /// without the prefetch all later stores would wait for that.
    #[inline(always)]
    fn prefetch_to_write(self, address: *const u8) {
        self.prefetch_near(address);
    }

    /// Returns `a`, and keeps the compiler from reordering the computations that feed such calls. Otherwise it groups
    /// each sum's multiply-adds together, so that each waits for the previous one.
    #[inline(always)]
    fn in_order(self, a: Self::V) -> Self::V {
        a
    }

    /// Loads the first lanes of a slice.
    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::V {
        // SAFETY: the slicing checks the length.
        unsafe { self.load(from[..Self::LANES].as_ptr()) }
    }

    /// Stores to the first lanes of a slice.
    #[inline(always)]
    fn write(self, to: &mut [f32], a: Self::V) {
        // SAFETY: the slicing checks the length.
        unsafe { self.store(to[..Self::LANES].as_mut_ptr(), a) }
    }

    /// `2ˣ` to about two units in the last place; 0 below [`EXP2_FLOOR`], and saturating near the top.
    #[inline(always)]
    fn exp2(self, x: Self::V) -> Self::V {
        self.exp2_each([self.min(self.splat(126.0), x)])[0]
    }

    /// [`exp2`](Self::exp2) of several vectors, none of which may be above 126.
    ///
    /// Each instruction of an exponential waits for the one before it. Taking the vectors through each stage together
    /// gives the processor other work to do meanwhile.
    #[inline(always)]
    fn exp2_each<const N: usize>(self, x: [Self::V; N]) -> [Self::V; N] {
        // A minimax polynomial on [-0.5, 0.5], whose constant term is 1 so that 2⁰ is exact.
        #[expect(clippy::approx_constant, reason = "the fit comes near ln 2, and ln 2 itself fits worse")]
        const COEFFICIENTS: [f32; 5] = [9.671_513e-3, 5.550_733_6e-2, 2.402_224_2e-1, 6.931_47e-1, 1.0];
        let mut wholes = x;
        let mut fractions = x;
        for i in 0..N {
            let x = self.max(self.splat(-126.0), x[i]);
            wholes[i] = self.round(x);
            fractions[i] = self.sub(x, wholes[i]);
        }
        let mut y = [self.splat(1.326_472_7e-3); N];
        for coefficient in COEFFICIENTS {
            for i in 0..N {
                y[i] = self.in_order(self.mul_add(y[i], fractions[i], self.splat(coefficient)));
            }
        }
        for i in 0..N {
            y[i] = self.scale_or_zero(y[i], wholes[i]);
        }
        y
    }

    /// The largest of `values`, whose length is a multiple of two vectors.
    #[inline(always)]
    fn max_of(self, values: &[f32]) -> f32 {
        let mut max = [self.splat(f32::NEG_INFINITY); 2];
        for pair in values.chunks_exact(2 * Self::LANES) {
            max = [self.max(max[0], self.read(pair)), self.max(max[1], self.read(&pair[Self::LANES..]))];
        }
        self.reduce_max(self.max(max[0], max[1]))
    }

    /// Reads a square of `LANES` rows that begin `stride` apart, and gives its columns as the first `LANES` vectors.
    #[inline(always)]
    fn read_columns(self, square: &[f32], stride: usize) -> [Self::V; MAX_LANES] {
        let mut vectors = [self.splat(0.0); MAX_LANES];
        for (row, vector) in vectors[..Self::LANES].iter_mut().enumerate() {
            *vector = self.read(&square[row * stride..]);
        }
        self.transpose(&mut vectors[..Self::LANES]);
        vectors
    }
}

/// Methods that are one intrinsic each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! forward {
    ($($name:ident($($arg:ident),*) => $intrinsic:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self::V),*) -> Self::V {
            unsafe { $intrinsic($($arg),*) }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use forward;

/// [`Simd::vectorize`] around a block, which it takes care to inline.
///
/// The block becomes a separate function, which captures by reference. A constant from outside the block is then no
/// longer a constant, and is reloaded after every store. So declare a hot loop's variables inside the block.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

#[cfg(test)]
mod tests {
    use super::*;

    fn exp2<S: Simd>(simd: S, x: f32) -> f32 {
        vectorized!(simd, simd.reduce_max(simd.exp2(simd.splat(x))))
    }

    fn transposed<S: Simd>(simd: S, square: &[f32]) -> Vec<f32> {
        let mut out = vec![0.0; square.len()];
        vectorized!(simd, {
            for (out, column) in out.chunks_exact_mut(S::LANES).zip(simd.read_columns(square, S::LANES)) {
                simd.write(out, column);
            }
        });
        out
    }

    #[test]
    fn rows_become_columns() {
        for isa in Isa::available() {
            let lanes = isa.lanes();
            let square: Vec<f32> = (0..lanes * lanes).map(|at| at as f32).collect();
            let expected: Vec<f32> = (0..lanes * lanes).map(|at| square[at % lanes * lanes + at / lanes]).collect();
            assert_eq!(with_simd!(isa, |simd| transposed(simd, &square)), expected, "{}", isa.name());
        }
    }

    #[test]
    fn exp2_is_accurate_and_exact_at_its_ends() {
        for isa in Isa::available() {
            let exp2 = |x| with_simd!(isa, |simd| exp2(simd, x));
            for step in -7900..12000 {
                let x = step as f32 * 0.01003;
                let error = f64::from(exp2(x)) / f64::from(x).exp2() - 1.0;
                assert!(error.abs() < 3e-7, "{}: 2^{x} is off by {error}", isa.name());
            }
            assert_eq!(exp2(0.0), 1.0);
            assert_eq!(exp2(-81.0), 0.0);
            assert_eq!(exp2(f32::NEG_INFINITY), 0.0);
            assert!(exp2(f32::MAX).is_finite());
        }
    }
}
