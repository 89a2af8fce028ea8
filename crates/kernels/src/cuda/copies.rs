//! The launches that copy rows and columns between buffers, for draft heads.

use super::columns::choose_kernel;
use super::driver::Ptr;
use super::rows::by_eights;
use super::{Buffer, ColumnCopy, Cuda, Gather};

impl Cuda {
    pub(super) fn copy_chosen_rows(&mut self, x: &Buffer, rows: &[usize], out: &Buffer) {
        assert!(x.width == out.width && rows.len() == self.step.batch.tokens.len());
        assert!(rows.iter().all(|&row| row < x.rows), "a row to gather is outside its buffer");
        self.assert_rows(&[out]);
        let mut indices: Vec<u32> = rows.iter().map(|&row| row as u32).collect();
        indices.resize(self.step.rows, 0);
        let indices = self.queue().fixed_table(&indices);
        let stride = x.stride() as u64;
        let gather = Gather { from: x.data.ptr, indices, picked: Ptr::NULL, to: out.data.ptr, stride };
        self.launch("gather", by_eights(self.step.rows, x.width), gather);
    }

    pub(super) fn copy_to_columns(&mut self, x: &Buffer, first_column: usize, out: &Buffer) {
        assert!(first_column + x.width <= out.width);
        self.assert_rows(&[x, out]);
        let parameters = ColumnCopy {
            from: x.data.ptr,
            to: out.data.ptr.add(first_column),
            from_stride: x.stride() as u32,
            to_stride: out.stride() as u32,
            width: x.width as u32,
            unused: 0,
        };
        let kernel = choose_kernel(["copy_columns_8", "copy_columns_1"], first_column, x.width);
        self.launch(kernel, by_eights(self.step.rows, x.width), parameters);
    }
}
