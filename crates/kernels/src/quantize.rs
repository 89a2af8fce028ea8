//! `--quantization`: rounding a plain row to an [`Encoding`] as it loads.
//!
//! A group of 32 integers shares a bf16 scale. `reference/quantize.rs` says plainly how they are rounded. This gives the
//! same bits, in loops that the compiler can vectorize.

use half::bf16;

use crate::int16::ROUNDER;
use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{CODE_GROUP, Codes, Dtype, Encoding, Format, Number, Quantization, Storage, fp8, hadamard};

/// What a plain row is turned into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quantizer {
    /// A byte for each weight.
    Int8(Dtype),
    /// Like `Int8`, after each group has been through [`hadamard::rotate_back`]. The layer's inputs must then be
    /// rotated.
    RotatedInt8(Dtype),
    /// An entry of [`INT4`] for each weight.
    Int4(Dtype),
    /// An 8-bit float for each weight, and one scale for the row.
    Fp8(Dtype),
    /// MXFP4 weights are integers already, once they are doubled, and lose nothing.
    Mxfp4,
}

/// The 16 values of the 4-bit codes. They are denser near 0, where most weights are. A group's largest weight maps to
/// the negative end, which reaches further.
pub(crate) const INT4: [i8; 16] = [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28];
/// The candidate positions on the `INT4` scale for a group's largest weight. Each gives a scale to try.
pub(crate) const INT4_PLACES: [f32; 8] = [-29.0, -30.5, -32.0, -33.5, -35.5, -38.0, 28.0, 30.5];

/// A span that is longer than any row.
const WHOLE_ROW: usize = 1 << 30;

type Group = [f32; CODE_GROUP];

impl Storage {
    /// The storage that results from applying `quantization` at load time.
    #[must_use]
    pub fn quantized(self, quantization: Quantization) -> Self {
        Quantizer::of(self, quantization).map_or(self, |quantizer| Self::Encoded(quantizer.encoding()))
    }
}

impl Quantizer {
    /// `None` if the rows stay as they are.
    pub(crate) fn of(storage: Storage, quantization: Quantization) -> Option<Self> {
        match (storage, quantization) {
            (Storage::Encoded(_), _) | (_, Quantization::None) | (Storage::Plain(Format::Mxfp4), Quantization::Fp8) => {
                None
            }
            (Storage::Plain(Format::Mxfp4), _) => Some(Self::Mxfp4),
            (Storage::Plain(Format::Float(dtype)), Quantization::Int8) => Some(Self::Int8(dtype)),
            (Storage::Plain(Format::Float(dtype)), Quantization::Int4) => Some(Self::Int4(dtype)),
            (Storage::Plain(Format::Float(dtype)), Quantization::Fp8) => Some(Self::Fp8(dtype)),
        }
    }

    /// The variant of this quantizer for a device that has [`Rounding::rotates_int8`](crate::Rounding::rotates_int8).
    pub(crate) fn rotated(self) -> Self {
        if let Self::Int8(dtype) = self { Self::RotatedInt8(dtype) } else { self }
    }

    pub(crate) fn is_rotated(self) -> bool {
        matches!(self, Self::RotatedInt8(_))
    }

    pub(crate) fn encoding(self) -> Encoding {
        let (codes, number) = match self {
            Self::Int8(_) | Self::RotatedInt8(_) => (Codes::Integer { bits: 8, bias: 128 }, Number::Float(Dtype::Bf16)),
            Self::Int4(_) => (Codes::Table(INT4), Number::Float(Dtype::Bf16)),
            Self::Fp8(_) => return Encoding::symmetric(Codes::E4m3, Number::Float(Dtype::F32), WHOLE_ROW),
            Self::Mxfp4 => (Codes::DOUBLED_E2M1, Number::E8m0),
        };
        Encoding::symmetric(codes, number, CODE_GROUP)
    }

    /// Turns whole plain rows into encoded ones.
    #[inline(always)]
    pub(crate) fn encode(self, rows: &[u8], inputs: usize) -> Vec<u8> {
        let format = match self {
            Self::Int8(dtype) | Self::RotatedInt8(dtype) | Self::Int4(dtype) | Self::Fp8(dtype) => Format::Float(dtype),
            Self::Mxfp4 => Format::Mxfp4,
        };
        let encoding = self.encoding();
        let rows = rows.chunks_exact(format.row_bytes(inputs));
        let mut encoded = vec![0; rows.len() * encoding.row_bytes(inputs)];
        for (row, out) in rows.zip(encoded.chunks_exact_mut(encoding.row_bytes(inputs))) {
            let (codes, [scales, ..]) = encoding.split_row_mut(out, inputs);
            self.encode_row(row, codes.as_chunks_mut().0, scales);
        }
        encoded
    }

