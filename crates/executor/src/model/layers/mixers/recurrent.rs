//! Loading code that the recurrent mixers share.

use hilt_kernels::{
    Convolution, ConvolutionKind, Device, Recurrence, RecurrentHeads, UpdateRule, convolution_state_len,
};

use crate::error::StartError;
use crate::model::layers::loader::Loader;
use crate::model::selection::Selection;

/// Loads these `channels` of the convolution that is in `loader`'s module. It reads the first columns of its input, and SiLU follows it.
pub(super) fn load_convolution<D: Device>(
    loader: &mut Loader<'_, D>,
    (channels, taps): (&Selection, usize),
    has_bias: bool,
    state_offset: usize,
) -> Result<Convolution<D::Vector>, StartError> {
    let by_channel = loader.values("weight", &[channels.whole_len(), 1, taps])?;
    let by_channel = channels.widened(taps).of(&by_channel);
    let by_tap: Vec<f32> = (0..taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(taps)).copied().collect();
    let bias = if has_bias {
        channels.of(&loader.values("bias", &[channels.whole_len()])?)
    } else {
        vec![0.0; channels.count()]
    };
    Ok(Convolution {
        weight: loader.device.load_vector(&by_tap)?,
        bias: loader.device.load_vector(&bias)?,
        channels: channels.count(),
        taps,
        first_column: 0,
        kind: ConvolutionKind::Silu,
        state_offset,
    })
}

/// Loads this rank's `heads` of the recurrence that `convolution` feeds, and whose state follows the convolution's.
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
    let own = loader.shard.value_heads(heads);
    Ok(Recurrence {
        heads: loader.shard.recurrent_heads(heads),
        rule,
        decay_rate: loader.device.load_vector(&own.of(&decay_rates))?,
        time_step_bias: loader.part_of_vector("dt_bias", &own)?,
        time_step_column,
        state_offset: convolution.state_offset + convolution_state_len(convolution.channels, convolution.taps),
    })
}
