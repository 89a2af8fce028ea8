//! What an executor is asked to do.

use std::fmt::{Debug, Display};
use std::sync::Arc;

use crate::{Adapter, Constraint, Image, KvBlocks, Tenant};

/// The most alternatives that every device can list beside a token's score.
const MAX_LOGPROBS: usize = 20;

/// One sequence to continue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The prompt's token ids, shared between the choices of one prompt.
    pub prompt: Arc<[u32]>,
    /// The most tokens to generate. It is clamped to the room left in the context, and may be 0.
    pub max_tokens: usize,
    /// Stop tokens are banned until this many tokens have been generated.
    pub min_tokens: usize,
    /// Tokens that end the sequence, the model's EOS tokens included.
    pub stop_tokens: Vec<u32>,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Limits which tokens may be sampled. If it allows only stop tokens, it overrides `min_tokens`.
    pub constraint: Option<Constraint>,
    /// Whether to score generated tokens, and if so with how many of the likeliest tokens, up to 20.
    pub logprobs: Option<usize>,
    /// Like `logprobs`, for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    /// Cached KV is shared only between requests with equal salts.
    pub cache_salt: Option<String>,
    /// From 0 to 1, higher first, for executors that queue by priority.
    pub priority: f32,
    /// What kind of work this is.
    pub class: Class,
    /// The tenant that the request belongs to, for executors that schedule tenants fairly.
    pub tenant: Tenant,
    /// Whether its metrics are to include [`PerfMetrics`](crate::PerfMetrics).
    pub return_perf_metrics: bool,
    /// Whether to send [`Event::PromptProgress`](crate::Event::PromptProgress). An executor need not.
    pub report_prompt_progress: bool,
    /// Whether to send [`Event::Kv`](crate::Event::Kv). Only for an executor with a [`KvFormat`](crate::KvFormat).
    pub export_kv: bool,
    /// The KV that an executor with the same format exported for this prompt. These blocks count as cached.
    pub imported_kv: KvBlocks,
    /// The prompt's images, in order. Only for an executor that [takes them](crate::Executor::max_image_tokens).
    pub images: Vec<Image>,
    /// The LoRA adapter to run with, from the same executor's [`load_adapter`](crate::Executor::load_adapter).
    pub adapter: Option<Adapter>,
}

impl Request {
    /// The priority of a request that names none.
    pub const DEFAULT_PRIORITY: f32 = 0.5;
    /// A health probe of at most this many tokens, including its output, never waits behind other work.
    pub const PROBE_TOKENS: usize = 16;

    /// Continues `prompt` to the end of the context, with default settings.
    pub fn new(prompt: impl Into<Arc<[u32]>>) -> Self {
        Self {
            prompt: prompt.into(),
            max_tokens: usize::MAX,
            min_tokens: 0,
            stop_tokens: Vec::new(),
            sampling: Sampling::default(),
            constraint: None,
            logprobs: None,
            prompt_logprobs: None,
            cache_salt: None,
            priority: Self::DEFAULT_PRIORITY,
            class: Class::Interactive,
            tenant: Tenant::default(),
            return_perf_metrics: false,
            report_prompt_progress: false,
            export_kv: false,
            imported_kv: KvBlocks::default(),
            images: Vec::new(),
            adapter: None,
        }
    }

    /// Refuses a number that is out of its range. NaN is in no range.
    pub(crate) fn validate(&self) -> Result<(), Refusal> {
        let Sampling { temperature, repetition_penalty, .. } = self.sampling;
        require("temperature", temperature, temperature.is_finite() && temperature >= 0.0, "finite, and 0 or more")?;
        let is_positive = repetition_penalty.is_finite() && repetition_penalty > 0.0;
        require("repetition_penalty", repetition_penalty, is_positive, "finite, and above 0")?;

        let Sampling { top_p, min_p, presence_penalty, frequency_penalty, .. } = self.sampling;
        for (field, share) in [("top_p", top_p), ("min_p", min_p), ("priority", self.priority)] {
            require(field, share, (0.0..=1.0).contains(&share), "from 0 to 1")?;
        }
        for (field, penalty) in [("presence_penalty", presence_penalty), ("frequency_penalty", frequency_penalty)] {
            require(field, penalty, penalty.is_finite(), "finite")?;
        }
        for &(_, bias) in &self.sampling.logit_bias {
            require("logit_bias", bias, bias < f32::INFINITY, "finite, or -inf to ban a token")?;
        }
        for (field, count) in [("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)] {
            let count = count.unwrap_or(0);
            require(field, count, count <= MAX_LOGPROBS, format_args!("at most {MAX_LOGPROBS}"))?;
        }
        validate_tenant(&self.tenant)
    }
}

pub(crate) fn validate_tenant(&Tenant { weight, .. }: &Tenant) -> Result<(), Refusal> {
    require("tenant.weight", weight, weight.is_finite() && weight > 0.0, "finite, and above 0")
}

pub(crate) fn require(field: &'static str, value: impl Debug, holds: bool, range: impl Display) -> Result<(), Refusal> {
    if holds {
        return Ok(());
    }
    Err(Refusal::OutOfRange { field, rule: format!("must be {range}, not {value:?}") })
}

/// Kinds of work, in the order that they leave the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Class {
    /// A health check.
    Probe,
    /// A request that a user is waiting for.
    Interactive,
    /// A request that can wait for spare capacity.
    Background,
}

/// How tokens are drawn. The defaults sample the model's own distribution.
///
/// [`Limits::admit`](crate::Limits::admit) refuses a number that is not finite, or is outside the range given here.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 or more; 0 is greedy.
    pub temperature: f32,
    /// Keeps the fewest tokens that reach this share of the probability, from 0 to 1.
    pub top_p: f32,
    /// Keeps this many tokens; 0 keeps all.
    pub top_k: usize,
    /// Drops tokens less likely than this share of the likeliest one, from 0 to 1.
    pub min_p: f32,
    /// Scales down the logits of tokens in the prompt or the output. It is above 0, and 1 is off.
    pub repetition_penalty: f32,
    /// Subtracted from the logits of tokens in the output.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token is in the output.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits. Negative infinity is allowed, and bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// With `choice` and a token's position, this fixes the token's random draw.
    pub seed: u64,
    /// Which of a prompt's choices this is.
    pub choice: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
            choice: 0,
        }
    }
}

/// Why a request was not accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Refusal {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("a prompt of {prompt_tokens} tokens leaves no room in a context of {max_seq_len}")]
    PromptTooLong { prompt_tokens: usize, max_seq_len: usize },
    #[error("token id {token} is outside the vocabulary of {vocab_size} tokens")]
    UnknownToken { field: &'static str, token: u32, vocab_size: usize },
    #[error("`{field}` {rule}")]
    OutOfRange { field: &'static str, rule: String },
    #[error("the imported KV does not fit the prompt, or is in another format")]
    UnfitKv,
    #[error("an image does not fit the model: {0}")]
    UnfitImage(String),
    #[error("the adapter was not loaded for this model")]
    UnfitAdapter,
    #[error("the model cannot {0}")]
    WrongTask(&'static str),
    #[error("the engine has stopped: {0}")]
    Dead(String),
}
