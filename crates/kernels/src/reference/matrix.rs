//! The reference's linear layer, whose weights are all widened as they load.

use super::{Reference, activate, dot, quantize};
use crate::input_rounding::InputRounding;
use crate::packing::Packing;
use crate::quantize::Quantizer;
use crate::{Activation, DeviceError, Dtype, EncodedSource, Format, MatrixPart, Storage, hadamard, int16};

/// The reference's linear layer.
pub struct Matrix {
    parts: Vec<Part>,
    bias: Vec<f32>,
    pub(super) gate: Option<Activation>,
    /// If this is a rank's shard of an embedding table or output head, the number of tokens in the whole table.
    pub(super) whole_table: Option<usize>,
}

/// Rows that treat their inputs alike.
struct Part {
    rows: Vec<Vec<f32>>,
    /// The input that each column multiplies.
    column_order: Vec<usize>,
    inputs: Inputs,
    /// Whether the rows are rotated, so that the inputs must be too.
    is_rotated: bool,
}

/// What a layer's inputs are rounded to.
enum Inputs {
    Floats(Dtype),
    Int16,
    Fp8,
    Bytes(InputRounding),
}

impl Matrix {
    pub(super) fn load(device: &Reference, source: &EncodedSource<'_>) -> Result<Self, DeviceError> {
        source.check()?;
        Ok(Self {
            parts: source.parts.iter().map(|part| Part::load(device, source, part)).collect::<Result<_, _>>()?,
            bias: source.bias.map_or_else(|| vec![0.0; source.rows()], <[f32]>::to_vec),
            gate: source.gate.map(Activation::Gate),
            whole_table: None,
        })
    }

    pub(super) fn apply(&self, x: &[f32]) -> Vec<f32> {
        let products = self.parts.iter().flat_map(|part| part.apply(x));
        let y: Vec<f64> = products.zip(&self.bias).map(|(product, &bias)| product + f64::from(bias)).collect();
        let (gates, ups) = y.split_at(y.len() / 2);
        match self.gate {
            None => y.iter().map(|&y| y as f32).collect(),
            Some(kind) => gates.iter().zip(ups).map(|(&gate, &up)| activate(kind, gate, up) as f32).collect(),
        }
    }

    pub(super) fn inputs(&self) -> usize {
        self.parts[0].column_order.len()
    }

    /// The weights of one output, in the order of the inputs.
    pub(super) fn row(&self, index: usize) -> Vec<f32> {
        let mut rows = self.parts.iter().flat_map(|part| part.rows.iter().map(move |row| (part, row)));
        let (part, stored) = rows.nth(index).expect("the matrix has that row");
        let mut stored = stored.clone();
        if part.is_rotated {
            hadamard::rotate(&mut stored);
        }
        let mut weights = vec![0.0; part.column_order.len()];
        for (&input, weight) in part.column_order.iter().zip(stored) {
            weights[input] = weight;
        }
        weights
    }
}

impl Part {
    fn load(device: &Reference, source: &EncodedSource<'_>, part: &MatrixPart<'_>) -> Result<Self, DeviceError> {
        let row_bytes = part.storage.row_bytes(source.inputs);
        let mut bytes = vec![0; part.rows * row_bytes];
        (part.read)(0, &mut bytes)?;
        let packing = Packing::of(source);
        let decode = |row: &[u8]| match (part.storage, packing.filter(|_| device.rounding.rounds_scales)) {
            (Storage::Encoded(encoding), Some(packing)) => {
                quantize::with_rounded_scales(packing, &encoding, row, source.inputs)
            }
            (storage, _) => storage.decode(row, source.inputs),
        };
        let mut rows: Vec<_> = bytes.chunks(row_bytes).map(decode).collect();

        let mut storage = part.storage;
        let quantizer = Quantizer::of(storage, source.quantization);
        let quantizer = if device.rounding.rotates_int8 { quantizer.map(Quantizer::rotated) } else { quantizer };
        if let Some(quantizer) = quantizer {
            rows = rows.iter().map(|row| quantize::weights(quantizer, row)).collect();
            storage = Storage::Encoded(quantizer.encoding());
        }
        let is_in_fp8 = device.rounding.multiplies_in_fp8 && matches!(packing, Some(Packing::Fp8 { .. }));
        if !is_in_fp8 {
            device.round(&mut rows);
        }

        let inputs = match storage {
            _ if is_in_fp8 => Inputs::Fp8,
            Storage::Plain(Format::Float(Dtype::Bf16)) if device.input_type == Some(Dtype::Bf16) => {
                Inputs::Floats(Dtype::Bf16)
            }
            Storage::Plain(Format::Float(Dtype::Bf16 | Dtype::F16)) if device.rounding.multiplies_in_int16 => {
                rows = rows.iter().map(|row| quantize::to_int16(row, int16::weight_scale)).collect();
                Inputs::Int16
            }
            Storage::Plain(Format::Float(dtype)) if device.input_type == Some(dtype) => Inputs::Floats(dtype),
            Storage::Encoded(encoding) if !device.has_float_inputs => {
                let rounding = InputRounding::of(&encoding, device.rounding.has_full_range_bytes);
                rounding.map_or(Inputs::Floats(Dtype::F32), Inputs::Bytes)
            }
            _ => Inputs::Floats(Dtype::F32),
        };
        let column_order = match part.column_order {
            Some(order) => order.iter().map(|&input| input as usize).collect(),
            None => (0..source.inputs).collect(),
        };
        Ok(Self { rows, column_order, inputs, is_rotated: quantizer.is_some_and(Quantizer::is_rotated) })
    }

    fn apply(&self, x: &[f32]) -> Vec<f64> {
        let mut x: Vec<f32> = self.column_order.iter().map(|&input| x[input]).collect();
        if self.is_rotated {
            x = quantize::padded(&x);
            hadamard::rotate(&mut x);
        }
        let x = match self.inputs {
            Inputs::Floats(dtype) => dtype.decode(&dtype.encode(&x)),
            Inputs::Int16 => quantize::to_int16(&x, int16::scale),
            // Even between the layers of an expert, they are bf16 first.
            Inputs::Fp8 => quantize::fp8_inputs(&Dtype::Bf16.decode(&Dtype::Bf16.encode(&x))),
            Inputs::Bytes(rounding) => quantize::inputs(rounding, &x),
        };
        self.rows.iter().map(|row| dot(row, &x)).collect()
    }
}
