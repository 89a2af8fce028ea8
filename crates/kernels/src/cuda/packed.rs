//! The common encodings of weights, laid out so that Hopper's GEMMs can read them at the speed of memory.
//!
//! A band of 64 rows is a chunk for each 128 inputs, and then in FP8 and NVFP4 each row's scales in f32. A chunk is its codes
//! and then their scales. `hopper/formats.cuh` widens them.
//!
//! A chunk of FP8 has the swizzle of a chunk of bf16. The others are in the order of MXFP4's: for each 64 inputs the codes
//! are `[sixteen rows][lane][word]`, and the scales are `[sixteen rows][g][word]`. `pack_mxfp4` says what a lane has.

use std::array::from_fn;
use std::io;

use half::bf16;

use super::driver::Gpu;
use super::matrix::{Layout, Matrix, RUN, SPREAD, Shape, upload_bands};
use super::part_reader::PartReader;
use super::uploader::Uploader;
use super::{BAND, Chunks, MXFP4_SCALE_BIAS, NVFP4_SCALE_BASE, PACKED_INPUTS, TABLE_BIAS, padded};
use crate::packing::Packing;
use crate::{Activation, CODE_GROUP, Codes, DeviceError, EncodedSource, Encoding, Factor, MIN_SPAN};

const ROWS: usize = BAND as usize;
const INPUTS: usize = PACKED_INPUTS as usize;
/// The bytes of a chunk's scales, for each 32 bits that a row has of them.
const SCALE_BYTES: usize = ROWS * size_of::<u32>();
const _: () = assert!(TABLE_BIAS == Packing::TABLE_LIMIT as u32);

impl Packing {
    fn code_bytes(self) -> usize {
        match self {
            Self::Fp8 { .. } | Self::Int8 { .. } => ROWS * INPUTS,
            Self::Nvfp4 | Self::Affine4 { .. } | Self::Table4(_) | Self::TwoLevel4 => ROWS * INPUTS / 2,
        }
    }

    pub(super) fn chunks(self, inputs: usize) -> Chunks {
        let steps = inputs.div_ceil(INPUTS);
        let (scale_bytes, scales_per_output) = match self {
            Self::Fp8 { has_blocks } => (0, if has_blocks { steps } else { 1 }),
            Self::Nvfp4 => (2 * SCALE_BYTES, 1),
            Self::Affine4 { group_shift, .. } => ((4 * SCALE_BYTES) >> group_shift, 0),
            Self::TwoLevel4 => (3 * SCALE_BYTES, 0),
            Self::Table4(_) | Self::Int8 { has_long_groups: false } => (2 * SCALE_BYTES, 0),
            Self::Int8 { has_long_groups: true } => (SCALE_BYTES, 0),
        };
        let step_bytes = self.code_bytes() + scale_bytes;
        let table = if let Self::Table4(values) = self { values } else { [0; 16] };
        let [table_low, table_high] = bytemuck::cast(table.map(|value| value + TABLE_BIAS as i8));
        Chunks {
            band_bytes: (steps * step_bytes + scales_per_output * SCALE_BYTES) as u64,
            step_bytes: step_bytes as u32,
            group_shift: match self {
                Self::Affine4 { group_shift, .. } => group_shift,
                Self::Int8 { has_long_groups: true } => 2,
                _ => 0,
            },
            table_low,
            table_high,
            scales_offset: (steps * step_bytes) as u32,
            scales_per_output: scales_per_output as u32,
            has_zero_points: matches!(self, Self::Affine4 { has_zero_points: true, .. }).into(),
            unused: 0,
        }
    }

    pub(super) fn embedding_kernel(self) -> &'static str {
        match self {
            Self::Fp8 { .. } => "embed_fp8",
            Self::Nvfp4 => "embed_nvfp4",
            Self::Affine4 { .. } => "embed_affine4",
            Self::Table4(_) => "embed_table4",
            Self::TwoLevel4 => "embed_two_level4",
            Self::Int8 { .. } => "embed_int8",
        }
    }
}

