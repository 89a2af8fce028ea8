//! A mixture of experts, as grouped GEMMs whose tiles the device lays out for itself.

use std::sync::Arc;

use half::bf16;

use super::driver::{Array, Gpu, Grid, Ptr};
use super::gemm::{Groups, Weights, expert_tile_rows};
use super::matrix::Matrix;
use super::rows::by_eights;
use super::{Buffer, Cuda, MAX_EXPERT_GROUPS, MAX_EXPERTS, Mixture, RELU_SQUARED, ROUTED_ROWS, Tile, padded};
use crate::{DeviceError, Expert, Router, Routing, Scoring};

/// Rows mixed at once, which bounds the working memory.
const ROWS_AT_ONCE: usize = 8192;

/// The GPU's experts of one layer.
pub struct Experts {
    experts: Vec<Expert<Matrix>>,
    /// The address of each expert's matrices.
    addresses: Expert<Array<Ptr<u8>>>,
    routing: Routing,
    router: RouterTables,
    /// What the first layer's epilogue does besides its matrix's own gate.
    first_epilogue: u32,
    activations: Arc<Activations>,
}

/// A [`Router`], as the kernel takes it.
struct RouterTables {
    /// Only sigmoid scoring has one.
    selection_bias: Option<Array<f32>>,
    expert_scales: Array<f32>,
    groups: usize,
    top_groups: usize,
}

impl RouterTables {
    fn upload(gpu: &Gpu, router: &Router) -> Result<Self, DeviceError> {
        let expert_scales = gpu.upload(&router.expert_scales)?;
        let Scoring::Sigmoid(scoring) = &router.scoring else {
            return Ok(Self { selection_bias: None, expert_scales, groups: 1, top_groups: 1 });
        };
        if scoring.groups > MAX_EXPERT_GROUPS as usize {
            let message = format!("{} groups of experts are above the limit of {MAX_EXPERT_GROUPS}", scoring.groups);
            return Err(DeviceError::Unsupported(message));
        }
        let selection_bias = Some(gpu.upload(&scoring.selection_bias)?);
        Ok(Self { selection_bias, expert_scales, groups: scoring.groups, top_groups: scoring.top_groups })
    }
}

/// Working memory for every choice of expert. Layers of one shape share it.
pub(super) struct Activations {
    /// Choices, experts, and the widths of the hidden and the gated rows.
    shape: [usize; 4],
    /// Three lists with an entry for each choice, one with an entry for each expert, and the count of tiles.
    lists: Array<u32>,
    shares: Array<u64>,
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
        let shape @ [choices, count, hidden, gated] =
            [ROWS_AT_ONCE * routing.top_k, experts.len(), padded(first.inputs), padded(first.outputs)];
        let activations = match shared.take().filter(|shared| shared.shape == shape) {
            Some(activations) => activations,
            None => Arc::new(Activations {
                shape,
                lists: gpu.alloc(3 * choices + count + 1)?,
                shares: gpu.alloc(ROWS_AT_ONCE / ROUTED_ROWS as usize * count)?,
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
            router: RouterTables::upload(gpu, &Router::softmax(experts.len()))?,
            experts,
            routing,
            first_epilogue: 0,
            activations,
        })
    }

    pub(super) fn set_router(&mut self, gpu: &Gpu, router: &Router) -> Result<(), DeviceError> {
        router.check(self.experts.len(), self.routing)?;
        self.router = RouterTables::upload(gpu, router)?;
        Ok(())
    }

    pub(super) fn set_relu_squared(&mut self) {
        assert!(self.experts[0].gate_up.shape.gate.is_none(), "experts with ReLU² have no gate");
        self.first_epilogue = RELU_SQUARED;
    }
}

impl Cuda {
    pub(super) fn mix(&mut self, x: &Buffer, scores: &Buffer, layer: &Experts, out: &Buffer) {
        let Experts { experts, addresses, routing, router, first_epilogue, activations } = layer;
        let Activations { shape: [capacity, count, ..], lists, shares, tiles, hidden, gated } = &**activations;
        let Expert { gate_up, down } = &experts[0];
        assert!(x.width == gate_up.shape.inputs && out.width == x.width && scores.width == *count);
        assert!(down.shape.inputs == gate_up.shape.outputs && down.shape.outputs == out.width);
        for first in (0..self.step.rows).step_by(ROWS_AT_ONCE) {
            let rows = ROWS_AT_ONCE.min(self.step.rows - first);
            let choices = rows * routing.top_k;
            let tile_rows = expert_tile_rows(&self.gpu, gate_up.shape, rows, choices / count);
            let mixture = Mixture {
                x: x.row(first),
                scores: scores.row(first),
                selection_bias: router.selection_bias.as_ref().map_or(Ptr::NULL, |bias| bias.ptr),
                expert_scales: router.expert_scales.ptr,
                live_rows: self.step.live_rows,
                expert_of_choice: lists.ptr,
                weight_of_choice: lists.ptr.add(*capacity).cast(),
                slot_of_choice: lists.ptr.add(2 * capacity),
                shares: shares.ptr,
                first_slots: lists.ptr.add(3 * capacity),
                counter: self.counters.ptr,
                tiles: tiles.ptr,
                tile_count: lists.ptr.add(3 * capacity + count),
                slots: hidden.ptr,
                out: out.row(first),
                stride: out.stride() as u32,
                scores_stride: scores.stride() as u32,
                first_row: first as u32,
                rows: rows as u32,
                experts: *count as u32,
                top_k: routing.top_k as u32,
                normalize: routing.normalize.into(),
                groups: router.groups as u32,
                top_groups: router.top_groups as u32,
                tile_rows: tile_rows as u32,
            };
            let by_row = by_eights(rows, out.width);
            let groups = rows.div_ceil(ROUTED_ROWS as usize);
            let threads = 32 * ROUTED_ROWS.min(rows as u32);
            if groups == 1 {
                self.launch("route", Grid([1, rows, 1], threads.max(by_row.1), 0), mixture);
            } else {
                self.launch("route", Grid([groups, 1, 1], threads, 0), mixture);
                self.launch("scatter", by_row, mixture);
            }
            let groups = Groups {
                experts: addresses.gate_up.ptr,
                tiles: tiles.ptr,
                tile_count: mixture.tile_count,
                tile_rows,
                most_tiles: choices.min(choices / tile_rows + count),
                are_settled: false,
            };
            self.gemm(
                (hidden.ptr, choices),
                Weights::Grouped(gate_up.shape, groups),
                *first_epilogue,
                gated.ptr.cast(),
            );
            let groups = Groups { experts: addresses.down.ptr, are_settled: true, ..groups };
            self.gemm((gated.ptr, choices), Weights::Grouped(down.shape, groups), 0, hidden.ptr.cast());
            self.launch("mix", by_row, mixture);
        }
    }
}
