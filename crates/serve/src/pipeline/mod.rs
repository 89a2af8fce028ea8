//! The only path from a job to a reply, and the only caller of [`Executor::generate`] and [`Executor::pool`].
//!
//! Whatever every request needs lives here, so that no route can forget it.

mod adapters;
mod admission;
mod choice;
mod delta;
mod images;
mod job;
mod logprob_budget;
mod memory;
mod plan;
mod pool;
mod pooling;
mod prompt;
mod queue;
mod read_ahead;
mod reply;
mod sampling;
mod start;
mod submit;
mod tenancy;
mod token_filter;
mod transfer_role;
mod truncation;
mod watchdog;

use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hilt_executor::{Executor, Iteration, Limits, Refusal, Status};
pub use hilt_protocol::reply::Part;
use hilt_protocol::tokenize::TokenizerInfo;
use hilt_protocol::{ApiError, ErrorKind};

pub(crate) use self::adapters::Adapters;
use self::admission::{Admission, at_most};
pub use self::delta::{Delta, Finish, ReplyToken};
use self::images::ImageResources;
pub use self::job::{Job, Prompt, StopConditions};
use self::memory::MemoryBudget;
use self::pool::{Lane, TextPool};
pub(crate) use self::pooling::{Pair, PoolingJob, Scores, Source, Vectors};
use self::prompt::{Echo, EncodeOptions, TokenLimit, estimate_bytes, refusal_error};
pub use self::reply::Reply;
pub(crate) use self::sampling::{PartialSampling, SamplingDefaults};
use self::watchdog::Watchdog;
use crate::config::Settings;
use crate::grammar::Compiler;
use crate::lora::AdapterSource;
use crate::model::ModelText;
pub use crate::telemetry::usage::Usage;
use crate::telemetry::{Caller, Telemetry};
use crate::text::Vocabulary;
use crate::transfer::Transceiver;

/// What the pipelines of all a server's models share.
pub(crate) struct SharedResources {
    pool: Arc<TextPool>,
    probe_pool: Arc<TextPool>,
    memory: MemoryBudget,
    images: Arc<ImageResources>,
}

impl SharedResources {
    pub(crate) fn new(settings: &Settings) -> anyhow::Result<Self> {
        Ok(Self {
            pool: Arc::new(TextPool::new(settings.postprocess_workers)?),
            probe_pool: Arc::new(TextPool::new(NonZeroUsize::MIN)?),
            memory: MemoryBudget::new(settings.limits.max_buffered_bytes),
            images: Arc::new(ImageResources::new(settings)?),
        })
    }
}

/// Renders prompts, generates, parses replies and counts usage for one model, for every API. Clones refer to the same
/// model.
#[derive(Clone)]
pub struct Pipeline {
    /// A weak reference, so that a route that holds a pipeline indefinitely does not keep the model loaded.
    executor: Weak<dyn Executor>,
    limits: Limits,
    admission: Admission,
    text: Arc<ModelText>,
    compiler: Arc<Compiler>,
    pool: Arc<TextPool>,
    /// A dedicated worker for health probes, so that they never wait behind a long prompt.
    probe_pool: Arc<TextPool>,
    image_resources: Arc<ImageResources>,
    watchdog: Watchdog,
    /// Set if the model takes LoRA adapters.
    pub(crate) adapters: Option<Adapters>,
    /// The adapter that a request's `model` has picked.
    pub(crate) adapter: Option<Arc<AdapterSource>>,
    pub(crate) sampling_defaults: SamplingDefaults,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) transceiver: Option<Arc<Transceiver>>,
}

impl Pipeline {
    /// Creates a pipeline. Once the executor is dropped, the pipeline rejects every job.
    pub(crate) fn new(
        executor: Weak<dyn Executor>,
        mut text: ModelText,
        settings: &Settings,
        shared: &SharedResources,
        telemetry: Arc<Telemetry>,
        transceiver: Option<Transceiver>,
    ) -> Self {
        let loaded = executor.upgrade();
        let limits = loaded.as_ref().map_or(Limits { max_seq_len: 0, vocab_size: 0 }, |executor| executor.limits());
        // The model cannot produce an EOS token beyond its vocabulary, and an executor would refuse requests that name
        // one.
        text.eos_tokens.retain(|&token| (token as usize) < limits.vocab_size);
        let has_encoder = loaded.as_ref().is_some_and(|executor| executor.max_image_tokens().is_some());
        if !has_encoder && text.vision.take().is_some() {
            tracing::warn!("the executor has no vision encoder for this model, so it reads only text");
        }
        let tokenizer = Arc::clone(&text.tokenizer);
        let compiler =
            Compiler::new(tokenizer, text.eos_tokens.clone(), limits.vocab_size, settings.limits.max_schema_bytes);
        let slots = loaded.map_or(0, |executor| executor.status().max_batch_size);
        Self {
            executor,
            limits,
            admission: Admission::new(settings, slots, shared.memory.clone()),
            text: Arc::new(text),
            compiler: Arc::new(compiler),
            pool: Arc::clone(&shared.pool),
            probe_pool: Arc::clone(&shared.probe_pool),
            image_resources: Arc::clone(&shared.images),
            watchdog: Watchdog::default(),
            adapters: None,
            adapter: None,
            sampling_defaults: SamplingDefaults::default(),
            telemetry,
            transceiver: transceiver.map(Arc::new),
        }
    }

