//! The two products of a LoRA adapter, `A·x` and `B·(A·x)`, for a few rows that use the same adapter.
//!
//! As elsewhere, a row's sums are taken in one order whatever rows are beside it, so its result does not depend on the batch.

use std::marker::PhantomData;
use std::ops::Range;

use super::packed::{PackedUpdate, TILE_RANKS};
use crate::cpu::activation::activate;
use crate::cpu::memory::{Buffer, CACHE_LINE, Disjoint, SharedRows};
use crate::cpu::rows::read_padded;
use crate::cpu::simd::{Simd, vectorized};
use crate::cpu::tile::{Element, Pair, accumulate};
use crate::{AdaptedLayer, Write};

/// The prefetch distance for weights, in bytes. In decoding each weight is used for only a row or two, so the kernel is
/// memory-bound.
const READ_AHEAD: usize = 4096;

/// `R` rows of one layer. The adapter's weights are `E`.
pub(super) struct Tile<'a, S, E, const R: usize> {
    pub(super) simd: S,
    pub(super) rows: [usize; R],
    /// `None` for rows that have no adapter, or one that leaves this layer as it is.
    pub(super) update: Option<&'a PackedUpdate>,
    /// The tile's `A·x`, as `[rank][R]`.
    pub(super) shrunk: Disjoint<'a, f32>,
    pub(super) element: PhantomData<E>,
}

/// The inputs and the output of the second product.
#[derive(Clone, Copy)]
pub(super) struct Expansion<'a> {
    pub(super) layer: AdaptedLayer,
    /// The rows' product with the layer's own matrix.
    pub(super) product: &'a Buffer,
    pub(super) write: Write,
    pub(super) out: SharedRows<'a>,
}

