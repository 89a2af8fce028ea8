//! How weights reach a device.

use std::io;

use half::{bf16, f16};

/// A floating-point storage type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Dtype {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Widens little-endian elements, which is exact.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&b| bf16::from_le_bytes(b).to_f32()).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&b| f16::from_le_bytes(b).to_f32()).collect(),
            Self::F32 => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
        }
    }

    /// Rounds to little-endian elements.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Bf16 => values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()).collect(),
            Self::F32 => values.iter().flat_map(|&v| v.to_le_bytes()).collect(),
        }
    }
}

/// Fills a buffer with whole rows of a matrix, starting at the given row.
pub type ReadRows<'a> = dyn Fn(usize, &mut [u8]) -> io::Result<()> + Sync + 'a;

/// A linear layer as a checkpoint holds it: `[rows, inputs]`, row-major.
///
/// The device pulls a few rows at a time, so loading never holds a second copy of the weights.
pub struct MatrixSource<'a> {
    /// The type of the elements.
    pub dtype: Dtype,
    /// Rows; one per output, or two with a gate.
    pub rows: usize,
    /// Elements in a row.
    pub inputs: usize,
    /// Reads rows.
    pub read: &'a ReadRows<'a>,
    /// One bias per row.
    pub bias: Option<&'a [f32]>,
    /// If set, the first half of the rows is the gate and the second half is what it scales.
    pub gate: Option<Gate>,
}

impl MatrixSource<'_> {
    /// The width of the layer's output.
    pub fn outputs(&self) -> usize {
        if self.gate.is_some() { self.rows / 2 } else { self.rows }
    }
}

/// A gated activation, fused into the linear layer that feeds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// `gate · sigmoid(gate) · up`.
    SwiGlu,
}
