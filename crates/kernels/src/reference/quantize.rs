//! What quantization does to a row. Other devices must round to the same bits.

use half::bf16;

use crate::input_rounding::InputRounding;
use crate::packing::Packing;
use crate::quantize::{INT4, INT4_PLACES, Quantizer, invert};
use crate::{CODE_GROUP, Codes, Encoding, Heads, KvIntegers, KvScales, fp8, hadamard, int16};

/// A row's weights after quantization. Rotated weights stay rotated, and are padded to whole groups.
pub(super) fn weights(quantizer: Quantizer, row: &[f32]) -> Vec<f32> {
    match quantizer {
        Quantizer::Int8(_) => row.chunks(CODE_GROUP).flat_map(int8).collect(),
        Quantizer::RotatedInt8(_) => {
            let mut row = padded(row);
            hadamard::rotate_back(&mut row);
            row.chunks(CODE_GROUP).flat_map(int8).collect()
        }
        Quantizer::Int4(_) => row.chunks(CODE_GROUP).flat_map(int4).collect(),
        Quantizer::Fp8(_) => round_to_fp8(row, extreme(row).abs() / fp8::MAX),
        Quantizer::Mxfp4 => row.to_vec(),
    }
}

/// The weights of an encoded row, once a packing has rounded its scales and its mins.
pub(super) fn with_rounded_scales(packing: Packing, encoding: &Encoding, row: &[u8], inputs: usize) -> Vec<f32> {
    let (codes, planes) = encoding.split_row(row, inputs);
    let in_bf16 = |number: f32| bf16::from_f32(number).to_f32();
    let weight = |(input, &code): (usize, &u8)| {
        let [scale, zero_point, min] = encoding.numbers_at(&planes, input);
        let value_of = |code: u8| encoding.codes.value(code) - zero_point;
        match packing {
            Packing::Fp8 { .. } | Packing::Nvfp4 => scale * value_of(code),
            // Its min is the weight of the middle code.
            Packing::Affine4 { has_zero_points: false, .. } | Packing::TwoLevel4 => {
                in_bf16(scale) * (value_of(code) - value_of(8)) + in_bf16(scale * value_of(8) + min)
            }
            Packing::Affine4 { .. } | Packing::Table4(_) | Packing::Int8 { .. } => in_bf16(scale) * value_of(code),
        }
    };
    codes[..inputs].iter().enumerate().map(weight).collect()
}

/// A row's inputs after rounding for integer weights.
pub(super) fn inputs(rounding: InputRounding, row: &[f32]) -> Vec<f32> {
    row.chunks(CODE_GROUP).flat_map(|x| round(x, input_scale(rounding, x))).collect()
}

/// A row's inputs after rounding to FP8. A group's scale is the power of two that puts its largest input between 128
/// and 256.
pub(super) fn fp8_inputs(row: &[f32]) -> Vec<f32> {
    let scale = |x: &[f32]| (f64::from(extreme(x).abs()).log2().floor() - 7.0).exp2() as f32;
    row.chunks(fp8::GROUP).flat_map(|x| round_to_fp8(x, scale(x))).collect()
}

/// A token's keys, and then its values, after rounding for an FP8 pool.
pub(super) fn fp8_keys_and_values(scales: KvScales, row: &[f32]) -> Vec<f32> {
    let (keys, values) = row.split_at(row.len() / 2);
    [round_to_fp8(keys, scales.key), round_to_fp8(values, scales.value)].concat()
}

fn round_to_fp8(x: &[f32], scale: f32) -> Vec<f32> {
    x.iter().map(|x| scale * Codes::E4m3.value(fp8::round(x * invert(scale)))).collect()
}

/// Rounds each span of a row to 16-bit integers, under the scale that `scale_of` gives it.
pub(super) fn to_int16(row: &[f32], scale_of: fn(&[f32]) -> f32) -> Vec<f32> {
    let mut rounded = row.to_vec();
    for span in rounded.chunks_mut(int16::SPAN) {
        int16::round_in_place(span, scale_of(&padded(span)));
    }
    rounded
}

