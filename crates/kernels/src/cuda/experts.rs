//! A mixture of experts, as grouped GEMMs whose tiles the device lays out for itself.

use std::sync::Arc;

use half::bf16;

use super::driver::{Array, Gpu, Grid, Ptr};
use super::gemm::{Kernel, Weights};
use super::matrix::Matrix;
use super::{Buffer, Cuda, MAX_EXPERTS, MAX_THREADS, Mixture, Tile, by_eights, padded};
use crate::{DeviceError, Expert, Routing};

/// Rows mixed at once, which bounds the working memory.
const ROWS_AT_ONCE: usize = 2048;

/// The GPU's experts of one layer.
pub struct Experts {
    experts: Vec<Expert<Matrix>>,
    /// The address of each expert's matrices.
    addresses: Expert<Array<Ptr<u8>>>,
    routing: Routing,
    activations: Arc<Activations>,
}

/// Working memory for every choice of expert. Layers of one shape share it.
pub(super) struct Activations {
    /// Choices, and the widths of the hidden and the gated rows.
    shape: [usize; 3],
    /// Four lists with an entry for each choice.
    lists: Array<u32>,
    tiles: Array<Tile>,
    /// The inputs, and then the outputs.
    hidden: Array<bf16>,
    gated: Array<bf16>,
}

impl Experts {
    pub(super) fn new(
        gpu: &Gpu,
        experts: Vec<Expert<Matrix>>,
        routing: Routing,
        shared: &mut Option<Arc<Activations>>,
    ) -> Result<Self, DeviceError> {
        if experts.len() > MAX_EXPERTS as usize {
            return Err(DeviceError::Unsupported(format!(
                "{} experts are above the limit of {MAX_EXPERTS}",
                experts.len()
            )));
        }
        let shapes = |expert: &Expert<Matrix>| (expert.gate_up.shape, expert.down.shape);
        assert!((1..=experts.len()).contains(&routing.top_k));
        assert!(experts.iter().all(|expert| shapes(expert) == shapes(&experts[0])));

        let first = experts[0].gate_up.shape;
        let shape @ [choices, hidden, gated] =
            [ROWS_AT_ONCE * routing.top_k, padded(first.inputs), padded(first.outputs)];
        let activations = match shared.take().filter(|shared| shared.shape == shape) {
            Some(activations) => activations,
            None => Arc::new(Activations {
                shape,
                lists: gpu.alloc(4 * choices)?,
                tiles: gpu.alloc(choices)?,
                hidden: gpu.alloc(choices * hidden)?,
                gated: gpu.alloc(choices * gated)?,
            }),
        };
        *shared = Some(Arc::clone(&activations));
        let (gate_up, down): (Vec<_>, Vec<_>) =
            experts.iter().map(|expert| (expert.gate_up.data.ptr, expert.down.data.ptr)).unzip();
        Ok(Self {
            addresses: Expert { gate_up: gpu.upload(&gate_up)?, down: gpu.upload(&down)? },
            experts,
            routing,
            activations,
        })
    }
}

impl Cuda {
    pub(super) fn mix(&self, x: &Buffer, scores: &Buffer, layer: &Experts, out: &Buffer) -> Result<(), DeviceError> {
        let Experts { experts, addresses, routing, activations } = layer;
        let Activations { shape: [capacity, ..], lists, tiles, hidden, gated } = &**activations;
        let Expert { gate_up, down } = &experts[0];
        assert!(x.width == gate_up.shape.inputs && out.width == x.width && scores.width == experts.len());
        for first in (0..self.step.rows).step_by(ROWS_AT_ONCE) {
            let rows = ROWS_AT_ONCE.min(self.step.rows - first);
            let choices = rows * routing.top_k;
            let kernel = Kernel::choose(gate_up.shape, choices / experts.len());
            // However the rows choose, they need no more tiles than this. Those left over are empty.
            let tile_count = choices.min(choices / kernel.rows + experts.len());
            let mixture = Mixture {
                scores: scores.row(first),
                expert_of_choice: lists.ptr,
                weight_of_choice: lists.ptr.add(*capacity).cast(),
                slot_of_choice: lists.ptr.add(2 * capacity),
                row_of_slot: lists.ptr.add(3 * capacity),
                tiles: tiles.ptr,
                outputs: hidden.ptr,
                out: out.row(first),
                stride: out.stride() as u32,
                scores_stride: scores.stride() as u32,
                rows: rows as u32,
                experts: experts.len() as u32,
                top_k: routing.top_k as u32,
                normalize: routing.normalize.into(),
                tile_rows: kernel.rows as u32,
                tile_count: tile_count as u32,
            };
            let grouped = |matrix: &Matrix, experts: &Array<_>| Weights::Grouped {
                shape: matrix.shape,
                kernel,
                experts: experts.ptr,
                tiles: tiles.ptr,
                tile_count,
            };
            self.gpu.launch("route", Grid([rows, 1, 1], 32, 0), mixture)?;
            self.gpu.launch(
                "sort_choices",
                Grid([1, 1, 1], (choices.next_multiple_of(32) as u32).min(MAX_THREADS), 0),
                mixture,
            )?;
            self.gather(x.row(first), (mixture.row_of_slot, choices), x.stride(), hidden.ptr)?;
            self.gemm(hidden.ptr, grouped(gate_up, &addresses.gate_up), 0, gated.ptr.cast())?;
            self.gemm(gated.ptr, grouped(down, &addresses.down), 0, hidden.ptr.cast())?;
            self.gpu.launch("mix", by_eights(rows, out.width), mixture)?;
        }
        Ok(())
    }
}
