//! One request inside the engine: what it wants from each step, and what it tells its caller.

use std::borrow::Cow;
use std::time::Instant;

use hilt_kernels::{Draw, Pick, Picked, Select};

use super::drafter::NGram;
use super::guide::{GuidePool, Guided};
use super::sampler::Sampler;
use super::scheduler::{Chunk, Sequence};
use crate::{
    Drafts, Event, FinishReason, KvBlocks, Logprobs, Metrics, PerfMetrics, Publisher, Request, StepTime, Token,
};

pub(crate) struct Task {
    publisher: Publisher,
    sampler: Sampler,
    guided: Option<Guided>,
    max_tokens: usize,
    min_tokens: usize,
    /// Sorted, with no repeats.
    stop_tokens: Vec<u32>,
    logprobs: Option<usize>,
    /// Until they are sent: how many likely tokens to list, and the scores so far.
    prompt_logprobs: Option<(usize, Vec<Logprobs>)>,
    announced: bool,
    /// How many blocks to export when it ends.
    exported_blocks: usize,
    drafts: Drafts,
    /// Only if its caller wants them.
    steps: Option<Vec<StepTime>>,
    finish: Option<FinishReason>,
}

impl Task {
    /// `request.max_tokens` must fit the context. The task takes the request's constraint.
    pub(crate) fn new(request: &mut Request, publisher: Publisher, guides: &GuidePool, exported_blocks: usize) -> Self {
        let mut stop_tokens = request.stop_tokens.clone();
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Self {
            publisher,
            sampler: Sampler::new(request),
            guided: request.constraint.take().map(|constraint| Guided::new(constraint, guides.clone())),
            max_tokens: request.max_tokens,
            min_tokens: request.min_tokens,
            stop_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs.map(|top| (top, Vec::new())),
            announced: false,
            exported_blocks,
            drafts: Drafts::default(),
            steps: request.return_perf_metrics.then(Vec::new),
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

    /// Whether its picks in one step can be written before those of the last are read.
    pub(crate) fn can_run_ahead(&self) -> bool {
        self.guided.is_none() && self.prompt_logprobs.is_none() && !self.sampler.has_penalties()
    }

    /// Whether it has ended by itself, and not been cancelled.
    pub(crate) fn is_finished(&self) -> bool {
        self.finish.is_some()
    }

    /// The draw for the token at `position`, which `generated` tokens come before.
    fn draw(&self, sampler: &Sampler, position: usize, generated: usize) -> Draw {
        let mask = self.guided.as_ref().and_then(Guided::mask);
        let may_go_on = || mask.as_ref().is_none_or(|mask| mask.tokens().any(|token| !self.is_stop(token)));
        let banned = if generated < self.min_tokens && may_go_on() { &self.stop_tokens[..] } else { &[] };
        Draw { mask, ..sampler.draw(position, banned) }
    }

    fn is_stop(&self, token: u32) -> bool {
        self.stop_tokens.binary_search(&token).is_ok()
    }
}

impl Sequence<Task> {
    fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// Whether the chunk is the newest token of the output, and nothing more.
    pub(crate) fn is_decoding(&self, chunk: &Chunk) -> bool {
        self.generated() > 0 && chunk.positions.start + 1 == self.tokens.len()
    }

    /// Whether the token after the next is wanted, unless the next one stops it.
    pub(crate) fn outlasts_next_token(&self) -> bool {
        !self.owner.is_finished() && self.generated() + 1 < self.owner.max_tokens
    }

    /// Up to `room` guesses. A guided sequence has none, since its masks come one at a time.
    pub(crate) fn draft(&self, ngram: NGram, room: usize, crowding: usize) -> Vec<u32> {
        if self.owner.guided.is_some() || self.generated() == 0 {
            return Vec::new();
        }
        ngram.draft(&self.tokens, room.min(self.owner.max_tokens - self.generated() - 1), crowding)
    }

    /// Appends the picks for a chunk whose first row is `first_row`. The logits at one position are about the next.
    pub(crate) fn prepare(&mut self, chunk: &Chunk, first_row: usize, picks: &mut Vec<Pick>) {
        if !std::mem::replace(&mut self.owner.announced, true) {
            self.owner.publisher.send(Event::Scheduled { cached_tokens: self.cached_tokens });
        }
        let (task, positions) = (&self.owner, &chunk.positions);
        let row = |position: usize| first_row + position - positions.start;
        if let Some((top, scores)) = &task.prompt_logprobs {
            // After a preemption, some of these positions have been scored already.
            picks.extend((scores.len()..positions.end.min(self.prompt_len - 1)).map(|position| Pick {
                row: row(position),
                select: Select::Given(self.tokens[position + 1]),
                logprobs: Some(*top),
            }));
        }
        if positions.end < self.tokens.len() || task.max_tokens == 0 {
            return;
        }
        // Each row draws as plain decoding would, had it sampled the draft up to there.
        let mut sampler = Cow::Borrowed(&task.sampler);
        for (index, position) in (positions.end..=chunk.rows().end).enumerate() {
            let select = Select::Draw(task.draw(&sampler, position, position - self.prompt_len));
            picks.push(Pick { row: row(position - 1), select, logprobs: task.logprobs });
            chunk.draft.get(index).inspect(|&&guess| sampler.to_mut().record(guess));
        }
    }

    /// Takes the results of the picks that `prepare` made for this chunk. Gives how much of its draft was right.
    pub(crate) fn complete(&mut self, chunk: &Chunk, picked: Vec<Option<Picked>>, step: StepTime) -> usize {
        self.owner.steps.iter_mut().for_each(|steps| steps.push(step.clone()));
        let token = |Picked { token, logprob, top }| Token {
            id: token,
            logprobs: logprob.map(|logprob| Logprobs { logprob, top }),
        };
        let mut tokens = picked.into_iter().map(|picked| picked.map(token));
        self.take_prompt_scores(chunk, &mut tokens).and_then(|()| self.take_tokens(chunk, tokens)).unwrap_or_else(
            || {
                let why = "no token could be drawn: the model's logits are not finite, or every token is banned";
                self.owner.finish = Some(FinishReason::Error(why.into()));
                0
            },
        )
    }

    /// `None` if a pick failed.
    fn take_prompt_scores(&mut self, chunk: &Chunk, tokens: impl Iterator<Item = Option<Token>>) -> Option<()> {
        let task = &mut self.owner;
        if let Some((_, scores)) = &mut task.prompt_logprobs {
            for token in tokens.take(self.prompt_len - 1 - scores.len()) {
                scores.extend(token?.logprobs);
            }
        }
        if let Some((_, scores)) = task.prompt_logprobs.take_if(|_| chunk.positions.end == self.tokens.len()) {
            task.publisher.send(Event::PromptLogprobs(scores));
        }
        Some(())
    }

    /// Keeps tokens up to the first that is not the draft's. `None` if one of those picks failed.
    fn take_tokens(&mut self, chunk: &Chunk, tokens: impl Iterator<Item = Option<Token>>) -> Option<usize> {
        if chunk.positions.end < self.tokens.len() {
            return Some(0);
        }
        let (task, mut kept) = (&mut self.owner, Vec::new());
        for token in tokens {
            let (token, guess) = (token?, chunk.draft.get(kept.len()));
            let id = token.id;
            kept.push(token);
            task.sampler.record(id);
            if let Some(guided) = &mut task.guided {
                guided.advance(id);
            }
            task.finish = task.is_stop(id).then_some(FinishReason::StopToken);
            if task.finish.is_some() || guess != Some(&id) {
                break;
            }
        }
        let accepted = kept.len().saturating_sub(1);
        task.drafts.record(chunk.draft.len(), accepted);
        self.tokens.extend(kept.iter().map(|token| token.id));
        if !kept.is_empty() {
            task.publisher.send(Event::Tokens(kept));
        }
        if self.generated() == self.owner.max_tokens {
            self.owner.finish.get_or_insert(FinishReason::Length);
        }
        Some(accepted)
    }

    /// Sends the prompt's KV if that is wanted, once it has ended well and if it has not been preempted.
    pub(crate) fn export<E>(&self, mut read: impl FnMut(u32) -> Result<Vec<u8>, E>) -> Result<(), E> {
        let Task { exported_blocks: count @ 1.., finish: Some(FinishReason::Length | FinishReason::StopToken), .. } =
            self.owner
        else {
            return Ok(());
        };
        if let Some(blocks) = self.computed_blocks().get(..count) {
            let blocks = blocks.iter().map(|&block| read(block)).collect::<Result<Vec<_>, _>>()?;
            self.owner.publisher.send(Event::Kv(KvBlocks(blocks.into())));
        }
        Ok(())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.owner.is_finished() || self.owner.publisher.is_cancelled()
    }

    /// Sends `Finished`, with the reason `otherwise` if the sequence has none of its own.
    pub(crate) fn finish(self, otherwise: FinishReason) {
        let Task { publisher, finish, drafts, steps, .. } = self.owner;
        let perf = steps.map(|steps| PerfMetrics { kv: self.kv, steps });
        let metrics = Metrics { cached_tokens: self.cached_tokens.min(self.prompt_len), drafts, perf };
        publisher.finish(finish.unwrap_or(otherwise), metrics);
    }
}
