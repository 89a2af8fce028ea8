//! Runs scheduled steps on a device, which it owns.

use std::collections::VecDeque;
use std::sync::Arc;

use hilt_kernels::{
    Device, DeviceError, Draw, Input, KvEntry, KvLayout, Operation, Pick, Picked, Select, StateLayout, StepLimits,
};

use super::adapter_slots::AdapterSlots;
use super::cache::{BlockId, BlockKey, CacheLayout, Destination, Import, KvType, SequenceKv};
use super::config::EngineConfig;
use super::scheduler::{Chunk, Scheduler, Sequence};
use super::sizes::Sizes;
use crate::error::StartError;
use crate::model::{
    self, AdapterTargets, AdapterWeights, Checkpoint, Decoder, DecoderOptions, HeadSpec, HeadStep, ModelSpec, Step,
    WeightTotals, Workspace,
};
use crate::{Adapter, KvBlocks, KvFormat};

/// A device, with a model's weights, its activations and its KV pool.
pub(super) struct ModelRunner<D: Device> {
    device: D,
    decoder: Decoder<D>,
    workspace: Workspace<D>,
    kv: D::KvCache,
    /// The bytes that one block of the pool is exchanged as. An exported block has one of these for each group of layers.
    block_bytes: usize,
    kv_format: KvFormat,
    kv_type: KvType,
    /// Set for a model with recurrent layers.
    states: Option<StateLayout>,
    adapter_slots: AdapterSlots,
    /// For each step in flight, oldest first, whether anything will ask for its results.
    is_awaited: VecDeque<bool>,
    overlap: bool,
}

/// Runs the draft head that was loaded with a model, on whichever device.
pub(crate) trait HeadRunner {
    /// Starts a step. One that has picks must be waited for, and no other may be.
    fn submit_head(&mut self, step: HeadStep);
    /// Gives the result of each pick of its oldest step that has any. The model's steps before that one must have been read.
    fn wait_for_head(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;
}

impl<D: Device> HeadRunner for ModelRunner<D> {
    fn submit_head(&mut self, step: HeadStep) {
        self.is_awaited.push_back(!step.batch.picks.is_empty());
        self.decoder.forward_head(&mut self.device, step, &mut self.kv, &mut self.workspace);
    }

    fn wait_for_head(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.wait()
    }
}

/// A device with a model's weights and its activations, but no KV pool yet.
pub(super) struct LoadedModel<D: Device> {
    pub(super) device: D,
    pub(super) step_limits: StepLimits,
    /// Set if it takes LoRA adapters.
    pub(super) adapter_targets: Option<Arc<AdapterTargets>>,
    decoder: Decoder<D>,
    workspace: Workspace<D>,
    layout: CacheLayout,
    pub(super) kv_type: KvType,
    short_context: Option<usize>,
    digest: String,
}

impl<D: Device> LoadedModel<D> {
    pub(super) fn load(
        mut device: D,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        head: Option<&HeadSpec>,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        let with_head = &head.map_or_else(|| model.clone(), |head| head.appended_to(model));
        let checkpoints = [Some(checkpoint), head.and_then(HeadSpec::own_checkpoint)];
        check_operations(&device, with_head, checkpoints.into_iter().flatten(), config)?;
        let step_limits = config.step_limits(model)?;
        let layout = CacheLayout::new(with_head, &device);
        let kv_type = layout.kv_type(config.kv_type());
        // A type that this cache cannot be kept in is refused before any weights are read.
        layout.block_bytes(&device, KvLayout::TOKEN_GRANULE, kv_type)?;
        let mut adapter_targets = config.lora.map(|_| AdapterTargets::default());
        let options =
            DecoderOptions { quantization: config.quantization, head, adapter_targets: adapter_targets.as_mut() };
        let decoder = Decoder::load(&mut device, model, checkpoint, options, &layout.places(kv_type))?;
        let workspace = decoder.alloc_workspace(&mut device, step_limits)?;
        if let Some((lora, targets)) = config.lora.zip(adapter_targets.as_ref()) {
            device.reserve_adapters(&targets.limits(step_limits.rows, config.max_adapters(), lora.max_rank))?;
        }
        let mut digest = model::digest(model, checkpoint)?;
        if let Some(head) = head {
            // The head's keys and values are in the same blocks.
            digest += &format!(" with {}", head.digest()?);
        }
        Ok(Self {
            device,
            step_limits,
            adapter_targets: adapter_targets.map(Arc::new),
            decoder,
            workspace,
            layout,
            kv_type,
            short_context: model.short_context(),
            digest,
        })
    }