pub(super) fn upload(
    uploader: &mut Uploader,
    gpu: &Gpu,
    source: &EncodedSource<'_>,
    packing: Packing,
) -> Result<Matrix, DeviceError> {
    source.check()?;
    let gate = source.gate.map(Activation::Gate);
    let column_order = source.parts[0].column_order;
    let shape = Shape {
        inputs: source.inputs,
        outputs: source.outputs(),
        gate,
        layout: Layout::Packed(packing),
        is_reordered: column_order.is_some(),
    };
    let readers: Vec<_> = source.parts.iter().map(|part| PartReader::new(source, part)).collect();
    let pack = |first_band: usize, packed: &mut [u8]| {
        let mut bands = (first_band..).zip(packed.chunks_mut(shape.weight_bytes(ROWS)));
        bands.try_for_each(|(index, bytes)| Band::new(packing, shape.chunks(), bytes).fill(&readers, shape, index))
    };
    let mut matrix = upload_bands(uploader, gpu, shape, source.bias, &pack)?;
    if let Some(order) = column_order {
        let padding = shape.inputs as u32..padded(shape.inputs) as u32;
        let order: Vec<u32> = order.iter().copied().chain(padding).collect();
        matrix.data.write(shape.order_offset(), bytemuck::cast_slice(&order))?;
    }
    Ok(matrix)
}

/// A row as it came from the checkpoint, before packing.
struct Row<'a> {
    /// Its place in the band.
    index: usize,
    encoding: &'a Encoding,
    codes: &'a [u8],
    planes: [&'a [u8]; Encoding::MAX_PLANES],
}

/// A band that is being packed.
struct Band<'a> {
    packing: Packing,
    chunks: Chunks,
    bytes: &'a mut [u8],
}

impl<'a> Band<'a> {
    /// Every weight begins as 0.
    fn new(packing: Packing, chunks: Chunks, bytes: &'a mut [u8]) -> Self {
        let (all_chunks, scales) = bytes.split_at_mut(chunks.scales_offset as usize);
        all_chunks.fill(0);
        scales.as_chunks_mut().0.fill(1.0_f32.to_le_bytes());
        Self { packing, chunks, bytes }
    }

