//! The one way from a job to a reply, and the only caller of [`Executor::generate`].
//!
//! Whatever every request needs lives here, so that no route can forget it.

mod admission;
mod choice;
mod job;
mod memory;
mod plan;
mod pool;
mod prompt;
mod read_ahead;
mod reply;
mod sampling;
mod scores;
mod submit;
mod token_filter;
mod truncation;
mod watchdog;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::SelectAll;
use hilt_executor::{Class, Constraint, Executor, Iteration, Limits, Refusal, Request, Status};
use hilt_protocol::ApiError;
pub use hilt_protocol::reply::Part;

use self::admission::{Admission, at_most};
use self::choice::{Choice, Rules};
pub use self::job::{Job, Prompt, StopConditions};
pub(crate) use self::memory::MemoryBudget;
use self::plan::Plan;
use self::pool::{Lane, TextPool};
use self::prompt::{Bound, Echo, Encoded, Encoding, estimate_bytes, explain};
pub use self::reply::{Delta, Finish, Reply, ReplyToken, Usage};
pub(crate) use self::sampling::{GivenSampling, SamplingDefaults};
use self::scores::ScoreBudget;
use self::token_filter::TokenFilter;
use self::watchdog::Watchdog;
use crate::config::Settings;
use crate::grammar::{self, Compiler, Grammar};
use crate::model::ModelText;
use crate::telemetry::{Recorder, Telemetry};
use crate::text::Vocabulary;
use crate::transfer::{Leg, Transceiver};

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
        // The model cannot produce these, and an executor would refuse every request for them.
        text.eos_tokens.retain(|&token| (token as usize) < executor.limits().vocab_size);
        let (tokenizer, vocab_size) = (Arc::clone(&text.tokenizer), executor.limits().vocab_size);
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

    /// Admits a job that [`submit`](Self::submit) has completed, encodes its prompts, and hands them to the executor.
    async fn start(&self, mut job: Job, filter: Option<Arc<TokenFilter>>) -> Result<Reply, ApiError> {
        if let Some(error) = self.watchdog.error() {
            return Err(error);
        }
        let (place, choices) = (self.admission.admit(&job)?, job.prompts.len() * job.choices);
        let mut leg = Leg::of(self.transceiver.as_ref(), &mut job)?;
        job.return_perf_metrics |= self.telemetry.measures_all;
        let (pool, mut recorder) = match job.class {
            Class::Probe => (&self.probe_pool, None),
            _ => (&self.pool, Some(Recorder::new(Arc::clone(&self.telemetry), &job, choices))),
        };
        let limits = self.limits();
        let bound =
            if job.truncate_prompt.is_some() { self.counting_bound() } else { Bound::Context(limits.max_seq_len) };
        let how = Encoding { limits: self.admission.limits, bound, truncate: job.truncate_prompt, echo: job.echo };
        let rules = Arc::new(Rules::new(&job, &self.text.eos_tokens));
        let (per_prompt, skip_control_tokens) = (job.choices, job.skip_control_tokens);

        // All prompts are checked before any starts.
        let lane = Lane::for_input(estimate_bytes(&job.prompts, Lane::MAX_INPUT_BYTES));
        let (text, shared_rules) = (Arc::clone(&self.text), Arc::clone(&rules));
        let prepare = move || {
            // Raw prompts share one plan, whose grammar may be large.
            let mut raw_plan = None;
            let mut scores = ScoreBudget::new(how.limits.max_scores, choices);
            let prompts = std::mem::take(&mut job.prompts).into_iter().map(|prompt| {
                let prompt = text.encode(prompt, how)?;
                let mut request = request(&job, &prompt, &shared_rules);
                let room = limits.admit(&request).map_err(|refusal| explain(refusal, prompt.conversation.is_some()))?;
                scores.spend(&job, &mut request, room)?;
                let plan = match (&prompt.conversation, &raw_plan) {
                    (Some(_), _) => Plan::new(&job, &prompt, &text)?,
                    (None, Some(plan)) => Plan::clone(plan),
                    (None, None) => raw_plan.insert(Plan::new(&job, &prompt, &text)?).clone(),
                };
                Ok((request, plan, prompt.echo))
            });
            prompts.collect::<Result<Vec<_>, ApiError>>()
        };
        let filtered = |inner: Option<Constraint>| match &filter {
            Some(filter) => Some(filter.constrain(inner)),
            None => inner,
        };
        let unguided = filtered(None);
        let mut prompts = Vec::new();
        let mut previous: Option<(Arc<Grammar>, Option<Constraint>)> = None;
        for (mut request, Plan { parser, grammar, budget }, echo) in pool.run(lane, prepare).await?? {
            request.constraint = match (grammar, &previous) {
                (None, _) => unguided.clone(),
                // Prompts that share a plan share a constraint too, and with it one limit on memory.
                (Some(grammar), Some((last, constraint))) if Arc::ptr_eq(&grammar, last) => constraint.clone(),
                (Some(grammar), _) => {
                    let compiled = self.compiler.compile(Arc::clone(&grammar)).await?;
                    let constraint = filtered(Some(grammar::constraint(compiled, budget)?));
                    previous = Some((grammar, constraint.clone()));
                    constraint
                }
            };
            prompts.push((request, parser, echo));
        }

        if let Some(leg) = &mut leg {
            tokio::select! {
                () = leg.prepare(&mut prompts[0].0) => recorder.iter_mut().for_each(|recorder| recorder.link(leg.link())),
                error = self.watchdog.ended() => return Err(error),
            }
        }

        let (mut streams, arrival) = (SelectAll::new(), Instant::now());
        for (request, parser, echo) in &prompts {
            for choice in 0..per_prompt {
                let mut request = request.clone();
                request.sampling.choice = choice as u32;
                request.export_kv &= choice == 0;
                let generation = self.executor.generate(request).await.map_err(|refusal| explain(refusal, false))?;
                let choice = Choice::new(streams.len(), Arc::clone(&rules), parser(skip_control_tokens), echo.clone());
                streams.push(choice.stream(generation, Arc::clone(pool)));
            }
        }
        let prompt_tokens = prompts.iter().map(|(request, ..)| request.prompt.len()).sum();
        recorder.iter_mut().for_each(|recorder| recorder.start(arrival, prompt_tokens));
        let usage = Usage { prompt_tokens, ..Usage::default() };
        Ok(Reply { streams, choices, usage, recorder, watchdog: self.watchdog.clone(), leg, place, kept: None })
    }

    /// The token ids that a job with this prompt would be given.
    pub async fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, ApiError> {
        self.admission.check_prompt(&prompt)?;
        let (text, how) = (
            Arc::clone(&self.text),
            Encoding { limits: self.admission.limits, bound: self.counting_bound(), truncate: None, echo: false },
        );
        let bytes = estimate_bytes(std::slice::from_ref(&prompt), Lane::MAX_INPUT_BYTES);
        self.offload_sized(bytes, move || Ok(text.encode(prompt, how)?.tokens.to_vec())).await?
    }

    fn counting_bound(&self) -> Bound {
        Bound::Counting(self.admission.limits.max_counted_tokens.max(self.limits().max_seq_len))
    }

    /// The text that `tokens` spell, control tokens included.
    pub async fn detokenize(&self, tokens: Vec<u32>) -> Result<String, ApiError> {
        let vocab_size = self.limits().vocab_size;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(explain(Refusal::UnknownToken { field: "tokens", token, vocab_size }, false));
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

    /// The same for work on so many `bytes` of input. If they are many, it holds up no small request.
    pub(crate) async fn offload_sized<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.pool.run(Lane::for_input(bytes), work).await
    }

    /// The same for work of a few milliseconds, which then waits behind no prompt.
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

    /// Whether the engine has failed, or the pipeline has been cut off.
    pub(crate) fn has_stopped(&self) -> bool {
        self.watchdog.error().is_some() || self.executor.status().failure.is_some()
    }

    /// Ends every reply with an error, since the server is about to exit.
    pub(crate) fn cut_off(&self) {
        self.watchdog.shut_down();
        self.transceiver.iter().for_each(|transceiver| transceiver.clear());
    }

    /// Watches until the executor dies or hangs, and gives the cause. Every reply then ends with it.
    pub(crate) async fn watch(&self, stall_timeout: Duration) -> String {
        self.watchdog.watch(&*self.executor, stall_timeout).await
    }
}

fn request(job: &Job, prompt: &Encoded, rules: &Rules) -> Request {
    let mut request = Request::new(Arc::clone(&prompt.tokens));
    request.max_tokens = job.max_tokens.unwrap_or(usize::MAX);
    request.min_tokens = job.stop.min_tokens;
    request.stop_tokens = [&rules.stop_tokens[..], &rules.eos_tokens].concat();
    request.sampling = job.sampling.clone();
    request.sampling.seed = job.seed.unwrap_or_else(|| fastrand::u64(..));
    request.logprobs = job.logprobs;
    request.prompt_logprobs = job.logprobs.filter(|_| job.echo);
    request.cache_salt = job.cache_salt.clone();
    request.priority = job.priority;
    request.class = job.class;
    request.return_perf_metrics = job.return_perf_metrics;
    request
}
