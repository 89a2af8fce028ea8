//! The engine: continuous batching over a paged, prefix-cached KV pool, on any device.
//!
//! | Part | Job |
//! |---|---|
//! | `worker` | The loop: schedule a step, run it, publish its tokens |
//! | `scheduler` | Decides which tokens a step computes |
//! | `cache` | `KvManager`, which knows what fits in the KV pool and what can be reused |
//! | `offload` | Moves entries of the prefix cache to host memory and to the disk, and back |
//! | `speculation` | `Proposer`, which guesses draft tokens from earlier ones, with a draft model or with a draft head |
//! | `runner` | `ModelRunner`, which runs a scheduled step on the device, or on several at once |
//! | `image_encoder` | Runs the vision encoder between steps, and caches its outputs |
//! | `request_state` | A request's sampling, stopping and events |

mod adapter_slots;
mod cache;
mod config;
mod draft;
mod fair_pool;
mod guide;
mod image_encoder;
mod image_input;
mod lru;
mod offload;
mod prompt_images;
mod request_state;
mod runner;
mod sampler;
mod scheduler;
mod sizes;
mod speculation;
mod speculation_config;
mod stats;
mod step_budget;
mod step_cost;
#[cfg(test)]
mod tests;
mod worker;

use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use async_trait::async_trait;
use hilt_kernels::{Device, DeviceError, Operation};

use self::cache::KvManager;
pub(crate) use self::cache::{CacheLayout, KvType, StateConfig};
pub use self::config::{DiskCache, EngineConfig, LoraConfig, VisionConfig};
use self::guide::GuidePool;
use self::image_encoder::ImageEncoder;
use self::image_input::ImageInput;
use self::offload::{ModelFiles, Offloader, OpenedDisk};
use self::request_state::RequestState;
pub(crate) use self::runner::require_operations;
use self::runner::{Devices, LoadedModel};
pub use self::scheduler::QueuePolicy;
use self::scheduler::{Scheduler, SchedulerConfig};
use self::speculation::{DraftProposer, HeadProposer, Proposer, Vocabs};
pub use self::speculation_config::{DraftHead, DraftModel, NGram};
pub(crate) use self::stats::SharedStats;
use self::step_budget::StepBudget;
use self::worker::Worker;
use crate::error::StartError;
use crate::model::{self, AdapterReader, Checkpoint, HeadSpec, ModelConfig, ModelSpec, WeightTotals};
use crate::{Adapter, Executor, Fallback, Generation, Iteration, KvBlocks, KvFormat, Limits, Refusal, Request, Status};

/// The most that a draft model's KV pool takes of the memory that the weights leave.
const DRAFT_MEMORY_SHARE: f64 = 0.2;

/// A model running on a thread of its own, which ends when this is dropped.
pub struct Engine {
    limits: Limits,
    kv_format: KvFormat,
    /// How many blocks a recurrent state occupies in a KV export.
    state_blocks: usize,
    weight_totals: WeightTotals,
    /// Set if the engine supports LoRA adapters.
    adapters: Option<AdapterReader>,
    /// Set if the engine accepts images.
    images: Option<Arc<ImageInput>>,
    inbox: Sender<(Request, RequestState)>,
    stats: SharedStats,
    guides: GuidePool,
    thread: JoinHandle<()>,
    liveness: Weak<()>,
}

impl Engine {
    /// Loads the model in `folder` onto `device`, and starts serving. `folder` may also be a GGUF file.
    pub fn start<D: Device>(device: D, folder: &Path, config: &EngineConfig) -> Result<Self, StartError> {
        Self::start_on_ranks(vec![device], folder, config)
    }

    /// Like `start`, with the model divided among [`tp_size`](EngineConfig::tp_size) devices. Each device gets a
    /// thread.
    pub fn start_on_ranks<D: Device>(
        devices: Vec<D>,
        folder: &Path,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        let (model, checkpoint) = model::open(folder)?;
        let checkpoint = checkpoint.reporting_to(config.load_progress.as_ref());
        Self::load_with(devices, Some(folder), &model, &checkpoint, config, |proposer| proposer)
    }

    /// Like `start`, with random weights, to measure a model's speed without its files.
    pub fn with_random_weights<D: Device>(
        device: D,
        model: &ModelConfig,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        Self::with_random_weights_on_ranks(vec![device], model, config)
    }

    /// Like `with_random_weights`, on several devices.
    pub fn with_random_weights_on_ranks<D: Device>(
        devices: Vec<D>,
        model: &ModelConfig,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        if model.layers.is_empty() {
            return Err(StartError::Config("the model has no layers".into()));
        }
        // The embeddings are made large. Unless they outweigh what many random layers add, all tokens end up alike and
        // go to the same experts.
        Self::load_with(devices, None, &model.spec(), &Checkpoint::random(1024.0), config, |proposer| proposer)
    }

    /// Records in the engine's [`Status`] that it fell back from the preferred device or kernels.
    #[must_use]
    pub fn with_fallback(self, fallback: Option<Fallback>) -> Self {
        self.stats.lock().status.fallback = fallback;
        self
    }

