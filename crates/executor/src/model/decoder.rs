//! The decoder: embeddings, a loop over layers, and the output head.
//!
//! It owns weights only. The KV cache and the activations are handed to it.

use hilt_kernels::{Batch, Device, DeviceError, Quantization, StateUpdate, StepLimits};

use super::adapter::AdapterTargets;
use super::checkpoint::Checkpoint;
use super::draft_head::{HeadSpec, Tap};
use super::layers::{
    BufferId, CachePlace, Context, DecoderLayer, DraftHead, Embeddings, HeadStep, ImageRows, Loader,
    PerLayerEmbeddings, RmsNorm, RotaryEmbeddings, Scratch, ScratchPlan, WeightTotals,
};
use super::shard::Shard;
use super::spec::ModelSpec;
use crate::error::StartError;

/// An idle device is started early on the first eighth of the layers. The host queues a layer in about 10 µs, so these
/// keep a GPU busy until the rest are queued, if it takes at least 70 µs per layer.
const FIRST_LAYERS_DIVISOR: usize = 8;

pub(crate) struct Decoder<D: Device> {
    embeddings: Embeddings<D>,
    per_layer_embeddings: Option<PerLayerEmbeddings<D>>,
    ropes: RotaryEmbeddings<D>,
    layers: Vec<DecoderLayer<D>>,
    norm: RmsNorm<D>,
    draft_head: Option<DraftHead<D>>,
    /// Whether any layer uses bidirectional attention among the tokens of an image.
    sees_whole_images: bool,
    /// The index of the last layer that writes to the cache.
    last_with_cache: usize,
    /// The buffers that are written before the last cache write and read after it.
    carried_over: Vec<BufferId>,
    /// The buffers that the layers have asked for.
    scratch: ScratchPlan,
    pub(crate) weight_totals: WeightTotals,
}

/// How a decoder is loaded.
#[derive(Default)]
pub(crate) struct DecoderOptions<'a> {
    pub(crate) quantization: Quantization,
    /// This rank's shard of the decoder.
    pub(crate) shard: Shard,
    /// A draft head to load beside it.
    pub(crate) head: Option<&'a HeadSpec>,
    /// If set, the layers support LoRA adapters and register themselves here. A draft head never takes adapters.
    pub(crate) adapter_targets: Option<&'a mut AdapterTargets>,
}

/// The activations of one step, allocated once. Each buffer is `[tokens, width]`.
pub(crate) struct Workspace<D: Device> {
    residual: D::Buffer,
    normed: D::Buffer,
    scratch: Scratch<D>,
}

/// What a step computes.
#[derive(Clone, Default)]
pub(crate) struct Step {
    pub(crate) batch: Batch,
    /// For each sequence, whether it has outgrown the model's [short context](ModelSpec::short_context).
    pub(crate) is_long: Vec<bool>,
    /// For each sequence, how its recurrent state is read and saved. Empty for a model without recurrent layers.
    pub(crate) states: Vec<StateUpdate>,
    /// For each sequence, the slot of its adapter. It may be empty if none has one.
    pub(crate) adapter_slots: Vec<Option<usize>>,
    /// The rows that are tokens of images, in order.
    pub(crate) images: Vec<ImageRows>,
    /// For M-RoPE, each row's time, row and column. If it is empty, all three are the row's position.
    pub(crate) mrope_positions: Vec<[u32; 3]>,
    /// Whether the device should start on the first layers while the host is still queuing the others.
    pub(crate) launches_first_layers: bool,
}

impl<D: Device> Decoder<D> {
    /// Loads the weights. `places` says where each layer has its part of the cache, with the draft head's layer last.
    pub(crate) fn load(
        device: &mut D,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        options: DecoderOptions<'_>,
        places: &[CachePlace],
    ) -> Result<Self, StartError> {
        Self::load_with(device, model, checkpoint, options, places, Embeddings::load)
    }

