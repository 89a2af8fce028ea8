//! Loads a model onto its devices, and then gives them their KV pools.

use std::collections::VecDeque;
use std::sync::Arc;

use hilt_kernels::{Device, DeviceError, KvLayout, Operation, Rank, StepLimits, check};

use super::ModelRunner;
use super::rank::{LoadedRank, RankRunner};
use super::ranks::{Connection, Ranks, in_parallel};
use crate::KvFormat;
use crate::engine::adapter_slots::AdapterSlots;
use crate::engine::cache::{CacheLayout, KvType};
use crate::engine::config::EngineConfig;
use crate::engine::sizes::Sizes;
use crate::error::StartError;
use crate::model::{self, AdapterTargets, Checkpoint, Decoder, DecoderOptions, HeadSpec, ModelSpec, Shard};

/// A model's devices, after a check that they can communicate.
pub(in crate::engine) struct Devices<D> {
    devices: Vec<D>,
    /// Set if there are several.
    connection: Option<Connection>,
}

impl<D: Device> Devices<D> {
    pub(in crate::engine) fn alone(device: D) -> Self {
        Self { devices: vec![device], connection: None }
    }

    /// Fails unless there is a device for each of the ranks that `config` asks for, and the model and its draft head can be divided among them.
    pub(in crate::engine) fn connect(
        mut devices: Vec<D>,
        model: &ModelSpec,
        head: Option<&HeadSpec>,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        if devices.len() != config.tp_size {
            return Err(StartError::Config(format!(
                "tp_size is {}, but the engine was given {} devices",
                config.tp_size,
                devices.len()
            )));
        }
        if devices.len() == 1 {
            return Ok(Self { devices, connection: None });
        }
        config.first_shard().check(&with_head(model, head)).map_err(StartError::Config)?;
        let operations = [Operation::Collectives, Operation::Elementwise];
        require_operations(&devices[0], operations.map(|operation| (operation, "tp_size is more than 1")))?;
        let connection = Connection::new(D::connect(&mut devices, config.rank_timeout)?, config.rank_timeout);

        // Test the links now, so that one which hangs or loses data is found at once and not after minutes of loading.
        let unchecked = devices.into_iter().zip(Rank::all(config.tp_size)).map(Some).collect();
        let devices = Ranks::start(unchecked, Some(connection.clone()), |_| {})?.call((), |unchecked, ()| {
            let (mut device, rank) = unchecked.take().expect("this is the only call");
            match check::collectives(&mut device, rank)?.into_iter().find(|finding| finding.check().is_err()) {
                Some(wrong) => Err(DeviceError::Fault(format!("its {} gives wrong results", wrong.name))),
                None => Ok(device),
            }
        })?;
        Ok(Self { devices, connection: Some(connection) })
    }

    /// The first device, which also runs any draft model and vision encoder.
    pub(in crate::engine) fn first(&self) -> &D {
        &self.devices[0]
    }
}

fn with_head(model: &ModelSpec, head: Option<&HeadSpec>) -> ModelSpec {
    head.map_or_else(|| model.clone(), |head| head.appended_to(model))
}

/// Devices with a model's weights and its activations, but no KV pool yet.
pub(in crate::engine) struct LoadedModel<D: Device> {
    ranks: Vec<LoadedRank<D>>,
    connection: Option<Connection>,
    /// `step_limits` and `layout` describe a single rank.
    pub(in crate::engine) step_limits: StepLimits,
    layout: CacheLayout,
    pub(in crate::engine) kv_type: KvType,
    short_context: Option<usize>,
    digest: String,
}

impl<D: Device> LoadedModel<D> {
    pub(in crate::engine) fn load(
        Devices { devices, connection }: Devices<D>,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        head: Option<&HeadSpec>,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        let first_shard = config.first_shard();
        let with_head = &first_shard.with_own_heads(&with_head(model, head));
        let mut checkpoints = [Some(checkpoint), head.and_then(HeadSpec::own_checkpoint)].into_iter().flatten();
        check_operations(&devices[0], with_head, checkpoints.clone(), config)?;
        let step_limits = config.step_limits(with_head)?;
        let layout = CacheLayout::new(with_head, &devices[0]);
        let kv_type = layout.kv_type(config.kv_type());
        // A type that this cache cannot be kept in is refused before any weights are read.
        layout.block_bytes(&devices[0], KvLayout::TOKEN_GRANULE, kv_type)?;

        let load_rank = |(mut device, rank): (D, Rank)| {
            device.bind_to_thread();
            let mut adapter_targets = config.lora.map(|_| AdapterTargets::default());
            let shard = Shard { rank, ..first_shard };
            let options = DecoderOptions {
                quantization: config.quantization,
                shard,
                head,
                adapter_targets: adapter_targets.as_mut(),
            };
            let decoder = Decoder::load(&mut device, model, checkpoint, options, &layout.places(kv_type))?;
            let workspace = decoder.alloc_workspace(&mut device, step_limits)?;
            if let Some((lora, targets)) = config.lora.zip(adapter_targets.as_ref()) {
                device.reserve_adapters(&targets.limits(step_limits.rows, config.max_adapters(), lora.max_rank))?;
            }
            Ok::<_, StartError>(LoadedRank {
                device,
                decoder,
                workspace,
                adapter_targets: adapter_targets.map(Arc::new),
            })
        };
        let ranks = in_parallel(devices.into_iter().zip(Rank::all(config.tp_size)).collect(), load_rank)?;
        checkpoints.try_for_each(Checkpoint::check_unused_tensors)?;

        let mut digest = model::digest(model, checkpoint)?;
        if let Some(head) = head {
            // The draft head's keys and values are stored in the model's blocks, so the digest must cover the head too.
            digest += &format!(" with {}", head.digest()?);
        }
        Ok(Self { ranks, connection, step_limits, layout, kv_type, short_context: model.short_context(), digest })
    }

