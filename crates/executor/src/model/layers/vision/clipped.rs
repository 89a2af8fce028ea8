//! Gemma 4's linear layers, which in its smaller models clip their inputs and their outputs to ranges that were learned.

use hilt_kernels::{Device, Write};

use super::weights::VisionLoader;
use crate::error::StartError;
use crate::model::layers::projection::Projection;
use crate::model::layers::scratch::{BufferId, Scratch};

/// Modules that have the same input, and whose outputs lie side by side.
pub(super) enum ClippableLinear<D: Device> {
    Fused(D::Matrix),
    /// Each module has ranges of its own, so they cannot be one matrix.
    Clipped(Vec<ClippedModule<D>>),
}

pub(super) struct ClippedModule<D: Device> {
    matrix: D::Matrix,
    input_range: [f32; 2],
    output_range: [f32; 2],
    first_column: usize,
    input: BufferId,
    output: BufferId,
}

impl<D: Device> ClippableLinear<D> {
    /// Each projection is paired with the name of the module that holds its clipping ranges.
    pub(super) fn load(
        loader: &mut VisionLoader<'_, D>,
        projections: Vec<(&str, Projection<'_>)>,
        is_clipped: bool,
    ) -> Result<Self, StartError> {
        if !is_clipped {
            let projections = projections.into_iter().map(|(_, projection)| projection);
            return Ok(Self::Fused(loader.fuse(projections.collect(), None)?));
        }
        let mut modules = Vec::new();
        let mut first_column = 0;
        for (module, projection) in projections {
            let loader = &mut loader.within(module);
            let outputs = projection.weights.rows;
            modules.push(ClippedModule {
                input_range: read_range(loader, "input")?,
                output_range: read_range(loader, "output")?,
                first_column,
                input: loader.scratch.buffer("clipped input", projection.weights.inputs),
                output: loader.scratch.buffer("unclipped output", outputs),
                matrix: loader.fuse(vec![projection], None)?,
            });
            first_column += outputs;
        }
        Ok(Self::Clipped(modules))
    }

    pub(super) fn forward(&self, device: &mut D, scratch: &mut Scratch<D>, x: &D::Buffer, out: &mut D::Buffer) {
        let modules = match self {
            Self::Fused(matrix) => return device.linear(x, matrix, Write::Replace, out),
            Self::Clipped(modules) => modules,
        };
        for module in modules {
            let [input, output] = scratch.get([module.input, module.output]);
            device.clamp(x, module.input_range, 0, input);
            device.linear(input, &module.matrix, Write::Replace, output);
            device.clamp(output, module.output_range, module.first_column, out);
        }
    }
}

fn read_range<D: Device>(loader: &VisionLoader<'_, D>, side: &str) -> Result<[f32; 2], StartError> {
    let bound = |end: &str| loader.values(&format!("{side}_{end}"), &[]).map(|values| values[0]);
    Ok([bound("min")?, bound("max")?])
}
