//! One adapter's update of one layer, laid out so that the kernels read it front to back.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::cpu::memory::{Arena, Slab};
use crate::{AdaptedLayer, DeviceError, LowRankUpdate};

/// The rows of `A` that a tile reads side by side.
pub(super) const TILE_RANKS: usize = 4;
/// In f16 a matrix is scaled so that its largest number is about this. Without scaling, an adapter's small numbers
/// would be subnormal.
const LARGEST_HALF: f32 = 16384.0;

pub(super) struct PackedUpdate {
    /// `A` as `[rank / TILE_RANKS][input / panel width][TILE_RANKS][panel width]`, and then `B` as `[panel][half][rank][panel width]`.
    /// A panel is two vectors wide. Both are in f32 or in f16, and padded with zeros.
    pub(super) weights: Slab,
    /// The rows of `A`, with their padding.
    pub(super) ranks: usize,
    /// The factor that undoes the scaling of both matrices.
    pub(super) factor: f32,
    /// For each half of each panel, the ranks that it has, and the element of `weights` at which it begins.
    pub(super) panels: Vec<(Range<usize>, usize)>,
    /// For DoRA, `[panel][half]` of scales and then offsets. Otherwise it is empty.
    pub(super) rescaling: Vec<f32>,
}

impl PackedUpdate {
    pub(super) fn new(
        update: &LowRankUpdate,
        layer: AdaptedLayer,
        panel_width: usize,
        is_f16: bool,
        arena: &mut Arena,
    ) -> Result<Self, DeviceError> {
        let ranks = update.rows_of_a().count().next_multiple_of(TILE_RANKS);
        let row_panels = layer.inputs.div_ceil(panel_width);
        let mut weights = vec![0.0; ranks * row_panels * panel_width];
        for (rank, row) in update.rows_of_a().enumerate() {
            for (panel, values) in row.chunks(panel_width).enumerate() {
                let place = (rank / TILE_RANKS * row_panels + panel) * TILE_RANKS + rank % TILE_RANKS;
                weights[place * panel_width..][..values.len()].copy_from_slice(values);
            }
        }
        let a_len = weights.len();

        let mut panels = Vec::new();
        for columns in layer.panels(panel_width) {
            let own_ranks = update.ranks_of(&columns);
            let start = weights.len();
            weights.resize(start + own_ranks.len() * panel_width, 0.0);
            for (lane, column) in columns.enumerate() {
                let Some((first_rank, row)) = update.row_of_b(column) else { continue };
                let first = start + (first_rank - own_ranks.start) * panel_width + lane;
                for (to, &value) in weights[first..].iter_mut().step_by(panel_width).zip(row) {
                    *to = value;
                }
            }
            panels.push((own_ranks, start));
        }

        let mut factor = 1.0;
        let mut slab = arena.alloc(weights.len() * if is_f16 { size_of::<f16>() } else { size_of::<f32>() })?;
        if is_f16 {
            let (a, b) = weights.split_at_mut(a_len);
            factor = scale_for_f16(a) * scale_for_f16(b);
            slab.as_mut_slice::<f16>().convert_from_f32_slice(&weights);
        } else {
            slab.as_mut_slice().copy_from_slice(&weights);
        }
        Ok(Self { weights: slab, ranks, factor, panels, rescaling: update.rescaling_by_panel(layer, panel_width) })
    }
}

/// Divides the values by a power of two, which is exact, and gives that power.
fn scale_for_f16(values: &mut [f32]) -> f32 {
    let largest = values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    // The bound keeps the product of two such powers a normal number.
    let power = (largest / LARGEST_HALF).log2().ceil().max(-60.0).exp2();
    let inverse = 1.0 / power;
    for value in values {
        *value *= inverse;
    }
    power
}
