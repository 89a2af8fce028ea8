//! Activations on the GPU.

use half::bf16;

use super::driver::{Array, Gpu, Ptr};
use super::padded;
use crate::DeviceError;

/// The GPU's activations: `[rows, padded width]`. The padding holds zeros, which every kernel must keep so.
pub struct Buffer {
    pub(super) data: Array<bf16>,
    pub(super) rows: usize,
    pub(super) width: usize,
}

impl Buffer {
    pub(super) fn new(gpu: &Gpu, rows: usize, width: usize) -> Result<Self, DeviceError> {
        DeviceError::check_extent(&[rows, width])?;
        Ok(Self { data: gpu.zeros(rows * padded(width))?, rows, width })
    }

    pub(super) fn stride(&self) -> usize {
        padded(self.width)
    }

    pub(super) fn row(&self, row: usize) -> Ptr<bf16> {
        self.data.ptr.add(row * self.stride())
    }

    /// Where a column begins, in the first row.
    pub(super) fn column(&self, column: usize) -> Ptr<bf16> {
        self.data.ptr.add(column)
    }

    /// Waits for all queued work, and gives the first `rows` without their padding.
    pub(super) fn read(&self, rows: usize) -> Result<Vec<f32>, DeviceError> {
        let values = self.data.read(0, rows * self.stride())?;
        Ok(values.chunks(self.stride()).flat_map(|row| &row[..self.width]).map(|value| value.to_f32()).collect())
    }
}