    /// Loads all but the output head, for [`encode`](Self::encode). Every layer then uses layer 0 of the KV pool.
    pub(crate) fn load_backbone(
        device: &mut D,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        quantization: Quantization,
    ) -> Result<Self, StartError> {
        let places = vec![CachePlace::default(); model.layers.len()];
        let options = DecoderOptions { quantization, ..DecoderOptions::default() };
        let decoder = Self::load_with(device, model, checkpoint, options, &places, Embeddings::load_input)?;
        checkpoint.check_unused_tensors()?;
        Ok(decoder)
    }

    fn load_with(
        device: &mut D,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        DecoderOptions { quantization, shard, head, adapter_targets }: DecoderOptions<'_>,
        places: &[CachePlace],
        load_embeddings: fn(&mut Loader<'_, D>) -> Result<Embeddings<D>, StartError>,
    ) -> Result<Self, StartError> {
        let mut scratch = ScratchPlan::default();
        let mut ropes = RotaryEmbeddings::default();
        let mut weight_totals = WeightTotals::default();
        let mut loader = Loader::new(device, &mut scratch, &mut weight_totals, checkpoint, model, quantization);
        loader.shard = shard;
        loader.adapter_targets = adapter_targets;
        let embeddings = load_embeddings(&mut loader)?;
        let norm = RmsNorm::load_scaled(&mut loader, "model.norm", model.logit_multiplier)?;
        let load_per_layer = |spec| PerLayerEmbeddings::load(&mut loader.within("model"), spec);
        let per_layer_embeddings = model.per_layer_embeddings.map(load_per_layer).transpose()?;
        let module = |index: usize| format!("model.layers.{index}");
        let mut layers = Vec::new();
        for ((index, spec), &place) in model.layers.iter().enumerate().zip(places) {
            layers.push(DecoderLayer::load(&mut loader.within(&module(index)), (index, spec), &mut ropes, place)?);
        }
        for index in layers.len()..layers.len() + model.draft_layers {
            loader.skip(&module(index));
        }
        loader.skip("mtp");
        if let Some(sections) = model.mrope_sections {
            ropes.set_mrope_sections(device, sections)?;
        }

        let load_head = |head: &HeadSpec| {
            // The totals count the weights that every token goes through, so the draft head's are left out.
            let totals = &mut WeightTotals::default();
            let checkpoint = head.own_checkpoint().unwrap_or(checkpoint);
            let loader = &mut Loader::new(device, &mut scratch, totals, checkpoint, &head.model, quantization);
            loader.shard = shard;
            DraftHead::load(loader, head, places[layers.len()])
        };
        let draft_head = head.map(load_head).transpose()?;

        let last_with_cache = model.last_layer_with_cache();
        let mut carried_over = layers[last_with_cache].carried_over();
        carried_over.extend(per_layer_embeddings.as_ref().map(PerLayerEmbeddings::inputs));
        if last_with_cache + 1 < layers.len() {
            carried_over.extend(ropes.buffers());
        }
        Ok(Self {
            embeddings,
            per_layer_embeddings,
            ropes,
            layers,
            norm,
            draft_head,
            sees_whole_images: model.attentions().any(|attention| attention.sees_whole_images),
            last_with_cache,
            carried_over,
            scratch,
            weight_totals,
        })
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
    pub(crate) fn forward(&self, device: &mut D, step: Step, kv: &mut D::KvCache, workspace: &mut Workspace<D>) {
        self.compute_hidden_states(device, step, kv, workspace);
        self.submit(device, workspace);
    }

    /// Begins a step, and takes it as far as the input of the output head.
    pub(crate) fn compute_hidden_states(
        &self,
        device: &mut D,
        Step { batch, is_long, states, adapter_slots, images, mrope_positions, launches_first_layers }: Step,
        kv: &mut D::KvCache,
        workspace: &mut Workspace<D>,
    ) {
        let Workspace { residual, normed, scratch } = workspace;
        let has_picks = !batch.picks.is_empty();
        device.begin(batch);
        if !states.is_empty() {
            device.begin_states(kv, &states);
        }
        if adapter_slots.iter().any(Option::is_some) {
            device.begin_adapters(&adapter_slots);
        }
        if self.sees_whole_images && !images.is_empty() {
            device.begin_images(&Vec::from_iter(images.iter().map(|image| image.rows.clone())));
        }
        self.embeddings.embed(device, residual);
        for image in &images {
            image.write_embeddings(device, residual);
        }

        let context = &mut Context { device, kv, scratch };
        if mrope_positions.is_empty() {
            self.ropes.compute_angles(context, &is_long);
        } else {
            self.ropes.compute_mrope_angles(context, &mrope_positions);
        }
        if let Some(embeddings) = &self.per_layer_embeddings {
            embeddings.forward(context, residual);
        }
        for (index, layer) in self.layers.iter().enumerate() {
            if launches_first_layers && index == self.layers.len().div_ceil(FIRST_LAYERS_DIVISOR) {
                context.device.launch_first_layers();
            }
            self.capture(context, Tap::Layer(index), residual);
            layer.update_cache(context, residual, normed);
            let needs_every_row = || self.is_tapped_after(index) || images.iter().any(|image| image.adds_after(index));
            if index == self.last_with_cache && !needs_every_row() {
                // The work after the last cache write only produces logits, so it is done only for the rows that have
                // picks.
                if !has_picks {
                    break;
                }
                let mut live: Vec<_> =
                    std::iter::once(&mut *residual).chain(context.scratch.get_all(&self.carried_over)).collect();
                context.device.keep_picked_rows(&mut live);
            }
            layer.add_outputs(context, residual, normed);
            for image in &images {
                image.add_after(index, context.device, residual, normed);
            }
        }

        self.capture(context, Tap::Layer(self.layers.len()), residual);
        self.norm.forward(context.device, residual, normed);
        self.capture(context, Tap::FinalNorm, normed);
    }

    /// Begins a step of whole sequences, and gives the final hidden state of every row. No later step needs their keys and values,
    /// so each layer overwrites those of the layer before it.
    pub(crate) fn encode<'a>(
        &self,
        device: &mut D,
        batch: Batch,
        kv: &mut D::KvCache,
        workspace: &'a mut Workspace<D>,
        between_layers: &mut dyn FnMut(),
    ) -> &'a D::Buffer {
        let Workspace { residual, normed, scratch } = workspace;
        device.begin(batch);
        self.embeddings.embed(device, residual);
        let context = &mut Context { device, kv, scratch };
        self.ropes.compute_angles(context, &[]);
        for layer in &self.layers {
            layer.update_cache(context, residual, normed);
            layer.add_outputs(context, residual, normed);
            between_layers();
        }
        self.norm.forward(context.device, residual, normed);
        normed
    }

