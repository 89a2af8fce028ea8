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
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Widens little-endian elements, which is exact.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.size()];
        self.decode_into(bytes, &mut values);
        values
    }

    /// Like `decode`, but writes to `values`, and stops when either slice ends.
    #[inline(always)]
    pub(crate) fn decode_into(self, bytes: &[u8], values: &mut [f32]) {
        let values = values.iter_mut();
        let halves = bytes.as_chunks().0;
        match self {
            Self::Bf16 => values.zip(halves).for_each(|(v, &[low, high])| *v = f32::from_le_bytes([0, 0, low, high])),
            Self::F16 => values.zip(halves).for_each(|(v, &b)| *v = f16::from_le_bytes(b).to_f32()),
            Self::F32 => values.zip(bytes.as_chunks().0).for_each(|(v, &b)| *v = f32::from_le_bytes(b)),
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

/// How a matrix's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One number each.
    Float(Dtype),
    /// Blocks of 32 inputs, each a byte of scale (E8M0), then 16 bytes of E2M1 values, low nibble first.
    Mxfp4,
}

/// The inputs that share an MXFP4 scale.
pub const MXFP4_BLOCK: usize = 32;
pub(crate) const MXFP4_BLOCK_BYTES: usize = 1 + MXFP4_BLOCK / 2;
/// The value of each E2M1 code.
pub(crate) const E2M1: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

impl Format {
    /// The bytes of a row. In MXFP4, `inputs` is a whole number of blocks.
    pub fn row_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Float(dtype) => inputs * dtype.size(),
            Self::Mxfp4 => inputs / MXFP4_BLOCK * MXFP4_BLOCK_BYTES,
        }
    }

    /// Widens whole rows, which is exact.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let widen = |&[scale, ref codes @ ..]: &[u8; MXFP4_BLOCK_BYTES]| {
            let scale = (f32::from(scale) - 127.0).exp2();
            codes.map(|byte| [byte & 15, byte >> 4].map(|code| E2M1[usize::from(code)] * scale))
        };
        match self {
            Self::Float(dtype) => dtype.decode(bytes),
            Self::Mxfp4 => bytes.as_chunks().0.iter().flat_map(widen).flatten().collect(),
        }
    }
}

/// What a linear layer's weights are rounded to as they load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// No quantization: the weights stay as they are, and the inputs are floats.
    #[default]
    None,
    /// Eight bits each. A device with integer kernels rounds their inputs to eight bits too.
    Int8,
    /// Four bits each, which choose among 16 integers. Inputs are treated as for `Int8`.
    Int4,
    /// E4M3, with a scale for each output. A device that multiplies in FP8 rounds their inputs to it too.
    Fp8,
}

/// Fills a buffer with whole rows of a matrix, starting at the given row.
pub type ReadRows<'a> = dyn Fn(usize, &mut [u8]) -> io::Result<()> + Sync + 'a;

/// A linear layer as a checkpoint holds it: `[rows, inputs]`, row-major.
///
/// The device pulls a few rows at a time, so loading never holds a second copy of the weights.
pub struct MatrixSource<'a> {
    /// How the elements are stored.
    pub format: Format,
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
    /// What the weights are rounded to. A device that cannot must refuse.
    pub quantization: Quantization,
}

impl MatrixSource<'_> {
    /// The width of the layer's output.
    pub fn outputs(&self) -> usize {
        if self.gate.is_some() { self.rows / 2 } else { self.rows }
    }
}

/// How a linear layer's result combines with the existing contents of its output buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Overwrites it.
    Replace,
    /// Adds to it: the residual connection.
    Add,
}

/// A gated activation, fused into the linear layer that feeds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// `gate · sigmoid(gate) · up`.
    SwiGlu,
    /// gpt-oss's: `gate · sigmoid(1.702 · gate) · (up + 1)`, with `gate` capped and `up` clamped at the limit.
    ClampedSwiGlu {
        /// The limit.
        limit: f32,
    },
}

impl Gate {
    /// The slope that makes `x · sigmoid(slope · x)` close to GELU.
    pub const GELU_SLOPE: f32 = 1.702;
}

/// A [`Gate`], or a gated activation that only some devices have.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// An activation that every device supports.
    Gate(Gate),
    /// `gelu(gate) · up`, with GELU's tanh approximation.
    GeGlu,
}

impl Activation {
    /// The coefficients of GELU's tanh approximation, written as `x · sigmoid(linear · x + cubic · x³)`.
    pub(crate) const GELU_COEFFICIENTS: [f32; 2] = [1.595_769_2, 0.071_354_816];
}

/// One feed-forward layer of a mixture.
pub struct Expert<M> {
    /// Its gated first layer.
    pub gate_up: M,
    /// Its second layer.
    pub down: M,
}
