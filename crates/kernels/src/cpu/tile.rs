//! The register tile that matmul and attention are both made of.
//!
//! SIMD lanes run along outputs, and each output is one chain of multiply-adds in the order of its inputs. So a result
//! does not depend on the tile's height or on its neighbours, which is what makes the CPU device batch invariant.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

use super::simd::Simd;

/// Two vectors: the width of a tile.
pub(crate) type Pair<S> = [<S as Simd>::V; 2];

/// A stored number that kernels widen to `f32` as they load it.
pub(crate) trait Element: Pod + Send + Sync {
    /// Where, among the `2 * lanes` elements of a pair, lane `lane` of vector `half` is stored.
    #[inline(always)]
    fn position(half: usize, lane: usize, lanes: usize) -> usize {
        half * lanes + lane
    }

    /// # Safety
    /// `2 * S::LANES` elements must be readable.
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> Pair<S>;

    fn from_bytes(little_endian: &[u8]) -> Self;

    fn widen(self) -> f32;
}

impl Element for bf16 {
    /// Interleaved, so that one load, a shift and a mask give both vectors.
    #[inline(always)]
    fn position(half: usize, lane: usize, _: usize) -> usize {
        2 * lane + if cfg!(target_endian = "little") { half } else { 1 - half }
    }

    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> Pair<S> {
        // SAFETY: the caller's promise.
        unsafe { simd.load_bf16_pairs(from.cast()) }
    }

    #[inline(always)]
    fn from_bytes(bytes: &[u8]) -> Self {
        Self::from_le_bytes([bytes[0], bytes[1]])
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

impl Element for f16 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> Pair<S> {
        // SAFETY: the caller's promise.
        unsafe { [simd.load_f16(from), simd.load_f16(from.add(S::LANES))] }
    }

    #[inline(always)]
    fn from_bytes(bytes: &[u8]) -> Self {
        Self::from_le_bytes([bytes[0], bytes[1]])
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> Pair<S> {
        // SAFETY: the caller's promise.
        unsafe { [simd.load(from), simd.load(from.add(S::LANES))] }
    }

    #[inline(always)]
    fn from_bytes(bytes: &[u8]) -> Self {
        Self::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
    }

    fn widen(self) -> f32 {
        self
    }
}

/// `sums[r] += column[r * stride] * pair` for each of the tile's rows.
///
/// # Safety
/// Those `R` elements must be readable.
#[inline(always)]
pub(crate) unsafe fn accumulate<S: Simd, const R: usize>(
    simd: S,
    sums: &mut [Pair<S>; R],
    column: *const f32,
    stride: usize,
    pair: Pair<S>,
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let x = simd.splat(unsafe { *column.add(row * stride) });
        *sums = [simd.in_order(simd.mul_add(x, pair[0], sums[0])), simd.in_order(simd.mul_add(x, pair[1], sums[1]))];
    }
}

/// Rows cut into parts of nearly equal height: 16 rows run faster as 8 and 8 than as 12 and 4.
#[derive(Clone, Copy)]
pub(crate) struct EvenSplit {
    total: usize,
    pub(crate) parts: usize,
}

impl EvenSplit {
    pub(crate) fn new(total: usize, at_most: usize) -> Self {
        Self { total, parts: total.div_ceil(at_most) }
    }

    pub(crate) fn into_parts(total: usize, parts: usize) -> Self {
        Self { total, parts }
    }

    /// The parts, counted from `first`.
    pub(crate) fn ranges(self, first: usize) -> impl Iterator<Item = Range<usize>> {
        let bound = move |index: usize| first + self.total * index / self.parts;
        (0..self.parts).map(move |index| bound(index)..bound(index + 1))
    }
}

/// Evaluates `$body` with the constant `$R` set to a tile height known at run time.
macro_rules! with_height {
    ($S:ty, $height:expr, |$R:ident| $body:expr) => {
        with_height!(@arms $S, $height, $R, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@arms $S:ty, $height:expr, $R:ident, $body:expr, $($n:literal)*) => {
        match $height {
            $($n if const { $n <= <$S>::ROWS } => {
                const $R: usize = $n;
                $body
            })*
            height => unreachable!("no tile has {height} rows"),
        }
    };
}
pub(crate) use with_height;

/// An explicitly unrolled loop. The compiler unrolls in some builds and not in others, which can halve a kernel's
/// speed.
macro_rules! unrolled {
    (for $index:ident in [$($value:expr),*] $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}
pub(crate) use unrolled;

/// Evaluates `$body` with the type `$E` set to the [`Element`] of a [`crate::Dtype`].
macro_rules! with_element {
    ($dtype:expr, |$E:ident| $body:expr) => {
        match $dtype {
            $crate::Dtype::Bf16 => {
                type $E = half::bf16;
                $body
            }
            $crate::Dtype::F16 => {
                type $E = half::f16;
                $body
            }
            $crate::Dtype::F32 => {
                type $E = f32;
                $body
            }
        }
    };
}
pub(crate) use with_element;
