//! The Hadamard transform of a group, which is applied before some roundings to bytes.
//!
//! A few channels of a model's activations are far larger than the rest, and one such outlier would set the
//! quantization step of its whole group. The transform spreads each value evenly over the group. It is a rotation up to
//! a constant factor, so applying it to both sides of a dot product only multiplies the product by [`GAIN`].

use crate::CODE_GROUP;

/// Applying the transform twice multiplies by this.
pub(crate) const GAIN: f32 = CODE_GROUP as f32;

/// Transforms each group of `values`, whose length is a whole number of groups.
#[inline(always)]
pub(crate) fn rotate(values: &mut [f32]) {
    for group in values.as_chunks_mut::<CODE_GROUP>().0 {
        // Without `black_box`, the compiler may vectorize this loop across groups, with gathers.
        let group = std::hint::black_box(group);
        // Each stage pairs the two halves, and interleaves the results. The stages thus pair the values that began 16, 8,
        // 4, 2 and 1 apart, and leave them in their first order.
        for _ in 0..CODE_GROUP.ilog2() {
            let before = *group;
            for (i, pair) in group.as_chunks_mut().0.iter_mut().enumerate() {
                let (a, b) = (before[i], before[i + CODE_GROUP / 2]);
                *pair = [a + b, a - b];
            }
        }
    }
}

/// The inverse of [`rotate`]. The dot product of a rotated group with one that has been through this is unchanged.
#[inline(always)]
pub(crate) fn rotate_back(values: &mut [f32]) {
    rotate(values);
    for value in values {
        *value /= GAIN;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_is_spread_evenly_and_comes_back() {
        for outlier in 0..CODE_GROUP {
            let mut original = [0.0; CODE_GROUP];
            original[outlier] = 3.0;
            let mut group = original;
            rotate(&mut group);
            let sylvester = |i: usize| if (i & outlier).count_ones().is_multiple_of(2) { 3.0 } else { -3.0 };
            assert_eq!(group, std::array::from_fn(sylvester));
            rotate_back(&mut group);
            assert_eq!(group, original);
        }
    }
}
