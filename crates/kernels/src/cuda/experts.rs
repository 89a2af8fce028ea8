//! A mixture of experts, as grouped GEMMs whose tiles the device lays out for itself.

use std::sync::Arc;

use bytemuck::Zeroable;
use half::bf16;

use super::driver::{Array, Gpu, Grid, Ptr};
use super::fp8_rows::Fp8Buffer;
use super::gemm::{Groups, Layer, Weights};
use super::matrix::{Matrix, Shape};
use super::rows::by_eights;
use super::{Buffer, Cuda, Fp8Rows, MAX_EXPERT_GROUPS, MAX_EXPERTS, Mixture, RELU_SQUARED, ROUTED_ROWS, Tile, padded};
use crate::{DeviceError, Expert, Router, Routing, Scoring};

/// Rows mixed at once, which bounds the working memory.
const ROWS_AT_ONCE: usize = 8192;

/// The GPU's experts of one layer.
pub struct Experts {
    pub(super) experts: Vec<Expert<Matrix>>,
    /// The layer-wide index of this rank's first expert. Other ranks may have the rest.
    first: usize,
    /// One list of matrix addresses for each layout that the experts' matrices have. There is seldom more than one.
    addresses: Expert<Vec<Addresses>>,
    pub(super) routing: Routing,
    router: RouterTables,
    /// What the first layer's epilogue does besides its matrix's own gate.
    first_epilogue: u32,
    activations: Arc<Activations>,
}

/// The address of each expert's matrix if it has this shape, and otherwise null.
struct Addresses {
    shape: Shape,
    list: Array<Ptr<u8>>,
}

impl Addresses {
    /// The `matrices` are those of the experts from `first` on, out of `count`.
    fn upload<'a>(
        gpu: &Gpu,
        matrices: impl Iterator<Item = &'a Matrix> + Clone,
        [first, count]: [usize; 2],
    ) -> Result<Vec<Self>, DeviceError> {
        let mut all: Vec<Self> = Vec::new();
        for shape in matrices.clone().map(|matrix| matrix.shape) {
            if all.iter().all(|known| known.shape != shape) {
                assert!(all.iter().all(|known| Shape {
                    layout: shape.layout,
                    is_reordered: shape.is_reordered,
                    ..known.shape
                } == shape));
                let address = |matrix: &Matrix| if matrix.shape == shape { matrix.data.ptr } else { Ptr::NULL };
                let mut list = vec![Ptr::NULL; first];
                list.extend(matrices.clone().map(address));
                list.resize(count, Ptr::NULL);
                all.push(Self { shape, list: gpu.upload(&list)? });
            }
        }
        Ok(all)
    }
}

/// A [`Router`], as the kernel takes it.
struct RouterTables {
    /// Set only for sigmoid scoring.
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
    /// The inputs of both layers, if any matrix is in FP8.
    fp8: Option<Expert<Fp8Buffer>>,
}

impl Experts {
    /// The given experts are those from index `first` on, out of `count` in the layer.
    pub(super) fn new(
        gpu: &Gpu,
        experts: Vec<Expert<Matrix>>,
        [first, count]: [usize; 2],
        routing: Routing,
        shared: &mut Option<Arc<Activations>>,
    ) -> Result<Self, DeviceError> {
        if count > MAX_EXPERTS as usize {
            return Err(DeviceError::Unsupported(format!("{count} experts are above the limit of {MAX_EXPERTS}")));
        }
        assert!((1..=count).contains(&routing.top_k) && first + experts.len() <= count);
        let has_fp8 = experts.iter().any(|expert| expert.gate_up.shape.is_fp8() || expert.down.shape.is_fp8());

        let Shape { inputs, outputs, .. } = experts[0].gate_up.shape;
        let shape @ [choices, _, hidden, gated] =
            [ROWS_AT_ONCE * routing.top_k, count, padded(inputs), padded(outputs)];
        let activations =
            match shared.take().filter(|shared| shared.shape == shape && (shared.fp8.is_some() || !has_fp8)) {
                Some(activations) => activations,
                None => Arc::new(Activations {
                    shape,
                    lists: gpu.alloc(3 * choices + count + 1)?,
                    shares: gpu.alloc(ROWS_AT_ONCE / ROUTED_ROWS as usize * count)?,
                    tiles: gpu.alloc(choices)?,
                    hidden: gpu.alloc(choices * hidden)?,
                    gated: gpu.alloc(choices * gated)?,
                    fp8: match has_fp8 {
                        true => Some(Expert {
                            gate_up: Fp8Buffer::new(gpu, choices, hidden)?,
                            down: Fp8Buffer::new(gpu, choices, gated)?,
                        }),
                        false => None,
                    },
                }),
            };
        *shared = Some(Arc::clone(&activations));
        let gate_up = Addresses::upload(gpu, experts.iter().map(|expert| &expert.gate_up), [first, count])?;
        let down = Addresses::upload(gpu, experts.iter().map(|expert| &expert.down), [first, count])?;
        Ok(Self {
            addresses: Expert { gate_up, down },
            router: RouterTables::upload(gpu, &Router::softmax(count))?,
            experts,
            first,
            routing,
            first_epilogue: 0,
            activations,
        })
    }

