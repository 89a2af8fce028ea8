//! What OpenAI's routes share: turning their options into a job, and framing their replies and streams.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::stream::{self, StreamExt};
use hilt_protocol::openai::chat::{ChatLogprob, TokenLogprob};
use hilt_protocol::openai::{
    self, CompletionTokensDetails, Envelope, ErrorBody, FinishReason, GenerationOptions, PromptTokensDetails,
    RequestedFormat, SpeculativeDecoding, Stop, StopReason, StreamOptions,
};
use serde::Serialize;

pub use super::error::OpenAiError;
use super::events::event;
use crate::pipeline::{Delta, Finish, Job, PartialSampling, Prompt, Reply, ReplyToken, StopConditions, Usage};
use crate::state::AppState;
use crate::text::Vocabulary;

/// The job that the shared request fields describe.
///
/// Sampling settings that the request leaves out get the model's defaults when the job is submitted, unless the route
/// has changed them by then.
pub fn job(prompts: Vec<Prompt>, options: &GenerationOptions) -> Job {
    let mut job = Job::new(prompts);
    let requested_sampling = PartialSampling::from(options);
    requested_sampling.apply_to(&mut job.sampling);
    job.sampling.logit_bias = options.logit_bias.clone().into_iter().flatten().collect();
    if let Some(requested) = &options.format {
        constrain(&mut job, requested);
    }
    Job {
        choices: options.n.unwrap_or(job.choices),
        truncate_prompt: options.truncate_prompt_tokens,
        truncates_history: options.truncates_history,
        requested_sampling: Some(requested_sampling),
        bad_words: options.bad_words.iter().flat_map(Stop::strings).cloned().collect(),
        allowed_tokens: options.allowed_token_ids.clone().unwrap_or_default(),
        seed: options.seed.map(|seed| seed as u64),
        max_tokens: options.max_tokens,
        stop: StopConditions {
            strings: options.stop_strings().cloned().collect(),
            tokens: options.stop_token_ids.clone().unwrap_or_default(),
            keep_stop: options.include_stop_str_in_output.unwrap_or(false),
            ignore_eos: options.ignore_eos.unwrap_or(false),
            min_tokens: options.min_tokens.unwrap_or(0),
        },
        skip_control_tokens: options.skip_special_tokens.unwrap_or(job.skip_control_tokens),
        skip_reasoning: options.include_reasoning == Some(false),
        cache_salt: options.cache_salt.clone(),
        priority: options.priority.unwrap_or(job.priority),
        lora_request: options.lora_request.clone(),
        handoff: options.handoff(),
        spellings: options.spellings.clone(),
        ..job
    }
}

/// Applies the requested format to a job. A conversation that already has its own format keeps it.
fn constrain(job: &mut Job, RequestedFormat { format, is_strict, .. }: &RequestedFormat) {
    job.raw_format = Some(format.clone());
    job.raw_format_is_strict = *is_strict;
    for prompt in &mut job.prompts {
        if let Prompt::Chat { conversation, .. } | Prompt::Rendered { conversation, .. } = prompt
            && conversation.response_format.is_none()
        {
            conversation.response_format = Some(format.clone());
            conversation.strict_format = *is_strict;
        }
    }
}

/// A delta's `finish_reason` and `stop_reason`.
pub(crate) fn reasons(delta: &Delta) -> (Option<FinishReason>, Option<StopReason>) {
    match &delta.finish {
        None => (None, None),
        Some(Finish::Length) => (Some(FinishReason::Length), None),
        Some(Finish::ToolCalls) => (Some(FinishReason::ToolCalls), None),
        Some(Finish::Eos) => (Some(FinishReason::Stop), None),
        Some(Finish::StopString(stop)) => (Some(FinishReason::Stop), Some(StopReason::String(stop.clone()))),
        Some(Finish::StopToken(token)) => (Some(FinishReason::Stop), Some(StopReason::Token(*token))),
    }
}

/// A delta's `speculative_decoding`.
pub(crate) fn speculation(state: &AppState, delta: &Delta) -> Option<SpeculativeDecoding> {
    let drafts = delta.drafts().filter(|_| state.settings.telemetry.per_request_spec_decode_stats)?;
    let num_spec_tokens = state.settings.engine.max_draft_len().unwrap_or(0);
    let (total_draft_tokens, total_accepted_draft_tokens) = drafts.totals();
    let num_spec_steps = drafts.drafted[0];
    // The number of steps in which at least `len` draft tokens were accepted.
    let at_least = |len: usize| if len == 0 { num_spec_steps } else { *drafts.accepted.get(len - 1).unwrap_or(&0) };
    Some(SpeculativeDecoding {
        acceptance_rate: total_accepted_draft_tokens as f64 / total_draft_tokens as f64,
        total_accepted_draft_tokens,
        total_draft_tokens,
        num_spec_steps,
        acceptance_histogram: (0..=num_spec_tokens).map(|len| at_least(len) - at_least(len + 1)).collect(),
        num_spec_tokens,
    })
}

