//! Collects a model's hidden states during its step, as one row of the residual stream's width for each token.

use hilt_kernels::{Device, Write};

use crate::error::StartError;
use crate::model::draft_head::{Eagle3Spec, HeadKind, HeadSpec, Tap};
use crate::model::layers::loader::Loader;
use crate::model::layers::norm::RmsNorm;
use crate::model::layers::scratch::{BufferId, Context};

pub(super) struct HiddenStates<D: Device> {
    taps: Vec<Tap>,
    /// `None` if the head reads a single hidden state, which needs no merging.
    merger: Option<Merger<D>>,
    /// `[tokens, hidden]`. It is kept until the model's next step.
    buffer: BufferId,
}

/// Eagle3's `fc`, which makes one hidden state of several.
struct Merger<D: Device> {
    /// One for each hidden state, or none.
    fc_norm: Vec<RmsNorm<D>>,
    /// The norm of the concatenated hidden states, and the buffer for its output.
    input_norm: Option<(RmsNorm<D>, BufferId)>,
    fc: D::Matrix,
    hidden: usize,
    /// `[tokens, taps * hidden]`.
    joined: BufferId,
}

impl<D: Device> HiddenStates<D> {
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: &HeadSpec) -> Result<Self, StartError> {
        let merger = match &spec.kind {
            HeadKind::Eagle3(eagle3) if eagle3.has_fc => Some(Merger::load(loader, eagle3, spec.taps.len())?),
            _ => None,
        };
        let buffer = loader.scratch.buffer("hidden states for the draft head", spec.model.hidden);
        Ok(Self { taps: spec.taps.clone(), merger, buffer })
    }

    pub(super) fn buffer(&self) -> BufferId {
        self.buffer
    }

    pub(super) fn last_tap(&self) -> Tap {
        self.taps[self.taps.len() - 1]
    }

    pub(super) fn capture(&self, context: &mut Context<'_, D>, tap: Tap, hidden: &D::Buffer) {
        let Some(index) = self.taps.iter().position(|&own| own == tap) else { return };
        context.with_buffer(self.buffer, |context, out| {
            let Some(merger) = &self.merger else { return context.device.copy_columns(hidden, 0, out) };
            merger.join(context, index, hidden, out);
            if tap == self.last_tap() {
                merger.merge(context, out);
            }
        });
    }
}

impl<D: Device> Merger<D> {
    fn load(loader: &mut Loader<'_, D>, spec: &Eagle3Spec, taps: usize) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let width = taps * hidden;
        let fc = loader.linear(&[("fc", hidden)], width, false, None)?;
        let mut fc_norm = Vec::new();
        if spec.norms.fc_norm {
            for index in 0..taps {
                fc_norm.push(RmsNorm::load(loader, &format!("fc_norm.{index}"))?);
            }
        }
        let mut input_norm = None;
        if spec.norms.norm_before_fc {
            let norm = RmsNorm::load_with_width(loader, "input_norm", width)?;
            input_norm = Some((norm, loader.scratch.buffer("normed hidden states", width)));
        }
        Ok(Self { fc_norm, input_norm, fc, hidden, joined: loader.scratch.buffer("joined hidden states", width) })
    }

    /// Puts the hidden state at this index in its place beside the others. `normed` is working space.
    fn join(&self, context: &mut Context<'_, D>, index: usize, hidden: &D::Buffer, normed: &mut D::Buffer) {
        let mut part = hidden;
        if let Some(norm) = self.fc_norm.get(index) {
            norm.forward(context.device, hidden, normed);
            part = normed;
        }
        let [joined] = context.scratch.get([self.joined]);
        context.device.copy_columns(part, index * self.hidden, joined);
    }

    fn merge(&self, Context { device, scratch, .. }: &mut Context<'_, D>, out: &mut D::Buffer) {
        let mut input = self.joined;
        if let Some((norm, buffer)) = &self.input_norm {
            let [joined, normed] = scratch.get([self.joined, *buffer]);
            norm.forward(device, joined, normed);
            input = *buffer;
        }
        let [input] = scratch.get([input]);
        device.linear(input, &self.fc, Write::Replace, out);
    }
}
