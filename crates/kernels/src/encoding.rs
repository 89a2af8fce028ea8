//! How quantized weights are described to a device.
//!
//! Checkpoints have dozens of formats, and all come to the same thing: a small code for each weight, with a scale and
//! perhaps an offset for each group of weights. An [`Encoding`] says which, so a device needs no kernel for each format.

use half::f16;

use crate::Dtype;

/// A row is padded to whole groups of this many inputs. It divides widths such as 576, 960 and 2,880, which 128 does not.
pub const CODE_GROUP: usize = 32;
/// The fewest inputs that can share a scale.
pub const MIN_SPAN: usize = 16;

/// The form of a quantized row, in which `weight = scale * (value of code - zero point) + min`, computed in `f32`.
///
/// A row is handed over as a byte for each code, and then the [`planes`](Self::planes). A device packs the codes to
/// their real width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// What a code stands for.
    pub codes: Codes,
    /// The scale that a code's value is multiplied by.
    pub scale: Factor,
    /// The zero point or minimum, if any.
    pub offset: Offset,
}

/// What a weight's code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codes {
    /// The whole number `code - bias`.
    Integer {
        /// The width of a code: 2 to 6, or 8.
        bits: u8,
        /// Subtracted from each code. It must be 128 for 8-bit codes.
        bias: u8,
    },
    /// The entry of a table that four bits choose.
    Table([i8; 16]),
    /// An 8-bit float, which is not NaN.
    E4m3,
}

/// A per-weight factor, stored once for each run of neighbouring weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Factor {
    /// The numbers of one plane.
    Single(Plane),
    /// The first times the second. Formats with two levels have a float for each block, and a few bits for each part of it.
    Product(Plane, Plane),
    /// The first divided by the second, which is positive.
    Quotient(Plane, Plane),
}

/// The offset of an asymmetric quantization.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offset {
    /// Nothing.
    None,
    /// This is subtracted from a code's value, before it is scaled.
    ZeroPoint(Plane),
    /// This is added after it is scaled.
    Min(Factor),
}

/// A list of numbers in each row, with one for every `span` inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plane {
    /// How they are stored.
    pub number: Number,
    /// A multiple of [`MIN_SPAN`]. It may be longer than the row.
    pub span: usize,
}

/// How the numbers of a [`Plane`] are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Number {
    /// Little-endian floats.
    Float(Dtype),
    /// Signed bytes.
    I8,
    /// Two to a byte, with the low nibble first.
    U4,
    /// 8-bit floats, none of which is NaN.
    E4m3,
    /// The exponent of an `f32`, so 0 is zero and 255 is infinity.
    E8m0,
}

impl Encoding {
    /// The most planes that a row has.
    pub const MAX_PLANES: usize = 4;

    /// An encoding with a single plane of scales, and no offset.
    pub const fn symmetric(codes: Codes, number: Number, span: usize) -> Self {
        Self { codes, scale: Factor::Single(Plane { number, span }), offset: Offset::None }
    }

    /// The planes of a row, in order: those of the scale, and then those of the offset.
    pub fn planes(&self) -> impl Iterator<Item = Plane> + use<> {
        let offset = match self.offset {
            Offset::None => None,
            Offset::ZeroPoint(plane) => Some(Factor::Single(plane)),
            Offset::Min(factor) => Some(factor),
        };
        self.scale.planes().chain(offset.into_iter().flat_map(Factor::planes))
    }

    /// The bytes of a row as it is handed over.
    pub fn row_bytes(&self, inputs: usize) -> usize {
        inputs.next_multiple_of(CODE_GROUP) + self.planes().map(|plane| plane.bytes(inputs)).sum::<usize>()
    }