    /// Drops the engine, and waits until its thread has freed the device.
    pub fn shut_down(self) {
        drop(self.inbox);
        // The thread reports its own panics.
        let _ = self.thread.join();
    }

    /// `path` is where the model's files are, if it has any. Any proposer is passed through `wrap`, so that tests can
    /// observe it.
    fn load_with<D: Device>(
        devices: Vec<D>,
        path: Option<&Path>,
        model: &ModelSpec,
        checkpoint: &Checkpoint,
        config: &EngineConfig,
        wrap: impl FnOnce(Box<dyn Proposer>) -> Box<dyn Proposer>,
    ) -> Result<Self, StartError> {
        // A draft model or a draft head that cannot be read is refused before the larger model loads.
        let head = config.draft_head.as_ref().map(|settings| open_head(settings, model, checkpoint)).transpose()?;
        let draft = config.draft_model.as_ref().map(|draft| model::open(&draft.path)).transpose()?;
        let disk_cache = config.disk_cache.as_ref().filter(|_| config.enable_block_reuse);
        let disk = disk_cache.map(OpenedDisk::open).transpose()?.flatten();
        config.validate()?;
        let devices = Devices::connect(devices, model, head.as_ref(), config)?;
        let (encoder, vision_checkpoint) =
            path.and_then(|path| ImageEncoder::load(devices.first(), path, model, config)).unzip();
        let images = encoder.as_ref().map(|encoder| encoder.input.clone());
        let whole_images = images.as_ref().filter(|images| images.keeps_images_whole());
        let config =
            &whole_images.map_or_else(|| config.clone(), |images| config.with_room_for_image(images.max_tokens));
        let model = &images.as_ref().map_or_else(|| model.clone(), |images| images.spec.apply_to(model));

        let loaded = LoadedModel::load(devices, model, checkpoint, head.as_ref(), config)?;
        let proposer = load_proposer(&loaded, draft, head, config)?.map(wrap);
        let kv_type = loaded.kv_type;
        let adapters = (config.lora.zip(loaded.adapter_targets()))
            .map(|(lora, targets)| AdapterReader::new(targets, path, lora.max_rank));
        let (runner, sizes) = loaded.with_kv_pool(config, 1.0)?;
        let state_blocks = sizes.cache.states.map_or(0, |states| states.exported_blocks);
        let weight_totals = runner.weight_totals;
        let kv_format = runner.kv_format().clone();
        let status = Status {
            tokens_per_block: sizes.cache.block_size,
            max_batch_size: sizes.scheduler.max_batch_size,
            max_num_tokens: sizes.scheduler.max_num_tokens,
            device_memory: runner.memory_used,
            cache_bytes: sizes.cache_bytes,
            ..Status::default()
        };
        tracing::info!(
            "engine on {}: quantization {:?}, context {}, KV cache {} tokens in {}, up to {} sequences",
            runner.description,
            config.quantization,
            sizes.max_seq_len,
            sizes.cache.blocks_per_group * sizes.cache.block_size,
            kv_type,
            sizes.scheduler.max_batch_size,
        );

        let stats = SharedStats::new(status, config.max_iterations);
        let (inbox, receiver) = mpsc::channel();
        let mut cache = KvManager::new(sizes.cache);
        let vision = images.as_ref().map(|images| &images.spec).zip(vision_checkpoint.as_ref());
        let weights = ModelFiles { decoder: (model, checkpoint), vision };
        let offloader = Offloader::start(config.host_cache_bytes, disk, weights, &runner, &mut cache)?;
        let scheduler =
            Scheduler::new(SchedulerConfig { keeps_images_whole: whole_images.is_some(), ..sizes.scheduler }, cache);
        let budget = StepBudget::new(config.step_time, config.streaming_step_time, model.attention_cost())
            .with_expert_usage(model.expert_usage());
        let worker = Worker::new(runner, scheduler, proposer, budget, config, receiver, stats.clone())
            .with_offloader(offloader)
            .with_image_encoder(encoder);
        let guides = GuidePool::new(model.vocab).map_err(no_thread)?;
        let (thread, liveness) = spawn_engine_thread("hilt-engine", || worker.run())?;
        let limits = Limits { max_seq_len: sizes.max_seq_len, vocab_size: model.vocab };
        Ok(Self {
            limits,
            kv_format,
            state_blocks,
            weight_totals,
            adapters,
            images,
            inbox,
            stats,
            guides,
            thread,
            liveness,
        })
    }

    pub(crate) fn weight_totals(&self) -> WeightTotals {
        self.weight_totals
    }
}

/// Spawns the engine's thread, and also returns the handle for [`Executor::liveness`].
pub(crate) fn spawn_engine_thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<(JoinHandle<()>, Weak<()>), DeviceError> {
    let alive = Arc::new(());
    let liveness = Arc::downgrade(&alive);
    let run = move || {
        work();
        drop(alive);
    };
    Ok((std::thread::Builder::new().name(name.into()).spawn(run).map_err(no_thread)?, liveness))
}

