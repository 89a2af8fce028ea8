//! Integer dot products, which some processors of one vector width do in one instruction and others in three.

use super::Simd;

/// Vectors of 32-bit words, as many as [`Self::Floats`] has lanes. Like a [`Simd`], a value proves that the processor
/// has the instructions.
pub(crate) trait Dot: Copy + Send + Sync {
    /// Rows in the largest tile.
    const ROWS: usize;
    /// Whether weights are unsigned bytes. Inputs are always signed.
    const UNSIGNED: bool;
    type Floats: Simd;
    type Words: Copy;

    fn floats(self) -> Self::Floats;

    /// Runs `work` compiled for these instructions and those of [`Self::Floats`].
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat_word(self, word: [i8; 4]) -> Self::Words;
    fn to_floats(self, sums: Self::Words) -> <Self::Floats as Simd>::V;
    /// Sixteen bytes, ready for [`look_up`](Self::look_up).
    fn table(self, bytes: &[u8; 16]) -> Self::Words;
    /// The entries that each byte's low nibble chooses, and those that its high nibble chooses.
    fn look_up(self, table: Self::Words, nibbles: Self::Words) -> [Self::Words; 2];

    /// Adds to each sum the four products of its word's bytes. Each half of a word must keep its two within 16 bits.
    fn dot(self, sums: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words;

    /// The same, where each half of a word stays within 16 bits over all the calls that make a sum.
    #[inline(always)]
    fn dot_small(self, sums: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words {
        self.dot(sums, weights, x)
    }

    /// Makes what [`dot_small`](Self::dot_small) gave into what [`dot`](Self::dot) would have.
    #[inline(always)]
    fn finish_small(self, sums: Self::Words) -> Self::Words {
        sums
    }

    /// # Safety
    /// A vector must be readable.
    unsafe fn load_words(self, from: *const u8) -> Self::Words;
    /// # Safety
    /// A vector must be writable.
    unsafe fn store_words(self, to: *mut u8, words: Self::Words);
}