/// A token's key heads, and then its value heads, after rounding for a pool of integers.
pub(super) fn keys_and_values(integers: KvIntegers, heads: Heads, row: &[f32]) -> Vec<f32> {
    let mut stored = Vec::new();
    for (index, head) in row.chunks(heads.dim).enumerate() {
        let is_key = index < heads.kv;
        let mut head = padded(head);
        let scale = if is_key { integers.prepare_key(&mut head) } else { integers.prepare_value(&mut head) };
        for element in &mut head {
            *element = element.round_ties_even() * scale;
        }
        if is_key && integers.rotates_keys() {
            hadamard::rotate(&mut head);
        }
        stored.extend(&head[..heads.dim]);
    }
    stored
}

/// The row, padded with zeros to a whole number of groups.
pub(super) fn padded(row: &[f32]) -> Vec<f32> {
    let mut row = row.to_vec();
    row.resize(row.len().next_multiple_of(CODE_GROUP), 0.0);
    row
}

fn input_scale(rounding: InputRounding, x: &[f32]) -> f32 {
    let sum = |run: &[f32], half: usize, sign: f32| -> f32 {
        run.chunks(2).skip(half).step_by(2).flatten().map(|x| (sign * x).max(0.0)).sum()
    };
    let kinds = [(0, 1.0), (0, -1.0), (1, 1.0), (1, -1.0)];
    let sums = x.chunks(rounding.run).flat_map(|run| kinds.map(|(half, sign)| sum(run, half, sign)));
    let by_sums = rounding.sum_limit().map_or(0.0, |limit| sums.fold(0.0, f32::max) / limit);
    let by_size = extreme(x).abs() / 127.0;
    if by_sums > by_size { by_sums } else { by_size }
}

/// Rounding the scale moves 127 by less than half a step.
fn int8(weights: &[f32]) -> Vec<f32> {
    round(weights, bf16::from_f32(extreme(weights).abs() / 127.0).to_f32())
}

/// Tries each place for the largest weight, and keeps the scale with the least squared error.
fn int4(weights: &[f32]) -> Vec<f32> {
    let nearest = |x: f32| f32::from(INT4[INT4.windows(2).filter(|two| x > f32::from(two[0] + two[1]) / 2.0).count()]);
    let extreme = extreme(weights);
    let mut best_gain = 0.0;
    let mut best_scale = 0.0;
    for place in INT4_PLACES {
        let pairs = weights.iter().map(|weight| weight * invert(extreme)).map(|unit| (unit, nearest(unit * place)));
        let cross: f32 = pairs.clone().map(|(unit, value)| unit * value).sum();
        // The least-squares scale for these values, and how much of the weights' energy it explains.
        let scale = cross / pairs.map(|(_, value)| value * value).sum::<f32>();
        if cross * scale > best_gain {
            (best_gain, best_scale) = (cross * scale, scale);
        }
    }
    let scale = bf16::from_f32(best_scale * extreme).to_f32();
    weights.iter().map(|weight| scale * nearest(weight * invert(scale))).collect()
}

fn round(x: &[f32], scale: f32) -> Vec<f32> {
    x.iter().map(|x| scale * (x * invert(scale)).round_ties_even()).collect()
}

