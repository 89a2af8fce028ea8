//! Rounding to scaled 16-bit integers, of which x86 multiplies twice as many in an instruction as floats.
//!
//! A vector is scaled so that its Euclidean norm is at most [`MAX_NORM`]. Each element then fits 16 bits, and by the
//! Cauchy-Schwarz inequality the dot product of two such vectors fits 32, whatever they hold. For [`SPAN`] numbers the
//! error is 0.014% of their root mean square. That of f16 is about 0.02%, and that of bf16 about 0.17%.

/// The inputs of a linear layer that share a scale, as do the weights that multiply them.
pub(crate) const SPAN: usize = 256;
/// This leaves room below 2¹⁵ for what rounding adds.
pub(crate) const MAX_NORM: f32 = 32_700.0;
/// Every sum of squares starts from this. It keeps a scale's inverse finite, and the sum clear of subnormal numbers.
pub(crate) const LEAST_SQUARES: f32 = 1e-36;
/// Adding 1.5 * 2²³ rounds a number, and leaves it in the low bits of the sum.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// The least scale for `values`, whose length is a multiple of 32. If one of them is not finite, neither is the scale.
#[inline(always)]
pub(crate) fn scale(values: &[f32]) -> f32 {
    // Separate sums in a fixed order can be vectorized, and give the same bits on every processor.
    let mut sums = [LEAST_SQUARES; 32];
    for chunk in values.as_chunks::<32>().0 {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += value * value;
        }
    }
    for width in [16, 8, 4, 2, 1] {
        for i in 0..width {
            sums[i] += sums[i + width];
        }
    }
    sums[0].sqrt() / MAX_NORM
}

/// Like `scale`, rounded up to a power of two. A bf16 weight then stays exact unless it is among the smallest tenth or
/// so.
#[inline(always)]
pub(crate) fn weight_scale(weights: &[f32]) -> f32 {
    next_power_of_two(scale(weights))
}

/// The least power of two that is not below `size`. It is 0 for 0, and NaN for what is not finite.
#[inline(always)]
pub(crate) fn next_power_of_two(size: f32) -> f32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    if size.is_finite() { f32::from_bits((size.to_bits() + MANTISSA) & !MANTISSA) } else { f32::NAN }
}

/// The nearest integer, for a value that has been divided by its scale.
#[inline(always)]
pub(crate) fn round(scaled: f32) -> i16 {
    (scaled + ROUNDER).to_bits() as i16
}

/// Replaces `values` with what they are rounded to under this scale.
pub(crate) fn round_in_place(values: &mut [f32], scale: f32) {
    let inverse = 1.0 / scale;
    for value in values {
        *value = f32::from(round(*value * inverse)) * scale;
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    fn normal(rng: &mut fastrand::Rng) -> Vec<f32> {
        (0..SPAN).map(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0).collect()
    }

    #[test]
    fn no_values_can_overflow() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for size in [0.0, 1e-30, 1e-19, 3e-7, 1.0, 1e17] {
            for count in [1, 2, 17, SPAN] {
                for spread in [0.0, 0.01, 2.0] {
                    let mut values = [0.0; SPAN];
                    values[..count].fill_with(|| size * (1.0 - spread * rng.f32()));
                    for scale in [scale(&values), weight_scale(&values)] {
                        let rounded = values.map(|value| (value / scale).round());
                        assert!(rounded.iter().map(|value| value * value).sum::<f32>() < 32_767.0 * 32_767.0);
                    }
                }
            }
        }
    }

    #[test]
    fn inputs_lose_less_than_in_f16_and_most_bf16_weights_lose_nothing() {
        let rng = &mut fastrand::Rng::with_seed(2);
        let mut squares = 0.0;
        let mut exact = 0;
        for _ in 0..100 {
            let inputs = normal(rng);
            let mut rounded = inputs.clone();
            round_in_place(&mut rounded, scale(&inputs));
            squares += rounded.iter().zip(&inputs).map(|(a, b)| (a - b).powi(2)).sum::<f32>();

            let weights: Vec<f32> = inputs.iter().map(|&value| bf16::from_f32(value).to_f32()).collect();
            let mut rounded = weights.clone();
            round_in_place(&mut rounded, weight_scale(&weights));
            exact += rounded.iter().zip(&weights).filter(|(a, b)| a == b).count();
        }
        assert!((squares / (100 * SPAN) as f32).sqrt() < 1.5e-4);
        assert!(exact > 90 * SPAN);
    }

    #[test]
    fn a_broken_value_breaks_the_scale() {
        for broken in [f32::NAN, f32::INFINITY, f32::from_bits(u32::MAX)] {
            assert!(!scale(&[broken; 32]).is_finite() && !weight_scale(&[broken; 32]).is_finite());
        }
    }
}