    /// Gives the KV pool up to `memory_share` of what the device can spare. That decides the sizes that the engine works with.
    pub(super) fn with_kv_pool(
        self,
        config: &EngineConfig,
        memory_share: f64,
    ) -> Result<(ModelRunner<D>, Sizes), StartError> {
        let Self { mut device, step_limits, decoder, workspace, layout, kv_type, short_context, digest, .. } = self;
        let sizes = Sizes::new(config, step_limits, &layout, short_context, &device, memory_share)?;
        let tokens_per_block = sizes.cache.block_size;
        let mut kv = layout.alloc(&mut device, sizes.cache.device_blocks(), tokens_per_block, kv_type)?;
        // One more slot is kept for probes.
        let states = sizes.cache.states.and_then(|states| layout.states(states.slots + 1));
        if let Some(states) = states {
            device.alloc_states(&mut kv, states)?;
        }
        let exchanged = kv_type.exchanged();
        let block_bytes = layout.block_bytes(&device, tokens_per_block, exchanged)?;
        let kv_format = KvFormat {
            model: digest,
            precision: format!("quantization {:?}, KV in {exchanged}", config.quantization),
            layout: layout.export_order(D::KV_ORDER),
            tokens_per_block,
            block_bytes: block_bytes * layout.group_count(),
        };
        let runner = ModelRunner {
            device,
            decoder,
            workspace,
            kv,
            block_bytes,
            kv_format,
            kv_type,
            states,
            adapter_slots: AdapterSlots::new(config.max_adapters()),
            is_awaited: VecDeque::new(),
            overlap: config.overlap,
        };
        Ok((runner, sizes))
    }
}

impl<D: Device> ModelRunner<D> {
    pub(super) fn weight_totals(&self) -> WeightTotals {
        self.decoder.weight_totals
    }

    pub(super) fn device(&self) -> &D {
        &self.device
    }

    pub(super) fn kv_format(&self) -> &KvFormat {
        &self.kv_format
    }

    /// The slot that has this adapter, which is put on the device if it is not there.
    pub(super) fn slot_of(&mut self, adapter: &Adapter) -> Result<usize, DeviceError> {
        self.adapter_slots.acquire(adapter.digest(), |slot| {
            let weights = adapter.weights::<AdapterWeights>().expect("the engine refuses the adapters of others");
            self.device.load_adapter(slot, &|layer| weights.update_of(layer))
        })
    }

    pub(super) fn submit(&mut self, step: Step) {
        let step = self.split_if_idle(step);
        self.decoder.forward(&mut self.device, step, &mut self.kv, &mut self.workspace);
        self.is_awaited.push_back(true);
    }

    /// Where no earlier step hides the time that the host takes to queue this one, its own first layers do.
    fn split_if_idle(&self, step: Step) -> Step {
        // A step whose results nobody wants only writes a draft head's KV, which is too short to count.
        let is_idle = !self.is_awaited.contains(&true);
        Step { launches_first_layers: self.overlap && is_idle, ..step }
    }

    pub(super) fn can_defer_picks(&self) -> bool {
        self.device.supports(Operation::DeferredPicks)
    }

    /// Starts all of a step but its picks. Until [`submit_picks`](Self::submit_picks), the runner may only be waited on.
    pub(super) fn submit_forward(&mut self, step: Step) {
        let step = self.split_if_idle(step);
        self.decoder.compute_hidden_states(&mut self.device, step, &mut self.kv, &mut self.workspace);
        self.device.launch_forward();
    }

    /// Ends that step, with each of these draws in place of the pick at its index.
    pub(super) fn submit_picks(&mut self, draws: Vec<(usize, Draw)>) {
        for (pick, draw) in draws {
            self.device.replace_select(pick, Select::Draw(draw));
        }
        self.decoder.submit(&mut self.device, &self.workspace);
        self.is_awaited.push_back(true);
    }

    /// Waits for the oldest step whose results are wanted, and gives the result of each of its picks.
    pub(super) fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        while self.is_awaited.pop_front() == Some(false) {
            self.device.wait()?;
        }
        self.device.wait()
    }

    /// Copies out the first `count` blocks of a sequence, and then its recurrent state at their end. `None` if it lacks that state.
    pub(super) fn export(&mut self, kv: &SequenceKv, count: usize) -> Result<Option<KvBlocks>, DeviceError> {
        let KvFormat { tokens_per_block, block_bytes, .. } = self.kv_format;
        let state = kv.state_at(count * tokens_per_block);
        if state.is_none() && self.states.is_some() {
            return Ok(None);
        }
        let mut entries = Vec::new();
        for index in 0..count {
            let blocks = kv.blocks_at(index).expect("a sequence that exports keeps all its blocks");
            entries.extend(blocks.into_iter().enumerate().map(|(group, block)| self.block_entry(group, block)));
        }
        entries.extend(state.map(KvEntry::State));

        let mut parts = self.device.export_entries(&self.kv, &entries)?.into_iter();
        let mut exported = Vec::with_capacity(count);
        // A block of the `KvFormat` is the blocks that the groups have for the same tokens.
        for _ in 0..count {
            let mut groups = parts.by_ref().take(self.group_count());
            let block = exported.push_mut(groups.next().unwrap_or_default());
            block.reserve_exact(block_bytes - block.len());
            groups.for_each(|group| block.extend(group));
        }
        for part in parts.next().unwrap_or_default().chunks(block_bytes) {
            exported.push_mut(part.to_vec()).resize(block_bytes, 0);
        }
        Ok(Some(KvBlocks(exported.into())))
    }

