//! A linear layer of the decoder, which LoRA adapters may change.

use hilt_kernels::{Activation, Device, Write};

use super::loader::Loader;
use super::projection::Projection;
use crate::error::StartError;
use crate::model::selection::Selection;

pub(super) struct Linear<D: Device> {
    matrix: D::Matrix,
    /// Its number among the layers that adapters may change. `None` if the model takes no adapters.
    adapted_layer: Option<usize>,
}

impl<D: Device> Linear<D> {
    /// Loads linear modules that share an input, fused into one layer. Each is given by its name and its number of
    /// outputs.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        modules: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
        gate: Option<Activation>,
    ) -> Result<Self, StartError> {
        let projections = loader.projections(modules, inputs, has_bias)?;
        Self::fuse(loader, projections, gate)
    }

    /// Loads a module that writes to the residual stream, keeping only the selected inputs. Its output is this rank's
    /// partial sum.
    pub(super) fn load_output(
        loader: &mut Loader<'_, D>,
        module: &str,
        inputs: Selection,
        has_bias: bool,
    ) -> Result<Self, StartError> {
        let whole = loader.projection(module, [loader.model.hidden, inputs.whole_len()], has_bias)?;
        let own = whole.select_inputs(inputs, loader.device).with_bias_if(loader.shard.is_first());
        Self::fuse(loader, vec![own], None)
    }

    /// Fuses projections that have already been found into one layer, and loads it.
    pub(super) fn fuse(
        loader: &mut Loader<'_, D>,
        projections: Vec<Projection<'_>>,
        gate: Option<Activation>,
    ) -> Result<Self, StartError> {
        let modules = projections.iter().map(|projection| projection.module.clone());
        let adapted_layer = loader.adapter_targets.as_mut().map(|targets| targets.add(modules.collect(), gate));
        // An adapter's update is added before the gate, so an adaptable matrix must not apply the gate itself.
        let own_gate = gate.filter(|_| adapted_layer.is_none());
        Ok(Self { matrix: loader.fuse(projections, own_gate)?, adapted_layer })
    }

    /// `x·Wᵀ + bias`, as each row's adapter changes it, and then through any gate.
    pub(super) fn forward(&self, device: &mut D, x: &D::Buffer, write: Write, out: &mut D::Buffer) {
        match self.adapted_layer {
            Some(layer) => device.adapted_linear(x, &self.matrix, layer, write, out),
            None => device.linear(x, &self.matrix, write, out),
        }
    }
}
