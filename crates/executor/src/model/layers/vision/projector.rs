//! Turns each square of patches into one of the decoder's embeddings.

use hilt_kernels::{Device, DeviceError, LayerNorm, Reduction, RowCopy, RowPool, SegmentNorm, Write};

use super::weights::VisionLoader;
use crate::error::StartError;
use crate::model::checkpoint::StoredMatrix;
use crate::model::layers::encoder::batch_of;
use crate::model::layers::scratch::{BufferId, Scratch};
use crate::model::vision_spec::ProjectorSpec;

/// Its buffers have a row for each token.
pub(super) struct Projector<D: Device> {
    merging: Merging,
    patches_per_token: usize,
    norm: Option<Norm<D::Vector>>,
    /// A layer whose outputs go through GELU.
    hidden_layer: Option<D::Matrix>,
    output_layer: D::Matrix,
    /// Two buffers as wide as the merged patches. Each operation reads one and writes the other.
    rows: BufferId,
    spare: BufferId,
    /// As wide as the decoder.
    output: BufferId,
}

enum Merging {
    SideBySide,
    /// The mean of the patches. Each column is then multiplied by a scale and shifted by an offset.
    Mean(Vec<[f32; 2]>),
}

enum Norm<V> {
    Layer(LayerNorm<V>),
    Rms(SegmentNorm<V>),
}

impl<D: Device> Projector<D> {
    /// The decoder's embeddings have `outputs` columns.
    pub(super) fn load(
        loader: &mut VisionLoader<'_, D>,
        spec: &ProjectorSpec,
        outputs: usize,
    ) -> Result<Self, StartError> {
        let hidden = loader.model.hidden;
        let patches_per_token = loader.model.patches_per_token();
        let is_side_by_side = matches!(spec, ProjectorSpec::Linear { .. } | ProjectorSpec::Mlp { .. });
        let width = if is_side_by_side { patches_per_token * hidden } else { hidden };

        let mut merging = Merging::SideBySide;
        let mut norm = None;
        let mut hidden_layer = None;
        let output_layer = match *spec {
            ProjectorSpec::Linear { module } => loader.linear(&[(module, outputs)], width, false, None)?,
            ProjectorSpec::Mlp { ref module, has_norm } => {
                let loader = &mut loader.within(module);
                norm = has_norm.then(|| loader.layer_norm("norm", width).map(Norm::Layer)).transpose()?;
                hidden_layer = Some(loader.linear(&[("linear_fc1", width)], width, true, None)?);
                loader.linear(&[("linear_fc2", outputs)], width, true, None)?
            }
            ProjectorSpec::Gemma3 { module } => {
                let loader = &mut loader.within(module);
                merging = Merging::Mean(vec![[1.0, 0.0]; width]);
                let stored = loader.values("mm_soft_emb_norm.weight", &[width])?;
                norm = Some(Norm::Rms(loader.rms_norm(&Vec::from_iter(stored.iter().map(|weight| 1.0 + weight)))?));
                let weights = loader.floats("mm_input_projection_weight", &[width, outputs])?;
                loader.matrix(&[StoredMatrix::transposed(&weights, outputs, width)?], None, None)?
            }
            ProjectorSpec::Gemma4 { module, scale, statistics } => {
                merging = Merging::Mean(match statistics {
                    Some(module) => standardization(&loader.within(module), scale)?,
                    None => vec![[scale, 0.0]; width],
                });
                norm = Some(Norm::Rms(loader.rms_norm(&vec![1.0; width])?));
                loader.linear(&[(module, outputs)], width, false, None)?
            }
        };
        Ok(Self {
            merging,
            patches_per_token,
            norm,
            hidden_layer,
            output_layer,
            rows: loader.scratch.buffer("merged", width),
            spare: loader.scratch.buffer("spare", width),
            output: loader.scratch.buffer("output", outputs),
        })
    }

    /// Ends the step, whose rows are the `patches` of this many tokens, and gives those tokens' embeddings.
    pub(super) fn forward(
        &self,
        device: &mut D,
        scratch: &mut Scratch<D>,
        patches: &D::Buffer,
        tokens: usize,
    ) -> Result<Vec<f32>, DeviceError> {
        let [mut rows, mut spare, output] = scratch.get([self.rows, self.spare, self.output]);
        match &self.merging {
            Merging::SideBySide => {
                device.begin(batch_of([tokens]));
                device.copy_rows(patches, RowCopy { from: 0, to: 0, rows: tokens, write: Write::Replace }, rows);
            }
            Merging::Mean(rescaling) => {
                // The host does this in f32, since the offsets may be far larger than the results.
                let mut means = device.pool_rows(patches, &means_of(tokens, self.patches_per_token))?;
                for (mean, [scale, offset]) in means.iter_mut().zip(rescaling.iter().cycle()) {
                    *mean = *mean * scale + offset;
                }
                device.begin(batch_of([tokens]));
                device.write_rows(&means, 0, rows);
            }
        }
        if let Some(norm) = &self.norm {
            match norm {
                Norm::Layer(norm) => device.layer_norm(rows, norm, spare),
                Norm::Rms(norm) => device.rms_norm(rows, &norm.weight, norm.eps, spare),
            }
            std::mem::swap(&mut rows, &mut spare);
        }
        if let Some(hidden_layer) = &self.hidden_layer {
            device.linear(rows, hidden_layer, Write::Replace, spare);
            device.gelu(spare, None);
            std::mem::swap(&mut rows, &mut spare);
        }
        device.linear(rows, &self.output_layer, Write::Replace, output);
        device.pool_rows(output, &means_of(tokens, 1))
    }
}

/// The scale and the offset that turn each column `x` into `(x * scale - std_bias) * std_scale`.
fn standardization<D: Device>(loader: &VisionLoader<'_, D>, scale: f32) -> Result<Vec<[f32; 2]>, StartError> {
    let shape = &[loader.model.hidden];
    let statistics = loader.values("std_bias", shape)?.into_iter().zip(loader.values("std_scale", shape)?);
    Ok(statistics.map(|(bias, std_scale)| [scale * std_scale, -bias * std_scale]).collect())
}

/// The means of `count` runs of `len` rows. With runs of one row, that reads the rows back.
pub(super) fn means_of(count: usize, len: usize) -> Vec<RowPool> {
    (0..count).map(|run| RowPool { rows: run * len..(run + 1) * len, reduction: Reduction::Mean }).collect()
}
