//! Dot products of bytes and of bf16 numbers, in which processors of one vector width differ.

use super::Simd;

/// Vectors of 32-bit words, as many as [`Self::Floats`] has lanes. Like a [`Simd`], a value proves that the processor
/// has the instructions.
pub(crate) trait Dot: Copy + Send + Sync {
    /// Rows in the largest tile.
    const ROWS: usize;
    /// Whether weights are unsigned bytes. Inputs are always signed.
    const UNSIGNED: bool;
    /// Whether [`dot`](Self::dot) keeps whole 32-bit sums, and a tile's float sums fit in registers beside those.
    const ROOMY: bool = false;
    /// Whether tiles that unpack codes in registers are worth the time that they take to compile.
    const UNPACKS_IN_REGISTERS: bool = true;
    type Floats: Simd;
    type Words: Copy;

    fn floats(self) -> Self::Floats;

    /// Runs `work` compiled for these instructions and those of [`Self::Floats`].
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat_word(self, word: u32) -> Self::Words;
    fn to_floats(self, sums: Self::Words) -> <Self::Floats as Simd>::V;
    /// Byte `b` of each word is the whole number in that lane of vector `b`, which fits a signed byte.
    fn to_bytes(self, vectors: [<Self::Floats as Simd>::V; 4]) -> Self::Words;
    /// Sixteen bytes, ready for [`look_up`](Self::look_up).
    fn table(self, bytes: &[u8; 16]) -> Self::Words;
    /// The entries that each byte's low nibble chooses, and those that its high nibble chooses.
    fn look_up(self, table: Self::Words, nibbles: Self::Words) -> [Self::Words; 2];

    /// Moves the bits of each byte up by `distance`, or down if it is negative, and keeps those in `mask`. The mask must
    /// leave out any that would come from another byte.
    fn move_bits(self, bytes: Self::Words, distance: i32, mask: u8) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;

    /// Adds to each sum the four products of its word's bytes. x86 without VNNI keeps a sum as two 16-bit halves, which
    /// must not overflow.
    fn dot(self, sums: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words;

    /// Makes sums from [`dot`](Self::dot) whole 32-bit numbers.
    #[inline(always)]
    fn widen(self, sums: Self::Words) -> Self::Words {
        sums
    }

    /// Adds two [`dot`](Self::dot)s to sums that are whole already.
    #[inline(always)]
    fn dot_wide(self, sums: Self::Words, weights: [Self::Words; 2], x: [Self::Words; 2]) -> Self::Words {
        self.dot(self.dot(sums, weights[0], x[0]), weights[1], x[1])
    }

    /// # Safety
    /// A vector must be readable.
    unsafe fn load_words(self, from: *const u8) -> Self::Words;
    /// # Safety
    /// A vector must be writable.
    unsafe fn store_words(self, to: *mut u8, words: Self::Words);
}

/// Dot products of two bf16 numbers in each lane.
#[cfg(any(test, target_arch = "x86_64"))]
pub(crate) trait Bf16Dot: Copy + Send + Sync {
    type Floats: Simd;
    /// For each lane, its weights for two inputs.
    type Weights: Copy;

    fn floats(self) -> Self::Floats;

    /// Runs `work` compiled for these instructions and those of [`Self::Floats`].
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    /// Rounds to nearest. Each word has two numbers, with the first in its low half.
    fn narrow(self, values: &[f32; 16]) -> [u32; 8];

    /// Regroups two vectors of words: their low halves, then their high halves.
    ///
    /// # Safety
    /// Two vectors must be readable.
    unsafe fn load_two(self, from: *const u32) -> [Self::Weights; 2];

    /// Adds each lane's products with the low and the high half of `x`.
    fn dot(self, sums: <Self::Floats as Simd>::V, weights: Self::Weights, x: u32) -> <Self::Floats as Simd>::V;
}
