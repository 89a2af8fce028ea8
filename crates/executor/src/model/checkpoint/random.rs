//! Random weights, for timing and checking a device where there is no model to be had.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use fastrand::Rng;
use hilt_kernels::Dtype;

use super::tensor::{ElementType, StoredTensor, TensorBytes, TensorSource};

/// A larger tensor repeats this many values. It is a prime, so that the tensor's rows differ.
const PERIOD: usize = 131_071;

/// Makes up each tensor from its name and shape alone, with values that keep activations near 1.
pub(super) struct RandomTensors {
    pub(super) largest_embedding: f32,
}

impl TensorSource for RandomTensors {
    fn path(&self) -> &Path {
        Path::new("a model with random weights")
    }

    fn names(&self) -> BTreeSet<String> {
        BTreeSet::new()
    }

    fn stored_name(&self, name: &str) -> String {
        name.into()
    }

    fn find(&self, name: &str, shape: &[usize]) -> Option<StoredTensor<'_>> {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let mut rng = Rng::with_seed(hasher.finish());
        let count: usize = shape.iter().product();
        let indices = 0..count.min(PERIOD);

        let (element, pattern, len) = if name.ends_with("_blocks") {
            (ElementType::Byte, indices.map(|_| rng.u8(..)).collect(), count)
        } else if name.ends_with("_scales") {
            (ElementType::Byte, indices.map(|_| rng.u8(120..123)).collect(), count)
        } else {
            let (centre, spread) = self.range(name, *shape.last()?);
            let values: Vec<f32> = indices.map(|_| centre + spread * (2.0 * rng.f32() - 1.0)).collect();
            (ElementType::Float(Dtype::Bf16), Dtype::Bf16.encode(&values), count * Dtype::Bf16.size())
        };
        Some(StoredTensor { shape: shape.into(), element, bytes: TensorBytes::repeating(self.path(), pattern, len) })
    }
}

impl RandomTensors {
    /// The centre of a tensor's values, and how far they go to either side.
    fn range(&self, name: &str, inputs: usize) -> (f32, f32) {
        if name.contains("norm") || name.ends_with("scale") || name.ends_with("layer_scalar") {
            (1.0, 0.5)
        } else if name.ends_with("A_log") {
            (-2.0, 2.0)
        } else if name.contains("embed_tokens") || name.contains(".embeddings.") {
            (0.0, self.largest_embedding)
        } else if name.ends_with("router.bias") || name.ends_with("correction_bias") {
            (0.0, 0.05)
        } else {
            (0.0, 2.5 / (inputs as f32).sqrt())
        }
    }
}
