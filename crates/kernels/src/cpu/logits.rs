//! The passes over a row of logits that a pick is made of.
//!
//! Each pass goes block by block, and the blocks' results are combined in order. So it gives the same bits whether one
//! thread takes the whole row or all of them share it.

use std::f32::consts::LOG2_E;

use super::memory::Disjoint;
use super::pool::Pool;
use super::rows::softcap_logits;
use super::simd::{Simd, vectorized};
use crate::TokenMask;

/// The tokens in a block. Summing by blocks also keeps a long tail of small weights from being rounded away.
const BLOCK: usize = 1024;
/// The most blocks in a task.
const GRAIN: usize = 8;
const MASK_BITS: usize = u32::BITS as usize;

/// A token and its logit or weight.
pub(super) type Candidate = (u32, f32);

/// A number for each token, padded to whole pairs of vectors.
pub(super) struct Logits<'a, S> {
    pub(super) simd: S,
    pub(super) values: &'a mut [f32],
    /// The threads that share each pass, if any do.
    pub(super) pool: Option<&'a Pool>,
}

impl<S: Simd> Logits<'_, S> {
    /// Replaces each logit by `cap * tanh(logit / cap)`.
    pub(super) fn softcap(&mut self, cap: f32) {
        let simd = self.simd;
        self.map_blocks(|_, block| softcap_logits(simd, block, cap));
    }

    /// The largest value of each block. It is NaN for a block that has a value which is not finite.
    pub(super) fn finite_maxima(&mut self) -> Vec<f32> {
        let simd = self.simd;
        self.map_blocks(|_, block| {
            vectorized!(simd, {
                let mut largest = [simd.splat(f32::NEG_INFINITY); 2];
                // `x - x` is 0 for a finite `x` and NaN otherwise.
                let mut faults = [simd.splat(0.0); 2];
                for pair in block.chunks_exact(2 * S::LANES) {
                    for half in 0..2 {
                        let values = simd.read(&pair[half * S::LANES..]);
                        largest[half] = simd.max(largest[half], values);
                        faults[half] = simd.add(faults[half], simd.sub(values, values));
                    }
                }
                simd.reduce_max(simd.max(largest[0], largest[1])) + simd.reduce_sum(simd.add(faults[0], faults[1]))
            })
        })
    }

    /// Bans the tokens that are not in the mask, if there is one, and gives the largest logit of each block.
    pub(super) fn masked_maxima(&mut self, mask: Option<&TokenMask>) -> Vec<f32> {
        let simd = self.simd;
        self.map_blocks(|first, block| {
            vectorized!(simd, {
                if let Some(TokenMask(words)) = mask {
                    for (index, logits) in (first / MASK_BITS..).zip(block.chunks_mut(MASK_BITS)) {
                        let word = words.get(index).copied().unwrap_or(0);
                        for (bit, logit) in logits.iter_mut().enumerate() {
                            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                        }
                    }
                }
                simd.max_of(block)
            })
        })
    }

    /// Each block's sum of the weights `exp((logit - max) / temperature)`. With `KEEP`, they replace the logits.
    pub(super) fn sum_weights<const KEEP: bool>(&mut self, max: f32, temperature: f32) -> Vec<f32> {
        let simd = self.simd;
        // Finite and positive at any temperature, or the product could be `0 * inf`.
        let scale = (LOG2_E / temperature).clamp(f32::MIN_POSITIVE, f32::MAX);
        self.map_blocks(|_, block| {
            vectorized!(simd, {
                let [max, scale] = [simd.splat(max), simd.splat(scale)];
                let mut sum = simd.splat(0.0);
                for logits in block.chunks_exact_mut(S::LANES) {
                    let weights = simd.exp2(simd.mul(simd.sub(simd.read(logits), max), scale));
                    sum = simd.add(sum, weights);
                    if KEEP {
                        simd.write(logits, weights);
                    }
                }
                simd.reduce_sum(sum)
            })
        })
    }

    /// The tokens whose values reach `floor`, in order.
    pub(super) fn at_least(&mut self, floor: f32) -> Vec<Candidate> {
        let simd = self.simd;
        let of_blocks = self.map_blocks(|first, block| {
            if vectorized!(simd, simd.max_of(block)) < floor {
                return Vec::new();
            }
            numbered(first, block).filter(|&(_, value)| value >= floor).collect()
        });
        of_blocks.concat()
    }

    /// The tokens of one block.
    pub(super) fn block(&self, index: usize) -> impl Iterator<Item = Candidate> {
        let first = index * BLOCK;
        numbered(first, &self.values[first..self.values.len().min(first + BLOCK)])
    }

    /// Calls `work` with each block's first token and its values.
    fn map_blocks<T: Clone + Default + Send>(&mut self, work: impl Fn(usize, &mut [f32]) -> T + Sync) -> Vec<T> {
        let Some(pool) = self.pool else {
            return self
                .values
                .chunks_mut(BLOCK)
                .enumerate()
                .map(|(index, block)| work(index * BLOCK, block))
                .collect();
        };
        let len = self.values.len();
        let blocks = len.div_ceil(BLOCK);
        let mut results = vec![T::default(); blocks];
        let shared_values = Disjoint::new(&mut *self.values);
        let shared_results = Disjoint::new(&mut results);
        pool.run(blocks, pool.grain(blocks, GRAIN), &|_, own| {
            for index in own {
                let first = index * BLOCK;
                // SAFETY: each block and its result belong to one task.
                let (block, result) =
                    unsafe { (shared_values.part(first, BLOCK.min(len - first)), shared_results.part(index, 1)) };
                result[0] = work(first, block);
            }
        });
        results
    }
}

fn numbered(first: usize, values: &[f32]) -> impl Iterator<Item = Candidate> {
    (first as u32..).zip(values.iter().copied())
}
