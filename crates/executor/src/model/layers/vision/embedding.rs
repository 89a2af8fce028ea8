//! Cuts an image into patches, and gives each its first hidden state.

use std::ops::Range;

use hilt_kernels::{Device, LayerNorm, RowCopy, Write};

use super::grid::{Patch, PatchGrid};
use super::positions::PositionTable;
use super::weights::VisionLoader;
use crate::error::StartError;
use crate::image::{Normalization, Pixels};
use crate::model::checkpoint::StoredMatrix;
use crate::model::layers::scratch::{BufferId, Scratch};
use crate::model::vision_spec::{EmbeddingKind, EmbeddingSpec};

const CHANNELS: usize = 3;

pub(super) struct PatchEmbedding<D: Device> {
    kind: EmbeddingKind,
    /// The side of a patch, in pixels.
    side: usize,
    projection: D::Matrix,
    positions: PositionTable,
    norms: Option<Norms<D>>,
    /// `[patches, inputs of the projection]`.
    inputs: BufferId,
}

/// The norms of [`EmbeddingKind::Normed`], in the order that they apply.
struct Norms<D: Device> {
    patch_ln1: LayerNorm<D::Vector>,
    patch_ln2: LayerNorm<D::Vector>,
    pos_norm: LayerNorm<D::Vector>,
    /// As wide as the inputs.
    normed_inputs: BufferId,
    /// Both are `[patches, hidden]`.
    sum: BufferId,
    projected: BufferId,
}

impl<D: Device> PatchEmbedding<D> {
    pub(super) fn load(loader: &mut VisionLoader<'_, D>) -> Result<Self, StartError> {
        let EmbeddingSpec { module, kind } = loader.model.embedding;
        let side = loader.model.patch;
        let hidden = loader.model.hidden;
        let mut inputs = CHANNELS * side * side;
        let mut norms = None;
        let projection = match kind {
            EmbeddingKind::Convolution { frames } => {
                inputs *= frames.unwrap_or(1);
                let shape = Vec::from_iter([hidden, CHANNELS].into_iter().chain(frames).chain([side, side]));
                let weights =
                    StoredMatrix::row_major(loader.floats(&format!("{module}.weight"), &shape)?, hidden, inputs);
                let bias = loader.values(&format!("{module}.bias"), &[hidden])?;
                loader.matrix(&[weights], Some(&bias), None)?
            }
            EmbeddingKind::Centered => loader.linear(&[(module, hidden)], inputs, false, None)?,
            EmbeddingKind::Normed => {
                let loader = &mut loader.within(module);
                norms = Some(Norms::load(loader, inputs)?);
                loader.linear(&[("patch_dense", hidden)], inputs, true, None)?
            }
        };
        let positions = PositionTable::load(loader)?;
        Ok(Self { kind, side, projection, positions, norms, inputs: loader.scratch.buffer("pixels", inputs) })
    }

    /// Writes the hidden states of these patches, which are the step's rows, to `out`.
    pub(super) fn forward(
        &self,
        device: &mut D,
        scratch: &mut Scratch<D>,
        (pixels, grid): (&Pixels, PatchGrid),
        indices: Range<usize>,
        out: &mut D::Buffer,
    ) {
        let mut values = Vec::new();
        for patch in grid.patches(indices.clone()) {
            self.append_inputs(pixels, patch, &mut values);
        }
        let positions = self.positions.embeddings(grid, indices.clone());
        let [inputs] = scratch.get([self.inputs]);
        device.write_rows(&values, 0, inputs);

        let Some(norms) = &self.norms else {
            device.write_rows(&positions, 0, out);
            return device.linear(inputs, &self.projection, Write::Add, out);
        };
        let [inputs, normed_inputs, projected, sum] =
            scratch.get([self.inputs, norms.normed_inputs, norms.projected, norms.sum]);
        device.write_rows(&positions, 0, out);
        device.layer_norm(inputs, &norms.patch_ln1, normed_inputs);
        device.linear(normed_inputs, &self.projection, Write::Replace, projected);
        device.layer_norm(projected, &norms.patch_ln2, sum);
        device.copy_rows(out, RowCopy { from: 0, to: 0, rows: indices.len(), write: Write::Add }, sum);
        device.layer_norm(sum, &norms.pos_norm, out);
    }

    /// Appends one patch's numbers, in the order of the projection's inputs.
    fn append_inputs(&self, pixels: &Pixels, patch: Patch, values: &mut Vec<f32>) {
        let Normalization { scale, offset } = pixels.normalization();
        let value =
            |pixel: &[u8; CHANNELS], channel: usize| f32::from(pixel[channel]) * scale[channel] + offset[channel];
        let (all_pixels, _) = pixels.rgb().as_chunks::<CHANNELS>();
        let lines = all_pixels.chunks_exact(pixels.width()).skip(patch.row * self.side).take(self.side);
        let own_pixels = lines.flat_map(|line| &line[patch.column * self.side..][..self.side]);
        let by_pixel = own_pixels.clone().flat_map(|pixel| [0, 1, 2].map(|channel| value(pixel, channel)));
        match self.kind {
            EmbeddingKind::Convolution { frames } => {
                for channel in 0..CHANNELS {
                    for _ in 0..frames.unwrap_or(1) {
                        values.extend(own_pixels.clone().map(|pixel| value(pixel, channel)));
                    }
                }
            }
            EmbeddingKind::Centered => values.extend(by_pixel.map(|value| 2.0 * value - 1.0)),
            EmbeddingKind::Normed => values.extend(by_pixel),
        }
    }
}

impl<D: Device> Norms<D> {
    fn load(loader: &mut VisionLoader<'_, D>, inputs: usize) -> Result<Self, StartError> {
        /// These norms use PyTorch's default epsilon, whatever the config sets for the others.
        const EPS: f32 = 1e-5;
        let hidden = loader.model.hidden;
        let mut norm = |module, width| loader.layer_norm(module, width).map(|norm| LayerNorm { eps: EPS, ..norm });
        Ok(Self {
            patch_ln1: norm("patch_ln1", inputs)?,
            patch_ln2: norm("patch_ln2", hidden)?,
            pos_norm: norm("pos_norm", hidden)?,
            normed_inputs: loader.scratch.buffer("normed pixels", inputs),
            sum: loader.scratch.buffer("normed", hidden),
            projected: loader.scratch.buffer("branch output", hidden),
        })
    }
}
