//! Per-layer embeddings, as in Gemma 4 E2B and E4B.
//!
//! Each token has a short vector for each layer, which is part looked up and part projected from its usual embedding. A layer
//! ends with a third branch, in which the residual stream gates that vector.

use std::f32::consts::FRAC_1_SQRT_2;

use hilt_kernels::{Activation, Device, SegmentNorm, Write};

use super::embeddings::load_table;
use super::linear::Linear;
use super::loader::Loader;
use super::residual::ResidualConnection;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::spec::PerLayerEmbeddingsSpec;

/// Computes the vectors of all the layers at the start of a step.
pub(crate) struct PerLayerEmbeddings<D: Device> {
    embed_tokens_per_layer: D::Matrix,
    per_layer_model_projection: Linear<D>,
    per_layer_projection_norm: SegmentNorm<D::Vector>,
    scale: f32,
    /// Both are `[tokens, layers * width]`.
    projected: BufferId,
    inputs: BufferId,
}

/// The buffer that has the vectors of all the layers, side by side.
fn inputs_buffer<D: Device>(loader: &mut Loader<'_, D>, spec: PerLayerEmbeddingsSpec) -> BufferId {
    loader.scratch.buffer("per-layer inputs", loader.model.layers.len() * spec.width)
}

impl<D: Device> PerLayerEmbeddings<D> {
    /// The vectors are `(table[token] * sqrt(width) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)`.
    pub(crate) fn load(loader: &mut Loader<'_, D>, spec: PerLayerEmbeddingsSpec) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let all_layers = loader.model.layers.len() * spec.width;
        // The table's factor is taken out of the sum, so that one operation does it all.
        let table_factor = (spec.width as f32).sqrt();
        let mut norm = loader.scaled_norm("per_layer_projection_norm", spec.width, 1.0 / table_factor)?;
        // Dividing a norm's input by a number is the same as multiplying its epsilon by that number's square.
        norm.eps *= hidden as f32;
        Ok(Self {
            embed_tokens_per_layer: load_table(loader, "embed_tokens_per_layer", [spec.vocab, all_layers], false)?,
            per_layer_model_projection: Linear::load(
                loader,
                &[("per_layer_model_projection", all_layers)],
                hidden,
                false,
                None,
            )?,
            per_layer_projection_norm: norm,
            scale: table_factor * FRAC_1_SQRT_2,
            projected: loader.scratch.buffer("per-layer projection", all_layers),
            inputs: inputs_buffer(loader, spec),
        })
    }

    /// `embedded` has the usual embeddings of the step's tokens.
    pub(crate) fn forward(&self, Context { device, scratch, .. }: &mut Context<'_, D>, embedded: &D::Buffer) {
        let [projected, inputs] = scratch.get([self.projected, self.inputs]);
        device.embed(&self.embed_tokens_per_layer, inputs);
        self.per_layer_model_projection.forward(device, embedded, Write::Replace, projected);
        device.add_norm(projected, &self.per_layer_projection_norm, self.scale, inputs);
    }

    /// The buffer that the layers read.
    pub(crate) fn inputs(&self) -> BufferId {
        self.inputs
    }
}

/// One layer's third branch.
pub(super) struct PerLayerInput<D: Device> {
    per_layer_input_gate: Linear<D>,
    per_layer_projection: Linear<D>,
    connection: ResidualConnection<D>,
    activation: Activation,
    inputs: BufferId,
    /// Where in `inputs` this layer's vector begins.
    first_column: usize,
    /// `[tokens, width]`.
    gated: BufferId,
}

impl<D: Device> PerLayerInput<D> {
    /// For the layer at `index`, which ends by multiplying the residual stream by `layer_scalar`.
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: PerLayerEmbeddingsSpec,
        index: usize,
        layer_scalar: f32,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        Ok(Self {
            per_layer_input_gate: Linear::load(loader, &[("per_layer_input_gate", spec.width)], hidden, false, None)?,
            per_layer_projection: Linear::load(loader, &[("per_layer_projection", hidden)], spec.width, false, None)?,
            connection: ResidualConnection::normed(loader, "post_per_layer_input_norm", layer_scalar)?,
            activation: spec.activation,
            inputs: inputs_buffer(loader, spec),
            first_column: index * spec.width,
            gated: loader.scratch.buffer("per-layer gated", spec.width),
        })
    }

    pub(super) fn forward(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer) {
        let [gated, inputs] = context.scratch.get([self.gated, self.inputs]);
        self.per_layer_input_gate.forward(context.device, residual, Write::Replace, gated);
        context.device.apply_gate(gated, self.activation, inputs, self.first_column);
        self.connection.add(context, residual, |context, write, out| {
            let [gated] = context.scratch.get([self.gated]);
            self.per_layer_projection.forward(context.device, gated, write, out);
        });
    }
}
