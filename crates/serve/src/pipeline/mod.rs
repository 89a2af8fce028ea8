//! The one way from a job to a reply, and the only caller of [`Executor::generate`].
//!
//! Whatever every request needs lives here, so that no route can forget it.

mod choice;
mod job;
mod plan;
mod pool;
mod prompt;
mod reply;

use std::num::NonZeroUsize;
use std::sync::Arc;

use futures_util::stream::SelectAll;
use hilt_executor::{Executor, Limits, Refusal, Request, Sampling, Status};
use hilt_protocol::ApiError;
pub use hilt_protocol::reply::Part;

use self::choice::{Choice, Rules};
pub use self::job::{Job, Prompt, StopConditions};
use self::plan::Plan;
use self::pool::{Lane, TextPool};
use self::prompt::{Echo, Encoded, Encoding, explain};
pub use self::reply::{Delta, Finish, Reply, ReplyToken, Usage};
use crate::grammar::{self, Compiler};
use crate::model::ModelText;
use crate::text::Vocabulary;

/// The most choices in a job, over all its prompts.
const MAX_CHOICES: usize = 2048;

/// Renders, generates, parses and counts, for every API.
pub struct Pipeline {
    executor: Arc<dyn Executor>,
    text: Arc<ModelText>,
    compiler: Arc<Compiler>,
    pool: Arc<TextPool>,
}

impl Pipeline {
    pub(crate) fn new(executor: Arc<dyn Executor>, mut text: ModelText, workers: NonZeroUsize) -> anyhow::Result<Self> {
        // The model cannot produce these, and an executor would refuse every request for them.
        text.eos_tokens.retain(|&token| (token as usize) < executor.limits().vocab_size);
        let compiler =
            Compiler::new(Arc::clone(&text.tokenizer), text.eos_tokens.clone(), executor.limits().vocab_size);
        Ok(Self {
            executor,
            text: Arc::new(text),
            compiler: Arc::new(compiler),
            pool: Arc::new(TextPool::new(workers)?),
        })
    }

    /// Starts a job. Whatever is wrong with it is found here, before a reply's headers are sent.
    pub async fn submit(&self, mut job: Job) -> Result<Reply, ApiError> {
        let choices = job.prompts.len().saturating_mul(job.choices);
        if !(1..=MAX_CHOICES).contains(&choices) {
            let cause = format!("the number of prompts times n must be from 1 to {MAX_CHOICES}, not {choices}");
            return Err(ApiError::invalid("prompt", cause));
        }
        let limits = self.limits();
        let how = Encoding { max_tokens: Some(limits.max_seq_len), truncate: job.truncate_prompt, echo: job.echo };
        let rules = Arc::new(Rules::new(&job, &self.text.eos_tokens));
        let (per_prompt, skip_control_tokens) = (job.choices, job.skip_control_tokens);

        // All prompts are checked before any starts.
        let (text, shared_rules) = (Arc::clone(&self.text), Arc::clone(&rules));
        let prepare = move || {
            let prompts = std::mem::take(&mut job.prompts).into_iter().map(|prompt| {
                let prompt = text.encode(prompt, how)?;
                let request = request(&job, &prompt, &shared_rules);
                limits.admit(&request).map_err(|refusal| explain(refusal, prompt.conversation.is_some()))?;
                Ok((request, Plan::new(&job, &prompt, &text)?, prompt.echo))
            });
            prompts.collect::<Result<Vec<_>, ApiError>>()
        };
        let mut prompts = Vec::new();
        for (mut request, Plan { parser, grammar, budget }, echo) in self.offload(prepare).await?? {
            if let Some(grammar) = grammar {
                request.constraint = Some(grammar::constraint(self.compiler.compile(grammar).await?, budget));
            }
            prompts.push((request, parser, echo));
        }

        let mut streams = SelectAll::new();
        for (request, parser, echo) in &prompts {
            for choice in 0..per_prompt {
                let mut request = request.clone();
                request.sampling.choice = choice as u32;
                let generation = self.executor.generate(request).await.map_err(|refusal| explain(refusal, false))?;
                let choice = Choice::new(streams.len(), Arc::clone(&rules), parser(skip_control_tokens), echo.clone());
                streams.push(choice.stream(generation, Arc::clone(&self.pool)));
            }
        }
        let prompt_tokens = prompts.iter().map(|(request, ..)| request.prompt.len()).sum();
        Ok(Reply { streams, choices, usage: Usage { prompt_tokens, ..Usage::default() } })
    }

    /// The token ids that a job with this prompt would be given.
    pub async fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, ApiError> {
        let text = Arc::clone(&self.text);
        self.offload(move || Ok(text.encode(prompt, Encoding::default())?.tokens.to_vec())).await?
    }

    /// The text that `tokens` spell, control tokens included.
    pub async fn detokenize(&self, tokens: Vec<u32>) -> Result<String, ApiError> {
        let vocab_size = self.limits().vocab_size;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(explain(Refusal::UnknownToken { field: "tokens", token, vocab_size }, false));
        }
        let text = Arc::clone(&self.text);
        self.offload(move || Echo::new(text.tokenizer.vocabulary(), &tokens, 0, None).text).await
    }

    /// Runs a route's own heavy work on the text workers.
    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
        self.pool.run(Lane::Input, work).await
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

    /// The executor's load and progress.
    pub fn status(&self) -> Status {
        self.executor.status()
    }
}

fn request(job: &Job, prompt: &Encoded, rules: &Rules) -> Request {
    Request {
        prompt: Arc::clone(&prompt.tokens),
        max_tokens: job.max_tokens.unwrap_or(usize::MAX),
        min_tokens: job.stop.min_tokens,
        stop_tokens: [&rules.stop_tokens[..], &rules.eos_tokens].concat(),
        sampling: Sampling { seed: job.seed.unwrap_or_else(|| fastrand::u64(..)), ..job.sampling.clone() },
        constraint: None,
        logprobs: job.logprobs,
        prompt_logprobs: job.logprobs.filter(|_| job.echo),
        cache_salt: job.cache_salt.clone(),
        priority: job.priority,
        class: job.class,
    }
}
