//! One token's work on a strip: [`STRIP`] neighbouring columns of a head's state, stored as `[key_dim][STRIP]`.
//!
//! A strip is contiguous and stays in the first-level cache from one token to the next. Its layout is the same for every
//! instruction set, so states can be handed between different processors.

use crate::StateLayout;
use crate::cpu::simd::Simd;

pub(super) const STRIP: usize = StateLayout::GRANULE;
/// The most vectors in a [`Tile`].
const MAX_VECTORS: usize = STRIP / 4;

/// What one token brings to one strip.
pub(super) struct Token<'a> {
    /// `query` and `key` have an element for each row of the strip. Their length is even.
    pub(super) query: &'a [f32],
    pub(super) key: &'a [f32],
    pub(super) query_dot_key: f32,
    pub(super) decay: f32,
    /// What the update is multiplied by: beta for the delta rule, and the time step for Mamba-2.
    pub(super) step_size: f32,
    pub(super) value: &'a [f32; STRIP],
}

/// The vectors of one row of a strip, or of two where one has too few to hide the latency of a multiply-add.
struct Tile<S: Simd>([S::V; MAX_VECTORS]);

impl<S: Simd> Tile<S> {
    const ROW_VECTORS: usize = STRIP / S::LANES;
    const ROWS: usize = if Self::ROW_VECTORS < 4 { 2 } else { 1 };
    const VECTORS: usize = Self::ROWS * Self::ROW_VECTORS;

    #[inline(always)]
    fn zero(simd: S) -> Self {
        Self([simd.splat(0.0); MAX_VECTORS])
    }

    /// A tile in which every row is `row`.
    #[inline(always)]
    fn repeating(simd: S, row: &[f32; STRIP]) -> Self {
        let mut tile = Self::zero(simd);
        for index in 0..Self::VECTORS {
            tile.0[index] = simd.read(&row[index % Self::ROW_VECTORS * S::LANES..]);
        }
        tile
    }

    #[inline(always)]
    fn sum_of_rows(&self, simd: S) -> [f32; STRIP] {
        let mut sums = [0.0; STRIP];
        for index in 0..Self::ROW_VECTORS {
            let mut sum = self.0[index];
            for row in 1..Self::ROWS {
                sum = simd.add(sum, self.0[row * Self::ROW_VECTORS + index]);
            }
            simd.write(&mut sums[index * S::LANES..], sum);
        }
        sums
    }
}

/// Updates the strip by the gated delta rule, and gives the output.
///
/// The new state is `decay * S + key ⊗ update`, so the output is `decay * Sᵀ·query + (query·key) * update`. One pass over the old
/// state therefore gives both the products that are needed.
#[inline(always)]
pub(super) fn delta_rule<S: Simd>(simd: S, token: &Token<'_>, state: &mut [f32]) -> [f32; STRIP] {
    let rows = Tile::<S>::ROWS;
    let mut by_query = Tile::zero(simd);
    let mut by_key = Tile::zero(simd);
    let queries_and_keys = token.query.chunks_exact(rows).zip(token.key.chunks_exact(rows));
    for (state, (query, key)) in state.chunks_exact(rows * STRIP).zip(queries_and_keys) {
        for index in 0..Tile::<S>::VECTORS {
            let row = index / Tile::<S>::ROW_VECTORS;
            let old = simd.read(&state[index * S::LANES..]);
            by_query.0[index] = simd.mul_add(simd.splat(query[row]), old, by_query.0[index]);
            by_key.0[index] = simd.mul_add(simd.splat(key[row]), old, by_key.0[index]);
        }
    }

    let remembered = by_key.sum_of_rows(simd);
    let mut output = by_query.sum_of_rows(simd);
    let mut update = [0.0; STRIP];
    for column in 0..STRIP {
        update[column] = token.step_size * (token.value[column] - token.decay * remembered[column]);
        output[column] = token.decay * output[column] + token.query_dot_key * update[column];
    }

    let update = Tile::repeating(simd, &update);
    let decay = simd.splat(token.decay);
    for (state, key) in state.chunks_exact_mut(rows * STRIP).zip(token.key.chunks_exact(rows)) {
        for index in 0..Tile::<S>::VECTORS {
            let added = simd.mul(simd.splat(key[index / Tile::<S>::ROW_VECTORS]), update.0[index]);
            let new = simd.mul_add(decay, simd.read(&state[index * S::LANES..]), added);
            simd.write(&mut state[index * S::LANES..], new);
        }
    }
    output
}

/// Updates the strip as Mamba-2 does, and gives the output. The update does not depend on the state, so one pass is enough.
#[inline(always)]
pub(super) fn mamba2<S: Simd>(simd: S, token: &Token<'_>, skip: f32, state: &mut [f32]) -> [f32; STRIP] {
    let rows = Tile::<S>::ROWS;
    let mut update = *token.value;
    for update in &mut update {
        *update *= token.step_size;
    }
    let update = Tile::repeating(simd, &update);
    let decay = simd.splat(token.decay);
    let mut by_query = Tile::zero(simd);
    let queries_and_keys = token.query.chunks_exact(rows).zip(token.key.chunks_exact(rows));
    for (state, (query, key)) in state.chunks_exact_mut(rows * STRIP).zip(queries_and_keys) {
        for index in 0..Tile::<S>::VECTORS {
            let row = index / Tile::<S>::ROW_VECTORS;
            let added = simd.mul(simd.splat(key[row]), update.0[index]);
            let new = simd.mul_add(decay, simd.read(&state[index * S::LANES..]), added);
            simd.write(&mut state[index * S::LANES..], new);
            by_query.0[index] = simd.mul_add(simd.splat(query[row]), new, by_query.0[index]);
        }
    }

    let mut output = by_query.sum_of_rows(simd);
    for (output, value) in output.iter_mut().zip(token.value) {
        *output += skip * value;
    }
    output
}
