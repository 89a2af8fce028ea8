//! The common encodings of weights, for which a GPU has kernels of their own.
//!
//! Those kernels round differently from the generic one that takes any encoding, so the reference must know these
//! encodings too.

use std::array::from_fn;

use crate::{
    CODE_GROUP, Codes, Dtype, EncodedSource, Encoding, Factor, MIN_SPAN, MatrixPart, Number, Offset, Plane, Storage,
    fp8,
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    /// E4M3, with a scale for each row or for each chunk of a row.
    Fp8 { has_blocks: bool },
    /// E2M1, with a byte of scale for 16 inputs and a scale for the row.
    Nvfp4,
    /// Four bits, with a scale and either a zero point or a min, both in bf16, for `32 << group_shift` inputs.
    Affine4 { group_shift: u32, has_zero_points: bool },
    /// Four bits that choose among these values, with a scale in bf16 for 32 inputs.
    Table4([i8; 16]),
    /// Four bits, as in Q4_K: a byte of scale and a byte of min for 32 inputs, and a factor in f16 for each of those.
    TwoLevel4,
    /// Signed bytes, with a scale in bf16 for 32 inputs, which may be the same for 128.
    Int8 { has_long_groups: bool },
}

impl Packing {
    /// The values of a table have seven bits.
    pub(crate) const TABLE_LIMIT: i8 = 64;

    /// The packing that can hold every part of a layer, if there is one.
    pub(crate) fn of(source: &EncodedSource<'_>) -> Option<Self> {
        // The inputs are put in the order of the stored columns, so the parts must agree on it.
        let column_order = source.parts.first()?.column_order;
        let encoding = |part: &MatrixPart<'_>| match part.storage.quantized(source.quantization) {
            Storage::Encoded(encoding) if part.column_order == column_order => Some(encoding),
            _ => None,
        };
        let encodings: Vec<Encoding> = source.parts.iter().map(encoding).collect::<Option<_>>()?;
        let inputs = source.inputs;
        let is_fp8 =
            |encoding: &Encoding| encoding.codes == Codes::E4m3 && encoding.is_constant_over(fp8::GROUP, inputs);
        if encodings.iter().all(is_fp8) && column_order.is_none() {
            let has_blocks = encodings.iter().any(|encoding| !encoding.is_constant_over(inputs, inputs));
            return Some(Self::Fp8 { has_blocks });
        }
        let first = Self::of_integers(encodings.first()?, inputs)?;
        encodings.iter().all(|encoding| Self::of_integers(encoding, inputs) == Some(first)).then_some(first)
    }

    fn of_integers(encoding: &Encoding, inputs: usize) -> Option<Self> {
        let is_symmetric = encoding.offset == Offset::None;
        if let Factor::Product(groups, row) | Factor::Quotient(groups, row) = encoding.scale
            && groups == (Plane { number: Number::E4m3, span: MIN_SPAN })
        {
            let is_nvfp4 = encoding.codes == Codes::DOUBLED_E2M1 && row.span >= inputs && is_symmetric;
            return is_nvfp4.then_some(Self::Nvfp4);
        }
        let group_shift = (0..=2).rev().find(|&shift| encoding.is_constant_over(CODE_GROUP << shift, inputs))?;
        let fits_table = |value: i8| (-Self::TABLE_LIMIT..Self::TABLE_LIMIT).contains(&value);
        match encoding.codes {
            // Use a table, which has no min. With groups this small, a min that is always 0 would take a tenth of the
            // bytes.
            Codes::Integer { bits: 4, bias } if is_symmetric && group_shift == 0 && bias < 16 => {
                Some(Self::Table4(from_fn(|code| code as i8 - bias as i8)))
            }
            Codes::Integer { bits: 4, bias: 0 }
                if matches!(encoding.offset, Offset::Min(min) if is_like_q4_k(min)) && is_like_q4_k(encoding.scale) =>
            {
                Some(Self::TwoLevel4)
            }
            Codes::Integer { bits: 4, .. } => {
                let has_zero_points =
                    matches!(encoding.offset, Offset::ZeroPoint(Plane { number: Number::I8 | Number::U4, .. }));
                Some(Self::Affine4 { group_shift, has_zero_points })
            }
            Codes::Table(values) if is_symmetric && values.into_iter().all(fits_table) => Some(Self::Table4(values)),
            Codes::Integer { bits: 8, .. } if is_symmetric => Some(Self::Int8 { has_long_groups: group_shift == 2 }),
            _ => None,
        }
    }
}

fn is_like_q4_k(factor: Factor) -> bool {
    let of_block = Plane { number: Number::Float(Dtype::F16), span: 256 };
    factor == Factor::Product(of_block, Plane { number: Number::I8, span: CODE_GROUP })
}
