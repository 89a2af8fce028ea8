//! The launches of a vision encoder's own operations, and of those that bring its outputs into a decoder.

use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::columns::choose_kernel;
use super::driver::Ptr;
use super::rows::by_eights;
use super::{Buffer, Cuda, Gelu, MergingCopy};
use crate::{RowCopy, Write};

impl Cuda {
    /// Uploads rows from the host. The copy must follow the launches so far, so those are sent first, and the step
    /// cannot run as a graph.
    pub(super) fn upload_rows(&mut self, values: &[f32], first_row: usize, out: &mut Buffer) {
        let rows = values.len() / out.width;
        assert!(values.len() == rows * out.width && first_row + rows <= out.rows);
        let stride = out.stride();
        let mut padded_rows = vec![bf16::ZERO; rows * stride];
        for (to, row) in padded_rows.chunks_exact_mut(stride).zip(values.chunks_exact(out.width)) {
            to[..row.len()].convert_from_f32_slice(row);
        }
        let sent = self.flush().and_then(|()| out.data.write(first_row * stride, &padded_rows));
        self.keep_fault(sent);
    }

    pub(super) fn copy_and_merge(&mut self, x: &Buffer, RowCopy { from, to, rows, write }: RowCopy, out: &Buffer) {
        let merged = out.width / x.width;
        assert!(out.width == merged * x.width && from + rows * merged <= x.rows && to + rows <= out.rows);
        let parameters = MergingCopy {
            from: x.row(from),
            to: out.row(to),
            merged: merged as u32,
            adds: u32::from(write == Write::Add),
            ..plain_copy(x, out)
        };
        self.launch_copy(rows * merged, 0, parameters);
    }

    pub(super) fn copy_and_clamp(
        &mut self,
        x: &Buffer,
        [least, greatest]: [f32; 2],
        first_column: usize,
        out: &Buffer,
    ) {
        assert!(first_column + x.width <= out.width);
        self.assert_rows(&[x, out]);
        let parameters = MergingCopy { to: out.column(first_column), least, greatest, ..plain_copy(x, out) };
        self.launch_copy(self.step.rows, first_column, parameters);
    }

    fn launch_copy(&mut self, rows: usize, first_column: usize, parameters: MergingCopy) {
        let width = parameters.width as usize;
        let kernel = choose_kernel(["merging_copy_8", "merging_copy_1"], first_column, width);
        self.launch(kernel, by_eights(rows, width), parameters);
    }

    pub(super) fn apply_gelu_tanh(&mut self, x: &Buffer) {
        self.assert_rows(&[x]);
        let parameters = Gelu { x: x.data.ptr, ups: Ptr::NULL, stride: x.stride() as u64 };
        self.launch("gelu_tanh", by_eights(self.step.rows, x.width), parameters);
    }
}

fn plain_copy(x: &Buffer, out: &Buffer) -> MergingCopy {
    MergingCopy {
        from: x.data.ptr,
        to: out.data.ptr,
        from_stride: x.stride() as u32,
        to_stride: out.stride() as u32,
        width: x.width as u32,
        merged: 1,
        least: f32::NEG_INFINITY,
        greatest: f32::INFINITY,
        adds: 0,
        unused: 0,
    }
}
