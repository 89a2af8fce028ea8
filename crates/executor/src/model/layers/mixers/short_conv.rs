//! LFM2's gated short convolution: `out_proj(C * conv(B * x))`.

use hilt_kernels::{Convolution, ConvolutionKind, Device, Write};

use super::Mixer;
use super::recurrent::load_convolution;
use crate::error::StartError;
use crate::model::layers::linear::Linear;
use crate::model::layers::loader::Loader;
use crate::model::layers::scratch::{BufferId, Context};
use crate::model::selection::Selection;
use crate::model::spec::ShortConvSpec;

pub(super) struct ShortConv<D: Device> {
    /// Gives `B`, `C` and `x`, each with a column for each channel.
    in_proj: Linear<D>,
    conv: Convolution<D::Vector>,
    out_proj: Linear<D>,
    /// `[tokens, 3 * channels]`.
    projected: BufferId,
    /// `[tokens, channels]`.
    convolved: BufferId,
}

impl<D: Device> ShortConv<D> {
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: ShortConvSpec,
        state_offset: usize,
    ) -> Result<Self, StartError> {
        // Channels are independent until `out_proj`, so they are divided among ranks like heads.
        let own = loader.shard.heads(spec.channels);
        let channels = own.count();
        let conv = load_convolution(&mut loader.within("conv"), (&own, spec.taps), spec.has_bias, state_offset)?;
        let kind = ConvolutionKind::Gated { input_gate: 0, output_gate: channels };
        let in_proj = loader.projection("in_proj", [3 * spec.channels, loader.model.hidden], spec.has_bias)?;
        Ok(Self {
            in_proj: Linear::fuse(loader, vec![in_proj.select(Selection::concat(&[&own; 3]).iter())], None)?,
            conv: Convolution { first_column: 2 * channels, kind, ..conv },
            out_proj: Linear::load_output(loader, "out_proj", own, spec.has_bias)?,
            projected: loader.scratch.buffer("projected", 3 * channels),
            convolved: loader.scratch.buffer("convolved", channels),
        })
    }
}

impl<D: Device> Mixer<D> for ShortConv<D> {
    fn update_cache(&self, Context { device, kv, scratch }: &mut Context<'_, D>, x: &D::Buffer) {
        let [projected, convolved] = scratch.get([self.projected, self.convolved]);
        self.in_proj.forward(device, x, Write::Replace, projected);
        device.convolve(projected, &self.conv, kv, convolved);
    }

    fn carried_over(&self) -> Vec<BufferId> {
        vec![self.convolved]
    }

    fn write_output(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [convolved] = context.scratch.get([self.convolved]);
        self.out_proj.forward(context.device, convolved, write, out);
    }
}