    /// Divides a row into its codes and its planes. Those that it does not have are empty.
    pub fn split_row<'a>(&self, row: &'a [u8], inputs: usize) -> (&'a [u8], [&'a [u8]; Self::MAX_PLANES]) {
        let (codes, mut rest) = row.split_at(inputs.next_multiple_of(CODE_GROUP));
        let mut planes = [&[][..]; Self::MAX_PLANES];
        for (bytes, plane) in planes.iter_mut().zip(self.planes()) {
            (*bytes, rest) = rest.split_at(plane.bytes(inputs));
        }
        (codes, planes)
    }

    /// Like `split_row`, for writing a row.
    pub fn split_row_mut<'a>(
        &self,
        row: &'a mut [u8],
        inputs: usize,
    ) -> (&'a mut [u8], [&'a mut [u8]; Self::MAX_PLANES]) {
        let (codes, mut rest) = row.split_at_mut(inputs.next_multiple_of(CODE_GROUP));
        let mut planes: [&mut [u8]; Self::MAX_PLANES] = Default::default();
        for (bytes, plane) in planes.iter_mut().zip(self.planes()) {
            (*bytes, rest) = rest.split_at_mut(plane.bytes(inputs));
        }
        (codes, planes)
    }

    /// The weights of one row. This defines the format, and every device must agree with it.
    pub fn decode(&self, row: &[u8], inputs: usize) -> Vec<f32> {
        let (codes, planes) = self.split_row(row, inputs);
        let mut weights = Vec::with_capacity(inputs);
        for (first, codes) in (0..).step_by(MIN_SPAN).zip(codes[..inputs].chunks(MIN_SPAN)) {
            let [scale, zero_point, min] = self.numbers_at(&planes, first);
            weights.extend(codes.iter().map(|&code| scale * (self.codes.value(code) - zero_point) + min));
        }
        weights
    }

    /// The scale, the zero point and the min at an input of a row that has these planes.
    pub(crate) fn numbers_at(&self, planes: &[&[u8]], input: usize) -> [f32; 3] {
        let (scale_planes, offset_planes) = planes.split_at(self.scale.planes().count());
        let scale = self.scale.at(scale_planes, input);
        match self.offset {
            Offset::None => [scale, 0.0, 0.0],
            Offset::ZeroPoint(plane) => [scale, plane.at(offset_planes[0], input), 0.0],
            Offset::Min(factor) => [scale, 0.0, factor.at(offset_planes, input)],
        }
    }

    /// Whether no plane changes within any `span` inputs of a row that has this many.
    pub(crate) fn is_constant_over(&self, span: usize, inputs: usize) -> bool {
        self.planes().all(|plane| plane.span >= inputs || plane.span.is_multiple_of(span))
    }

    /// The inputs over which no plane changes: a whole group, or half of one.
    pub(crate) fn span(&self) -> usize {
        if self.planes().all(|plane| plane.span.is_multiple_of(CODE_GROUP)) { CODE_GROUP } else { MIN_SPAN }
    }

    /// Why this encoding is invalid, or `None` if every device that takes encoded weights must accept it.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        let has_known_codes = match self.codes {
            Codes::Integer { bits, bias } => (2..=6).contains(&bits) || (bits, bias) == (8, 128),
            Codes::Table(_) | Codes::E4m3 => true,
        };
        if !has_known_codes {
            Some("has integer codes, which must have 2 to 6 bits, or 8 with a bias of 128")
        } else if self.planes().any(|plane| plane.span == 0 || !plane.span.is_multiple_of(MIN_SPAN)) {
            Some("has scales for groups that are not a multiple of 16 inputs")
        } else if self.codes == Codes::E4m3 && self.offset != Offset::None {
            Some("is in FP8, which has no offsets")
        } else {
            None
        }
    }
}

impl Codes {
    /// Twice each value of E2M1, the 4-bit float of MXFP4 and NVFP4. Doubled, they are whole numbers.
    pub const DOUBLED_E2M1: Self = Self::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

    /// The bits of a code.
    pub fn bits(&self) -> usize {
        match *self {
            Self::Integer { bits, .. } => bits.into(),
            Self::Table(_) => 4,
            Self::E4m3 => 8,
        }
    }

    pub(crate) fn value(&self, code: u8) -> f32 {
        match self {
            Self::Integer { bias, .. } => f32::from(code) - f32::from(*bias),
            Self::Table(table) => table[usize::from(code)].into(),
            Self::E4m3 => e4m3_as_f16(code).to_f32() * E4M3_OVER_F16,
        }
    }
}

impl Factor {
    pub(crate) fn planes(self) -> impl Iterator<Item = Plane> {
        let (first, second) = match self {
            Self::Single(plane) => (plane, None),
            Self::Product(first, second) | Self::Quotient(first, second) => (first, Some(second)),
        };
        std::iter::once(first).chain(second)
    }

    /// The factor's value at an input. `planes` must start with this factor's own planes.
    fn at(self, planes: &[&[u8]], input: usize) -> f32 {
        match self {
            Self::Single(plane) => plane.at(planes[0], input),
            Self::Product(first, second) => first.at(planes[0], input) * second.at(planes[1], input),
            Self::Quotient(first, second) => first.at(planes[0], input) / second.at(planes[1], input),
        }
    }
}

impl Plane {
    /// Its bytes in a row of this many inputs.
    pub fn bytes(self, inputs: usize) -> usize {
        let entries = inputs.next_multiple_of(CODE_GROUP).div_ceil(self.span);
        if self.number == Number::U4 { entries.div_ceil(2) } else { entries * self.number.size() }
    }

    pub(crate) fn at(self, bytes: &[u8], input: usize) -> f32 {
        let index = input / self.span;
        match self.number {
            Number::Float(dtype) => {
                let mut value = [0.0];
                dtype.decode_into(&bytes[index * dtype.size()..], &mut value);
                value[0]
            }
            Number::I8 => bytes[index].cast_signed().into(),
            Number::U4 => (bytes[index / 2] >> (4 * (index % 2)) & 15).into(),
            Number::E4m3 => Codes::E4m3.value(bytes[index]),
            Number::E8m0 => f32::from_bits(u32::from(bytes[index]) << 23),
        }
    }
}

impl Number {
    /// The bytes of the smallest piece of a plane that can be moved: one number, or two nibbles.
    pub(crate) fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::I8 | Self::U4 | Self::E4m3 | Self::E8m0 => 1,
        }
    }
}

/// An E4M3 number is this many times the f16 that has its sign, exponent and mantissa.
pub(crate) const E4M3_OVER_F16: f32 = 256.0;

#[inline(always)]
pub(crate) fn e4m3_as_f16(byte: u8) -> f16 {
    f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_has_the_values_of_its_specification() {
        let values = [0x00, 0x01, 0x07, 0x08, 0x38, 0x7e, 0xb9].map(|code| Codes::E4m3.value(code));
        assert_eq!(values, [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.125]);
    }
}
