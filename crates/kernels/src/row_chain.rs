//! Operations that follow one another, and in which each row needs no other row.

use crate::{Device, LayerNorm, Write};

/// One operation of a chain. It names its buffers by their places in the list that comes with the chain.
#[non_exhaustive]
pub enum RowOperation<'a, M, V> {
    /// [`Device::linear`].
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
    /// [`Device::layer_norm`].
    LayerNorm {
        /// The input.
        x: usize,
        /// The norm.
        norm: &'a LayerNorm<V>,
        /// The output.
        out: usize,
    },
    /// [`Device::gelu`].
    Gelu {
        /// The input, which becomes the output.
        x: usize,
        /// What multiplies it.
        ups: Option<usize>,
    },
}

/// Runs each operation on all of the step's rows, before the next.
pub(crate) fn run_in_order<D: Device + ?Sized>(
    device: &mut D,
    chain: &[RowOperation<'_, D::Matrix, D::Vector>],
    buffers: &mut [&mut D::Buffer],
) {
    for operation in chain {
        match *operation {
            RowOperation::Linear { x, matrix, write, out } => {
                let [x, out] = two_of(buffers, [x, out]);
                device.linear(x, matrix, write, out);
            }
            RowOperation::LayerNorm { x, norm, out } => {
                let [x, out] = two_of(buffers, [x, out]);
                device.layer_norm(x, norm, out);
            }
            RowOperation::Gelu { x, ups: None } => device.gelu(buffers[x], None),
            RowOperation::Gelu { x, ups: Some(ups) } => {
                let [x, ups] = two_of(buffers, [x, ups]);
                device.gelu(x, Some(ups));
            }
        }
    }
}

fn two_of<T>(buffers: &mut [T], places: [usize; 2]) -> [&mut T; 2] {
    buffers.get_disjoint_mut(places).expect("an operation names two different buffers of its chain")
}