    /// The executor, unless it has stopped or its model has been unloaded.
    fn executor(&self) -> Result<Arc<dyn Executor>, ApiError> {
        if let Some(error) = self.watchdog.error() {
            return Err(error);
        }
        self.executor.upgrade().ok_or_else(|| ApiError::new(ErrorKind::Unavailable, "the model is not loaded"))
    }

    /// The token ids that a job with this prompt would be given.
    pub async fn tokenize(&self, mut prompt: Prompt) -> Result<Vec<u32>, ApiError> {
        self.admission.check_prompt(&prompt)?;
        self.load_images(&mut prompt, false, &Caller::current()).await?;
        let text = Arc::clone(&self.text);
        let options =
            EncodeOptions { limits: self.admission.limits, bound: self.counting_limit(), truncate: None, echo: false };
        let bytes = estimate_bytes(std::slice::from_ref(&prompt), Lane::MAX_INPUT_BYTES);
        self.offload_sized(bytes, move || Ok(text.encode(prompt, options)?.tokens.to_vec())).await?
    }

    fn counting_limit(&self) -> TokenLimit {
        TokenLimit::Counting(self.admission.limits.max_counted_tokens.max(self.limits().max_seq_len))
    }

    /// The text that `tokens` spell, control tokens included.
    pub async fn detokenize(&self, tokens: Vec<u32>) -> Result<String, ApiError> {
        let vocab_size = self.limits().vocab_size;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(refusal_error(Refusal::UnknownToken { field: "tokens", token, vocab_size }, false));
        }
        let max_bytes = self.admission.limits.max_prompt_bytes;
        at_most("tokens", "the bytes that they spell", self.spelled_bytes(&tokens), max_bytes, "max_prompt_mib")?;
        let text = Arc::clone(&self.text);
        self.offload_sized(size_of_val(&tokens[..]), move || {
            Echo::new(text.tokenizer.vocabulary(), &tokens, 0, None).text
        })
        .await
    }

    /// Runs a route's own heavy work on the text workers.
    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
        self.pool.run(Lane::Input, work).await
    }

    /// Like `offload`, for work on `bytes` of input. Large work has its own queue, so it delays no small request.
    pub(crate) async fn offload_sized<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.pool.run(Lane::for_input(bytes), work).await
    }

    /// Like `offload`, for work of a few milliseconds. It does not wait behind prompts.
    pub(crate) async fn offload_briefly<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.pool.run(Lane::Output, work).await
    }

    /// The model's table from token ids to bytes.
    pub fn vocabulary(&self) -> &Vocabulary {
        self.text.tokenizer.vocabulary()
    }

    pub(crate) fn tokenizer_info(&self) -> TokenizerInfo {
        TokenizerInfo {
            tokenizer_class: "PreTrainedTokenizerFast",
            model_max_length: self.limits.max_seq_len,
            chat_template: self.text.chat_template.clone(),
            named_tokens: self.text.named_tokens.clone(),
        }
    }

    /// Whether the model has a chat format.
    pub fn can_chat(&self) -> bool {
        self.text.format.is_some()
    }

    /// Whether the model takes images.
    pub fn can_see(&self) -> bool {
        self.text.vision.is_some()
    }

    /// The executor's limits.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The executor's load and progress. A hang counts as its failure.
    pub fn status(&self) -> Status {
        let mut status = self.executor.upgrade().map(|executor| executor.status()).unwrap_or_default();
        status.failure = self.watchdog.failure().or(status.failure);
        status
    }

    /// The executor's steps since the last call, if it keeps them.
    pub fn take_iterations(&self) -> Vec<Iteration> {
        self.executor.upgrade().map(|executor| executor.take_iterations()).unwrap_or_default()
    }

    /// The memory that all requests in flight may take together.
    pub(crate) fn memory(&self) -> MemoryBudget {
        self.admission.memory.clone()
    }

    /// Refuses a job with more prompts or choices than the limits allow, before it is built.
    pub(crate) fn check_choices(&self, prompts: usize, choices: usize) -> Result<(), ApiError> {
        self.admission.check_choices(prompts, choices).map(drop)
    }

    /// How many choices the executor runs at once.
    pub(crate) fn slots(&self) -> usize {
        self.admission.slots
    }

    /// Whether the engine has failed, or a shutdown has aborted all replies.
    pub(crate) fn has_stopped(&self) -> bool {
        self.watchdog.error().is_some() || self.status().failure.is_some()
    }

    /// Ends every reply with an error, since the server is about to exit or to unload the model.
    pub(crate) fn abort_all(&self) {
        self.watchdog.shut_down();
        if let Some(transceiver) = &self.transceiver {
            transceiver.clear();
        }
    }

    /// Waits until the executor has nothing more to write to its disk cache, or has stopped.
    pub(crate) async fn disk_cache_saved(&self) {
        const POLL_INTERVAL: Duration = Duration::from_millis(10);
        while self.status().lower_tiers.unsaved > 0 && self.status().failure.is_none() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits until the executor dies or hangs, and returns the cause, which then ends every reply. Returns `None` once
    /// the model has been unloaded.
    pub(crate) async fn watch(&self, stall_timeout: Duration) -> Option<String> {
        self.watchdog.watch(&self.executor, stall_timeout).await
    }
}
