//! Converts one choice's token events into deltas.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use hilt_executor::{Event, FinishReason, Generation, Logprobs, Token};
use hilt_protocol::reply::Part;
use hilt_protocol::{ApiError, ErrorKind};

use super::pool::{Lane, TextPool};
use super::prompt::Echo;
use super::{Delta, Finish, Job, ReplyToken};
use crate::format::{Ending, ReplyParser};
use crate::telemetry::PromptMeter;
use crate::text::{StopMatcher, StopStrings};

/// A backlog of events is processed in chunks of this size, since other streams wait for the same workers.
const MAX_EVENTS_AT_ONCE: usize = 256;

/// The output state of one choice. Its deltas depend only on its tokens, not on how they were batched or which worker
/// processed them.
pub(super) struct Choice {
    parser: Box<dyn ReplyParser>,
    stop_strings: StopMatcher,
    settings: Arc<ChoiceSettings>,
    /// The echoed prompt, until it has been sent.
    echo: Option<Arc<Echo>>,
    /// The cached prompt tokens counted so far. Set only for a prompt's first choice, so that they are counted once.
    cached_tokens: Option<usize>,
    prompt_meter: Option<PromptMeter>,
    /// How many of the prompt's tokens have been added to `prompt_meter`.
    metered_tokens: usize,
    generated: usize,
    text_len: usize,
    has_calls: bool,
    /// A stop condition can be met before the executor's `Finished` arrives. Tokens in between are dropped.
    finish: Option<Finish>,
    /// What the next delta will carry.
    pending: Delta,
}

/// What all the choices of a job share.
pub(super) struct ChoiceSettings {
    pub(super) eos_tokens: Vec<u32>,
    pub(super) stop_tokens: Vec<u32>,
    stop_strings: StopStrings,
    keep_stop: bool,
    min_tokens: usize,
    choices: usize,
    has_logprobs: bool,
    skip_reasoning: bool,
}

impl ChoiceSettings {
    pub(super) fn new(job: &Job, eos_tokens: &[u32]) -> Self {
        Self {
            eos_tokens: if job.stop.ignore_eos { Vec::new() } else { eos_tokens.to_vec() },
            stop_tokens: job.stop.tokens.clone(),
            stop_strings: job.stop.strings.clone().into(),
            keep_stop: job.stop.keep_stop,
            min_tokens: job.stop.min_tokens,
            choices: job.choices,
            has_logprobs: job.logprobs.is_some(),
            skip_reasoning: job.skip_reasoning,
        }
    }
}

impl Choice {
    pub(super) fn new(
        index: usize,
        settings: Arc<ChoiceSettings>,
        parser: Box<dyn ReplyParser>,
        echo: Option<Arc<Echo>>,
    ) -> Self {
        Self {
            parser,
            stop_strings: StopMatcher::new(settings.stop_strings.clone(), settings.keep_stop),
            echo,
            cached_tokens: index.is_multiple_of(settings.choices).then_some(0),
            prompt_meter: None,
            metered_tokens: 0,
            generated: 0,
            text_len: 0,
            has_calls: false,
            finish: None,
            pending: Delta { choice: index, ..Delta::default() },
            settings,
        }
    }

    pub(super) fn with_prompt_meter(self, prompt_meter: Option<PromptMeter>) -> Self {
        Self { prompt_meter, ..self }
    }

