//! The launches of LoRA adapters.
//!
//! Which row has which adapter is in the step's tables, so one graph serves every mixture of adapters.

mod packed;

use bytemuck::Zeroable;
use half::bf16;

use self::packed::{PackedAdapter, TILE};
use super::driver::{Array, Grid, Ptr};
use super::gemm::Weights;
use super::matrix::{Matrix, activation_bits};
use super::{ADAPTER_PANEL, ADAPTER_WARPS, ADD_RESIDUAL, AdaptedProduct, AdapterTile, Buffer, Cuda, padded};
use crate::low_rank::rows_by_slot;
use crate::{AdapterLimits, DeviceError, LowRankUpdate, StepLimits, Write};

pub(super) struct Adapters {
    limits: AdapterLimits,
    slots: Vec<Option<PackedAdapter>>,
    /// Room for any layer's own product.
    product: Array<bf16>,
    /// `A·x`, for each row.
    shrunk: Buffer,
}

/// A step's rows, sorted by adapter and cut into tiles.
#[derive(Clone, Copy)]
pub(super) struct AdapterPlan {
    tiles: Ptr<AdapterTile>,
    tile_count: usize,
    sorted_rows: Ptr<u32>,
    has_adapters: bool,
}

impl AdapterPlan {
    /// The most that it takes in a step's fixed tables. At worst each row is a tile.
    pub(super) fn bytes(limits: &StepLimits) -> usize {
        limits.rows * (size_of::<AdapterTile>() + size_of::<u32>()) + 8
    }
}

impl Adapters {
    /// The most memory that the adapter slots can take.
    pub(super) fn reserved_bytes(&self) -> usize {
        self.limits.slots * PackedAdapter::largest_bytes(&self.limits)
    }
}

impl Cuda {
    pub(super) fn reserve_for_adapters(&mut self, limits: &AdapterLimits) -> Result<(), DeviceError> {
        let widest = limits.layers.iter().map(|layer| padded(layer.outputs)).fold(0, usize::max);
        DeviceError::check_extent(&[limits.rows, widest])?;
        self.flush()?;
        self.adapters = Some(Adapters {
            limits: limits.clone(),
            slots: (0..limits.slots).map(|_| None).collect(),
            product: self.gpu.alloc(limits.rows * widest)?,
            shrunk: Buffer::new(&self.gpu, limits.rows, limits.total_rank())?,
        });
        Ok(())
    }

    pub(super) fn upload_adapter(
        &mut self,
        slot: usize,
        update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<(), DeviceError> {
        // Memory is freed in the order of the stream, so steps that have been sent keep the old adapter.
        let sent = self.flush();
        self.keep_fault(sent);
        let adapters = self.adapters.as_mut().expect("`reserve_adapters` comes first");
        adapters.slots[slot] = None;
        adapters.slots[slot] = Some(PackedAdapter::upload(&self.gpu, &adapters.limits, update_of)?);
        Ok(())
    }

    /// `slot_of_row` may be shorter than the step. The remaining rows, such as the bucket's padding, have no adapter.
    pub(super) fn plan_adapters(&mut self, mut slot_of_row: Vec<Option<usize>>) -> AdapterPlan {
        let adapters = self.adapters.as_ref().expect("`reserve_adapters` comes first");
        let rows = self.step.rows;
        slot_of_row.resize(rows, None);
        let sorted_rows = rows_by_slot(&slot_of_row);
        let mut tiles = Vec::new();
        let mut first = 0;
        for tile in sorted_rows.chunk_by(|&a, &b| slot_of_row[a] == slot_of_row[b]).flat_map(|run| run.chunks(TILE)) {
            let layers_of = |slot: usize| adapters.slots[slot].as_ref().expect("the slot has an adapter").layers.ptr;
            tiles.push(AdapterTile {
                layers: slot_of_row[tile[0]].map_or(Ptr::NULL, layers_of),
                first,
                count: tile.len() as u32,
            });
            first += tile.len() as u32;
        }
        // Pad to the most tiles that any step of this bucket could need, so that all such steps have the same launches.
        tiles.resize(rows.min(rows / TILE + adapters.limits.slots + 1), Zeroable::zeroed());
        let plan = AdapterPlan {
            tiles: self.queue().fixed_table(&tiles),
            tile_count: tiles.len(),
            sorted_rows: self.queue().fixed_table(&Vec::from_iter(sorted_rows.iter().map(|&row| row as u32))),
            has_adapters: slot_of_row.iter().any(Option::is_some),
        };
        *self.step.adapter_plan.insert(plan)
    }

    pub(super) fn multiply_with_adapters(
        &mut self,
        x: &Buffer,
        matrix: &Matrix,
        index: usize,
        write: Write,
        out: &Buffer,
    ) {
        let plan = self.step.adapter_plan.unwrap_or_else(|| self.plan_adapters(Vec::new()));
        let adapters = self.adapters.as_ref().expect("`reserve_adapters` comes first");
        let layer = adapters.limits.layers[index];
        assert!([x.width, matrix.shape.inputs] == [layer.inputs; 2] && matrix.shape.gate.is_none());
        assert!(matrix.shape.outputs == layer.outputs && out.width == layer.width());
        self.assert_rows(&[x, out, &adapters.shrunk]);
        // Use the highest rank among all loaded adapters, not just this step's, so that the launches seldom change.
        let loaded_ranks = adapters.slots.iter().flatten().map(|adapter| adapter.ranks[index]).fold(0, usize::max);
        let ranks = if plan.has_adapters { loaded_ranks } else { 0 };
        let rows = (x.data.ptr, self.step.rows);
        let residual = if write == Write::Add { ADD_RESIDUAL } else { 0 };
        // A GEMM adds to the residual stream before it rounds, and so gives different bits from the adapter path.
        let must_round_alike = self.options.deterministic && write == Write::Add;
        if ranks == 0 && layer.gate.is_none() && !must_round_alike {
            return self.gemm(rows, Weights::Dense(matrix), residual, out.data.ptr.cast());
        }

        let (gate, limit) = activation_bits(layer.gate);
        let parameters = AdaptedProduct {
            tiles: plan.tiles,
            sorted_rows: plan.sorted_rows,
            x: x.data.ptr,
            shrunk: adapters.shrunk.data.ptr,
            product: adapters.product.ptr,
            out: out.data.ptr,
            x_stride: x.stride() as u32,
            shrunk_stride: adapters.shrunk.stride() as u32,
            product_stride: padded(layer.outputs) as u32,
            out_stride: out.stride() as u32,
            layer: index as u32,
            width: out.width as u32,
            epilogue: residual | gate,
            limit,
        };
        self.gemm(rows, Weights::Dense(matrix), 0, parameters.product.cast());
        let grid = |blocks_per_tile: usize| Grid([plan.tile_count, blocks_per_tile, 1], 32 * ADAPTER_WARPS, 0);
        self.launch("adapter_shrink", grid(ranks / TILE), parameters);
        self.launch("adapter_expand", grid(out.width.div_ceil((ADAPTER_PANEL * ADAPTER_WARPS) as usize)), parameters);
    }
}
