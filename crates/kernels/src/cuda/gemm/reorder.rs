//! The inputs of packed matrices whose columns are not in order, as with GPTQ's `desc_act`.
//!
//! Columns that share a scale are stored side by side, so that the usual kernels can read them. The inputs are copied into the
//! same order first.

use half::bf16;

use super::Groups;
use crate::DeviceError;
use crate::cuda::driver::{Array, Grid, Ptr};
use crate::cuda::matrix::Shape;
use crate::cuda::{Cuda, Gemm, MAX_THREADS, Reorder};

/// Room for the copy. One GEMM uses it at a time.
#[derive(Default)]
pub(crate) struct ReorderScratch {
    /// The most padded inputs of any such matrix.
    widest: usize,
    /// The most input elements that such experts need. This does not depend on the step limits.
    for_experts: usize,
    array: Option<Array<bf16>>,
}

impl Cuda {
    /// Makes room for a dense matrix of this padded `width` too, and for experts' rows with this many elements in all.
    pub(crate) fn fit_reorder_scratch(&mut self, width: usize, for_experts: usize) -> Result<(), DeviceError> {
        let rows = self.reserved.as_ref().map_or(0, |reserved| reserved.limits.rows);
        let scratch = &mut self.reorder_scratch;
        scratch.widest = scratch.widest.max(width);
        scratch.for_experts = scratch.for_experts.max(for_experts);
        let len = (rows * scratch.widest).max(scratch.for_experts);
        if len > scratch.array.as_ref().map_or(0, Array::len) {
            self.flush()?;
            self.reorder_scratch.array = Some(self.gpu.alloc(len)?);
        }
        Ok(())
    }

    /// Copies the rows of `gemm`, and gives the copy.
    pub(super) fn reorder_inputs(&mut self, gemm: Gemm, shape: Shape, groups: Option<Groups>) -> Ptr<bf16> {
        let array = self.reorder_scratch.array.as_ref().expect("room was made when the matrix was loaded");
        assert!(gemm.rows as usize * gemm.inputs as usize <= array.len());
        let to = array.ptr;
        let (tiles, tile_rows) =
            groups.map_or((gemm.rows as usize, 1), |groups| (groups.most_tiles, groups.tiling.rows));
        let gemm = Gemm { tile_rows: tile_rows as u32, ..gemm };
        let threads = (gemm.inputs / 8).next_multiple_of(32).min(MAX_THREADS);
        let parameters = Reorder { gemm, to, order_offset: shape.order_offset() as u64 };
        self.launch("reorder_inputs", Grid([tiles, tile_rows, 1], threads, 0), parameters);
        to
    }
}
