//! A vision encoder on a device. `transformers` calls it the vision tower.
//!
//! An image can take seconds, so it is encoded in pieces, and the decoder's steps run between them. Each piece is a step of its own on the
//! tower's device. The hidden state, query, key and value of every patch are kept between steps, and all else is only as large as a piece.

mod block;
mod clipped;
mod embedding;
mod gemma4_block;
mod grid;
mod passes;
mod positions;
mod projector;
mod vit_block;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use hilt_kernels::{
    BidirectionalAttention, Device, DeviceError, Heads, LayerNorm, Operation, Quantization, RowCopy, StepLimits, Write,
};

use self::block::Block;
use self::embedding::PatchEmbedding;
use self::gemma4_block::Gemma4Block;
pub(crate) use self::passes::{ImageProgress, Lane};
use self::passes::{Pass, Piece, least_rows};
use self::positions::PatchRope;
use self::projector::{Projector, means_of};
use self::vit_block::VitBlock;
use self::weights::VisionLoader;
use super::encoder::batch_of;
use super::loader::{Loader, WeightTotals};
use super::scratch::{Scratch, ScratchPlan};
use crate::error::StartError;
use crate::image::Pixels;
use crate::model::checkpoint::Checkpoint;
use crate::model::vision_spec::{BlockKind, BlocksSpec, VisionSpec};

/// The sizes that a vision tower is allocated for.
#[derive(Clone, Copy)]
pub(crate) struct TowerLimits {
    /// The most tokens of one image.
    pub(crate) image_tokens: usize,
    /// The most patches in a piece.
    pub(crate) piece_rows: usize,
    /// The width of the decoder's embeddings.
    pub(crate) width: usize,
}

pub(crate) struct VisionTower<D: Device> {
    spec: VisionSpec,
    limits: TowerLimits,
    embedding: PatchEmbedding<D>,
    transformer: Option<Transformer<D>>,
    final_norm: Option<LayerNorm<D::Vector>>,
    /// One for each level of the embeddings.
    projectors: Vec<Projector<D>>,
    /// For each lane, `[patches of the image, hidden]`.
    all_hidden: [D::Buffer; 2],
    /// Both are `[patches of a piece, hidden]`.
    hidden: D::Buffer,
    normed: D::Buffer,
    /// Scratch buffers with a row for each patch of a piece.
    scratch: Scratch<D>,
    /// Scratch buffers with a row for each token of a piece.
    projector_scratch: Scratch<D>,
}

/// The blocks, and the buffers on either side of their attention.
struct Transformer<D: Device> {
    blocks: Vec<Box<dyn Block<D>>>,
    rope: Option<PatchRope<D>>,
    attention: BidirectionalAttention,
    /// For each lane, `[patches of the image, 3 * width of the heads]`.
    all_qkv: [D::Buffer; 2],
    /// `[patches of a piece, 3 * width of the heads]`.
    qkv: D::Buffer,
    /// `[patches of a piece, width of the heads]`.
    attended: D::Buffer,
}

impl<D: Device> VisionTower<D> {
    /// What a device needs to run any tower.
    pub(crate) const OPERATIONS: [Operation; 7] = [
        Operation::Vision,
        Operation::Encoder,
        Operation::Pooling,
        Operation::Elementwise,
        Operation::SegmentNorms,
        Operation::SharedKv,
        Operation::GeGlu,
    ];

    /// Loads the weights without quantizing them. They are small compared with a decoder's, and more sensitive to
    /// quantization.
    pub(crate) fn load(
        device: &mut D,
        spec: &VisionSpec,
        checkpoint: &Checkpoint,
        limits: TowerLimits,
    ) -> Result<Self, StartError> {
        let patches = limits.image_tokens.saturating_mul(spec.patches_per_token());
        let piece_rows = limits.piece_rows.min(patches.saturating_add(least_rows(spec))).max(least_rows(spec));
        let limits = TowerLimits { piece_rows, ..limits };
        // A device may round a short step up, though never past a granule.
        let piece_tokens = (piece_rows / spec.patches_per_token()).max(BidirectionalAttention::PART_GRANULE);
        let totals = &mut WeightTotals::default();

        let mut plan = ScratchPlan::default();
        let loader = &mut Loader::new(device, &mut plan, totals, checkpoint, spec, Quantization::None);
        let embedding = PatchEmbedding::load(loader)?;
        let transformer =
            spec.blocks.as_ref().map(|blocks| Transformer::load(loader, blocks, patches, piece_rows)).transpose()?;
        let final_norm = spec.final_norm.map(|module| loader.layer_norm(module, spec.hidden)).transpose()?;

        let mut projector_plan = ScratchPlan::default();
        let loader = &mut Loader::new(device, &mut projector_plan, totals, checkpoint, spec, Quantization::None);
        let mut projectors = vec![Projector::load(loader, &spec.projector, limits.width)?];
        for (_, projector) in &spec.deepstack {
            projectors.push(Projector::load(loader, projector, limits.width)?);
        }
        // SigLIP's own head pools a whole image for comparison with a text.
        loader.skip("vision_model.head");
        checkpoint.check_unused_tensors()?;

        // The tower uses neither a KV cache nor an output head, so their sizes are the least that there can be.
        let heads = Heads { query: 1, kv: 1, dim: BidirectionalAttention::MAX_DIM };
        let hidden = spec.hidden;
        device.reserve(StepLimits {
            rows: piece_rows,
            sequences: piece_tokens,
            context: piece_rows,
            heads,
            hidden,
            vocab: 1,
        })?;
        Ok(Self {
            spec: spec.clone(),
            limits,
            embedding,
            transformer,
            final_norm,
            projectors,
            all_hidden: alloc_lanes(device, patches, hidden)?,
            hidden: device.alloc_buffer(piece_rows, hidden)?,
            normed: device.alloc_buffer(piece_rows, hidden)?,
            scratch: plan.alloc(device, piece_rows)?,
            projector_scratch: projector_plan.alloc(device, piece_tokens)?,
        })
    }