    /// Reads the generation on the text workers, as many events at a time as have piled up.
    pub(super) fn stream(
        self,
        generation: Generation,
        pool: Arc<TextPool>,
    ) -> BoxStream<'static, Result<Delta, ApiError>> {
        let batches = stream::unfold(Some((self, generation, pool)), |state| async {
            let (mut choice, mut generation, pool) = state?;
            let mut events = vec![generation.next().await?];
            while generation.has_event() && events.len() < MAX_EVENTS_AT_ONCE {
                // Tokio would make the task yield after every 128 events, and a job of many choices would fall behind.
                events.extend(tokio::task::unconstrained(generation.next()).await);
            }
            let read = pool.run(Lane::Output, move || {
                let mut deltas = Vec::with_capacity(events.len());
                for event in events {
                    choice.read(event, &mut deltas);
                }
                (choice, deltas)
            });
            match read.await {
                Ok((choice, mut deltas)) => {
                    for delta in deltas.iter_mut().flatten() {
                        delta.timeline = Some(generation.timeline());
                    }
                    if matches!(choice.finish, Some(Finish::StopString(_))) {
                        generation.stop();
                    }
                    Some((deltas, Some((choice, generation, pool))))
                }
                Err(error) => Some((vec![Err(error)], None)),
            }
        });
        batches.flat_map(stream::iter).boxed()
    }

    fn read(&mut self, event: Event, deltas: &mut Vec<Result<Delta, ApiError>>) {
        match event {
            Event::Scheduled { cached_tokens } => {
                self.count_cached(cached_tokens);
                self.meter_prompt(cached_tokens);
                let echo = if self.settings.has_logprobs { None } else { self.echo(Vec::new()) };
                // Send a delta even if it is empty, so that the metrics record the start if the client disconnects now.
                deltas.push(Ok(echo.unwrap_or_else(|| self.take_pending())));
            }
            Event::PromptProgress { tokens } => self.meter_prompt(tokens),
            Event::PromptLogprobs(scores) => deltas.extend(self.echo(scores).map(Ok)),
            Event::Tokens(tokens) => deltas.extend(tokens.into_iter().filter_map(|token| self.push(token)).map(Ok)),
            Event::Kv(blocks) => self.pending.kv = Some(blocks),
            Event::Finished(reason, metrics) => {
                self.count_cached(metrics.cached_tokens);
                self.pending.metrics = Some(Box::new(metrics));
                deltas.push(self.end(reason));
            }
            _ => {}
        }
    }

    /// Records prefill progress. `total` can decrease when a request is preempted and restarts its prompt.
    fn meter_prompt(&mut self, total: usize) {
        if let Some(meter) = &self.prompt_meter {
            meter.add(total.saturating_sub(self.metered_tokens));
            self.metered_tokens = total.max(self.metered_tokens);
        }
    }

    fn count_cached(&mut self, total: usize) {
        if let Some(counted) = &mut self.cached_tokens {
            self.pending.usage.cached_tokens += total.saturating_sub(*counted);
            *counted = total.max(*counted);
        }
    }

    fn echo(&mut self, scores: Vec<Logprobs>) -> Option<Delta> {
        let echo = self.echo.take()?;
        let mut scores = [None].into_iter().chain(scores.into_iter().map(Some));
        let tokens = echo.tokens.iter().map(|&(id, text_offset)| ReplyToken {
            id,
            text_offset,
            logprobs: scores.next().flatten(),
        });
        self.pending.tokens.extend(tokens);
        self.text_len = echo.text.chars().count();
        Part::Text(echo.text.clone()).append_to(&mut self.pending.parts);
        Some(self.take_pending())
    }

    /// Processes a token, and returns a delta if it produced any output.
    fn push(&mut self, Token { id, logprobs }: Token) -> Option<Delta> {
        if self.finish.is_some() {
            return None;
        }
        self.generated += 1;
        self.pending.usage.completion_tokens += 1;
        self.pending.tokens.push(ReplyToken { id, text_offset: self.text_len, logprobs });

        let ending = if self.settings.stop_tokens.contains(&id) {
            Some(Finish::StopToken(id))
        } else {
            self.settings.eos_tokens.contains(&id).then_some(Finish::Eos)
        };
        let mut parts = Vec::new();
        if ending.is_none() || self.settings.keep_stop {
            let was_reasoning = self.parser.is_reasoning();
            self.parser.push(id, &mut parts);
            self.pending.usage.reasoning_tokens += usize::from(was_reasoning && self.parser.is_reasoning());
        }
        self.emit(parts);
        self.finish = self.finish.take().or(ending);
        // The last token goes out with the finish reason, in the delta that `end` gives.
        if self.finish.is_some() || self.pending.parts.is_empty() {
            return None;
        }
        Some(self.take_pending())
    }

    /// Emits parts up to the first stop string. Stop strings apply only to text, not to reasoning or tool calls.
    fn emit(&mut self, parts: Vec<Part>) {
        for part in parts {
            if matches!(self.finish, Some(Finish::StopString(_))) {
                return;
            }
            if self.settings.skip_reasoning && matches!(part, Part::Reasoning(_)) {
                continue;
            }
            let Part::Text(text) = part else {
                self.has_calls |= matches!(part, Part::ToolCall { .. });
                Part::Text(self.stop_strings.flush()).append_to(&mut self.pending.parts);
                part.append_to(&mut self.pending.parts);
                continue;
            };
            self.text_len += text.chars().count();
            let (safe, stop) = self.stop_strings.push(&text, self.generated > self.settings.min_tokens);
            Part::Text(safe).append_to(&mut self.pending.parts);
            self.finish = stop.map(Finish::StopString).or(self.finish.take());
        }
    }

    fn end(&mut self, reason: FinishReason) -> Result<Delta, ApiError> {
        let mut parts = Vec::new();
        let ending = if self.finish == Some(Finish::Eos) { Ending::Finished } else { Ending::CutShort };
        self.parser.flush(ending, &mut parts);
        self.emit(parts);
        Part::Text(self.stop_strings.flush()).append_to(&mut self.pending.parts);
        self.pending.finish = Some(match (self.finish.clone(), reason) {
            (Some(Finish::Eos), _) if self.has_calls => Finish::ToolCalls,
            (Some(finish), _) => finish,
            (None, FinishReason::Length) => Finish::Length,
            (None, FinishReason::Unguidable(cause)) => return Err(ApiError::new(ErrorKind::Invalid, cause)),
            (None, FinishReason::Error(cause)) => {
                return Err(ApiError::internal(format!("generation failed: {cause}")));
            }
            (None, reason) => {
                return Err(ApiError::internal(format!("the executor ended a request without cause: {reason:?}")));
            }
        });
        Ok(self.take_pending())
    }

    fn take_pending(&mut self) -> Delta {
        let choice = self.pending.choice;
        std::mem::replace(&mut self.pending, Delta { choice, ..Delta::default() })
    }
}
