//! The engine for embedding models and rerankers. It is much simpler than the one that generates: batch, run, pool.
//!
//! | Part | Job |
//! |---|---|
//! | `worker` | The loop |
//! | `queue` | Decides which inputs a step computes. A step is ragged, with no padding, and may join many requests |
//! | `runner` | Runs a step on the device |

mod queue;
mod runner;
mod worker;

use std::path::Path;
use std::sync::Weak;
use std::sync::mpsc::{self, Sender};

use async_trait::async_trait;
use hilt_kernels::{Device, StepLimits};
use tokio::sync::oneshot;

use self::queue::StepSize;
use self::runner::PoolingRunner;
use self::worker::{Job, Worker};
use crate::engine::{SharedStats, spawn_engine_thread};
use crate::error::StartError;
use crate::model::PoolingModel;
use crate::{
    EngineConfig, Executor, Fallback, Generation, Iteration, Limits, Pooled, PoolingInfo, PoolingRequest, Refusal,
    Request, Status,
};

/// An embedding model or a reranker, running on a thread of its own, which ends when this is dropped.
pub struct PoolingEngine {
    limits: Limits,
    info: PoolingInfo,
    inbox: Sender<Job>,
    stats: SharedStats,
    liveness: Weak<()>,
}

impl PoolingEngine {
    /// Loads the model in `folder` onto `device`, and starts serving. Of the settings about KV and drafts, only the type of a decoder's
    /// KV counts.
    pub fn start<D: Device>(device: D, folder: &Path, config: &EngineConfig) -> Result<Self, StartError> {
        if config.tp_size > 1 {
            return Err(StartError::Config("tp_size must be 1 for an embedding model or a reranker".into()));
        }
        let mut model = PoolingModel::read(folder, config.task)?;
        let step_limits = step_limits(&model, config)?;
        let runner = PoolingRunner::load(device, &mut model, step_limits, config)?;
        let limits = Limits { max_seq_len: step_limits.context, vocab_size: model.vocab() };
        let info = PoolingInfo {
            task: model.task,
            dimensions: runner.head.dimensions(),
            is_normalized: runner.head.is_normalized(),
        };
        tracing::info!(
            "pooling engine on {}: quantization {:?}, inputs of up to {} tokens, {} outputs",
            runner.device.describe(),
            config.quantization,
            limits.max_seq_len,
            info.dimensions,
        );

        let largest_step =
            StepSize { inputs: step_limits.sequences, tokens: config.max_num_tokens.min(step_limits.rows) };
        let status = Status {
            max_batch_size: largest_step.inputs,
            max_num_tokens: largest_step.tokens,
            device_memory: runner.device.memory_used()?,
            ..Status::default()
        };
        let stats = SharedStats::new(status, config.max_iterations);
        let (inbox, receiver) = mpsc::channel();
        let worker = Worker::new(runner, largest_step, config, receiver, stats.clone());
        let (_, liveness) = spawn_engine_thread("hilt-pooling", || worker.run())?;
        Ok(Self { limits, info, inbox, stats, liveness })
    }

    /// Records in the engine's [`Status`] that it fell back from the preferred device or kernels.
    #[must_use]
    pub fn with_fallback(self, fallback: Option<Fallback>) -> Self {
        self.stats.lock().status.fallback = fallback;
        self
    }

    fn death(&self) -> Refusal {
        Refusal::Dead(self.stats.lock().status.failure.clone().unwrap_or_else(|| "its thread has ended".into()))
    }
}

/// What steps must have room for. An input is never cut into chunks, so a step can hold the longest.
pub(crate) fn step_limits(model: &PoolingModel, config: &EngineConfig) -> Result<StepLimits, StartError> {
    config.validate()?;
    let context = config.max_seq_len.unwrap_or(usize::MAX).min(model.max_len).min(EngineConfig::MAX_STEP_TOKENS);
    let rows = config.max_num_tokens.min(EngineConfig::MAX_STEP_TOKENS).max(context);
    // Nothing is picked, so no room is needed for logits.
    Ok(StepLimits {
        rows,
        sequences: config.max_batch_size.min(rows),
        context,
        heads: model.heads(),
        hidden: model.hidden(),
        vocab: 1,
    })
}

#[async_trait]
impl Executor for PoolingEngine {
    async fn generate(&self, _: Request) -> Result<Generation, Refusal> {
        Err(Refusal::WrongTask("generate text"))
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

    fn liveness(&self) -> Weak<()> {
        self.liveness.clone()
    }

    fn pooling(&self) -> Option<PoolingInfo> {
        Some(self.info)
    }

    async fn pool(&self, request: PoolingRequest) -> Result<Pooled, Refusal> {
        self.limits.admit_pooling(&request)?;
        let (answer_to, answer) = oneshot::channel();
        {
            // The lock is held while sending, so that the count is never behind the worker's.
            let mut stats = self.stats.lock();
            let inputs = request.inputs.len() as u64;
            if stats.status.failure.is_none() && self.inbox.send(Job::new(request, answer_to)).is_ok() {
                stats.requests_sent += inputs;
            } else {
                drop(stats);
                return Err(self.death());
            }
        }
        answer.await.map_err(|_| self.death())
    }
}