    /// The number of experts in the whole layer, on all ranks.
    fn count(&self) -> usize {
        self.activations.shape[1]
    }

    pub(super) fn set_router(&mut self, gpu: &Gpu, router: &Router) -> Result<(), DeviceError> {
        router.check(self.count(), self.routing)?;
        self.router = RouterTables::upload(gpu, router)?;
        Ok(())
    }

    /// These experts' key in a table of tilings.
    pub(super) fn as_layer(&self) -> Layer {
        Layer { shape: self.experts[0].gate_up.shape, experts: Some((self.count(), self.routing.top_k)) }
    }

    pub(super) fn shapes(&self) -> Vec<Shape> {
        self.addresses.gate_up.iter().chain(&self.addresses.down).map(|addresses| addresses.shape).collect()
    }

    /// The most input elements that any of the experts' GEMMs has to reorder.
    pub(super) fn reordered_len(&self) -> usize {
        let [choices, ..] = self.activations.shape;
        let reordered = self.shapes().into_iter().filter(|shape| shape.is_reordered);
        reordered.map(|shape| choices * padded(shape.inputs)).max().unwrap_or(0)
    }

    pub(super) fn set_relu_squared(&mut self) {
        assert!(self.experts[0].gate_up.shape.gate.is_none(), "experts with ReLU² have no gate");
        self.first_epilogue = RELU_SQUARED;
    }
}

impl Cuda {
    pub(super) fn mix(&mut self, x: &Buffer, scores: &Buffer, layer: &Experts, out: &Buffer) {
        let Experts { experts, routing, router, activations, .. } = layer;
        let Activations { shape: [capacity, count, ..], lists, shares, tiles, hidden, fp8, .. } = &**activations;
        let shapes = layer.shapes();
        // Where all the experts want their inputs in FP8, those are rounded as they are copied to their slots.
        let only_fp8 = fp8.as_ref().filter(|_| layer.addresses.gate_up.iter().all(|first| first.shape.is_fp8()));
        let Expert { gate_up, down } = &experts[0];
        assert!(x.width == gate_up.shape.inputs && out.width == x.width && scores.width == *count);
        assert!(down.shape.inputs == gate_up.shape.outputs && down.shape.outputs == out.width);
        for first in (0..self.step.rows).step_by(ROWS_AT_ONCE) {
            let rows = ROWS_AT_ONCE.min(self.step.rows - first);
            let choices = rows * routing.top_k;
            let tiling = self.tile_experts(layer.as_layer(), &shapes, rows);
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
                quantized: only_fp8.map_or_else(Fp8Rows::zeroed, |fp8| fp8.gate_up.view(x.stride())),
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
                tile_rows: tiling.rows as u32,
                first_own: layer.first as u32,
                own_experts: experts.len() as u32,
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
                experts: Ptr::NULL,
                tiles: tiles.ptr,
                tile_count: mixture.tile_count,
                tiling,
                most_tiles: choices.min(choices / tiling.rows + count),
                are_settled: false,
            };
            self.run_experts(layer, groups, choices, only_fp8.is_some());
            self.launch("mix", by_row, mixture);
        }
    }

    /// Takes the first `slots` through both layers of their experts. `is_rounded` says that they are in FP8 already.
    fn run_experts(&mut self, layer: &Experts, groups: Groups, slots: usize, is_rounded: bool) {
        let Expert { gate_up, down } = &layer.addresses;
        let Activations { shape: [.., hidden_stride, gated_stride], hidden, gated, fp8, .. } = &*layer.activations;
        let wants_fp8 = |all: &[Addresses]| fp8.as_ref().filter(|_| all.iter().any(|own| own.shape.is_fp8()));

        let mut rounded = Fp8Rows::zeroed();
        if let Some(fp8) = wants_fp8(gate_up) {
            rounded = fp8.gate_up.view(*hidden_stride);
            if !is_rounded {
                self.round_in_own_kernel((hidden.ptr, slots), rounded);
            }
        }
        for Addresses { shape, list } in gate_up {
            let weights = Weights::Grouped(*shape, Groups { experts: list.ptr, ..groups }, rounded);
            self.gemm((hidden.ptr, slots), weights, layer.first_epilogue, gated.ptr.cast());
        }

        if let Some(fp8) = wants_fp8(down) {
            let to = fp8.down.view(*gated_stride);
            rounded = match gate_up.len() {
                1 => self.round_to_fp8((gated.ptr, slots), to),
                _ => self.round_in_own_kernel((gated.ptr, slots), to),
            };
        }
        for Addresses { shape, list } in down {
            let weights = Weights::Grouped(*shape, Groups { experts: list.ptr, are_settled: true, ..groups }, rounded);
            self.gemm((gated.ptr, slots), weights, 0, hidden.ptr.cast());
        }
        if down.len() == 1 {
            self.leave_unwritten(gated.ptr);
        }
    }
}