/// A token's label in logprobs. A partial UTF-8 character is written in OpenAI's form: `bytes:\xe2\x80`.
pub(crate) fn token_label(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => bytes.iter().fold("bytes:".to_owned(), |label, byte| format!("{label}\\x{byte:02x}")),
    }
}

/// The scores of those tokens that have them.
pub(crate) fn logprobs(vocabulary: &Vocabulary, tokens: &[ReplyToken]) -> Vec<ChatLogprob> {
    let scored = |id: u32, logprob: f32| {
        let bytes = vocabulary.bytes(id);
        TokenLogprob { token: token_label(bytes), logprob: finite(logprob), bytes: bytes.to_vec() }
    };
    let scores = tokens.iter().filter_map(|token| {
        let scores = token.logprobs.as_ref()?;
        let top_logprobs = scores.top.iter().map(|&(id, logprob)| scored(id, logprob)).collect();
        Some(ChatLogprob { chosen: scored(token.id, scores.logprob), top_logprobs })
    });
    scores.collect()
}

/// Clamps a log-probability, since JSON cannot represent negative infinity.
pub(crate) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// Puts choices in the envelope that all chunks of a reply share.
pub(crate) struct Responder {
    state: Arc<AppState>,
    id: String,
    created: i64,
}

impl Responder {
    /// Creates a responder for a reply whose id starts with `prefix`.
    pub(crate) fn new(state: Arc<AppState>, prefix: &str) -> Self {
        Self { state, id: format!("{prefix}-{:032x}", fastrand::u128(..)), created: chrono::Utc::now().timestamp() }
    }

    /// Waits for the whole reply, and answers with one JSON body.
    pub(crate) async fn json<C: Serialize>(
        self,
        object: &'static str,
        reply: Reply,
        to_choice: impl Fn(Delta) -> C + Send + 'static,
    ) -> Result<Response, OpenAiError> {
        let (choices, usage) = reply.collect().await?;
        let state = Arc::clone(&self.state);
        // Scores for thousands of tokens come to megabytes, and so does the text of many long choices.
        let tokens = || choices.iter().flat_map(|choice| &choice.tokens);
        let is_large =
            tokens().nth(64 << 10).is_some() || tokens().filter(|token| token.logprobs.is_some()).count() > 256;
        let respond = move || {
            Json(self.envelope(object, choices.into_iter().map(to_choice).collect(), Some(usage))).into_response()
        };
        Ok(if is_large {
            state.pipeline.offload(respond).await?
        } else {
            state.pipeline.offload_briefly(respond).await?
        })
    }

    /// Answers with server-sent events: a chunk for each of `opening`, one for each delta, the usage if
    /// asked for, and `[DONE]`. A failure is an error event in place of the usage.
    pub(crate) fn stream<C: Serialize>(
        self,
        object: &'static str,
        options: Option<StreamOptions>,
        opening: Vec<C>,
        reply: Reply,
        to_choice: impl FnMut(Delta) -> C + Send + 'static,
    ) -> Response {
        let with_usage = options.is_some_and(|options| options.include_usage.unwrap_or(true));
        let continuous = with_usage && options.is_some_and(|options| options.continuous_usage_stats == Some(true));
        let keep_alive = KeepAlive::new().interval(self.state.settings.keep_alive).text("keep-alive");
        let chunk = move |choices: Vec<C>, usage: Option<Usage>| event(&self.envelope(object, choices, usage));

        let opening: Vec<_> =
            opening.into_iter().map(|choice| chunk(vec![choice], continuous.then(|| reply.usage()))).collect();
        let chunks = stream::unfold(Some((reply, to_choice, chunk)), move |state| async move {
            let (mut reply, mut to_choice, chunk) = state?;
            match reply.next().await {
                Some(Ok(delta)) => {
                    let usage = continuous.then(|| reply.usage());
                    let next_chunk = chunk(vec![to_choice(delta)], usage);
                    Some((next_chunk, Some((reply, to_choice, chunk))))
                }
                Some(Err(error)) => Some((event(&ErrorBody::from(error)), None)),
                None if with_usage => Some((chunk(Vec::new(), Some(reply.usage())), None)),
                None => None,
            }
        });
        let events = stream::iter(opening).chain(chunks).chain(stream::iter([Event::default().data("[DONE]")]));
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive).into_response()
    }

    fn envelope<C>(&self, object: &'static str, choices: Vec<C>, usage: Option<Usage>) -> Envelope<'_, C> {
        let usage =
            usage.map(|Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens }| openai::Usage {
                prompt_tokens,
                completion_tokens,
                total_tokens: prompt_tokens + completion_tokens,
                prompt_tokens_details: PromptTokensDetails { cached_tokens },
                completion_tokens_details: (reasoning_tokens > 0)
                    .then_some(CompletionTokensDetails { reasoning_tokens }),
            });
        Envelope { id: &self.id, object, created: self.created, model: &self.state.model_name, choices, usage }
    }
}