    /// Begins on an image of a size that [`VisionSpec::count_tokens`] accepts. Any earlier image in that lane is given up.
    pub(crate) fn begin(&self, pixels: Arc<Pixels>, lane: Lane) -> ImageProgress {
        ImageProgress::new(pixels, lane, &self.spec, self.limits.width)
    }

    /// Continues encoding the image for about `work` multiply-adds, or to its end. Waits for the device, and returns
    /// the work done.
    pub(crate) fn advance(&mut self, device: &mut D, image: &mut ImageProgress, work: f64) -> Result<f64, DeviceError> {
        let mut done = 0.0;
        while let Some(piece) = image.take_piece(&self.spec, work - done, self.limits.piece_rows) {
            done += piece.work;
            self.compute(device, image, piece)?;
            if done >= work {
                break;
            }
        }
        // Read back one row, to wait for the device.
        device.pool_rows(&self.hidden, &means_of(1, 1))?;
        Ok(done)
    }

    fn compute(
        &mut self,
        device: &mut D,
        image: &mut ImageProgress,
        Piece { pass, patches, .. }: Piece,
    ) -> Result<(), DeviceError> {
        let Self { scratch, hidden, all_hidden, .. } = self;
        let lane = image.lane as usize;
        let all_hidden = &mut all_hidden[lane];
        device.begin(batch_of([patches.len()]));
        if !matches!(pass, Pass::Embed) {
            device.copy_rows(all_hidden, out_of_image(&patches), hidden);
        }
        match (pass, &mut self.transformer) {
            (Pass::Embed, _) => {
                self.embedding.forward(device, scratch, (&image.pixels, image.grid), patches.clone(), hidden);
                device.copy_rows(hidden, into_image(&patches), all_hidden);
            }
            (Pass::Project(block), Some(Transformer { blocks, rope, qkv, all_qkv, .. })) => {
                blocks[block].project(device, scratch, hidden, qkv);
                if let Some(rope) = rope {
                    rope.rotate(device, scratch, image.grid.patches(patches.clone()), qkv);
                }
                device.copy_rows(qkv, into_image(&patches), &mut all_qkv[lane]);
            }
            (Pass::Attend(block), Some(Transformer { blocks, attention, all_qkv, attended, .. })) => {
                let all_qkv = &all_qkv[lane];
                device.bidirectional_attention_of_part(all_qkv, *attention, patches.start, image.grid.len(), attended);
                blocks[block].add_outputs(device, scratch, attended, hidden);
                device.copy_rows(hidden, into_image(&patches), all_hidden);
            }
            (Pass::Project(_) | Pass::Attend(_), None) => unreachable!("only blocks have these passes"),
            (Pass::Output(level), _) => {
                let mut input = &*hidden;
                if let Some(norm) = self.final_norm.as_ref().filter(|_| level == 0) {
                    device.layer_norm(hidden, norm, &mut self.normed);
                    input = &self.normed;
                }
                let tokens = patches.len() / self.spec.patches_per_token();
                let embeddings = self.projectors[level].forward(device, &mut self.projector_scratch, input, tokens)?;
                image.embeddings.levels[level].extend(embeddings);
            }
        }
        Ok(())
    }
}

impl<D: Device> Transformer<D> {
    fn load(
        loader: &mut VisionLoader<'_, D>,
        spec: &BlocksSpec,
        image_rows: usize,
        piece_rows: usize,
    ) -> Result<Self, StartError> {
        let &BlocksSpec { attention, intermediate, .. } = spec;
        let mut blocks: Vec<Box<dyn Block<D>>> = Vec::new();
        for index in 0..spec.count {
            let loader = &mut loader.within(&format!("{}.{index}", spec.module));
            blocks.push(match spec.kind {
                BlockKind::Vit { names, activation } => {
                    Box::new(VitBlock::load(loader, names, intermediate, activation)?)
                }
                BlockKind::Gemma4 { is_clipped } => {
                    Box::new(Gemma4Block::load(loader, attention, intermediate, is_clipped)?)
                }
            });
        }
        Ok(Self {
            blocks,
            rope: spec.rope.map(|rope| PatchRope::load(loader, rope, attention)).transpose()?,
            attention,
            all_qkv: alloc_lanes(loader.device, image_rows, 3 * attention.width())?,
            qkv: loader.device.alloc_buffer(piece_rows, 3 * attention.width())?,
            attended: loader.device.alloc_buffer(piece_rows, attention.width())?,
        })
    }
}

/// A buffer for each lane, where the largest image has this many patches.
fn alloc_lanes<D: Device>(device: &mut D, patches: usize, width: usize) -> Result<[D::Buffer; 2], DeviceError> {
    Ok([device.alloc_buffer(patches, width)?, device.alloc_buffer(patches.div_ceil(Lane::OVERTAKING_RATIO), width)?])
}

/// Copies these patches from a buffer of the whole image to one of a piece.
fn out_of_image(patches: &Range<usize>) -> RowCopy {
    RowCopy { from: patches.start, to: 0, rows: patches.len(), write: Write::Replace }
}

/// Copies these patches from a piece's buffer to the whole image's.
fn into_image(patches: &Range<usize>) -> RowCopy {
    RowCopy { from: 0, to: patches.start, rows: patches.len(), write: Write::Replace }
}
