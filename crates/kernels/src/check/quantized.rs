//! Checks one quantized linear layer at a time, with inputs that every device represents exactly.
//!
//! In a chain of operations, a difference in the last bit can flip a rounding, so a [`super::Trial`] has to be lenient.
//! Here the device and the reference round alike, so any product that saturates or is misplaced is caught.

use std::ops::Range;

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, merge, random_mxfp4};
use crate::{
    Batch, CODE_GROUP, Device, DeviceError, Dtype, Format, Gate, Heads, Input, MatrixSource, Quantization, Reference,
    Sequence, StepLimits, Write,
};

/// Every height of tile, then enough tiles to share an unpacked panel.
const HEIGHTS: [usize; 8] = [1, 2, 3, 4, 5, 6, 8, 19];
const ROWS: usize = HEIGHTS[HEIGHTS.len() - 1];

/// Checks layers of this shape, with ordinary and with extreme values.
pub fn quantized<D: Device>(device: &mut D, outputs: usize, inputs: usize) -> Result<Vec<Finding>, DeviceError> {
    let bf16 = Format::Float(Dtype::Bf16);
    let kinds = [
        ("int8", bf16, Quantization::Int8, inputs),
        ("int4", bf16, Quantization::Int4, inputs),
        ("fp8", bf16, Quantization::Fp8, inputs),
        ("mxfp4 on integers", Format::Mxfp4, Quantization::Int8, inputs.next_multiple_of(CODE_GROUP)),
    ];
    let rng = &mut Rng::with_seed(9);
    let mut findings = Vec::new();
    for (name, format, quantization, inputs) in kinds {
        for gate in [None, Some(Gate::SwiGlu)] {
            let rows = if gate.is_some() { 2 * outputs } else { outputs };
            let weights = match format {
                Format::Float(dtype) => dtype.encode(&harsh(rng, rows, inputs, 1.0 / (inputs as f32).sqrt())),
                Format::Mxfp4 => random_mxfp4(rng, rows * format.row_bytes(inputs)),
            };
            let read = |first: usize, out: &mut [u8]| {
                out.copy_from_slice(&weights[first * format.row_bytes(inputs)..][..out.len()]);
                Ok(())
            };
            let source = MatrixSource { format, rows, inputs, read: &read, bias: None, gate, quantization };
            let x = harsh(rng, ROWS, inputs, 1.0);
            let expected = run(&mut Reference::rounding_like(device), &source, &x)?;
            let error = deviation(&run(device, &source, &x)?, &expected);
            findings.push(Finding { name: name.into(), error, tolerance: tolerance::<D>() });
        }
    }
    Ok(merge(findings))
}

/// In `f32` only the order of the sums differs from the reference's. In 16 bits an output may also round the other way.
pub(super) fn tolerance<D: Device>() -> f32 {
    if D::ACTIVATIONS == Dtype::F32 { 1e-4 } else { 1e-2 }
}

fn run<D: Device>(device: &mut D, source: &MatrixSource<'_>, x: &[f32]) -> Result<Vec<f32>, DeviceError> {
    let matrix = device.load_matrix(source)?;
    let is_table = source.gate.is_none() && source.format != Format::Mxfp4;
    outputs_by_height(device, &matrix, [source.outputs(), source.inputs], is_table, x, &HEIGHTS)
}

/// A layer's outputs for the last rows of `x`, as many as each height says. If it can be an embedding, its last rows follow.
pub(crate) fn outputs_by_height<D: Device>(
    device: &mut D,
    matrix: &D::Matrix,
    [outputs, inputs]: [usize; 2],
    is_table: bool,
    x: &[f32],
    heights: &[usize],
) -> Result<Vec<f32>, DeviceError> {
    let rows = x.len() / inputs;
    let table = exact_matrix(device, x, inputs)?;
    let mut x = device.alloc_buffer(rows, inputs)?;
    let mut y = device.alloc_buffer(rows, outputs)?;
    start_steps(device, rows)?;
    let mut results = Vec::new();
    for &height in heights {
        device.begin(batch(rows - height..rows));
        device.embed(&table, &mut x);
        device.linear(&x, matrix, Write::Replace, &mut y);
        results.extend(device.read(&y)?);
    }
    if is_table {
        device.begin(batch(outputs.saturating_sub(rows)..outputs));
        device.embed(matrix, &mut x);
        results.extend(device.read(&x)?);
    }
    Ok(results)
}

/// Readies a device for steps of one sequence, with no attention and no picks.
pub(super) fn start_steps<D: Device>(device: &mut D, rows: usize) -> Result<(), DeviceError> {
    let heads = Heads { query: 1, kv: 1, dim: 2 };
    device.reserve(StepLimits { rows, sequences: 1, context: rows, heads, hidden: 1, vocab: 1 })
}

pub(super) fn batch(tokens: Range<usize>) -> Batch {
    Batch {
        sequences: vec![Sequence { start: 0, len: tokens.len(), blocks: vec![0] }],
        tokens: tokens.map(|token| Input::Token(token as u32)).collect(),
        picks: Vec::new(),
    }
}

/// Rows whose groups are random, or empty, or drive partial sums as far as they can go.
pub(super) fn harsh(rng: &mut Rng, rows: usize, inputs: usize, size: f32) -> Vec<f32> {
    let mut values = vec![0.0; rows * inputs];
    for group in values.chunks_mut(inputs).flat_map(|row| row.chunks_mut(CODE_GROUP)) {
        let kind = rng.usize(..6);
        let size = if rng.bool() { size } else { -size };
        for (index, value) in group.iter_mut().enumerate() {
            *value = match kind {
                0 => 0.0,
                1 => size,
                // In four bits, the first takes the lowest code and the rest take the highest.
                2 => size * if index == 0 { -1.0 } else { 0.9 },
                3 => size * if index % 2 == 0 { -1.0 } else { 1.0 },
                _ => size * (2.0 * rng.f32() - 1.0),
            };
        }
    }
    values
}
