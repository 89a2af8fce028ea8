//! The engine: continuous batching over a paged, prefix-cached KV pool, on any device.

mod books;
mod config;
mod drafter;
mod fair_pool;
mod guide;
mod kv;
mod pacer;
mod sampler;
mod scheduler;
mod task;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use async_trait::async_trait;
use hilt_kernels::{Device, DeviceError};

use self::books::Shared;
pub use self::config::EngineConfig;
pub use self::drafter::NGram;
use self::guide::GuidePool;
use self::pacer::Pacer;
pub use self::scheduler::QueuePolicy;
use self::scheduler::{Capacity, Scheduler};
use self::task::Task;
use self::worker::Worker;
use crate::model::{Checkpoint, Decoder, LoadError, ModelConfig, Workspace};
use crate::{Executor, Fallback, Generation, Iteration, KvFormat, Limits, Refusal, Request, Status};

/// A model running on a thread of its own, which ends when this is dropped.
pub struct Engine {
    limits: Limits,
    kv_format: KvFormat,
    inbox: Sender<(Request, Task)>,
    shared: Arc<Shared>,
    guides: GuidePool,
    thread: JoinHandle<()>,
}

/// Why an engine could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The model's files are at fault.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The device is at fault.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The settings are at fault.
    #[error("{0}")]
    Config(String),
}

impl Engine {
    /// Loads the model in `folder` onto `device`, and starts serving.
    pub fn start<D: Device>(device: D, folder: &Path, config: &EngineConfig) -> Result<Self, StartError> {
        Self::load(device, &ModelConfig::read(folder)?, &Checkpoint::open(folder)?, config)
    }

    /// The same with random weights, which show a model's speed and need no files.
    pub fn with_random_weights<D: Device>(
        device: D,
        model: &ModelConfig,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        // Unless the embeddings outweigh what many layers add, all tokens end up alike and go to the same experts.
        Self::load(device, model, &Checkpoint::synthetic(1024.0), config)
    }

    /// Makes its [`Status`] say that it is not on the device or the kernels that were wanted.
    #[must_use]
    pub fn with_fallback(self, fallback: Option<Fallback>) -> Self {
        self.shared.books().status.fallback = fallback;
        self
    }

    /// Drops it, and waits until its thread has freed the device.
    pub fn shut_down(self) {
        drop(self.inbox);
        // The thread reports its own panics.
        let _ = self.thread.join();
    }

    fn load<D: Device>(
        mut device: D,
        model: &ModelConfig,
        checkpoint: &Checkpoint,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        let steps = config.step_limits(model)?;
        let decoder = Decoder::load(&mut device, model, checkpoint, config.quantization)?;
        let workspace = Workspace::new(&mut device, model, steps)?;
        let sizes = config.sizes(model, steps, &device)?;
        let (inbox, receiver) = mpsc::channel();
        let kv = device.alloc_kv(sizes.kv)?;
        let Capacity { max_batch_size, max_num_tokens, blocks, block_size, .. } = sizes.capacity;
        let kv_format = KvFormat {
            model: checkpoint.digest(model)?,
            precision: format!("quantization {:?}, KV in {:?}", config.quantization, sizes.kv.dtype),
            layout: D::KV_ORDER.into(),
            tokens_per_block: block_size,
            block_bytes: device.block_bytes(sizes.kv),
        };
        let status = Status {
            tokens_per_block: block_size,
            max_batch_size,
            max_num_tokens,
            device_memory: device.memory_used()?,
            ..Status::default()
        };
        let shared = Arc::new(Shared::new(status, config.max_iterations));
        let worker = Worker {
            workspace,
            kv,
            scheduler: Scheduler::new(sizes.capacity),
            pacer: Pacer::new(config.step_time, model.attention_cost()),
            speculation: config.speculation,
            cheap_rows: config.cheap_rows,
            mask_patience: Worker::<D>::MIN_PATIENCE,
            overlap: config.overlap,
            in_flight: None,
            inbox: receiver,
            shared: Arc::clone(&shared),
            decoder,
            device,
        };
        shared.report(&worker.scheduler);
        tracing::info!(
            "engine on {}: quantization {:?}, context {}, KV cache {} tokens in {:?}, up to {max_batch_size} sequences",
            worker.device.describe(),
            config.quantization,
            sizes.max_seq_len,
            blocks * block_size,
            sizes.kv.dtype,
        );
        let thread = std::thread::Builder::new().name("hilt-engine".into()).spawn(|| worker.run());
        let threads = thread.and_then(|thread| Ok((thread, GuidePool::new(model.vocab)?)));
        let (thread, guides) =
            threads.map_err(|error| DeviceError::Fault(format!("could not start the engine's threads: {error}")))?;
        Ok(Self {
            limits: Limits { max_seq_len: sizes.max_seq_len, vocab_size: model.vocab },
            kv_format,
            inbox,
            shared,
            guides,
            thread,
        })
    }
}

#[async_trait]
impl Executor for Engine {
    async fn generate(&self, mut request: Request) -> Result<Generation, Refusal> {
        request.max_tokens = self.limits.admit(&request)?;
        let (blocks, imported) = (self.kv_format.blocks_of(request.prompt.len()), &request.imported_kv.0);
        if imported.len() > blocks || imported.iter().any(|block| block.len() != self.kv_format.block_bytes) {
            return Err(Refusal::UnfitKv);
        }
        let (publisher, generation) = Generation::channel();
        let exported_blocks = if request.export_kv { blocks } else { 0 };
        let task = Task::new(&mut request, publisher, &self.guides, exported_blocks);
        let mut books = self.shared.books();
        if books.status.failure.is_some() || self.inbox.send((request, task)).is_err() {
            return Err(Refusal::Dead(books.status.failure.clone().unwrap_or_else(|| "its thread has ended".into())));
        }
        books.sent += 1;
        Ok(generation)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn status(&self) -> Status {
        self.shared.books().status()
    }

    fn take_iterations(&self) -> Vec<Iteration> {
        std::mem::take(&mut self.shared.books().iterations).into()
    }

    fn kv_format(&self) -> Option<KvFormat> {
        Some(self.kv_format.clone())
    }
}