    /// Packs the rows of the matrix's band with this index.
    fn fill(mut self, readers: &[PartReader<'_>], shape: Shape, band: usize) -> io::Result<()> {
        for run in 0..ROWS / RUN {
            let (first, count) = shape.source_rows(band * ROWS / RUN + run);
            let mut part_start = 0;
            // A run may have rows of several parts.
            for reader in readers {
                let part_end = part_start + reader.part.rows;
                let rows = first.max(part_start)..(first + count).min(part_end);
                if !rows.is_empty() {
                    let encoding = reader.encoding.as_ref().expect("a part of floats has no packing");
                    let bytes = reader.read(rows.start - part_start, rows.len())?;
                    for (source_row, bytes) in rows.zip(bytes.chunks(encoding.row_bytes(shape.inputs))) {
                        let (codes, planes) = encoding.split_row(bytes, shape.inputs);
                        self.pack_row(
                            &Row { index: run * RUN + source_row - first, encoding, codes, planes },
                            shape.inputs,
                        );
                    }
                }
                part_start = part_end;
            }
        }
        Ok(())
    }

    fn pack_row(&mut self, row: &Row<'_>, inputs: usize) {
        if let Packing::Fp8 { .. } = self.packing {
            return self.pack_fp8(row, inputs);
        }
        for (group, codes) in row.codes.as_chunks().0.iter().enumerate() {
            self.pack_group(row, group, codes);
        }
        match (self.packing, row.encoding.scale) {
            // The codes stand for twice their values in E2M1.
            (Packing::Nvfp4, Factor::Product(_, plane)) => self.set_scale(row, 0, 2.0 * plane.at(row.planes[1], 0)),
            (Packing::Nvfp4, Factor::Quotient(_, plane)) => self.set_scale(row, 0, 2.0 / plane.at(row.planes[1], 0)),
            _ => {}
        }
    }

    fn set_scale(&mut self, row: &Row<'_>, index: usize, scale: f32) {
        let scales = self.bytes[self.chunks.scales_offset as usize..].as_chunks_mut().0;
        scales[row.index * self.chunks.scales_per_output as usize + index] = scale.to_le_bytes();
    }

    fn pack_fp8(&mut self, row: &Row<'_>, inputs: usize) {
        /// The kernel divides by scales, so a block with a smaller one is left as zeros, with a scale of 1.
        const LEAST_SCALE: f32 = 1e-18;
        for (step, codes) in row.codes[..inputs].chunks(INPUTS).enumerate() {
            let [scale, ..] = row.encoding.numbers_at(&row.planes, step * INPUTS);
            if scale.abs() < LEAST_SCALE {
                continue;
            }
            self.set_scale(row, step.min(self.chunks.scales_per_output as usize - 1), scale);
            let line = &mut self.bytes[step * self.chunks.step_bytes as usize + row.index * INPUTS..];
            for (piece, codes) in codes.chunks(16).enumerate() {
                line[16 * (piece ^ (row.index % 8))..][..codes.len()].copy_from_slice(codes);
            }
        }
    }

    /// Packs the 32 codes of a row that have this index, and their scales.
    fn pack_group(&mut self, row: &Row<'_>, group: usize, codes: &[u8; CODE_GROUP]) {
        const GROUPS: usize = INPUTS / CODE_GROUP;
        let chunk = &mut self.bytes[group / GROUPS * self.chunks.step_bytes as usize..];
        let (words, scales) = chunk.split_at_mut(self.packing.code_bytes());
        let words = words.as_chunks_mut::<4>().0;
        let scales = scales.as_chunks_mut::<2>().0;
        let first_input = group * CODE_GROUP;
        let group = group % GROUPS;
        // Two rows that are eight apart share four lanes.
        let line = row.index / 16 * 8 + row.index % 8;
        let which_row = row.index / 8 % 2;
        let word_of_lane = group % 2 * 2 + which_row;
        let own_scale = (group / 2 * 32 + line) * 4 + word_of_lane;
        let in_bf16 = |value: f32| bf16::from_f32(value).to_le_bytes();
        let [scale, zero_point, min] = row.encoding.numbers_at(&row.planes, first_input);

        let mut codes = *codes;
        match self.packing {
            Packing::Nvfp4 => {
                for (half, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                    scales[own_scale][half] = nvfp4_scale(row.planes[0][first_input / MIN_SPAN + half], codes);
                }
            }
            Packing::Affine4 { group_shift, has_zero_points } => {
                let at = ((group >> group_shift) * 32 + line) * 4 + 2 * which_row;
                scales[at] = in_bf16(scale);
                let value_of = |code: u8| row.encoding.codes.value(code) - zero_point;
                scales[at + 1] = in_bf16(if has_zero_points { value_of(0) - 128.0 } else { scale * value_of(8) + min });
            }
            Packing::TwoLevel4 => {
                let [scale_factors, scale_bytes, min_factors, min_bytes] = row.planes;
                let own = first_input / CODE_GROUP;
                scales[own_scale] = [scale_bytes[own], min_bytes[own]];
                let at = (2 * 32 + line) * 4 + 2 * which_row;
                scales[at] = scale_factors.as_chunks().0[own / 8];
                scales[at + 1] = min_factors.as_chunks().0[own / 8];
            }
            Packing::Int8 { has_long_groups: true } => scales[4 * line + word_of_lane] = in_bf16(scale),
            _ => scales[own_scale] = in_bf16(scale),
        }

        for t in 0..4 {
            let lane = 4 * line + t;
            let pairs: [[u32; 2]; 4] = from_fn(|pair| from_fn(|half| codes[8 * pair + 2 * t + half].into()));
            if let Packing::Int8 { .. } = self.packing {
                for (index, [[a, b], [c, d]]) in pairs.as_chunks().0.iter().enumerate() {
                    let signed = (a | c << 8 | b << 16 | d << 24) ^ 0x8080_8080;
                    words[(group * 128 + lane) * 4 + 2 * which_row + index] = signed.to_le_bytes();
                }
                continue;
            }
            let place = |(pair, [first, second]): (usize, [u32; 2])| match self.packing {
                Packing::Nvfp4 => SPREAD[pair][(first | second << 4) as usize],
                Packing::Affine4 { .. } | Packing::TwoLevel4 => (first | second << 16) << (4 * pair),
                _ => (first | second << 4) << (8 * pair),
            };
            let word = pairs.into_iter().enumerate().map(place).fold(0, |word, bits| word | bits);
            words[(group / 2 * 128 + lane) * 4 + word_of_lane] = word.to_le_bytes();
        }
    }
}

/// Turns a scale in E4M3 into a byte with one more bit of exponent, which needs no subnormals. That byte has no sign and no
/// zero, so those go into the codes.
fn nvfp4_scale(stored: u8, codes: &mut [u8; MIN_SPAN]) -> u8 {
    let scale = Codes::E4m3.value(stored);
    if scale == 0.0 {
        codes.fill(0);
        return 0;
    }
    if scale < 0.0 {
        *codes = codes.map(|code| code ^ 8);
    }
    let biased = u32::from(bf16::from_f32(scale.abs()).to_bits()) + (MXFP4_SCALE_BIAS << 7);
    ((biased - NVFP4_SCALE_BASE) >> 4) as u8
}