impl<S: Simd, E: Element, const R: usize> Tile<'_, S, E, R> {
    const PANEL: usize = 2 * S::LANES;

    /// Computes `A·x` for these runs of [`TILE_RANKS`] ranks. No other task may compute the same runs of this tile.
    #[inline(never)]
    pub(super) fn shrink(&self, x: &Buffer, runs: Range<usize>) {
        let Some(update) = self.update else { return };
        let simd = self.simd;
        vectorized!(simd, {
            let inputs = x.width.next_multiple_of(Self::PANEL);
            let x = self.rows.map(|row| x.row(row)[..inputs].as_ptr());
            for run in runs {
                let a = &update.weights.as_slice::<E>()[run * TILE_RANKS * inputs..][..TILE_RANKS * inputs];
                let mut sums = [[simd.splat(0.0); R]; TILE_RANKS];
                for (panel, a) in a.chunks_exact(TILE_RANKS * Self::PANEL).enumerate() {
                    let first = panel * Self::PANEL;
                    let mut pairs = [[simd.splat(0.0); 2]; R];
                    for (pair, x) in pairs.iter_mut().zip(x) {
                        // SAFETY: each row was sliced to as many inputs as a row of `A` has.
                        *pair = unsafe { [simd.load(x.add(first)), simd.load(x.add(first + S::LANES))] };
                    }
                    for (sums, a) in sums.iter_mut().zip(a.chunks_exact(Self::PANEL)) {
                        let a = self.load_weights(a);
                        for half in 0..2 {
                            for (sum, x) in sums.iter_mut().zip(pairs) {
                                *sum = simd.in_order(simd.mul_add(x[half], a[half], *sum));
                            }
                        }
                    }
                }
                // SAFETY: this run of this tile belongs to one task.
                let shrunk = unsafe { self.shrunk.part(run * TILE_RANKS * R, TILE_RANKS * R) };
                for (to, &sum) in shrunk.iter_mut().zip(sums.as_flattened()) {
                    *to = simd.reduce_sum(sum) * update.factor;
                }
            }
        });
    }

    /// Writes these panels of the layer's output. No other task may write the same panels of this tile, and the tile's
    /// `A·x` must be complete.
    #[inline(never)]
    pub(super) fn expand(&self, expansion: Expansion<'_>, panels: Range<usize>) {
        let simd = self.simd;
        vectorized!(simd, {
            let Expansion { layer, product, write, out } = expansion;
            let products = self.rows.map(|row| product.row(row));
            for panel in panels {
                let mut outputs = self.adapted_product(layer, products, panel, 0);
                if let Some(gate) = layer.gate {
                    for (gates, ups) in outputs.iter_mut().zip(self.adapted_product(layer, products, panel, 1)) {
                        *gates = [activate(simd, gate, gates[0], ups[0]), activate(simd, gate, gates[1], ups[1])];
                    }
                }
                for (&row, pair) in self.rows.iter().zip(outputs) {
                    // SAFETY: this panel of this row belongs to one task.
                    let to = unsafe { out.columns(row, panel * Self::PANEL, Self::PANEL) };
                    for (to, output) in to.chunks_exact_mut(S::LANES).zip(pair) {
                        let output = if write == Write::Add { simd.add(simd.read(to), output) } else { output };
                        simd.write(to, output);
                    }
                }
            }
        });
    }

    /// One half of one panel of the rows' `products`, as the adapter changes it. Lanes past the layer's width are zero.
    #[inline(always)]
    fn adapted_product(&self, layer: AdaptedLayer, products: [&[f32]; R], panel: usize, half: usize) -> [Pair<S>; R] {
        let simd = self.simd;
        let width = layer.width();
        let columns = half * width + panel * Self::PANEL..half * width + width.min((panel + 1) * Self::PANEL);
        let mut sums = [[simd.splat(0.0); 2]; R];
        // The common case has its own loop with no calls in it, so that the compiler does not spill the sums.
        if columns.len() == Self::PANEL {
            for (sums, product) in sums.iter_mut().zip(products) {
                let values = &product[columns.start..][..Self::PANEL];
                *sums = [simd.read(values), simd.read(&values[S::LANES..])];
            }
        } else {
            for (sums, product) in sums.iter_mut().zip(products) {
                let (first, second) = product[columns.clone()].split_at(columns.len().min(S::LANES));
                *sums = [read_padded(simd, first), read_padded(simd, second)];
            }
        }
        let Some(update) = self.update else { return sums };

        let index = panel * layer.halves() + half;
        if !update.rescaling.is_empty() {
            let (scales, offsets) = update.rescaling[2 * index * Self::PANEL..].split_at(Self::PANEL);
            for pair in &mut sums {
                for (sum, first) in pair.iter_mut().zip([0, S::LANES]) {
                    *sum = simd.mul_add(*sum, simd.read(&scales[first..]), simd.read(&offsets[first..]));
                }
            }
        }
        let (ranks, start) = update.panels[index].clone();
        let b = &update.weights.as_slice::<E>()[start..][..ranks.len() * Self::PANEL];
        // SAFETY: nothing writes to it once the tile's first product is complete.
        let shrunk = unsafe { self.shrunk.shared_part(ranks.start * R, ranks.len() * R) };
        for (b, shrunk) in b.chunks_exact(Self::PANEL).zip(shrunk.chunks_exact(R)) {
            // SAFETY: `shrunk` has `R` elements.
            unsafe { accumulate(simd, &mut sums, shrunk.as_ptr(), 1, self.load_weights(b)) };
        }
        sums
    }

    /// Loads two vectors of weights, and prefetches later ones.
    #[inline(always)]
    fn load_weights(&self, weights: &[E]) -> Pair<S> {
        let weights = &weights[..Self::PANEL];
        for offset in (0..size_of_val(weights)).step_by(CACHE_LINE) {
            self.simd.prefetch(weights.as_ptr().cast::<u8>().wrapping_add(READ_AHEAD + offset));
        }
        // SAFETY: the slicing checked the length.
        unsafe { E::load_pair(self.simd, weights.as_ptr()) }
    }
}
