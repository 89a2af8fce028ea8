//! One quantized linear layer at a time, on inputs that every device has exactly.
//!
//! In a chain of operations a last bit can tip a rounding, so a [`super::Trial`] has to be lenient. Here both sides
//! round alike, and any product that saturates or goes astray shows.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, merge, random_mxfp4};
use crate::quantize::GROUP;
use crate::{
    Batch, Device, DeviceError, Dtype, Format, Gate, Input, MatrixSource, Quantization, Reference, Sequence, Write,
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
        ("mxfp4 on integers", Format::Mxfp4, Quantization::Int8, inputs.next_multiple_of(GROUP)),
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
            let error = deviation(&run(device, &source, &x)?, &run(&mut Reference::default(), &source, &x)?);
            findings.push(Finding { name: name.into(), error, tolerance: 1e-4 });
        }
    }
    Ok(merge(findings))
}

/// The layer's outputs at each height. If it can be an embedding, its last row follows.
fn run<D: Device>(device: &mut D, source: &MatrixSource<'_>, x: &[f32]) -> Result<Vec<f32>, DeviceError> {
    let table = exact_matrix(device, x, source.inputs)?;
    let matrix = device.load_matrix(source)?;
    let mut x = device.alloc_buffer(ROWS, source.inputs)?;
    let mut y = device.alloc_buffer(ROWS, source.outputs())?;
    let batch = |tokens: std::ops::Range<usize>| Batch {
        sequences: vec![Sequence { start: 0, len: tokens.len(), blocks: vec![0] }],
        tokens: tokens.map(|token| Input::Token(token as u32)).collect(),
        picks: Vec::new(),
    };
    let mut outputs = Vec::new();
    for height in HEIGHTS {
        device.begin(batch(ROWS - height..ROWS));
        device.embed(&table, &mut x);
        device.linear(&x, &matrix, Write::Replace, &mut y);
        outputs.extend(device.read(&y)?);
    }
    if source.gate.is_none() && source.format != Format::Mxfp4 {
        device.begin(batch(source.rows - 1..source.rows));
        device.embed(&matrix, &mut x);
        outputs.extend(device.read(&x)?);
    }
    Ok(outputs)
}

/// Rows whose groups are random, or empty, or drive partial sums as far as they can go.
fn harsh(rng: &mut Rng, rows: usize, inputs: usize, size: f32) -> Vec<f32> {
    let mut values = vec![0.0; rows * inputs];
    for group in values.chunks_mut(inputs).flat_map(|row| row.chunks_mut(GROUP)) {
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
