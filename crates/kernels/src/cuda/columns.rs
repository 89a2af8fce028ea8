//! The launches of the kernels that work on a range of each row's columns.

use std::ops::Range;

use super::driver::{Array, Grid, Ptr};
use super::matrix::activation_bits;
use super::rows::by_eights;
use super::{
    Buffer, Cuda, GatedSegments, Gating, NARROW_SEGMENT_LANES, ROW_THREADS, ReluSquared, Scale, Segments, SigmoidGating,
};
use crate::{Activation, GatedNorm, QueryScaling, SegmentNorm};

/// Chooses between a kernel that takes eight columns at a time and one that takes them singly. The first is faster, and
/// is used if it suits these columns.
pub(super) fn choose_kernel<K>([eights, singles]: [K; 2], first: usize, width: usize) -> K {
    if first.is_multiple_of(8) && width.is_multiple_of(8) { eights } else { singles }
}

impl Cuda {
    /// Normalizes these columns in place, or else adds their norm to another buffer and then scales that.
    pub(super) fn norm_columns(
        &mut self,
        x: &Buffer,
        columns: Range<usize>,
        norm: &SegmentNorm<Array<f32>>,
        add_to: Option<(&Buffer, f32)>,
    ) {
        let (out, scale) = add_to.unwrap_or((x, 1.0));
        assert!(x.width == out.width && columns.end <= x.width);
        assert!(columns.len().is_multiple_of(norm.width) && norm.width <= norm.weight.len());
        self.assert_rows(&[x, out]);
        let first_output = out.data.ptr.add(columns.start);
        let parameters = Segments {
            x: x.data.ptr.add(columns.start),
            residual: if add_to.is_some() { first_output } else { Ptr::NULL },
            out: first_output,
            weight: norm.weight.ptr,
            stride: x.stride() as u32,
            width: norm.width as u32,
            eps: norm.eps,
            scale,
        };
        let kernel = choose_kernel(["norm_segments_8", "norm_segments_1"], columns.start, norm.width);
        let Grid([rows, ..], threads, _) = by_eights(self.step.rows, norm.width);
        self.launch(kernel, Grid([rows, columns.len() / norm.width, 1], threads, 0), parameters);
    }

    /// Multiplies the first `width` columns by `factor`, plus what `by_position` adds to a factor of 1.
    pub(super) fn scale_columns(&mut self, x: &Buffer, width: usize, factor: f32, by_position: Option<QueryScaling>) {
        let QueryScaling { beta, interval } = by_position.unwrap_or(QueryScaling { beta: 0.0, interval: 1 });
        assert!(width <= x.width && interval > 0);
        self.assert_rows(&[x]);
        let parameters = Scale {
            x: x.data.ptr,
            positions: self.step.positions,
            stride: x.stride() as u32,
            width: width as u32,
            factor,
            beta,
            interval,
            unused: 0,
        };
        self.launch(choose_kernel(["scale_8", "scale_1"], 0, width), by_eights(self.step.rows, width), parameters);
    }

    pub(super) fn gate_columns(&mut self, gates: &Buffer, activation: Activation, ups: &Buffer, first_up: usize) {
        assert!(first_up + gates.width <= ups.width);
        self.assert_rows(&[gates, ups]);
        let (activation, limit) = activation_bits(Some(activation));
        let parameters = Gating {
            gates: gates.data.ptr,
            ups: ups.data.ptr.add(first_up),
            gates_stride: gates.stride() as u32,
            ups_stride: ups.stride() as u32,
            width: gates.width as u32,
            activation,
            limit,
            unused: 0,
        };
        let kernel = choose_kernel(["apply_gate_8", "apply_gate_1"], first_up, gates.width);
        self.launch(kernel, by_eights(self.step.rows, gates.width), parameters);
    }

    pub(super) fn gate_by_sigmoid(&mut self, x: &Buffer, gates: &Buffer) {
        assert!(x.width.is_multiple_of(gates.width));
        self.assert_rows(&[x, gates]);
        let columns_per_gate = x.width / gates.width;
        let parameters = SigmoidGating {
            x: x.data.ptr,
            gates: gates.data.ptr,
            stride: x.stride() as u32,
            gates_stride: gates.stride() as u32,
            width: x.width as u32,
            columns_per_gate: columns_per_gate as u32,
        };
        // Eight columns must have one gate, or else one each.
        let run = if columns_per_gate == 1 { x.width } else { columns_per_gate };
        let kernel = choose_kernel(["sigmoid_gate_8", "sigmoid_gate_1"], 0, run);
        self.launch(kernel, by_eights(self.step.rows, x.width), parameters);
    }

    pub(super) fn square_positives(&mut self, x: &Buffer) {
        self.assert_rows(&[x]);
        let parameters = ReluSquared { x: x.data.ptr, stride: x.stride() as u64 };
        self.launch("relu_squared", by_eights(self.step.rows, x.width), parameters);
    }

    pub(super) fn norm_and_gate(&mut self, x: &Buffer, gates: &Buffer, norm: &GatedNorm<Array<f32>>) {
        assert!(x.width.is_multiple_of(norm.width) && x.width <= norm.weight.len());
        assert!(norm.first_gate + x.width <= gates.width);
        self.assert_rows(&[x, gates]);
        let segments = x.width / norm.width;
        let (kernel, accesses) = choose_kernel(
            [("gated_norm_8", norm.width / 8), ("gated_norm_1", norm.width)],
            norm.first_gate,
            norm.width,
        );
        let (segment_threads, block_threads) = if accesses <= NARROW_SEGMENT_LANES as usize {
            (NARROW_SEGMENT_LANES, ROW_THREADS)
        } else {
            let Grid(_, threads, _) = by_eights(self.step.rows, norm.width);
            (threads, threads)
        };
        let parameters = GatedSegments {
            x: x.data.ptr,
            gates: gates.column(norm.first_gate),
            weight: norm.weight.ptr,
            stride: x.stride() as u32,
            gates_stride: gates.stride() as u32,
            segments: segments as u32,
            width: norm.width as u32,
            threads: segment_threads,
            gates_first: norm.gates_first.into(),
            eps: norm.eps,
            unused: 0,
        };
        let blocks = segments.div_ceil((block_threads / segment_threads) as usize);
        self.launch(kernel, Grid([self.step.rows, blocks, 1], block_threads, 0), parameters);
    }
}
