//! The inputs of the integer kernel, rounded to bytes.
//!
//! A tile is `[group][row]` of [`InputGroup`]. If the weights have offsets, `[span][row]` of the inputs' sums follows.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::{Packing, Piece};
use crate::cpu::codes::STEPS;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::round::{self, Groups};
use crate::cpu::simd::{Dot, MAX_LANES, Simd, vectorized};
use crate::input_rounding::InputRounding;
use crate::{CODE_GROUP, MIN_SPAN};

const MAX_SPANS: usize = CODE_GROUP / MIN_SPAN;

/// One group of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InputGroup {
    pub(super) scale: f32,
    /// For each span of the group, the correction that cancels the weights' shift in a scaled sum.
    pub(super) corrections: [f32; MAX_SPANS],
    pub(super) steps: [u32; STEPS],
}

const GROUP_LEN: usize = size_of::<InputGroup>() / size_of::<f32>();

/// How inputs are laid out for one kind of weights.
#[derive(Clone, Copy)]
pub(super) struct InputLayout {
    pub(super) rounding: InputRounding,
    /// The offset that has been added to each weight's value to give its byte.
    pub(super) shift: u8,
    /// The groups in a row.
    pub(super) groups: usize,
    /// The inputs whose weights share a scale.
    pub(super) span: usize,
    pub(super) has_sums: bool,
    /// Whether each group goes through the Hadamard transform, as its weights have.
    pub(super) is_rotated: bool,
}

impl InputLayout {
    pub(super) fn packing(&self) -> Packing {
        Packing { values: GROUP_LEN, extras: if self.has_sums { CODE_GROUP / self.span } else { 0 } }
    }

    /// Rounds a piece of a tile. With an order, the tile's column `i` is column `order[i]` of its rows.
    pub(super) fn pack<D: Dot>(&self, dot: D, piece: Piece<'_>, order: Option<&[u32]>) {
        let simd = dot.floats();
        let Piece { rows, groups, values, extras: sums } = piece;
        let spans = CODE_GROUP / self.span;
        // Each lane takes the next group of the piece, whichever row it belongs to.
        let places = (0..).flat_map(|group| (0..rows.len()).map(move |row| (group, row)));
        let mut to_read = places.clone();
        let mut to_write = places;
        vectorized!(dot, {
            let mut by_lane = [[0.0; CODE_GROUP]; MAX_LANES];
            for packed in cast_slice_mut::<_, InputGroup>(values).chunks_mut(D::Floats::LANES) {
                for offset in (0..size_of_val(packed)).step_by(CACHE_LINE) {
                    simd.prefetch_to_write(packed.as_ptr().cast::<u8>().wrapping_add(offset));
                }
                for (inputs, (group, row)) in by_lane[..packed.len()].iter_mut().zip(&mut to_read) {
                    let group = groups.start + group;
                    *inputs = match order {
                        None => rows[row].as_chunks().0[group],
                        Some(order) => gather(rows[row], &order[group * CODE_GROUP..]),
                    };
                }
                let rounded = self.round(dot, round::load(simd, &by_lane));
                for (lane, (packed, (group, row))) in packed.iter_mut().zip(&mut to_write).enumerate() {
                    packed.scale = rounded.scales[lane];
                    packed.corrections = [rounded.corrections[0][lane], rounded.corrections[1][lane]];
                    for (word, words) in packed.steps.iter_mut().zip(&rounded.steps) {
                        *word = words[lane];
                    }
                    if self.has_sums {
                        for span in 0..spans {
                            sums[(group * spans + span) * rows.len() + row] = rounded.sums[span][lane];
                        }
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn round<D: Dot>(&self, dot: D, mut values: Groups<D::Floats>) -> Rounded {
        let simd = dot.floats();
        let mut rounded = Rounded::default();
        if self.is_rotated {
            round::rotate(simd, &mut values);
        }
        let scale = round::inputs(simd, self.rounding, &mut values);
        simd.write(&mut rounded.scales, scale);
        for (span, values) in values.chunks_exact(self.span).enumerate() {
            // The values are small integers, so any order gives the same sum. Four independent accumulators hide
            // latency.
            let mut sums = [simd.splat(0.0); 4];
            for four in values.as_chunks::<4>().0 {
                for (sum, &value) in sums.iter_mut().zip(four) {
                    *sum = simd.add(*sum, value);
                }
            }
            let sum = simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]));
            let correction = simd.mul(sum, simd.splat(-f32::from(self.shift)));
            simd.write(&mut rounded.corrections[span], simd.mul(correction, scale));
            simd.write(&mut rounded.sums[span], simd.mul(sum, scale));
        }
        for (words, &step) in rounded.steps.iter_mut().zip(values.as_chunks().0) {
            // SAFETY: no vector has more words.
            unsafe { dot.store_words(words.as_mut_ptr().cast(), dot.to_bytes(step)) };
        }
        rounded
    }
}

/// Rounded groups, with one in each lane.
#[derive(Default)]
struct Rounded {
    scales: [f32; MAX_LANES],
    corrections: [[f32; MAX_LANES]; MAX_SPANS],
    sums: [[f32; MAX_LANES]; MAX_SPANS],
    steps: [[u32; MAX_LANES]; STEPS],
}

/// Gathers the inputs at the first indices of `order`. If `order` is shorter than a group, the rest are 0.
#[inline(always)]
fn gather(row: &[f32], order: &[u32]) -> [f32; CODE_GROUP] {
    let mut group = [0.0; CODE_GROUP];
    for (value, &input) in group.iter_mut().zip(order) {
        *value = row[input as usize];
    }
    group
}
