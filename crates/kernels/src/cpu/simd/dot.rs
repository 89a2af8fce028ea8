//! Dot products of bytes and of 16-bit numbers. Processors with the same vector width can differ in these.

use super::Simd;

/// Vectors of 32-bit words, as many as [`Self::Floats`] has lanes. Like a [`Simd`], a value proves that the processor
/// has the instructions.
pub(crate) trait Dot: Copy + Send + Sync {
    /// Rows in the largest tile.
    const ROWS: usize;
    /// Whether weights are unsigned bytes. Inputs are always signed.
    const UNSIGNED: bool;
    /// Whether [`dot`](Self::dot) keeps whole 32-bit sums, so that no inputs can overflow them.
    const WHOLE_SUMS: bool;
    /// Whether sums are whole 32-bit numbers, and there are enough registers for a tile's float sums as well.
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
    /// The low and the high half of each word are those lanes of the two vectors, rounded with ties to even. They fit 16 bits.
    fn to_halves(self, vectors: [<Self::Floats as Simd>::V; 2]) -> Self::Words;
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

    /// Adds to each sum the two products of its word's signed halves.
    fn dot_halves(self, sums: Self::Words, a: Self::Words, b: Self::Words) -> Self::Words;

    /// Widens signed bytes to the halves of words.
    ///
    /// # Safety
    /// Half a vector must be readable.
    unsafe fn load_bytes_as_halves(self, from: *const i8) -> Self::Words;
    /// # Safety
    /// A vector must be readable.
    unsafe fn load_words(self, from: *const u8) -> Self::Words;
    /// # Safety
    /// A vector must be writable.
    unsafe fn store_words(self, to: *mut u8, words: Self::Words);
}

/// Dot products of the two 16-bit numbers in each word, which are integers or bf16.
pub(crate) trait PairDot: Copy + Send + Sync {
    /// Whether the numbers are integers, whose sums have yet to be scaled.
    const IS_INTEGER: bool;
    type Base: Dot;

    fn base(self) -> Self::Base;

    /// Runs `work` compiled for these instructions and those of [`Self::Base`].
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    /// Adds to each sum the two products of its word. A sum of 0 has no bits set.
    fn dot_pairs(self, sums: Words<Self>, weights: Words<Self>, x: Words<Self>) -> Words<Self>;

    fn sums_to_floats(self, sums: Words<Self>) -> <<Self::Base as Dot>::Floats as Simd>::V;
}

type Words<P> = <<P as PairDot>::Base as Dot>::Words;

/// A [`Dot`]'s products of 16-bit integers.
#[derive(Clone, Copy)]
pub(crate) struct Int16Dot<D>(pub(crate) D);

impl<D: Dot> PairDot for Int16Dot<D> {
    const IS_INTEGER: bool = true;
    type Base = D;

    #[inline(always)]
    fn base(self) -> D {
        self.0
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        self.0.vectorize(work)
    }

    #[inline(always)]
    fn dot_pairs(self, sums: D::Words, weights: D::Words, x: D::Words) -> D::Words {
        self.0.dot_halves(sums, weights, x)
    }

    #[inline(always)]
    fn sums_to_floats(self, sums: D::Words) -> <D::Floats as Simd>::V {
        self.0.to_floats(sums)
    }
}
