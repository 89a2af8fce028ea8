//! A linear layer with a matrix for each head. Those are the rows of one bf16 matrix, one after another.

use super::driver::{Gpu, Grid};
use super::matrix::{self, Layout, Matrix};
use super::uploader::Uploader;
use super::{BY_HEAD_SHARED_BYTES, BY_HEAD_TILE, Buffer, Cuda, GemmByHead, ROW_THREADS};
use crate::{DeviceError, Format, MatrixSource, Quantization};

pub(super) fn upload(
    uploader: &mut Uploader,
    gpu: &Gpu,
    source: &MatrixSource<'_>,
    heads: usize,
) -> Result<Matrix, DeviceError> {
    assert!(heads > 0 && source.rows.is_multiple_of(heads) && source.bias.is_none() && source.gate.is_none());
    if source.format == Format::Mxfp4 || source.quantization != Quantization::None {
        return Err(DeviceError::Unsupported("CUDA keeps a matrix for each head only in bf16".into()));
    }
    matrix::upload(uploader, gpu, source)
}

impl Cuda {
    pub(super) fn multiply_heads(&mut self, x: &Buffer, matrix: &Matrix, out: &Buffer) {
        let shape = matrix.shape;
        let heads = x.width / shape.inputs;
        assert!(shape.layout == Layout::Bf16 && shape.gate.is_none());
        assert!(x.width == heads * shape.inputs && out.width == shape.outputs && out.width.is_multiple_of(heads));
        self.assert_rows(&[x, out]);
        let rows = self.step.rows;
        let outputs = shape.outputs / heads;
        let parameters = GemmByHead {
            x: x.data.ptr,
            matrix: matrix.data.ptr.cast(),
            out: out.data.ptr,
            x_stride: x.stride() as u32,
            out_stride: out.stride() as u32,
            rows: rows as u32,
            inputs: shape.inputs as u32,
            outputs: outputs as u32,
            unused: 0,
        };
        let tile = BY_HEAD_TILE as usize;
        let blocks = [rows.div_ceil(tile), outputs.div_ceil(tile), heads];
        self.launch("gemm_by_head", Grid(blocks, ROW_THREADS, BY_HEAD_SHARED_BYTES), parameters);
    }
}
