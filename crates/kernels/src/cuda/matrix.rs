//! Weights, laid out for the GEMMs as they are uploaded.
//!
//! Ampere's bf16 is row-major. All else is in chunks of a band of 64 rows by 64 inputs, band by band, so that a block
//! reads one run of memory and one copy fills a stage.

use std::array::from_fn;
use std::io;
use std::sync::LazyLock;

use half::bf16;

use super::driver::{Array, Gpu, Target};
use super::uploader::{Pack, Uploader};
use super::{ALIGN, BAND, CLAMPED_SWIGLU, Chunks, GEGLU, MXFP4_CHUNK_BYTES, MXFP4_SCALE_BIAS, SWIGLU, padded};
use crate::packing::Packing;
use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{Activation, DeviceError, Dtype, Format, Gate, MatrixSource};

/// With a gate, rows alternate in runs of this many: the width of one `mma`.
pub(super) const RUN: usize = 8;

/// The GPU's linear layer: its weights, and then the f32 bias. `packed.rs` and `encoded.rs` have the layouts that are not bf16 or MXFP4.
pub struct Matrix {
    pub(super) data: Array<u8>,
    pub(super) shape: Shape,
    /// If this is a rank's shard of an embedding table or output head, the number of tokens in the whole table.
    pub(super) whole_table: Option<usize>,
}

impl Matrix {
    pub(super) fn new(data: Array<u8>, shape: Shape) -> Self {
        Self { data, shape, whole_table: None }
    }

    /// The number of tokens in the whole table, including the rows on other ranks.
    pub(super) fn tokens(&self) -> usize {
        self.whole_table.unwrap_or(self.shape.outputs)
    }

    /// A copy in other memory.
    pub(super) fn duplicate(&self, gpu: &Gpu) -> Result<Self, DeviceError> {
        let mut data = gpu.alloc(self.data.len())?;
        data.copy_from(&self.data)?;
        Ok(Self { data, ..*self })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) gate: Option<Activation>,
    pub(super) layout: Layout,
    /// Whether its weights are packed and their columns are not in order. The input of each column then follows the bias.
    pub(super) is_reordered: bool,
}

/// Which kernels read a matrix.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Bf16,
    Mxfp4,
    /// A packed layout, which only Hopper's kernels support.
    Packed(Packing),
    Encoded,
}

impl Shape {
    /// The number of stored rows, including padding. A gated layer has two for each output.
    pub(super) fn rows(self) -> usize {
        padded(self.outputs) * if self.gate.is_some() { 2 } else { 1 }
    }

    pub(super) fn is_fp8(self) -> bool {
        matches!(self.layout, Layout::Packed(Packing::Fp8 { .. }))
    }

    /// The matrix's chunk layout. It is meaningful only for a layout that is not encoded.
    pub(super) fn chunks(self) -> Chunks {
        let (chunk_bytes, chunks_per_step) = match self.layout {
            Layout::Packed(packing) => return packing.chunks(self.inputs),
            Layout::Mxfp4 => (MXFP4_CHUNK_BYTES, 2),
            Layout::Bf16 | Layout::Encoded => (BAND * ALIGN * size_of::<bf16>() as u32, 1),
        };
        let band_bytes = u64::from(chunk_bytes) * self.inputs.div_ceil(ALIGN as usize) as u64;
        Chunks { band_bytes, step_bytes: chunks_per_step * chunk_bytes, ..bytemuck::Zeroable::zeroed() }
    }

    /// The size of the weights of `rows` rows, which must be a whole number of bands. It is meaningful only for a
    /// layout that is not encoded.
    pub(super) fn weight_bytes(self, rows: usize) -> usize {
        rows / BAND as usize * self.chunks().band_bytes as usize
    }

    /// Encoded experts may differ in size, so their bias comes first.
    pub(super) fn bias_offset(self) -> usize {
        if self.layout == Layout::Encoded { 0 } else { self.weight_bytes(self.rows()) }
    }

    pub(super) fn order_offset(self) -> usize {
        self.bias_offset() + self.rows() * size_of::<f32>()
    }

    /// A bias for each row, in the order that the GEMMs have them.
    pub(super) fn arrange_bias(self, given: Option<&[f32]>) -> Vec<f32> {
        let mut bias = vec![0.0; self.rows()];
        if let Some(given) = given {
            for (run, bias) in bias.chunks_mut(RUN).enumerate() {
                let (first, count) = self.source_rows(run);
                bias[..count].copy_from_slice(given.get(first..first + count).unwrap_or_default());
            }
        }
        bias
    }

    /// The first source row of a run, and how many of its rows are not padding.
    pub(super) fn source_rows(self, run: usize) -> (usize, usize) {
        let (offset, output) =
            if self.gate.is_some() { (run % 2 * self.outputs, run / 2 * RUN) } else { (0, run * RUN) };
        (offset + output, self.outputs.saturating_sub(output).min(RUN))
    }
}

/// An epilogue's bits for a gate, and the gate's limit.
pub(super) fn activation_bits(gate: Option<Activation>) -> (u32, f32) {
    match gate {
        None => (0, 0.0),
        Some(Activation::Gate(Gate::SwiGlu)) => (SWIGLU, 0.0),
        Some(Activation::Gate(Gate::ClampedSwiGlu { limit })) => (CLAMPED_SWIGLU, limit),
        Some(Activation::GeGlu) => (GEGLU, 0.0),
    }
}

