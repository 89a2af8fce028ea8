//! Reads the rows of a part of a matrix, and rounds them if they are to be quantized.

use std::io;

use crate::quantize::Quantizer;
use crate::{EncodedSource, Encoding, Format, MatrixPart, Storage};

pub(super) struct PartReader<'a> {
    pub(super) part: &'a MatrixPart<'a>,
    pub(super) inputs: usize,
    quantizer: Option<Quantizer>,
    /// The encoding of the rows that the reader returns. `None` for floats.
    pub(super) encoding: Option<Encoding>,
}

impl<'a> PartReader<'a> {
    pub(super) fn new(source: &EncodedSource<'_>, part: &'a MatrixPart<'a>) -> Self {
        let quantizer = match part.storage {
            Storage::Plain(Format::Mxfp4) => Some(Quantizer::Mxfp4),
            storage => Quantizer::of(storage, source.quantization),
        };
        let encoding = match part.storage {
            Storage::Encoded(encoding) => Some(encoding),
            Storage::Plain(_) => quantizer.map(Quantizer::encoding),
        };
        Self { part, inputs: source.inputs, quantizer, encoding }
    }

    /// This many rows, one after another.
    pub(super) fn read(&self, first: usize, count: usize) -> io::Result<Vec<u8>> {
        let mut stored = vec![0; count * self.part.storage.row_bytes(self.inputs)];
        (self.part.read)(first, &mut stored)?;
        Ok(match self.quantizer {
            Some(quantizer) => quantizer.encode(&stored, self.inputs),
            None => stored,
        })
    }
}
