//! A linear layer of the decoder, which LoRA adapters may change.

use hilt_kernels::{Activation, Device, Write};

use super::loader::{Loader, Projection};
use crate::error::StartError;

pub(super) struct Linear<D: Device> {
    matrix: D::Matrix,
    /// Its number among the layers that adapters may change. `None` if the model takes no adapters.
    adapted_layer: Option<usize>,
}

impl<D: Device> Linear<D> {
    /// Loads linear modules that have the same input as one layer. Each is given by its name and its outputs.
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

    /// The same for projections that have been found already.
    pub(super) fn fuse(
        loader: &mut Loader<'_, D>,
        projections: Vec<Projection<'_>>,
        gate: Option<Activation>,
    ) -> Result<Self, StartError> {
        let modules = projections.iter().map(|projection| projection.module.clone());
        let adapted_layer = loader.adapter_targets.as_mut().map(|targets| targets.add(modules.collect(), gate));
        // An adapter's update comes before the gate, so the matrix must not apply that itself.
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