    /// Ends the step, computing logits from the hidden states in the workspace.
    pub(crate) fn submit(&self, device: &mut D, workspace: &Workspace<D>) {
        self.embeddings.submit(device, &workspace.normed);
    }

    /// Submits one step of the draft head, which the decoder must have. Its picks come from [`Device::wait`].
    pub(crate) fn forward_head(
        &self,
        device: &mut D,
        step: HeadStep,
        kv: &mut D::KvCache,
        workspace: &mut Workspace<D>,
    ) {
        let head = self.draft_head.as_ref().expect("only a decoder with a draft head is given its steps");
        let Workspace { residual, normed, scratch } = workspace;
        head.forward(&mut Context { device, kv, scratch }, step, &self.embeddings, [residual, normed]);
    }

    /// Lets the draft head keep these hidden states, if it has a use for them.
    fn capture(&self, context: &mut Context<'_, D>, tap: Tap, hidden: &D::Buffer) {
        if let Some(head) = &self.draft_head {
            head.capture(context, tap, hidden);
        }
    }

    /// Whether the draft head reads the output of this layer or a later one. If so, that output is needed for every
    /// row.
    fn is_tapped_after(&self, layer: usize) -> bool {
        self.draft_head.as_ref().is_some_and(|head| head.last_tap() > Tap::Layer(layer))
    }
}
