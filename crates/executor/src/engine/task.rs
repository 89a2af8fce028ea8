//! One request inside the engine: what it wants from each step, and what it tells its caller.

use std::ops::Range;
use std::time::Instant;

use hilt_kernels::{Draw, Pick, Picked, Select};

use super::guide::{GuidePool, Guided};
use super::sampler::Sampler;
use super::scheduler::Sequence;
use crate::{Event, FinishReason, Logprobs, Metrics, Publisher, Request, Token};

pub(crate) struct Task {
    publisher: Publisher,
    sampler: Sampler,
    guided: Option<Guided>,
    prompt_len: usize,
    max_tokens: usize,
    min_tokens: usize,
    /// Sorted, with no repeats.
    stop_tokens: Vec<u32>,
    logprobs: Option<usize>,
    /// Until they are sent: how many likely tokens to list, and the scores so far.
    prompt_logprobs: Option<(usize, Vec<Logprobs>)>,
    announced: bool,
    finish: Option<FinishReason>,
}

impl Task {
    /// `request.max_tokens` must fit the context.
    pub(crate) fn new(request: &Request, publisher: Publisher, guides: &GuidePool) -> Self {
        let mut stop_tokens = request.stop_tokens.clone();
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Self {
            publisher,
            sampler: Sampler::new(request),
            guided: request.constraint.clone().map(|constraint| Guided::new(constraint, guides.clone())),
            prompt_len: request.prompt.len(),
            max_tokens: request.max_tokens,
            min_tokens: request.min_tokens,
            stop_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs.map(|top| (top, Vec::new())),
            announced: false,
            finish: None,
        }
    }

    /// Whether it can take part in a step, which it cannot without its mask. See [`Guided::poll`].
    pub(crate) fn is_ready(&mut self, deadline: Instant) -> bool {
        self.guided.as_mut().map_or(Ok(true), |guided| guided.poll(deadline)).unwrap_or_else(|cause| {
            self.finish = Some(FinishReason::Unguidable(cause));
            false
        })
    }
}

impl Sequence<Task> {
    /// Appends the picks for a chunk whose first row is `first_row`. The logits at one position are about the next.
    pub(crate) fn prepare(&mut self, positions: &Range<usize>, first_row: usize, picks: &mut Vec<Pick>) {
        let task = &mut self.owner;
        if !std::mem::replace(&mut task.announced, true) {
            task.publisher.send(Event::Scheduled { cached_tokens: self.cached_tokens });
        }
        let row = |position: usize| first_row + position - positions.start;
        if let Some((top, scores)) = &task.prompt_logprobs {
            // After a preemption, some of these positions have been scored already.
            picks.extend((scores.len()..positions.end.min(task.prompt_len - 1)).map(|position| Pick {
                row: row(position),
                select: Select::Given(self.tokens[position + 1]),
                logprobs: Some(*top),
            }));
        }
        if positions.end == self.tokens.len() && task.max_tokens > 0 {
            let too_short = self.tokens.len() - task.prompt_len < task.min_tokens;
            let mask = task.guided.as_ref().and_then(Guided::mask);
            let may_go_on = || {
                mask.as_ref()
                    .is_none_or(|mask| mask.tokens().any(|token| task.stop_tokens.binary_search(&token).is_err()))
            };
            let banned = if too_short && may_go_on() { &task.stop_tokens[..] } else { &[] };
            let draw = Draw { mask, ..task.sampler.draw(positions.end, banned) };
            picks.push(Pick { row: row(positions.end - 1), select: Select::Draw(draw), logprobs: task.logprobs });
        }
    }

    /// Takes the results of the picks that `prepare` made for this chunk.
    pub(crate) fn complete(&mut self, positions: &Range<usize>, picked: Vec<Option<Picked>>) {
        let task = &mut self.owner;
        let Some(picked) = picked.into_iter().collect::<Option<Vec<_>>>() else {
            let why = "no token could be drawn: the model's logits are not finite, or every token is banned";
            task.finish = Some(FinishReason::Error(why.into()));
            return;
        };
        let mut tokens = picked.into_iter().map(|Picked { token, logprob, top }| Token {
            id: token,
            logprobs: logprob.map(|logprob| Logprobs { logprob, top }),
        });

        if let Some((_, scores)) = &mut task.prompt_logprobs {
            let missing = task.prompt_len - 1 - scores.len();
            scores.extend(tokens.by_ref().take(missing).filter_map(|token| token.logprobs));
        }
        if positions.end < self.tokens.len() {
            return;
        }
        if let Some((_, scores)) = task.prompt_logprobs.take() {
            task.publisher.send(Event::PromptLogprobs(scores));
        }
        if let Some(token) = tokens.next() {
            self.tokens.push(token.id);
            task.sampler.record(token.id);
            task.guided = task.guided.take().map(|guided| guided.advance(token.id));
            task.finish = task.stop_tokens.binary_search(&token.id).is_ok().then_some(FinishReason::StopToken);
            task.publisher.send(Event::Tokens(vec![token]));
        }
        if self.tokens.len() - task.prompt_len == task.max_tokens {
            task.finish.get_or_insert(FinishReason::Length);
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.owner.finish.is_some() || self.owner.publisher.is_cancelled()
    }

    /// Sends `Finished`, with the reason `otherwise` if the sequence has none of its own.
    pub(crate) fn finish(self, otherwise: FinishReason) {
        let metrics = Metrics { cached_tokens: self.cached_tokens.min(self.owner.prompt_len) };
        self.owner.publisher.finish(self.owner.finish.unwrap_or(otherwise), metrics);
    }
}
