//! What the recurrent mixers load alike.

use hilt_kernels::{
    Convolution, ConvolutionKind, Device, Recurrence, RecurrentHeads, UpdateRule, convolution_state_len,
};

use crate::error::StartError;
use crate::model::layers::loader::Loader;

/// Loads the convolution that is in `loader`'s module. It reads the first columns of its input, and SiLU follows it.
pub(super) fn load_convolution<D: Device>(
    loader: &mut Loader<'_, D>,
    [channels, taps]: [usize; 2],
    has_bias: bool,
    state_offset: usize,
) -> Result<Convolution<D::Vector>, StartError> {
    let by_channel = loader.values("weight", &[channels, 1, taps])?;
    let by_tap: Vec<f32> = (0..taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(taps)).copied().collect();
    let bias = if has_bias { loader.values("bias", &[channels])? } else { vec![0.0; channels] };
    Ok(Convolution {
        weight: loader.device.load_vector(&by_tap)?,
        bias: loader.device.load_vector(&bias)?,
        channels,
        taps,
        first_column: 0,
        kind: ConvolutionKind::Silu,
        state_offset,
    })
}

/// Loads the recurrence that `convolution` feeds, and whose state follows the convolution's.
pub(super) fn load_recurrence<D: Device>(
    loader: &mut Loader<'_, D>,
    (heads, rule): (RecurrentHeads, UpdateRule<D::Vector>),
    time_step_column: usize,
    convolution: &Convolution<D::Vector>,
) -> Result<Recurrence<D::Vector>, StartError> {
    // A GGUF file has `A`, which is `-exp(A_log)`.
    let decay_rates: Vec<f32> = if loader.has_tensor("A") {
        loader.values("A", &[heads.value])?.into_iter().map(|a| -a).collect()
    } else {
        loader.values("A_log", &[heads.value])?.into_iter().map(f32::exp).collect()
    };
    Ok(Recurrence {
        heads,
        rule,
        decay_rate: loader.device.load_vector(&decay_rates)?,
        time_step_bias: loader.vector("dt_bias", heads.value)?,
        time_step_column,
        state_offset: convolution.state_offset + convolution_state_len(convolution.channels, convolution.taps),
    })
}
