//! Weights, laid out for the GEMMs as they are uploaded.

use half::bf16;

use super::driver::{Array, Gpu};
use super::{ALIGN, CLAMPED_SWIGLU, MXFP4_CHUNK_BYTES, SWIGLU, padded};
use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{DeviceError, Dtype, Format, Gate, MatrixSource, Quantization};

/// About how much is gathered on the host before it goes up.
const UPLOAD_BYTES: usize = 8 << 20;
/// With a gate, rows alternate in runs of this many: the width of one `mma`.
const RUN: usize = 8;

/// The GPU's linear layer: bf16 rows or MXFP4 chunks, then the f32 bias.
pub struct Matrix {
    pub(super) data: Array<u8>,
    pub(super) shape: Shape,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) gate: Option<Gate>,
    pub(super) is_mxfp4: bool,
}

impl Shape {
    /// With padding, and two for each output if there is a gate.
    pub(super) fn rows(self) -> usize {
        padded(self.outputs) * if self.gate.is_some() { 2 } else { 1 }
    }

    pub(super) fn weight_bytes(self, rows: usize) -> usize {
        rows * if self.is_mxfp4 { Format::Mxfp4 } else { Format::Float(Dtype::Bf16) }.row_bytes(padded(self.inputs))
    }

    /// The epilogue's bits for the gate, and its limit.
    pub(super) fn activation(self) -> (u32, f32) {
        match self.gate {
            None => (0, 0.0),
            Some(Gate::SwiGlu) => (SWIGLU, 0.0),
            Some(Gate::ClampedSwiGlu { limit }) => (CLAMPED_SWIGLU, limit),
        }
    }

    /// The first source row of a run, and how many of its rows are not padding.
    fn source_rows(self, run: usize) -> (usize, usize) {
        let (offset, output) =
            if self.gate.is_some() { (run % 2 * self.outputs, run / 2 * RUN) } else { (0, run * RUN) };
        (offset + output, self.outputs.saturating_sub(output).min(RUN))
    }
}

impl Matrix {
    /// f16 and f32 weights are rounded to bf16.
    pub(super) fn upload(gpu: &Gpu, source: &MatrixSource<'_>) -> Result<Self, DeviceError> {
        let MatrixSource { format, inputs, gate, quantization, .. } = *source;
        if quantization != Quantization::None {
            return Err(DeviceError::Unsupported("CUDA has no kernels for quantized weights".into()));
        }
        let shape = Shape { inputs, outputs: source.outputs(), gate, is_mxfp4: format == Format::Mxfp4 };
        let mut data = gpu.alloc::<u8>(shape.weight_bytes(shape.rows()) + shape.rows() * size_of::<f32>())?;

        let (row_bytes, band) = (format.row_bytes(inputs), ALIGN as usize);
        let (mut rows, mut packed, mut sent) = (vec![0; band * row_bytes], Vec::new(), 0);
        let mut bias = vec![0.0_f32; shape.rows()];
        for first_row in (0..shape.rows()).step_by(band) {
            for (run, rows) in (first_row / RUN..).zip(rows.chunks_mut(RUN * row_bytes)) {
                let (first, count) = shape.source_rows(run);
                rows[count * row_bytes..].fill(0);
                if count > 0 {
                    (source.read)(first, &mut rows[..count * row_bytes])?;
                    source.bias.inspect(|given| bias[run * RUN..][..count].copy_from_slice(&given[first..][..count]));
                }
            }
            match format {
                Format::Float(dtype) => {
                    rows.chunks(row_bytes).for_each(|row| pack_row(dtype, row, inputs, &mut packed))
                }
                Format::Mxfp4 => rows.chunks(32 * row_bytes).for_each(|rows| pack_mxfp4(rows, inputs, &mut packed)),
            }
            if packed.len() >= UPLOAD_BYTES {
                data.write(sent, &packed)?;
                sent += packed.len();
                packed.clear();
            }
        }
        packed.extend(bytemuck::cast_slice::<f32, u8>(&bias));
        data.write(sent, &packed)?;
        Ok(Self { data, shape })
    }
}

fn pack_row(dtype: Dtype, row: &[u8], inputs: usize, packed: &mut Vec<u8>) {
    match dtype {
        Dtype::Bf16 => packed.extend_from_slice(row),
        _ => packed.extend(Dtype::Bf16.encode(&dtype.decode(row))),
    }
    packed.resize(packed.len() + (padded(inputs) - inputs) * size_of::<bf16>(), 0);
}

/// Packs 32 rows in the order that `gemm_mxfp4` loads them.
///
/// In a chunk, lane `4g + t` has inputs `16t..16t + 16` of rows `g + 8n`. The values are `[eight][lane][n]`, a word
/// for each eight inputs, with the even inputs in its low half. The scales are `[lane / 2][n]`.
fn pack_mxfp4(rows: &[u8], inputs: usize, packed: &mut Vec<u8>) {
    let blocks = rows.as_chunks::<MXFP4_BLOCK_BYTES>().0;
    let per_row = blocks.len() / 32;
    for chunk in 0..padded(inputs) / 64 {
        let mut bytes = [0; MXFP4_CHUNK_BYTES as usize];
        let (words, scales) = bytes.split_at_mut(1024);
        for (row, half) in (0..32).flat_map(|row| [(row, 0), (row, 1)]).filter(|(_, half)| 2 * chunk + half < per_row) {
            let ([scale, codes @ ..], g, n) = (&blocks[row * per_row + 2 * chunk + half], row % 8, row / 8);
            scales[(2 * g + half) * 4 + n] = *scale;
            for (index, &[a, b, c, d]) in codes.as_chunks().0.iter().enumerate() {
                let (lane, eight) = (4 * g + 2 * half + index / 2, index % 2);
                let word = [a & 15 | b << 4, c & 15 | d << 4, a >> 4 | b & 0xf0, c >> 4 | d & 0xf0];
                words.as_chunks_mut().0[(32 * eight + lane) * 4 + n] = word;
            }
        }
        packed.extend(bytes);
    }
}