/// Uploads weights that are not to be quantized. Those in f16 and f32 are rounded to bf16.
pub(super) fn upload(uploader: &mut Uploader, gpu: &Gpu, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
    source.as_encoded(|source| source.check())?;
    let layout = if source.format == Format::Mxfp4 { Layout::Mxfp4 } else { Layout::Bf16 };
    let gate = source.gate.map(Activation::Gate);
    let shape = Shape { inputs: source.inputs, outputs: source.outputs(), gate, layout, is_reordered: false };
    let target = gpu.target;
    let pack = |first_band: usize, packed: &mut [u8]| pack_bands(source, shape, target, first_band, packed);
    upload_bands(uploader, gpu, shape, source.bias, &pack)
}

/// Uploads the bands that `pack` makes, and then the bias. It leaves room for an order of columns.
pub(super) fn upload_bands(
    uploader: &mut Uploader,
    gpu: &Gpu,
    shape: Shape,
    bias: Option<&[f32]>,
    pack: &Pack<'_>,
) -> Result<Matrix, DeviceError> {
    let order_bytes = if shape.is_reordered { padded(shape.inputs) * size_of::<u32>() } else { 0 };
    let mut data = gpu.alloc::<u8>(shape.order_offset() + order_bytes)?;
    let band = BAND as usize;
    uploader.send(gpu, data.ptr, shape.rows() / band, shape.weight_bytes(band), pack)?;
    data.write(shape.bias_offset(), bytemuck::cast_slice(&shape.arrange_bias(bias)))?;
    Ok(Matrix::new(data, shape))
}

fn pack_bands(
    source: &MatrixSource<'_>,
    shape: Shape,
    target: Target,
    first_band: usize,
    packed: &mut [u8],
) -> io::Result<()> {
    let row_bytes = source.format.row_bytes(shape.inputs);
    let band = BAND as usize;
    let mut rows = vec![0; band * row_bytes];
    for (index, packed) in (first_band..).zip(packed.chunks_mut(shape.weight_bytes(band))) {
        for (run, rows) in (index * band / RUN..).zip(rows.chunks_mut(RUN * row_bytes)) {
            let (first, count) = shape.source_rows(run);
            rows[count * row_bytes..].fill(0);
            if count > 0 {
                (source.read)(first, &mut rows[..count * row_bytes])?;
            }
        }
        if padded(shape.inputs) > shape.inputs {
            packed.fill(0);
        }
        match source.format {
            Format::Mxfp4 => pack_mxfp4(&rows, packed),
            Format::Float(Dtype::Bf16) => pack_bf16(&rows, target, packed),
            Format::Float(dtype) => pack_bf16(&Dtype::Bf16.encode(&dtype.decode(&rows)), target, packed),
        }
    }
    Ok(())
}

/// In Hopper's chunk a row is eight pieces of 16 bytes, and piece `i` of row `r` is in place `i ^ r % 8`: the swizzle
/// that `wgmma` expects.
fn pack_bf16(rows: &[u8], target: Target, packed: &mut [u8]) {
    const PIECES: usize = ALIGN as usize * size_of::<bf16>() / 16;
    let band = BAND as usize;
    let stride = packed.len() / BAND as usize;
    for (row, values) in rows.chunks(rows.len() / band).enumerate() {
        if target == Target::Ampere {
            packed[row * stride..][..values.len()].copy_from_slice(values);
            continue;
        }
        let (pieces, rest) = values.as_chunks::<16>();
        let packed = packed.as_chunks_mut::<16>().0;
        let place = |piece: usize| (piece / PIECES * band + row) * PIECES + (piece ^ row) % PIECES;
        for (piece, bytes) in pieces.iter().enumerate() {
            packed[place(piece)] = *bytes;
        }
        if !rest.is_empty() {
            packed[place(pieces.len())][..rest.len()].copy_from_slice(rest);
        }
    }
}

/// For each of a word's four pairs, the bits that a byte of two codes sets, the first in the low half.
///
/// The places are those from which `place_e2m1` moves a sign to bit 15 and a magnitude to bit 6 in the fewest steps.
pub(super) static SPREAD: LazyLock<[[u32; 256]; 4]> = LazyLock::new(|| {
    [(15, 6), (12, 3), (14, 0), (13, 9)].map(|(sign, magnitude)| {
        let half = |code: usize| (code as u32 >> 3) << sign | (code as u32 & 7) << magnitude;
        from_fn(|byte| half(byte & 15) | half(byte >> 4) << 16)
    })
});

/// A chunk's values are `[sixteen rows][lane][word]`, and its scales `[sixteen rows][g][word]`.
///
/// Lane `4g + t` has a word for rows `g` and `g + 8` of the first block of 32 inputs, and then of the second. Its pair
/// `p` is inputs `8p + 2t` and `8p + 2t + 1` of that block, which is how `mma` wants them.
fn pack_mxfp4(rows: &[u8], packed: &mut [u8]) {
    let spread = &*SPREAD;
    let chunks = packed.as_chunks_mut::<{ MXFP4_CHUNK_BYTES as usize }>().0;
    for (row, blocks) in rows.chunks(rows.len() / BAND as usize).enumerate() {
        for (block, [scale, codes @ ..]) in blocks.as_chunks::<MXFP4_BLOCK_BYTES>().0.iter().enumerate() {
            let (words, scales) = chunks[block / 2].split_at_mut((BAND * ALIGN / 2) as usize);
            let line = row / 16 * 8 + row % 8;
            let word = block % 2 * 2 + row / 8 % 2;
            // A scale of 2⁶⁴ or more becomes infinite, as its sums' squares would.
            scales[4 * line + word] = scale.saturating_add(MXFP4_SCALE_BIAS as u8);
            for t in 0..4 {
                let bits = (0..4).fold(0, |bits, pair| bits | spread[pair][usize::from(codes[4 * pair + t])]);
                words.as_chunks_mut().0[4 * (4 * line + t) + word] = u32::to_le_bytes(bits);
            }
        }
    }
}
