//! How a quantized checkpoint's weights reach a device.

use crate::{Codes, DeviceError, Encoding, Format, Gate, MXFP4_BLOCK, MatrixSource, Quantization, ReadRows};

/// A linear layer whose rows may be quantized, and need not all be quantized alike.
#[derive(Clone, Copy)]
pub struct EncodedSource<'a> {
    /// The rows, in order. With a gate there is either one part, or one for the gate and one for what it scales.
    pub parts: &'a [MatrixPart<'a>],
    /// Elements in a row.
    pub inputs: usize,
    /// One bias per row.
    pub bias: Option<&'a [f32]>,
    /// As in [`MatrixSource`]. A gated layer of two parts cannot be used with [`Write::Add`](crate::Write::Add).
    pub gate: Option<Gate>,
    /// What the plain parts are rounded to. Encoded parts always keep their values.
    pub quantization: Quantization,
}

/// Some rows of a linear layer, which are all stored in one way.
#[derive(Clone, Copy)]
pub struct MatrixPart<'a> {
    /// How they are stored.
    pub storage: Storage,
    /// How many there are.
    pub rows: usize,
    /// Reads rows, counting from the first of this part.
    pub read: &'a ReadRows<'a>,
    /// If set, stored column `i` multiplies input `column_order[i]`. GPTQ's `desc_act` groups columns that are not neighbours.
    pub column_order: Option<&'a [u32]>,
}

/// How the rows of a [`MatrixPart`] are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// As in a [`MatrixSource`].
    Plain(Format),
    /// As codes and scales.
    Encoded(Encoding),
}

impl Storage {
    /// The bytes of a row as it is handed over.
    pub fn row_bytes(&self, inputs: usize) -> usize {
        match self {
            Self::Plain(format) => format.row_bytes(inputs),
            Self::Encoded(encoding) => encoding.row_bytes(inputs),
        }
    }

    /// The bytes of a row on a device, which packs codes to their real width.
    pub fn packed_row_bytes(&self, inputs: usize) -> usize {
        match self {
            Self::Plain(_) => self.row_bytes(inputs),
            Self::Encoded(encoding) => self.row_bytes(inputs) - inputs * (8 - encoding.codes.bits()) / 8,
        }
    }

    /// Whether its codes stand for integers.
    pub fn is_integer(&self) -> bool {
        matches!(self, Self::Encoded(encoding) if encoding.codes != Codes::E4m3)
    }

    /// The weights of one row, in the order that they are stored in.
    pub fn decode(&self, row: &[u8], inputs: usize) -> Vec<f32> {
        match self {
            Self::Plain(format) => format.decode(row),
            Self::Encoded(encoding) => encoding.decode(row, inputs),
        }
    }
}

impl EncodedSource<'_> {
    /// The rows of all the parts.
    pub fn rows(&self) -> usize {
        self.parts.iter().fold(0, |rows, part| rows.saturating_add(part.rows))
    }

    /// The width of the layer's output.
    pub fn outputs(&self) -> usize {
        if self.gate.is_some() { self.rows() / 2 } else { self.rows() }
    }

    /// Refuses a shape that cannot be packed.
    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        let Self { parts, inputs, bias, gate, .. } = *self;
        let rows = self.rows();
        let fault = if rows == 0 || inputs == 0 || parts.iter().any(|part| part.rows == 0) {
            "is empty"
        } else if gate.is_some() && !rows.is_multiple_of(2) {
            "has a gate, so it needs an even number of rows"
        } else if gate.is_some() && parts.len() > 1 && parts.iter().any(|part| part.rows != rows / 2) {
            "has a gate, so its parts must be its two halves"
        } else if bias.is_some_and(|bias| bias.len() != rows) {
            "needs one bias for each row"
        } else if let Some(fault) = parts.iter().find_map(|part| part.fault(inputs)) {
            fault
        } else {
            return DeviceError::check_extent(&[rows, inputs]);
        };
        Err(DeviceError::Unsupported(format!("a matrix of {rows} rows by {inputs} inputs {fault}")))
    }
}

impl MatrixPart<'_> {
    fn fault(&self, inputs: usize) -> Option<&'static str> {
        match (self.storage, self.column_order) {
            (Storage::Plain(Format::Mxfp4), _) if !inputs.is_multiple_of(MXFP4_BLOCK) => {
                Some("is in MXFP4, so its rows must be whole blocks")
            }
            (Storage::Plain(_) | Storage::Encoded(Encoding { codes: Codes::E4m3, .. }), Some(_)) => {
                Some("has its columns in another order, which only integer weights may")
            }
            (_, Some(order)) if !is_permutation(order, inputs) => {
                Some("has an order that does not list each column once")
            }
            (Storage::Encoded(encoding), _) => encoding.fault(),
            (Storage::Plain(_), None) => None,
        }
    }
}

fn is_permutation(order: &[u32], len: usize) -> bool {
    let mut sorted = order.to_vec();
    sorted.sort_unstable();
    sorted.into_iter().map(|index| index as usize).eq(0..len)
}

impl MatrixSource<'_> {
    /// Calls `load` with the same layer, as a source of one plain part.
    pub(crate) fn as_encoded<T>(&self, load: impl FnOnce(&EncodedSource<'_>) -> T) -> T {
        let Self { format, rows, inputs, read, bias, gate, quantization } = *self;
        let part = MatrixPart { storage: Storage::Plain(format), rows, read, column_order: None };
        load(&EncodedSource { parts: &[part], inputs, bias, gate, quantization })
    }
}
