//! The decoder: embeddings, a loop over layers, and the output head.
//!
//! It owns weights only. The KV cache and the activations are handed to it.

use hilt_kernels::{Batch, Device, DeviceError, Quantization, StepLimits};

use super::checkpoint::Checkpoint;
use super::layers::{
    Context, DecoderLayer, Embeddings, Loader, RmsNorm, RotaryEmbeddings, Scratch, ScratchPlan, WeightTotals,
};
use super::spec::ModelSpec;
use crate::error::StartError;

pub(crate) struct Decoder<D: Device> {
    embeddings: Embeddings<D>,
    ropes: RotaryEmbeddings<D>,
    layers: Vec<DecoderLayer<D>>,
    norm: RmsNorm<D>,
    /// The buffers that the layers have asked for.
    scratch: ScratchPlan,
    pub(crate) weight_totals: WeightTotals,
}

/// The activations of one step, allocated once. Each buffer is `[tokens, width]`.
pub(crate) struct Workspace<D: Device> {
    residual: D::Buffer,
    normed: D::Buffer,
    scratch: Scratch<D>,
}

impl<D: Device> Decoder<D> {
    /// Loads the weights. Layer `i` of the model will keep its KV in layer `cache_layers[i]` of the pool.
    pub(crate) fn load(
        device: &mut D,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        quantization: Quantization,
        cache_layers: &[usize],
    ) -> Result<Self, StartError> {
        let mut scratch = ScratchPlan::default();
        let mut ropes = RotaryEmbeddings::default();
        let mut weight_totals = WeightTotals::default();
        let mut loader = Loader::new(device, &mut scratch, &mut weight_totals, checkpoint, model, quantization);
        let embeddings = Embeddings::load(&mut loader)?;
        let norm = RmsNorm::load(&mut loader.within("model.norm"))?;
        let mut layers = Vec::new();
        for (index, spec) in model.layers.iter().enumerate() {
            let loader = &mut loader.within(&format!("model.layers.{index}"));
            layers.push(DecoderLayer::load(loader, spec, &mut ropes, cache_layers[index])?);
        }
        checkpoint.check_unused_tensors()?;
        Ok(Self { embeddings, ropes, layers, norm, scratch, weight_totals })
    }

    /// Allocates everything that steps within `limits` need, but for the KV cache.
    pub(crate) fn alloc_workspace(&self, device: &mut D, limits: StepLimits) -> Result<Workspace<D>, DeviceError> {
        device.reserve(limits)?;
        Ok(Workspace {
            residual: device.alloc_buffer(limits.rows, limits.hidden)?,
            normed: device.alloc_buffer(limits.rows, limits.hidden)?,
            scratch: self.scratch.alloc(device, limits.rows)?,
        })
    }

    /// Submits one step. Its picks come from [`Device::wait`].
    pub(crate) fn forward(&self, device: &mut D, batch: Batch, kv: &mut D::KvCache, workspace: &mut Workspace<D>) {
        let Workspace { residual, normed, scratch } = workspace;
        let has_picks = !batch.picks.is_empty();
        device.begin(batch);
        self.embeddings.embed(device, residual);

        let context = &mut Context { device, kv, scratch };
        self.ropes.compute_angles(context);
        let (last, earlier) = self.layers.split_last().expect("a model has at least one layer");
        for layer in earlier {
            layer.forward(context, residual, normed);
        }
        // The last layer's outputs lead only to logits, so they are not computed for rows that nothing is picked from.
        last.update_cache(context, residual, normed);
        if has_picks {
            last.keep_picked_rows(context, residual);
            last.add_outputs(context, residual, normed);
        }

        self.norm.forward(device, residual, normed);
        device.submit(normed, self.embeddings.lm_head());
    }
}
