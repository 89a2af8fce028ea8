//! An adapter's weights on the GPU.

use bytemuck::Zeroable;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::cuda::driver::{Array, Gpu, Ptr};
use crate::cuda::{ADAPTER_PANEL, ADAPTER_TILE, AdapterLayer, AdapterPanel, padded};
use crate::{AdaptedLayer, AdapterLimits, DeviceError, LowRankUpdate};

const PANEL: usize = ADAPTER_PANEL as usize;
pub(super) const TILE: usize = ADAPTER_TILE as usize;

pub(super) struct PackedAdapter {
    /// The table in which the kernels look up each layer's update.
    pub(super) layers: Array<AdapterLayer>,
    /// The rows of each layer's `A`, with their padding. It is 0 for a layer that the adapter leaves as it is.
    pub(super) ranks: Vec<usize>,
    /// The memory that `layers` points to.
    _updates: Vec<PackedUpdate>,
}

struct PackedUpdate {
    weights: Array<bf16>,
    panels: Array<AdapterPanel>,
    rescaling: Option<Array<f32>>,
    ranks: usize,
}

impl PackedAdapter {
    pub(super) fn upload(
        gpu: &Gpu,
        limits: &AdapterLimits,
        update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<Self, DeviceError> {
        let mut layers = vec![AdapterLayer::zeroed(); limits.layers.len()];
        let mut updates = Vec::new();
        for (index, &layer) in limits.layers.iter().enumerate() {
            let Some(update) = update_of(index) else { continue };
            update.assert_fits(layer, limits.max_rank);
            let packed = updates.push_mut(PackedUpdate::upload(gpu, &update, layer)?);
            layers[index] = AdapterLayer {
                weights: packed.weights.ptr,
                panels: packed.panels.ptr,
                rescaling: packed.rescaling.as_ref().map_or(Ptr::NULL, |rescaling| rescaling.ptr),
                ranks: packed.ranks as u64,
            };
        }
        let ranks = layers.iter().map(|layer| layer.ranks as usize).collect();
        Ok(Self { layers: gpu.upload(&layers)?, ranks, _updates: updates })
    }

    /// The approximate size of an adapter that has the highest rank in every module.
    pub(super) fn largest_bytes(limits: &AdapterLimits) -> usize {
        let rank = limits.max_rank.next_multiple_of(TILE);
        let weights = |layer: &AdaptedLayer| rank * (layer.terms * padded(layer.inputs) + layer.outputs);
        limits.layers.iter().map(weights).sum::<usize>() * size_of::<bf16>()
    }
}

impl PackedUpdate {
    fn upload(gpu: &Gpu, update: &LowRankUpdate, layer: AdaptedLayer) -> Result<Self, DeviceError> {
        let ranks = update.rows_of_a().count().next_multiple_of(TILE);
        let stride = padded(layer.inputs);
        let mut weights = vec![bf16::ZERO; ranks * stride];
        for (to, row) in weights.chunks_exact_mut(stride).zip(update.rows_of_a()) {
            to[..row.len()].convert_from_f32_slice(row);
        }

        let mut panels = Vec::new();
        for columns in layer.panels(PANEL) {
            let needed = update.ranks_of(&columns);
            let first_rank = needed.start / TILE * TILE;
            let own_ranks = needed.end.next_multiple_of(TILE) - first_rank;
            let start = weights.len();
            weights.resize(start + PANEL * own_ranks, bf16::ZERO);
            for (index, column) in columns.enumerate() {
                let Some((rank, row)) = update.row_of_b(column) else { continue };
                weights[start + index * own_ranks + rank - first_rank..][..row.len()].convert_from_f32_slice(row);
            }
            panels.push(AdapterPanel { start: start as u32, first_rank: first_rank as u32, ranks: own_ranks as u32 });
        }

        let rescaling = Some(update.rescaling_by_panel(layer, PANEL)).filter(|rescaling| !rescaling.is_empty());
        Ok(Self {
            weights: gpu.upload(&weights)?,
            panels: gpu.upload(&panels)?,
            rescaling: rescaling.map(|rescaling| gpu.upload(&rescaling)).transpose()?,
            ranks,
        })
    }
}
