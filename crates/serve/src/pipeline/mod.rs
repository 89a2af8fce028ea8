//! The one way from a job to a reply, and the only caller of [`Executor::generate`].
//!
//! Whatever every request needs lives here, so that no route can forget it.

mod admission;
mod choice;
mod delta;
mod job;
mod logprob_budget;
mod memory;
mod plan;
mod pool;
mod prompt;
mod read_ahead;
mod reply;
mod sampling;
mod start;
mod submit;
mod token_filter;
mod transfer_role;
mod truncation;
mod watchdog;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use hilt_executor::{Executor, Iteration, Limits, Refusal, Status};
use hilt_protocol::ApiError;
pub use hilt_protocol::reply::Part;

use self::admission::{Admission, at_most};
pub use self::delta::{Delta, Finish, ReplyToken};
pub use self::job::{Job, Prompt, StopConditions};
use self::memory::MemoryBudget;
use self::pool::{Lane, TextPool};
use self::prompt::{Echo, EncodeOptions, TokenLimit, estimate_bytes, refusal_error};
pub use self::reply::Reply;
pub(crate) use self::sampling::{PartialSampling, SamplingDefaults};
use self::watchdog::Watchdog;
use crate::config::Settings;
use crate::grammar::Compiler;
use crate::model::ModelText;
use crate::telemetry::Telemetry;
pub use crate::telemetry::usage::Usage;
use crate::text::Vocabulary;
use crate::transfer::Transceiver;

/// Renders, generates, parses and counts, for every API.
pub struct Pipeline {
    executor: Arc<dyn Executor>,
    admission: Admission,
    text: Arc<ModelText>,
    compiler: Arc<Compiler>,
    pool: Arc<TextPool>,
    /// A worker for probes alone, so that none waits behind a long prompt.
    probe_pool: Arc<TextPool>,
    watchdog: Watchdog,
    pub(crate) sampling_defaults: SamplingDefaults,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) transceiver: Option<Arc<Transceiver>>,
}

impl Pipeline {
    pub(crate) fn new(
        executor: Arc<dyn Executor>,
        mut text: ModelText,
        settings: &Settings,
        telemetry: Arc<Telemetry>,
        transceiver: Option<Transceiver>,
    ) -> anyhow::Result<Self> {
        // The model cannot produce an EOS token beyond its vocabulary, and an executor would refuse requests that name
        // one.
        text.eos_tokens.retain(|&token| (token as usize) < executor.limits().vocab_size);
        let tokenizer = Arc::clone(&text.tokenizer);
        let vocab_size = executor.limits().vocab_size;
        let compiler = Compiler::new(tokenizer, text.eos_tokens.clone(), vocab_size, settings.limits.max_schema_bytes);
        Ok(Self {
            admission: Admission::new(settings, executor.status().max_batch_size),
            executor,
            text: Arc::new(text),
            compiler: Arc::new(compiler),
            pool: Arc::new(TextPool::new(settings.postprocess_workers)?),
            probe_pool: Arc::new(TextPool::new(NonZeroUsize::MIN)?),
            watchdog: Watchdog::default(),
            sampling_defaults: SamplingDefaults::default(),
            telemetry,
            transceiver: transceiver.map(Arc::new),
        })
    }

    /// The token ids that a job with this prompt would be given.
    pub async fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, ApiError> {
        self.admission.check_prompt(&prompt)?;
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

    /// What each token stands for.
    pub fn vocabulary(&self) -> &Vocabulary {
        self.text.tokenizer.vocabulary()
    }

    /// Whether the model has a chat format.
    pub fn can_chat(&self) -> bool {
        self.text.format.is_some()
    }

    /// The executor's limits.
    pub fn limits(&self) -> Limits {
        self.executor.limits()
    }

    /// The executor's load and progress. A hang counts as its failure.
    pub fn status(&self) -> Status {
        let mut status = self.executor.status();
        status.failure = self.watchdog.failure().or(status.failure);
        status
    }

    /// The executor's steps since the last call, if it keeps them.
    pub fn take_iterations(&self) -> Vec<Iteration> {
        self.executor.take_iterations()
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
        self.watchdog.error().is_some() || self.executor.status().failure.is_some()
    }

    /// Ends every reply with an error, since the server is about to exit.
    pub(crate) fn abort_all(&self) {
        self.watchdog.shut_down();
        if let Some(transceiver) = &self.transceiver {
            transceiver.clear();
        }
    }

    /// Waits until the executor has nothing more to write to its disk cache, or has stopped.
    pub(crate) async fn disk_cache_saved(&self) {
        const POLL_INTERVAL: Duration = Duration::from_millis(10);
        while self.executor.status().lower_tiers.unsaved > 0 && self.status().failure.is_none() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Watches until the executor dies or hangs, and gives the cause. Every reply then ends with it.
    pub(crate) async fn watch(&self, stall_timeout: Duration) -> String {
        self.watchdog.watch(&*self.executor, stall_timeout).await
    }
}
