//! An example of each way that checkpoints encode weights, and random rows in it.

use fastrand::Rng;

use crate::{CODE_GROUP, Codes, Dtype, Encoding, Factor, Number, Offset, Plane};

/// Encodings that together cover every kernel, and every number type of a plane. Each is named after a format that uses
/// it.
pub fn encodings() -> Vec<(&'static str, Encoding)> {
    let [f32, f16, bf16] = [Dtype::F32, Dtype::F16, Dtype::Bf16].map(Number::Float);
    let plane = |number, span| Plane { number, span };
    let integers = |bits, bias| Codes::Integer { bits, bias };
    let symmetric = Encoding::symmetric;
    let two_levels = |number, span| Factor::Product(plane(f16, 256), plane(number, span));
    let k_quant = |codes, number, span| Encoding { codes, scale: two_levels(number, span), offset: Offset::None };
    let with_min = |encoding: Encoding| Encoding { offset: Offset::Min(encoding.scale), ..encoding };
    let with_zero_point =
        |codes, span| Encoding { offset: Offset::ZeroPoint(plane(Number::I8, span)), ..symmetric(codes, f16, span) };
    let wide_table = Codes::Table([-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127]);
    let nvfp4_scale = Factor::Quotient(plane(Number::E4m3, 16), plane(f32, 1 << 20));
    vec![
        ("Q2_K", with_min(k_quant(integers(2, 0), Number::U4, 16))),
        ("Q3_K", k_quant(integers(3, 4), Number::I8, 16)),
        ("Q4_0", symmetric(integers(4, 8), f16, 32)),
        ("Q4_1", with_min(symmetric(integers(4, 0), f16, 32))),
        ("Q4_K", with_min(k_quant(integers(4, 0), Number::I8, 32))),
        ("Q5_0", symmetric(integers(5, 16), f16, 32)),
        ("Q5_K", with_min(k_quant(integers(5, 0), Number::I8, 32))),
        ("Q6_K", k_quant(integers(6, 32), Number::I8, 16)),
        ("IQ4_NL", symmetric(wide_table, f16, 32)),
        ("IQ4_XS", k_quant(wide_table, Number::I8, 32)),
        ("NVFP4", Encoding { codes: Codes::DOUBLED_E2M1, scale: nvfp4_scale, offset: Offset::None }),
        ("W8A8", symmetric(integers(8, 128), bf16, 1 << 20)),
        ("AWQ", with_zero_point(integers(4, 8), 64)),
        ("GPTQ", with_zero_point(integers(4, 8), 128)),
        ("GPTQ in 3 bits", with_zero_point(integers(3, 4), 32)),
        ("GPTQ in 3 bits, in groups of 16", with_zero_point(integers(3, 4), 16)),
        ("GPTQ in 8 bits", with_zero_point(integers(8, 128), 16)),
        ("FP8", symmetric(Codes::E4m3, f32, 48)),
        ("FP8 by row", symmetric(Codes::E4m3, f32, 1 << 20)),
        ("FP8 in blocks", symmetric(Codes::E4m3, f32, 128)),
    ]
}

/// Rows whose weights are at most about `size`. Some groups have only their lowest code, or only their highest.
pub fn random_rows(rng: &mut Rng, encoding: &Encoding, rows: usize, inputs: usize, size: f32) -> Vec<u8> {
    let bits = encoding.codes.bits();
    let highest = if encoding.codes == Codes::E4m3 { 0x7e } else { u8::MAX >> (8 - bits) };
    let largest_value = match encoding.codes {
        Codes::Integer { .. } => f32::from(highest),
        Codes::Table(values) => f32::from(values.map(i8::unsigned_abs).into_iter().max().unwrap_or(1)),
        Codes::E4m3 => 448.0,
    };
    // The float of a factor makes up for the size of whatever else is in it.
    let float_sizes = |factor: Factor, size: f32| match factor {
        Factor::Single(_) => vec![size],
        Factor::Product(..) => vec![size / 16.0; 2],
        Factor::Quotient(..) => vec![448.0 / size; 2],
    };
    let mut sizes = float_sizes(encoding.scale, size / largest_value);
    sizes.extend(match encoding.offset {
        Offset::Min(factor) => float_sizes(factor, -size / 2.0),
        _ => vec![size],
    });

    let mut bytes = vec![0; rows * encoding.row_bytes(inputs)];
    for row in bytes.chunks_exact_mut(encoding.row_bytes(inputs)) {
        let (codes, planes) = encoding.split_row_mut(row, inputs);
        for group in codes.chunks_mut(CODE_GROUP) {
            match rng.usize(..5) {
                0 => group.fill(0),
                1 => group.fill(highest),
                _ if encoding.codes == Codes::E4m3 => group.fill_with(|| rng.u8(..=highest) | rng.u8(..) & 0x80),
                _ => group.fill_with(|| rng.u8(..=highest)),
            }
        }
        for ((plane, bytes), &size) in encoding.planes().zip(planes).zip(&sizes) {
            fill_plane(rng, plane.number, bytes, size);
        }
    }
    bytes
}

fn fill_plane(rng: &mut Rng, number: Number, bytes: &mut [u8], float_size: f32) {
    match number {
        Number::Float(dtype) => {
            let values: Vec<f32> = (0..bytes.len() / dtype.size()).map(|_| float_size * (0.5 + rng.f32())).collect();
            bytes.copy_from_slice(&dtype.encode(&values));
        }
        Number::I8 => bytes.fill_with(|| rng.i8(-12..12).cast_unsigned()),
        Number::U4 => rng.fill(bytes),
        Number::E4m3 => bytes.fill_with(|| rng.u8(0x60..0x7f)),
        Number::E8m0 => bytes.fill_with(|| rng.u8(120..124)),
    }
}