fn no_thread(error: std::io::Error) -> DeviceError {
    DeviceError::Fault(format!("could not start the engine's threads: {error}"))
}

fn open_head(settings: &DraftHead, model: &ModelSpec, checkpoint: &Checkpoint) -> Result<HeadSpec, StartError> {
    match &settings.eagle3_path {
        Some(folder) => Ok(HeadSpec::eagle3(folder, &settings.eagle3_layers_to_capture, model, checkpoint)?),
        None => HeadSpec::mtp(model, checkpoint),
    }
}

/// Loads the proposer of draft tokens for the `target` model, if speculation is on. `draft` and `head` are the draft
/// model and the draft head that `config` names.
fn load_proposer<D: Device>(
    target: &LoadedModel<D>,
    draft: Option<(ModelSpec, Checkpoint)>,
    head: Option<HeadSpec>,
    config: &EngineConfig,
) -> Result<Option<Box<dyn Proposer>>, StartError> {
    if let Some((settings, head)) = config.draft_head.as_ref().zip(head) {
        tracing::info!("draft head: {}, drafts of up to {} tokens", settings.method(), settings.max_draft_len);
        // Pipelining needs deferred picks: sampling with penalties depends on the last draft token, which is read only
        // after the step has begun.
        let is_pipelined = config.overlap && target.first_device().supports(Operation::DeferredPicks);
        return Ok(Some(Box::new(HeadProposer::new(settings, target.step_limits.vocab, head.vocab, is_pipelined))));
    }
    let Some((settings, (model, checkpoint))) = config.draft_model.as_ref().zip(draft) else {
        return Ok(config.speculation.map(|ngram| Box::new(ngram) as _));
    };
    let config = config.for_draft(settings, model.context, target.step_limits.context);
    let loaded = LoadedModel::load(Devices::alone(target.first_device().share()?), &model, &checkpoint, None, &config)?;
    let (runner, sizes) = loaded.with_kv_pool(&config, DRAFT_MEMORY_SHARE)?;
    tracing::info!(
        "draft model: quantization {:?}, context {}, drafts of up to {} tokens",
        config.quantization,
        sizes.max_seq_len,
        settings.max_draft_len,
    );
    let vocabs = Vocabs { draft: model.vocab, target: target.step_limits.vocab };
    Ok(Some(Box::new(DraftProposer::new(runner, sizes, settings, vocabs))))
}

#[async_trait]
impl Executor for Engine {
    async fn generate(&self, mut request: Request) -> Result<Generation, Refusal> {
        request.max_tokens = self.limits.admit(&request)?;
        let is_own = |adapter| self.adapters.as_ref().is_some_and(|reader| reader.has_read(adapter));
        if !request.adapter.as_ref().is_none_or(is_own) {
            return Err(Refusal::UnfitAdapter);
        }
        match &self.images {
            Some(images) => images.check(&request).map_err(Refusal::UnfitImage)?,
            None if request.images.is_empty() => {}
            None => return Err(Refusal::UnfitImage("the model reads only text".into())),
        }
        let prompt_blocks = self.kv_format.blocks_of(request.prompt.len());
        let imported = &request.imported_kv.0;
        let whole_export = prompt_blocks + self.state_blocks;
        if imported.len() > whole_export || imported.iter().any(|block| block.len() != self.kv_format.block_bytes) {
            return Err(Refusal::UnfitKv);
        }
        // KV blocks are useless without the recurrent state at their end.
        if self.state_blocks > 0 && imported.len() < whole_export {
            request.imported_kv = KvBlocks::default();
        }
        let (publisher, generation) = Generation::channel();
        let blocks_to_export = if request.export_kv { prompt_blocks } else { 0 };
        let state = RequestState::new(&mut request, publisher, &self.guides, blocks_to_export);

        // The lock is held while sending, so that a worker which fails sees every request that was accepted.
        let mut stats = self.stats.lock();
        if let Some(failure) = &stats.status.failure {
            return Err(Refusal::Dead(failure.clone()));
        }
        self.inbox.send((request, state)).map_err(|_| Refusal::Dead("its thread has ended".into()))?;
        stats.requests_sent += 1;
        Ok(generation)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn status(&self) -> Status {
        self.stats.lock().snapshot()
    }

    fn take_iterations(&self) -> Vec<Iteration> {
        std::mem::take(&mut self.stats.lock().iterations).into()
    }

    fn kv_format(&self) -> Option<KvFormat> {
        Some(self.kv_format.clone())
    }

    fn liveness(&self) -> Weak<()> {
        self.liveness.clone()
    }

    fn max_image_tokens(&self) -> Option<usize> {
        self.images.as_ref().map(|images| images.max_tokens)
    }

    fn load_adapter(&self, folder: &Path) -> Result<Adapter, StartError> {
        let disabled = || StartError::Config("the engine was started without LoRA".into());
        Ok(self.adapters.as_ref().ok_or_else(disabled)?.read(folder)?)
    }

    fn state_blocks(&self) -> usize {
        self.state_blocks
    }
}
