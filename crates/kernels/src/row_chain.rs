//! Chains of operations in which every row is computed independently of the others.

use crate::{LayerNorm, Write};

/// One operation of a chain. It names its buffers by their places in the list that comes with the chain.
#[non_exhaustive]
pub enum RowOperation<'a, M, V> {
    /// [`crate::Device::linear`].
    Linear {
        /// The input.
        x: usize,
        /// The layer.
        matrix: &'a M,
        /// What it does with the output's contents.
        write: Write,
        /// The output.
        out: usize,
    },
    /// [`crate::Device::layer_norm`].
    LayerNorm {
        /// The input.
        x: usize,
        /// The norm.
        norm: &'a LayerNorm<V>,
        /// The output.
        out: usize,
    },
    /// [`crate::Device::gelu`].
    Gelu {
        /// The input, which becomes the output.
        x: usize,
        /// What multiplies it.
        ups: Option<usize>,
    },
}
