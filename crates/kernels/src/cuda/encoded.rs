//! Quantized weights in any encoding, which stay packed on the GPU and describe themselves to the kernels in `encoded.cuh`.
//!
//! A matrix is its bias, an [`EncodedHeader`], an [`EncodedPart`] for each part, and then the parts' weights. A part is
//! cut into runs of [`ENCODED_RUN`] rows. A run holds those rows' codes, and then each of their planes. A row's codes
//! are one stream of bits. The rows of a run are interleaved word by word, and entry by entry in a plane, so that
//! neighbouring threads read neighbouring bytes.

use std::io;

use bytemuck::{Zeroable, bytes_of, cast_slice};

use super::driver::Gpu;
use super::matrix::{Layout, Matrix, Shape};
use super::part_reader::PartReader;
use super::uploader::Uploader;
use super::{
    CODES_BF16, CODES_E4M3, CODES_INTEGER, CODES_TABLE, ENCODED_RUN, EncodedHeader, EncodedPart, EncodedPlane, NONE,
    NUMBER_BF16, NUMBER_E4M3, NUMBER_E8M0, NUMBER_F16, NUMBER_F32, NUMBER_I8, NUMBER_U4, OFFSET_IS_QUOTIENT,
    OFFSET_IS_ZERO_POINT, SCALE_IS_QUOTIENT,
};
use crate::{
    Activation, CODE_GROUP, Codes, DeviceError, Dtype, EncodedSource, Encoding, Factor, Number, Offset, Plane,
};

const RUN: usize = ENCODED_RUN as usize;
const WORD: usize = size_of::<u32>();

pub(super) fn upload(uploader: &mut Uploader, gpu: &Gpu, source: &EncodedSource<'_>) -> Result<Matrix, DeviceError> {
    source.check()?;
    let inputs = source.inputs;
    let gate = source.gate.map(Activation::Gate);
    let shape = Shape { inputs, outputs: source.outputs(), gate, layout: Layout::Encoded, is_reordered: false };
    let readers: Vec<_> = source.parts.iter().map(|part| PartReader::new(source, part)).collect();

    // Everything before the weights is uploaded in one copy. The lists of positions come last in it.
    let mut front = cast_slice(&shape.arrange_bias(source.bias)).to_vec();
    let header = EncodedHeader {
        inputs: inputs as u32,
        outputs: shape.outputs as u32,
        has_gate: gate.is_some().into(),
        parts: readers.len() as u32,
    };
    front.extend(bytes_of(&header));
    let positions: Vec<_> = source.parts.iter().map(|part| part.column_order.map_or_else(Vec::new, invert)).collect();
    let mut positions_start = front.len() + readers.len() * size_of::<EncodedPart>();
    let mut weights_start = positions_start + positions.iter().map(|list| list.len() * WORD).sum::<usize>();
    let mut first_row = 0;
    let mut starts = Vec::new();
    for (reader, positions) in readers.iter().zip(&positions) {
        let description = EncodedPart {
            start: weights_start as u64,
            positions: if positions.is_empty() { 0 } else { positions_start as u64 },
            first_row: first_row as u32,
            ..reader.describe()?
        };
        front.extend(bytes_of(&description));
        starts.push(weights_start);
        positions_start += positions.len() * WORD;
        weights_start += reader.runs() * reader.run_bytes();
        first_row += reader.part.rows;
    }
    front.extend(cast_slice(&positions.concat()));

    let mut data = gpu.alloc::<u8>(weights_start)?;
    data.write(0, &front)?;
    for (reader, start) in readers.iter().zip(starts) {
        let pack = |first_run: usize, packed: &mut [u8]| reader.pack(first_run, packed);
        uploader.send(gpu, data.ptr.add(start), reader.runs(), reader.run_bytes(), &pack)?;
    }
    Ok(Matrix::new(data, shape))
}

/// For each input, the stored column that multiplies it.
fn invert(column_order: &[u32]) -> Vec<u32> {
    let mut positions = vec![0; column_order.len()];
    for (column, &input) in (0..).zip(column_order) {
        positions[input as usize] = column;
    }
    positions
}