    /// Writes what has come from another worker.
    pub(super) fn import(&mut self, imports: &[Import]) -> Result<(), DeviceError> {
        let mut contents = Vec::with_capacity(imports.len());
        for import in imports {
            contents.push(match import.destination {
                Destination::Block { group, block } => (self.block_entry(group, block), import.bytes(self.block_bytes)),
                Destination::State { slot } => (KvEntry::State(slot), import.bytes(self.state_bytes())),
            });
        }
        let entries: Vec<_> = contents.iter().map(|(entry, bytes)| (*entry, &bytes[..])).collect();
        self.import_entries(&entries)
    }

    pub(super) fn export_entries(&mut self, entries: &[KvEntry]) -> Result<Vec<Vec<u8>>, DeviceError> {
        self.device.export_entries(&self.kv, entries)
    }

    pub(super) fn import_entries(&mut self, entries: &[(KvEntry, &[u8])]) -> Result<(), DeviceError> {
        self.device.import_entries(&mut self.kv, entries)
    }

    /// The entry of the prefix cache that is in this block, or in this slot of state.
    pub(super) fn entry(&self, key: BlockKey, block: BlockId) -> KvEntry {
        if key.is_snapshot() { KvEntry::State(block) } else { self.block_entry(key.group as usize, block) }
    }

    /// A device without groups knows only plain blocks.
    fn block_entry(&self, group: usize, block: BlockId) -> KvEntry {
        if self.group_count() == 1 { KvEntry::Block(block) } else { KvEntry::GroupBlock { group, block } }
    }

    fn group_count(&self) -> usize {
        self.kv_format.block_bytes / self.block_bytes
    }

    /// The size of an entry of the prefix cache, as it is exported.
    pub(super) fn entry_bytes(&self, key: BlockKey) -> usize {
        if key.is_snapshot() { self.state_bytes() } else { self.block_bytes }
    }

    fn state_bytes(&self) -> usize {
        self.states.map_or(0, StateLayout::slot_bytes)
    }

    /// Names all that decides the bytes of its KV, but for the model.
    pub(super) fn describe_kv(&self) -> String {
        format!("{} {} {:?}", self.device.describe_arithmetic(), self.kv_type, self.kv_format)
    }
}

/// The step that computes these chunks of the running sequences, one after another in a flat batch.
pub(super) fn step_of<'a, T>(
    scheduler: &Scheduler<T>,
    chunks: impl Iterator<Item = &'a Chunk>,
    picks: Vec<Pick>,
) -> Step {
    let mut step = Step::default();
    let batch = &mut step.batch;
    batch.picks = picks;
    for chunk in chunks {
        let sequence = scheduler.sequence(chunk);
        batch.tokens.extend(chunk.positions.clone().map(|position| input_at(sequence, position)));
        batch.tokens.extend(chunk.draft.inputs());
        let rows = chunk.rows();
        let blocks = sequence.kv.block_tables();
        batch.sequences.push(hilt_kernels::Sequence { start: rows.start, len: rows.len(), blocks });
        step.is_long.push(sequence.kv.is_long());
        step.states.extend(scheduler.state_update(chunk));
    }
    step
}

/// Refuses a model that needs an operation which the device lacks, before any weights are read.
fn check_operations<'a>(
    device: &impl Device,
    model: &ModelSpec,
    mut checkpoints: impl Iterator<Item = &'a Checkpoint>,
    config: &EngineConfig,
) -> Result<(), DeviceError> {
    let for_weights = checkpoints
        .any(Checkpoint::has_encoded_weights)
        .then_some((Operation::EncodedWeights, "its weights are quantized"));
    let for_kv = config.kv_integers.map(|_| (Operation::IntegerKv, "its KV cache is to hold integers"));
    let for_kv = for_kv.or(config.kv_fp8.then_some((Operation::Fp8Kv, "its KV cache is to hold FP8")));
    let for_drafts = config.draft_model.as_ref().map(|_| (Operation::Share, "it has a draft model"));
    let for_head = config.draft_head.as_ref().map(|_| (Operation::DraftHead, "it has a draft head"));
    let for_adapters = config.lora.map(|_| (Operation::Adapters, "it is to take LoRA adapters"));
    let optional = [for_weights, for_kv, for_drafts, for_head, for_adapters];
    require_operations(device, model.required_operations().into_iter().chain(optional.into_iter().flatten()))
}

/// Each operation comes with the reason that the model needs it.
pub(crate) fn require_operations(
    device: &impl Device,
    needs: impl IntoIterator<Item = (Operation, &'static str)>,
) -> Result<(), DeviceError> {
    for (operation, reason) in needs {
        if !device.supports(operation) {
            let device = device.describe();
            let message = format!("this model needs {operation}, since {reason}, and the device `{device}` lacks it");
            return Err(DeviceError::Unsupported(message));
        }
    }
    Ok(())
}

/// The token at a position. A placeholder becomes a reference to the pick that the device has yet to report.
fn input_at<T>(sequence: &Sequence<T>, position: usize) -> Input {
    match sequence.pending_pick {
        Some(pick) if position + 1 == sequence.tokens.len() => Input::Picked(pick),
        _ => Input::Token(sequence.tokens[position]),
    }
}