    pub(in crate::engine) fn first_device(&self) -> &D {
        &self.ranks[0].device
    }

    /// The modules that adapters may change, or `None` if LoRA is off. Every rank has a shard of each.
    pub(in crate::engine) fn adapter_targets(&self) -> Option<Arc<AdapterTargets>> {
        self.ranks[0].adapter_targets.clone()
    }

    /// Gives the KV pool up to `memory_share` of what the devices can spare. That decides the sizes that the engine works with.
    pub(in crate::engine) fn with_kv_pool(
        self,
        config: &EngineConfig,
        memory_share: f64,
    ) -> Result<(ModelRunner<D>, Sizes), StartError> {
        let Self { ranks, connection, step_limits, layout, kv_type, short_context, digest } = self;
        let rank_count = ranks.len();
        // Block ids are the same on every rank, so the rank with the least free memory sets the pool's size.
        let spare = ranks.iter().map(|rank| rank.device.spare_memory()).collect::<Result<Vec<_>, _>>()?;
        let allowed = config.max_cache_bytes.map(|bytes| bytes / rank_count);
        let memory =
            spare.into_iter().chain([allowed]).flatten().min().map(|bytes| (bytes as f64 * memory_share) as usize);
        let mut sizes = Sizes::new(config, step_limits, &layout, short_context, &ranks[0].device, memory)?;
        sizes.cache_bytes = sizes.cache_bytes.saturating_mul(rank_count);

        let tokens_per_block = sizes.cache.block_size;
        // One more slot is kept for probes.
        let states = sizes.cache.states.and_then(|states| layout.states(states.slots + 1));
        let ranks = in_parallel(ranks, |mut model| {
            model.device.bind_to_thread();
            let mut kv = layout.alloc(&mut model.device, sizes.cache.device_blocks(), tokens_per_block, kv_type)?;
            if let Some(states) = states {
                model.device.alloc_states(&mut kv, states)?;
            }
            Ok::<_, DeviceError>(RankRunner { model, kv })
        })?;

        let LoadedRank { device, decoder, .. } = &ranks[0].model;
        let exchanged = kv_type.exchanged();
        let block_bytes = layout.block_bytes(device, tokens_per_block, exchanged)? * rank_count;
        let mut order = layout.export_order(D::KV_ORDER);
        let mut description = device.describe();
        let mut arithmetic = device.describe_arithmetic();
        if rank_count > 1 {
            order += &format!(", from each of {rank_count} ranks");
            description = format!("{rank_count} ranks of {description}");
            arithmetic += &format!(" with {} groups of experts", config.ep_size);
        }
        let kv_format = KvFormat {
            model: digest,
            precision: format!("quantization {:?}, KV in {exchanged}", config.quantization),
            layout: order,
            tokens_per_block,
            block_bytes: block_bytes * layout.group_count(),
        };
        let runner = ModelRunner {
            description,
            kv_description: format!("{arithmetic} {kv_type} {kv_format:?}"),
            memory_used: ranks.iter().map(|rank| rank.model.device.memory_used()).sum::<Result<_, _>>()?,
            weight_totals: decoder.weight_totals,
            can_defer_picks: device.supports(Operation::DeferredPicks),
            block_bytes,
            state_bytes: states.map(|states| states.slot_bytes() * rank_count),
            kv_format,
            rank_count,
            ranks: Ranks::start(ranks, connection, |rank| rank.model.device.bind_to_thread())?,
            adapter_slots: AdapterSlots::new(config.max_adapters()),
            is_awaited: VecDeque::new(),
            overlap: config.overlap,
        };
        Ok((runner, sizes))
    }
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