/// The value furthest from 0, or NaN if any is not finite, so that it reaches the logits and is noticed.
fn extreme(x: &[f32]) -> f32 {
    let high = x.iter().copied().fold(0.0, f32::max);
    let low = x.iter().copied().fold(0.0, f32::min);
    match x.iter().all(|x| x.is_finite()) {
        true if -low > high => low,
        true => high,
        false => f32::NAN,
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::weights::MXFP4_BLOCK_BYTES;
    use crate::{Codes, Dtype, Encoding, Format, Number};

    const QUANTIZERS: [Quantizer; 2] = [Quantizer::Int8(Dtype::F32), Quantizer::Int4(Dtype::F32)];

    /// What the devices make of a row.
    fn encoded(quantizer: Quantizer, row: &[u8], inputs: usize) -> Vec<f32> {
        quantizer.encoding().decode(&quantizer.encode(row, inputs), inputs)
    }

    #[test]
    fn the_fast_quantizers_give_the_same_bits() {
        let mut rng = Rng::with_seed(4);
        for size in [0.0, 1e-38, 1e-5, 1.0, 1e30] {
            // Coarse values make ties, and groups whose ends are equally far from 0.
            for levels in [3, 255, 30_000] {
                let row: Vec<f32> = (0..5000).map(|_| size * rng.i32(-levels..=levels) as f32).collect();
                for quantizer in QUANTIZERS {
                    assert_eq!(encoded(quantizer, &Dtype::F32.encode(&row), row.len()), weights(quantizer, &row));
                }
            }
        }
    }

    #[test]
    fn normal_weights_lose_what_their_bits_imply() {
        let mut rng = Rng::with_seed(1);
        let row: Vec<f32> = (0..64_000).map(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0).collect();
        // Evenly spaced four-bit codes, scaled by the largest weight, lose 0.086.
        for (quantizer, bound) in QUANTIZERS.into_iter().zip([0.0056, 0.078]) {
            let squares = weights(quantizer, &row).into_iter().zip(&row).map(|(got, weight)| (got - weight).powi(2));
            let error = (squares.sum::<f32>() / row.len() as f32).sqrt();
            assert!(error < bound, "{quantizer:?} is off by {error}");
        }
    }

    #[test]
    fn weights_of_any_size_survive() {
        for quantizer in QUANTIZERS {
            for size in [0.0, 1e-30, -1e-8, 7e4, -1e30] {
                let got = weights(quantizer, &[size, 0.0]);
                assert!((got[0] - size).abs() <= size.abs() / 100.0 && got[1] == 0.0, "{size} became {got:?}");
            }
        }
    }

    #[test]
    fn every_int8_code_fits_a_byte() {
        // Each way that a scale can round.
        for bits in (0x3f80_0000..0x4000_0000).step_by(257) {
            let weight = f32::from_bits(bits);
            assert!(int8(&[weight])[0] / bf16::from_f32(weight / 127.0).to_f32() < 127.5, "{weight}");
        }
    }

    #[test]
    fn mxfp4_loses_nothing() {
        let mut rng = Rng::with_seed(2);
        let row: Vec<u8> = (0..300 * MXFP4_BLOCK_BYTES)
            .map(|at| if at % MXFP4_BLOCK_BYTES == 0 { rng.u8(2..250) } else { rng.u8(..) })
            .collect();
        assert_eq!(encoded(Quantizer::Mxfp4, &row, 300 * CODE_GROUP), Format::Mxfp4.decode(&row));
        assert!(!encoded(Quantizer::Mxfp4, &[u8::MAX; MXFP4_BLOCK_BYTES], CODE_GROUP)[0].is_finite());
    }

    #[test]
    fn no_inputs_can_overflow_a_16_bit_sum() {
        let mut rng = Rng::with_seed(3);
        let integers = |bits: u8, span| Encoding::symmetric(Codes::Integer { bits, bias: 0 }, Number::I8, span);
        let [int8, int4] = QUANTIZERS.map(Quantizer::encoding);
        let others = [(integers(5, 32), 31.0), (integers(6, 16), 63.0), (integers(6, 32), 63.0)];
        for (encoding, heaviest) in [(int8, 255.0), (int4, 60.0)].into_iter().chain(others) {
            let rounding = InputRounding::of(&encoding, false).unwrap();
            for _ in 0..20_000 {
                let size = rng.choice([-1e20, -1.0, 0.3, 1e-20]).unwrap();
                let spread = rng.f32().powi(3) * 3.0;
                let x: Vec<f32> = (0..CODE_GROUP).map(|_| size * (1.0 - spread * rng.f32())).collect();
                let values: Vec<f32> =
                    inputs(rounding, &x).iter().map(|y| (y / input_scale(rounding, &x)).round()).collect();
                assert!(values.iter().all(|value| value.abs() <= 127.0));
                for (run, half) in values.chunks(rounding.run).flat_map(|run| [(run, 0), (run, 1)]) {
                    let terms = run.chunks(2).skip(half).step_by(2).flatten().map(|value| heaviest * value);
                    let (positive, negative): (Vec<_>, Vec<_>) = terms.partition(|&term| term > 0.0);
                    assert!([positive, negative].iter().all(|terms| terms.iter().sum::<f32>().abs() <= 32_767.0));
                }
            }
        }
    }
}