    #[inline(always)]
    fn encode_row(self, row: &[u8], codes: &mut [[u8; CODE_GROUP]], scales: &mut [u8]) {
        if let Self::Fp8(dtype) = self {
            let scale = fp8_row(&dtype.decode(row), codes.as_flattened_mut());
            return scales.copy_from_slice(&scale.to_le_bytes());
        }
        let (Self::Int8(dtype) | Self::RotatedInt8(dtype) | Self::Int4(dtype)) = self else {
            for ((block, codes), scale) in row.as_chunks().0.iter().zip(codes).zip(scales) {
                *scale = mxfp4(block, codes);
            }
            return;
        };
        let groups = row.chunks(CODE_GROUP * dtype.size());
        for ((group, codes), scale) in groups.zip(codes).zip(scales.as_chunks_mut().0) {
            let mut weights = [0.0; CODE_GROUP];
            dtype.decode_into(group, &mut weights);
            if self.is_rotated() {
                hadamard::rotate_back(&mut weights);
            }
            let chosen = if matches!(self, Self::Int4(_)) { int4(&weights, codes) } else { int8(&weights, codes) };
            *scale = chosen.to_le_bytes();
        }
    }
}

/// Writes a block's codes, and gives its scale, which is halved since the values are doubled.
#[inline(always)]
fn mxfp4([exponent, pairs @ ..]: &[u8; MXFP4_BLOCK_BYTES], codes: &mut [u8; CODE_GROUP]) -> u8 {
    for (codes, pair) in codes.as_chunks_mut().0.iter_mut().zip(pairs) {
        *codes = [pair & 15, pair >> 4];
    }
    // 255 stands for NaN, and must not become a finite number.
    if *exponent == u8::MAX { u8::MAX } else { exponent.saturating_sub(1) }
}

#[inline(always)]
fn int8(weights: &Group, codes: &mut [u8; CODE_GROUP]) -> bf16 {
    const BIAS: f32 = 128.0;
    let scale = bf16::from_f32_const(largest_size(weights) / 127.0);
    let inverse = invert(scale.to_f32_const());
    for (code, weight) in codes.iter_mut().zip(weights) {
        *code = (weight * inverse + (ROUNDER + BIAS)).to_bits() as u8;
    }
    scale
}

#[inline(always)]
fn fp8_row(weights: &[f32], codes: &mut [u8]) -> f32 {
    let scale = largest_size(weights) / fp8::MAX;
    let inverse = invert(scale);
    for (code, weight) in codes.iter_mut().zip(weights) {
        *code = fp8::round(weight * inverse);
    }
    scale
}

/// Tries every place for the largest weight at once, and keeps the scale with the least squared error.
#[inline(always)]
fn int4(weights: &Group, codes: &mut [u8; CODE_GROUP]) -> bf16 {
    let size = largest_size(weights);
    let extreme = if weights.contains(&size) { size } else { -size };
    let inverse = invert(extreme);
    // `[weight][place]`. The search is on bytes, since a vector holds four times as many of those.
    let mut values = [[0; INT4_PLACES.len()]; CODE_GROUP];
    for (values, weight) in values.iter_mut().zip(weights) {
        for (value, place) in values.iter_mut().zip(INT4_PLACES) {
            *value = halves_above(weight * inverse * place);
        }
    }
    for value in values.as_flattened_mut() {
        *value = nearest(*value, |code| INT4[code]);
    }
    let mut crosses = [0.0; INT4_PLACES.len()];
    let mut energies = [0.0; INT4_PLACES.len()];
    for (values, weight) in values.iter().zip(weights) {
        let unit = weight * inverse;
        for place in 0..INT4_PLACES.len() {
            let value = f32::from(values[place]);
            crosses[place] += unit * value;
            energies[place] += value * value;
        }
    }

    let mut best_gain = 0.0;
    let mut best_scale = 0.0;
    for (cross, energy) in crosses.into_iter().zip(energies) {
        let scale = cross / energy;
        if cross * scale > best_gain {
            best_gain = cross * scale;
            best_scale = scale;
        }
    }
    let scale = bf16::from_f32_const(best_scale * extreme);
    let inverse = invert(scale.to_f32_const());
    for (code, weight) in codes.iter_mut().zip(weights) {
        *code = nearest(halves_above((weight * inverse).clamp(-60.0, 60.0)), |code| code as u8);
    }
    scale
}

/// `2x`, rounded up. It must fit a byte.
#[inline(always)]
fn halves_above(x: f32) -> i8 {
    let sum = 2.0 * x + ROUNDER;
    let was_rounded_down = sum - ROUNDER < 2.0 * x;
    sum.to_bits().wrapping_add(was_rounded_down.into()) as i8
}

/// `result(code)` for the entry of [`INT4`] that is nearest a number, which is given by [`halves_above`]. That is enough,
/// since every boundary between two entries is a whole number of halves.
#[inline(always)]
fn nearest<T>(halves: i8, result: impl Fn(usize) -> T) -> T {
    let mut chosen = result(0);
    for code in 1..INT4.len() {
        if halves > INT4[code - 1] + INT4[code] {
            chosen = result(code);
        }
    }
    chosen
}

/// The largest absolute value, or NaN if any is not finite, so that it reaches the logits and is noticed.
#[inline(always)]
pub(crate) fn largest_size(weights: &[f32]) -> f32 {
    // Without their signs, floats are in the order of their bits, and those that are not finite come last.
    let mut bits = 0;
    for weight in weights {
        bits = weight.abs().to_bits().max(bits);
    }
    if bits < f32::INFINITY.to_bits() { f32::from_bits(bits) } else { f32::NAN }
}

/// 0 for a scale too small to matter, whose inverse would overflow.
#[inline(always)]
pub(crate) fn invert(scale: f32) -> f32 {
    if scale.abs() > f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 }
}
