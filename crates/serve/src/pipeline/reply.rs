//! What the pipeline gives a route: a stream of deltas, which folds into whole choices.

use std::ops::AddAssign;

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, SelectAll};
use hilt_executor::{Drafts, KvBlocks, Logprobs, Metrics, Timeline};
use hilt_protocol::ApiError;
use hilt_protocol::reply::Part;

use super::admission::Place;
use super::memory::KeptReply;
use super::watchdog::Watchdog;
use crate::telemetry::{Recorder, RequestPerfMetrics};
use crate::transfer::Leg;

/// The reply to a job. Dropping it aborts every choice.
pub struct Reply {
    pub(super) streams: SelectAll<BoxStream<'static, Result<Delta, ApiError>>>,
    pub(super) choices: usize,
    pub(super) usage: Usage,
    /// A probe has none.
    pub(super) recorder: Option<Recorder>,
    pub(super) watchdog: Watchdog,
    /// Set if another worker does half of the job.
    pub(super) leg: Option<Leg>,
    pub(super) place: Option<Place>,
    /// Set if its reader keeps all of it in memory.
    pub(super) kept: Option<KeptReply>,
}

/// What is new in one choice, or a whole choice once folded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// The choice's index.
    pub choice: usize,
    /// Its new parts.
    pub parts: Vec<Part>,
    /// Its new tokens. Their text may come later, if it is being held back.
    pub tokens: Vec<ReplyToken>,
    /// Set in its last delta.
    pub finish: Option<Finish>,
    /// What this adds to the usage.
    pub(crate) usage: Usage,
    /// The choice's, as far as it has been read.
    pub(crate) timeline: Option<Timeline>,
    /// Set in its last delta.
    pub(crate) metrics: Option<Box<Metrics>>,
    /// The prompt's, in the last delta of a context worker's first choice.
    pub(crate) kv: Option<KvBlocks>,
}

/// A token of a reply, or of an echoed prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplyToken {
    /// Its id.
    pub id: u32,
    /// How many characters of the choice's text come before it.
    pub text_offset: usize,
    /// Its score, if asked for. A prompt's first token has none.
    pub logprobs: Option<Logprobs>,
}

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    Eos,
    /// The model ended it, and called tools.
    ToolCalls,
    /// One of the job's stop strings did.
    StopString(String),
    /// One of the job's stop tokens did.
    StopToken(u32),
    /// It reached `max_tokens` or the end of the context.
    Length,
}

/// Token counts. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens in the prompts.
    pub prompt_tokens: usize,
    /// Of those, how many came from the cache.
    pub cached_tokens: usize,
    /// Tokens generated, up to and including the one that ended each choice.
    pub completion_tokens: usize,
    /// Of those, how many were reasoning.
    pub reasoning_tokens: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.completion_tokens += other.completion_tokens;
        self.reasoning_tokens += other.reasoning_tokens;
    }
}

impl Reply {
    /// How many choices there are, over all prompts.
    pub fn choices(&self) -> usize {
        self.choices
    }

    /// The usage of the deltas given out so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The job's measurements, once its last delta has been given out.
    pub fn perf_metrics(&self) -> Option<&RequestPerfMetrics> {
        self.recorder.as_ref()?.perf_metrics()
    }

    /// Says that the reader keeps every delta, so that from now on they count against `max_buffered_mib`.
    pub(crate) fn keep_in_memory(&mut self) {
        self.kept = self.place.as_ref().map(Place::keep_reply);
    }

    /// The next delta of any choice. An error ends the reply, and aborts the other choices.
    pub async fn next(&mut self) -> Option<Result<Delta, ApiError>> {
        loop {
            match self.next_counted().await? {
                Ok(delta) if delta.parts.is_empty() && delta.tokens.is_empty() && delta.finish.is_none() => {}
                delta => return Some(delta),
            }
        }
    }

    async fn next_counted(&mut self) -> Option<Result<Delta, ApiError>> {
        let mut delta = tokio::select! {
            biased;
            delta = self.streams.next() => delta?,
            error = self.watchdog.ended() => Err(error),
        };
        if let (Some(kept), Ok(new)) = (&mut self.kept, &delta)
            && let Err(error) = kept.add(new)
        {
            delta = Err(error);
        }
        match &mut delta {
            Ok(delta) => {
                self.usage += delta.usage;
                self.leg.iter_mut().for_each(|leg| leg.observe(delta));
            }
            Err(_) => self.streams.clear(),
        }
        self.recorder.iter_mut().for_each(|recorder| recorder.observe(&delta));
        Some(delta)
    }

    /// Waits for the end, and folds each choice's deltas into one.
    pub async fn collect(mut self) -> Result<(Vec<Delta>, Usage), ApiError> {
        self.keep_in_memory();
        let mut choices: Vec<Delta> = (0..self.choices).map(|choice| Delta { choice, ..Delta::default() }).collect();
        while let Some(delta) = self.next().await.transpose()? {
            let whole = &mut choices[delta.choice];
            delta.parts.into_iter().for_each(|part| part.append_to(&mut whole.parts));
            whole.tokens.extend(delta.tokens);
            (whole.finish, whole.metrics) = (delta.finish, delta.metrics);
        }
        Ok((choices, self.usage))
    }
}

impl Delta {
    /// How the choice's drafts fared, once it has ended, if it had any.
    pub fn drafts(&self) -> Option<&Drafts> {
        self.metrics.as_ref().map(|metrics| &metrics.drafts).filter(|drafts| !drafts.drafted.is_empty())
    }

    /// The text among its parts.
    pub fn text(&self) -> String {
        self.parts.iter().map(|part| if let Part::Text(text) = part { text.as_str() } else { "" }).collect()
    }

    /// The reasoning among its parts.
    pub fn reasoning(&self) -> String {
        self.parts.iter().map(|part| if let Part::Reasoning(text) = part { text.as_str() } else { "" }).collect()
    }
}
