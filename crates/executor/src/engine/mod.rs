//! The engine: continuous batching over a paged, prefix-cached KV pool, on any device.

mod config;
mod guide;
mod kv;
mod pacer;
mod sampler;
mod scheduler;
mod task;
mod worker;

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use hilt_kernels::{Cpu, Device, DeviceError, Dtype, Isa, check};

pub use self::config::EngineConfig;
use self::guide::GuidePool;
use self::pacer::Pacer;
pub use self::scheduler::QueuePolicy;
use self::scheduler::Scheduler;
use self::task::Task;
use self::worker::Worker;
use crate::model::{Checkpoint, Decoder, LoadError, ModelConfig, Workspace, check_synthetic_models};
use crate::{Executor, Generation, Limits, Refusal, Request, Status};

/// A model running on a thread of its own, which ends when this is dropped.
pub struct Engine {
    limits: Limits,
    inbox: Sender<(Request, Task)>,
    shared: Arc<Shared>,
    guides: GuidePool,
}

/// Why an engine could not start.
#[derive(Debug, thiserror::Error)]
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

/// What the engine's thread tells the others. The lock is never held across a step.
#[derive(Default)]
struct Shared(Mutex<Books>);

#[derive(Default)]
struct Books {
    status: Status,
    /// Requests put in the inbox. Those not yet `received` are waiting too, though `status` lacks them.
    sent: u64,
    received: u64,
}

impl Shared {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn report(&self, scheduler: &Scheduler<Task>) {
        let mut books = self.books();
        scheduler.report(&mut books.status);
        books.received = scheduler.arrivals();
    }
}

impl Engine {
    /// Loads the model in `folder` onto `device`, and starts serving.
    pub fn start<D: Device>(mut device: D, folder: &Path, config: &EngineConfig) -> Result<Self, StartError> {
        let model = ModelConfig::read(folder)?;
        let decoder = Decoder::load(&mut device, &model, &Checkpoint::open(folder)?)?;
        let steps = config.step_limits(&model)?;
        let workspace = Workspace::new(&mut device, &model, steps)?;
        let sizes = config.sizes(&model, steps, &device)?;
        let (inbox, receiver) = mpsc::channel();
        let shared = Arc::<Shared>::default();
        let worker = Worker {
            workspace,
            kv: device.alloc_kv(sizes.kv)?,
            scheduler: Scheduler::new(sizes.capacity),
            pacer: Pacer::new(config.step_time, model.attention_cost()),
            mask_patience: Worker::<D>::MIN_PATIENCE,
            inbox: receiver,
            shared: Arc::clone(&shared),
            decoder,
            device,
        };
        shared.report(&worker.scheduler);
        tracing::info!(
            "engine on {}: context {}, KV cache {} tokens in {:?}, up to {} sequences",
            worker.device.describe(),
            sizes.max_seq_len,
            sizes.kv.blocks * sizes.kv.tokens_per_block,
            sizes.kv.dtype,
            sizes.capacity.max_batch_size,
        );
        let thread = std::thread::Builder::new().name("hilt-engine".into()).spawn(|| worker.run());
        let guides = thread.and_then(|_| GuidePool::new());
        let guides =
            guides.map_err(|error| DeviceError::Fault(format!("could not start the engine's threads: {error}")))?;
        Ok(Self { limits: Limits { max_seq_len: sizes.max_seq_len, vocab_size: model.vocab }, inbox, shared, guides })
    }
}

#[async_trait]
impl Executor for Engine {
    async fn generate(&self, mut request: Request) -> Result<Generation, Refusal> {
        request.max_tokens = self.limits.admit(&request)?;
        let (publisher, generation) = Generation::channel();
        let task = Task::new(&request, publisher, &self.guides);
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
        let books = self.shared.books();
        Status { waiting: books.status.waiting + (books.sent - books.received) as usize, ..books.status.clone() }
    }
}

/// The fastest of `candidates` whose kernels agree with the reference on this processor.
pub fn select_cpu(candidates: &[Isa], threads: NonZeroUsize, kv_dtype: Dtype) -> Result<Cpu, StartError> {
    for &isa in candidates {
        let mut cpu = Cpu::new(isa, threads)?;
        match check::quick(&mut cpu, kv_dtype) {
            Ok(()) => return Ok(cpu),
            Err(check::CheckError::Device(error)) => return Err(error.into()),
            Err(mismatch) => {
                tracing::warn!("the {} kernels failed their check and are not used: {mismatch}", isa.name())
            }
        }
    }
    Err(DeviceError::Fault("no CPU kernels passed their check against the reference".into()).into())
}

/// The device's name, and how far its operations and whole synthetic models are from the reference.
pub fn check_device<D: Device>(device: &mut D, kv_dtype: Dtype) -> Result<(String, Vec<check::Finding>), StartError> {
    let findings = [check::survey(device, kv_dtype)?, check_synthetic_models(device, kv_dtype)?].concat();
    Ok((device.describe(), findings))
}
