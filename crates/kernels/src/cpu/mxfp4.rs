//! MXFP4 panels, which stay packed in memory and are widened, exactly, as they are used.
//!
//! A panel is a run of blocks. A block is the `2 * lanes` scales of its outputs, then eight groups of four
//! inputs. A group is one vector of 32-bit words, a word for each lane, whose bytes are inputs 0 and 1 of
//! the pair's first vector, the same of its second, then inputs 2 and 3 of each.

use super::simd::{Simd, vectorized};
use super::tile::Pair;
use crate::MXFP4_BLOCK;
use crate::weights::MXFP4_BLOCK_BYTES;

/// Inputs that one load brings.
pub(crate) const GROUP: usize = 4;

pub(crate) const fn block_bytes(lanes: usize) -> usize {
    2 * lanes * MXFP4_BLOCK_BYTES
}

/// Spreads source rows over the lanes of one of a panel's vectors.
pub(crate) fn transpose(rows: &[u8], lanes: usize, half: usize, panel: &mut [u8]) {
    let row_bytes = panel.len() / (2 * lanes);
    for (block, packed) in panel.chunks_exact_mut(block_bytes(lanes)).enumerate() {
        let (scales, groups) = packed.split_at_mut(2 * lanes);
        let words = groups.as_chunks_mut::<4>().0;
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
            let [scale, codes @ ..] = &row.as_chunks::<MXFP4_BLOCK_BYTES>().0[block];
            scales[half * lanes + lane] = *scale;
            for (group, [first, second]) in codes.as_chunks().0.iter().enumerate() {
                let word = &mut words[group * lanes + lane];
                (word[half], word[half + 2]) = (*first, *second);
            }
        }
    }
}

/// One block of a panel.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a, S: Simd> {
    scales: Pair<S>,
    groups: &'a [u8],
}

impl<'a, S: Simd> Block<'a, S> {
    /// The block that `bytes` start with.
    #[inline(always)]
    pub(crate) fn new(simd: S, bytes: &'a [u8]) -> Self {
        let (scales, groups) = bytes[..block_bytes(S::LANES)].split_at(2 * S::LANES);
        // SAFETY: `scales` holds two vectors of bytes.
        let scales = unsafe { [simd.load_e8m0(scales.as_ptr()), simd.load_e8m0(scales[S::LANES..].as_ptr())] };
        Self { scales, groups }
    }

    /// The weights of each input of a group.
    #[inline(always)]
    pub(crate) fn widen(&self, simd: S, group: usize) -> [Pair<S>; GROUP] {
        // SAFETY: the slicing checks the length.
        let v = unsafe { simd.load_e2m1(self.groups[group * 4 * S::LANES..][..4 * S::LANES].as_ptr()) };
        let mut pairs = [[v[0], v[2]], [v[1], v[3]], [v[4], v[6]], [v[5], v[7]]];
        for pair in &mut pairs {
            *pair = [simd.mul(pair[0], self.scales[0]), simd.mul(pair[1], self.scales[1])];
        }
        pairs
    }
}

/// Writes a panel out as the `f32` panel that it stands for.
pub(crate) fn widen_panel<S: Simd>(simd: S, panel: &[u8], out: &mut [f32]) {
    vectorized!(simd, {
        let outs = out.chunks_exact_mut(MXFP4_BLOCK * 2 * S::LANES);
        for (bytes, out) in panel.chunks_exact(block_bytes(S::LANES)).zip(outs) {
            let block = Block::new(simd, bytes);
            for (group, out) in out.chunks_exact_mut(GROUP * 2 * S::LANES).enumerate() {
                for (pair, out) in block.widen(simd, group).iter().zip(out.chunks_exact_mut(2 * S::LANES)) {
                    simd.write(out, pair[0]);
                    simd.write(&mut out[S::LANES..], pair[1]);
                }
            }
        }
    });
}