/// Lays out one part. Floats become codes of 16 bits with no planes.
impl PartReader<'_> {
    fn bits(&self) -> usize {
        self.encoding.map_or(16, |encoding| encoding.codes.bits())
    }

    fn runs(&self) -> usize {
        self.part.rows.div_ceil(RUN)
    }

    /// The bytes of a run's codes.
    fn code_bytes(&self) -> usize {
        RUN * self.inputs.next_multiple_of(CODE_GROUP) * self.bits() / 8
    }

    fn run_bytes(&self) -> usize {
        let planes = self.encoding.iter().flat_map(Encoding::planes);
        self.code_bytes() + planes.map(|plane| RUN * plane.bytes(self.inputs)).sum::<usize>()
    }

    /// All that the kernels need to know of the part, but for where it is.
    fn describe(&self) -> Result<EncodedPart, DeviceError> {
        let absent = EncodedPlane { number: NONE, ..EncodedPlane::zeroed() };
        let mut part = EncodedPart {
            run_bytes: self.run_bytes() as u64,
            scale: absent,
            second_scale: absent,
            offset: absent,
            second_offset: absent,
            codes: CODES_BF16,
            bits: self.bits() as u32,
            ..EncodedPart::zeroed()
        };
        let Some(encoding) = self.encoding else { return Ok(part) };
        match encoding.codes {
            Codes::Integer { bias, .. } => {
                part.codes = CODES_INTEGER;
                part.bias = bias.into();
            }
            Codes::Table(values) => {
                part.codes = CODES_TABLE;
                part.bias = 128;
                [part.table_low, part.table_high] = bytemuck::cast(values.map(|value| value.cast_unsigned() ^ 128));
            }
            Codes::E4m3 => part.codes = CODES_E4M3,
        }

        let mut start = self.code_bytes();
        let mut describe = |factor: Factor| -> Result<[EncodedPlane; 2], DeviceError> {
            let mut described = [absent; 2];
            for (described, plane) in described.iter_mut().zip(factor.planes()) {
                *described = describe_plane(plane, start, self.inputs)?;
                start += RUN * plane.bytes(self.inputs);
            }
            Ok(described)
        };
        [part.scale, part.second_scale] = describe(encoding.scale)?;
        if matches!(encoding.scale, Factor::Quotient(..)) {
            part.flags |= SCALE_IS_QUOTIENT;
        }
        let (offset, flag) = match encoding.offset {
            Offset::None => return Ok(part),
            Offset::ZeroPoint(plane) => (Factor::Single(plane), OFFSET_IS_ZERO_POINT),
            Offset::Min(factor @ Factor::Quotient(..)) => (factor, OFFSET_IS_QUOTIENT),
            Offset::Min(factor) => (factor, 0),
        };
        [part.offset, part.second_offset] = describe(offset)?;
        part.flags |= flag;
        Ok(part)
    }

    fn pack(&self, first_run: usize, packed: &mut [u8]) -> io::Result<()> {
        packed.fill(0);
        for (run, packed) in (first_run..).zip(packed.chunks_exact_mut(self.run_bytes())) {
            let count = RUN.min(self.part.rows - run * RUN);
            let rows = self.read(run * RUN, count)?;
            for (index, row) in rows.chunks_exact(rows.len() / count).enumerate() {
                self.pack_row(row, index, packed);
            }
        }
        Ok(())
    }

    fn pack_row(&self, row: &[u8], index: usize, run: &mut [u8]) {
        let (run_codes, mut run_planes) = run.split_at_mut(self.code_bytes());
        let Some(encoding) = &self.encoding else {
            let values = Dtype::Bf16.encode(&self.part.storage.decode(row, self.inputs));
            return interleave(&values, WORD, index, run_codes);
        };
        let (codes, planes) = encoding.split_row(row, self.inputs);
        interleave(&bit_stream(codes, self.bits()), WORD, index, run_codes);
        for (plane, bytes) in encoding.planes().zip(planes) {
            let (run_plane, rest) = run_planes.split_at_mut(RUN * bytes.len());
            interleave(bytes, plane.number.size(), index, run_plane);
            run_planes = rest;
        }
    }
}

/// The low `bits` of each code, end to end, from the lowest bit of the first byte on.
fn bit_stream(codes: &[u8], bits: usize) -> Vec<u8> {
    let mut stream = Vec::with_capacity(codes.len() * bits / 8);
    for eight in codes.as_chunks::<8>().0 {
        let joined = eight.iter().rev().fold(0_u64, |joined, &code| joined << bits | u64::from(code));
        stream.extend(&joined.to_le_bytes()[..bits]);
    }
    stream
}

/// Writes the pieces of the row with this index to their places among those of its run.
fn interleave(row: &[u8], piece_bytes: usize, index: usize, run: &mut [u8]) {
    for (piece, pieces) in row.chunks(piece_bytes).zip(run.chunks_exact_mut(RUN * piece_bytes)) {
        pieces[index * piece_bytes..][..piece.len()].copy_from_slice(piece);
    }
}

fn describe_plane(Plane { number, span }: Plane, start: usize, inputs: usize) -> Result<EncodedPlane, DeviceError> {
    let number = match number {
        Number::Float(Dtype::F32) => NUMBER_F32,
        Number::Float(Dtype::F16) => NUMBER_F16,
        Number::Float(Dtype::Bf16) => NUMBER_BF16,
        Number::I8 => NUMBER_I8,
        Number::U4 => NUMBER_U4,
        Number::E4m3 => NUMBER_E4M3,
        Number::E8m0 => NUMBER_E8M0,
    };
    // Multiplying by this and dropping 32 bits divides by the span exactly, within this bound.
    let reciprocal = match span.checked_mul(inputs).map(u32::try_from) {
        _ if span >= inputs => 0,
        Some(Ok(_)) => (1_u64 << 32).div_ceil(span as u64) as u32,
        _ => {
            return Err(DeviceError::Unsupported(format!("a row of {inputs} inputs is too long for groups of {span}")));
        }
    };
    Ok(EncodedPlane { start: start as u64, number, reciprocal })
}
