//! One request inside the engine: what it wants from each step, and what it tells its caller.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Instant;

use hilt_kernels::{DeviceError, Draw, Pick, Picked, Select};

use super::cache::SequenceKv;
use super::draft::UNKNOWN_TOKEN;
use super::guide::{GuidePool, GuideRunner};
use super::sampler::Sampler;
use super::scheduler::{Chunk, Sequence};
use super::speculation::{Computed, DraftInput, Draws, ModelCache, PendingDraws};
use crate::{
    Adapter, Drafts, Event, FinishReason, KvBlocks, Logprobs, Metrics, PerfMetrics, Publisher, Request, StepTime,
    Token, turns,
};

/// What the engine keeps about a request, besides what the scheduler does.
pub(crate) struct RequestState {
    publisher: Publisher,
    sampler: Sampler,
    guide: Option<GuideRunner>,
    max_tokens: usize,
    min_tokens: usize,
    /// Sorted, with no repeats.
    stop_tokens: Vec<u32>,
    logprobs: Option<usize>,
    /// Set if the request wants prompt logprobs, until they have been sent.
    prompt_scores: Option<PromptScores>,
    /// Whether [`Event::Scheduled`] has been sent.
    is_announced: bool,
    /// Set for as long as [`Event::PromptProgress`] is to be sent.
    reports_prompt_progress: bool,
    /// How many blocks to export when it ends.
    blocks_to_export: usize,
    cache_salt: Option<String>,
    adapter: Option<Adapter>,
    /// The device slot of the request's adapter in the step being planned.
    pub(crate) adapter_slot: Option<usize>,
    /// Whether the request should be offered a draft in its next step. With overlap, drafting usually means that the
    /// device idles or the sequence skips a step: see `speculation/pace.rs`.
    pub(crate) wants_draft: bool,
    /// The request's weight when several engines time-share one device. An engine uses the largest weight among its
    /// running requests.
    pub(crate) turn_weight: f32,
    drafts: Drafts,
    /// The timings of the request's steps, if the caller asked for performance metrics.
    steps: Option<Vec<StepTime>>,
    finish_reason: Option<FinishReason>,
}

struct PromptScores {
    /// How many of the likeliest tokens to list at each position.
    top: usize,
    /// One for each prompt token after the first, as far as they have been computed.
    scores: Vec<Logprobs>,
    /// How many scores have been requested from the device, including those of the step in flight.
    requested: usize,
}

/// The device gave no token for a pick.
struct FailedPick;

impl RequestState {
    /// `request.max_tokens` must fit the context. This takes the request's constraint out of it.
    pub(crate) fn new(
        request: &mut Request,
        publisher: Publisher,
        guides: &GuidePool,
        blocks_to_export: usize,
    ) -> Self {
        let mut stop_tokens = request.stop_tokens.clone();
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Self {
            publisher,
            sampler: Sampler::new(request),
            guide: request.constraint.take().map(|constraint| GuideRunner::new(constraint, guides.clone())),
            max_tokens: request.max_tokens,
            min_tokens: request.min_tokens,
            stop_tokens,
            logprobs: request.logprobs,
            prompt_scores: request.prompt_logprobs.map(|top| PromptScores { top, scores: Vec::new(), requested: 0 }),
            is_announced: false,
            reports_prompt_progress: request.report_prompt_progress,
            blocks_to_export,
            cache_salt: request.cache_salt.clone(),
            adapter: request.adapter.clone(),
            adapter_slot: None,
            wants_draft: true,
            turn_weight: turns::weight(request.class, request.priority),
            drafts: Drafts::default(),
            steps: request.return_perf_metrics.then(Vec::new),
            finish_reason: None,
        }
    }

    /// Returns true once the token mask for the next step is ready, or if none is needed. See [`GuideRunner::poll`].
    pub(crate) fn wait_for_mask(&mut self, deadline: Instant) -> bool {
        let Some(guide) = &mut self.guide else { return true };
        match guide.poll(deadline) {
            Ok(has_mask) => has_mask,
            Err(cause) => {
                self.finish_reason = Some(FinishReason::Unguidable(cause));
                false
            }
        }
    }

    /// Looks up the slot of the request's adapter, if it has one. Returns false if the adapter could not be loaded,
    /// which ends only this request.
    pub(crate) fn find_adapter(&mut self, slot_of: impl FnOnce(&Adapter) -> Result<usize, DeviceError>) -> bool {
        match self.adapter.as_ref().map(slot_of).transpose() {
            Ok(slot) => {
                self.adapter_slot = slot;
                true
            }
            Err(error) => {
                self.finish_reason = Some(FinishReason::Error(format!("the adapter could not be loaded: {error}")));
                false
            }
        }
    }

    pub(crate) fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    /// Whether the sampling parameters for a token cannot be prepared until the previous token is known.
    pub(crate) fn depends_on_last_token(&self) -> bool {
        self.is_guided() || self.sampler.has_penalties()
    }

    /// Whether the request has a finish reason of its own. Cancellation alone does not count.
    pub(crate) fn is_finished(&self) -> bool {
        self.finish_reason.is_some()
    }

    /// The sampling parameters for the token at `position`, which follows `generated` output tokens.
    fn draw(&self, sampler: &Sampler, position: usize, generated: usize) -> Draw {
        let mask = self.guide.as_ref().and_then(GuideRunner::mask);
        // A mask that allows only stop tokens overrides `min_tokens`. Otherwise no token could be sampled.
        let can_go_on = || mask.as_ref().is_none_or(|mask| mask.tokens().any(|token| !self.is_stop(token)));
        let banned = if generated < self.min_tokens && can_go_on() { &self.stop_tokens[..] } else { &[] };
        Draw { mask, ..sampler.draw(position, banned) }
    }

    fn is_stop(&self, token: u32) -> bool {
        self.stop_tokens.binary_search(&token).is_ok()
    }

    /// Takes note of a token that has joined the output.
    fn record_token(&mut self, token: u32) {
        self.sampler.record(token);
        if let Some(guide) = &mut self.guide {
            guide.advance(token);
        }
        if self.is_stop(token) {
            self.finish_reason = Some(FinishReason::StopToken);
        }
    }
}

impl Sequence<RequestState> {
    /// How many tokens of output it has.
    fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// Whether its caller has had a token, and is waiting for the next.
    pub(crate) fn is_streaming(&self) -> bool {
        self.generated() > 0 && !self.is_background()
    }

    /// Whether the chunk is the newest token of the output, and nothing more.
    pub(crate) fn is_decoding(&self, chunk: &Chunk) -> bool {
        self.generated() > 0 && chunk.positions.start + 1 == self.tokens.len()
    }

    /// Whether the sequence can join the next step before its current token, which the step in flight is sampling, is
    /// known.
    pub(crate) fn can_run_ahead(&self) -> bool {
        let goes_on = !self.state.is_finished() && self.generated() + 1 < self.state.max_tokens;
        // A guided row may have to be rolled back, which needs a second state slot. A health probe has only one.
        goes_on && !(self.state.is_guided() && self.has_probe_slot())
    }

    /// Whether sampling this chunk's last token must wait until the results of the step in flight have been read.
    pub(crate) fn must_defer_draw(&self, chunk: &Chunk) -> bool {
        let is_last_token_pending = self.pending_pick.is_some() || chunk.draft.pending_pick.is_some();
        is_last_token_pending && self.state.depends_on_last_token()
    }

    /// What a proposer needs, to guess up to `room` tokens for it.
    pub(crate) fn draft_input(&self, room: usize) -> DraftInput<'_> {
        // A guided sequence has no drafts, since its masks come one at a time.
        let may_draft = self.state.wants_draft && !self.state.is_guided() && self.generated() > 0;
        // A step produces one token more than the length of its draft.
        self.input_for(if may_draft { room.min(self.tokens_left() - 1) } else { 0 })
    }

    /// The proposer's input, as far as it is known, for the draft after the token in flight. `None` if the sequence
    /// will have no draft.
    pub(crate) fn next_draft_input(&self) -> Option<DraftInput<'_>> {
        let max_len = self.tokens_left().saturating_sub(2);
        let may_draft = !self.state.is_guided() && !self.state.is_finished() && !self.has_probe_slot();
        (may_draft && max_len > 0).then(|| self.input_for(max_len))
    }

    fn tokens_left(&self) -> usize {
        self.state.max_tokens - self.generated()
    }

    fn input_for(&self, max_len: usize) -> DraftInput<'_> {
        let tokens_left = self.tokens_left();
        let cache_salt = self.state.cache_salt.as_deref();
        let cache = (!self.was_preempted).then(|| ModelCache { kv: &self.kv, capacity: self.capacity() });
        DraftInput { id: self.arrival(), tokens: &self.tokens, max_len, tokens_left, cache_salt, draws: self, cache }
    }

    /// Describes the accepted part of a chunk that began at `first_row` of its step. Call it after the chunk's results
    /// have been taken.
    pub(crate) fn computed(&self, chunk: &Chunk, first_row: usize) -> Computed<'_> {
        // The newest token has not been computed, unless the step gave no token.
        let end = (self.tokens.len() - 1).clamp(chunk.positions.end, chunk.rows().end);
        let positions = chunk.positions.start..end;
        Computed { id: self.arrival(), tokens: &self.tokens, kv: &self.kv, positions, first_row, pending: None }
    }

    /// Like `computed`, for a chunk of the step in flight whose sampling picks are `draws`. `None` if its token was
    /// never sampled.
    pub(crate) fn computing<'a>(
        &'a self,
        chunk: &'a Chunk,
        first_row: usize,
        draws: Range<usize>,
    ) -> Option<Computed<'a>> {
        let next_draft = self.next_draft_input().filter(|_| self.state.wants_draft && !draws.is_empty());
        let has_tokens = chunk.positions.end <= self.tokens.len();
        has_tokens.then(|| Computed {
            id: self.arrival(),
            tokens: &self.tokens,
            kv: &self.kv,
            positions: chunk.rows(),
            first_row,
            pending: Some(PendingDraws { picks: draws, draft: &chunk.draft.tokens, next_draft }),
        })
    }

    /// Tells the caller that the request has left the queue, unless it has been told.
    pub(crate) fn announce(&mut self) {
        if !self.state.is_announced {
            self.state.is_announced = true;
            self.state.publisher.send(Event::Scheduled { cached_tokens: self.cached_tokens });
        }
    }

    /// Appends the picks that score the prompt, for a chunk that begins at `first_row` of the batch.
    ///
    /// The logits at one position are about the token at the next.
    pub(crate) fn add_prompt_picks(&mut self, chunk: &Chunk, first_row: usize, picks: &mut Vec<Pick>) {
        let Some(PromptScores { top, requested, .. }) = &mut self.state.prompt_scores else { return };
        // After a preemption, some of the chunk's positions have been scored already.
        for position in *requested..chunk.positions.end.min(self.prompt_len - 1) {
            let select = Select::Given(self.tokens[position + 1]);
            picks.push(Pick { row: first_row + position - chunk.positions.start, select, logprobs: Some(*top) });
            *requested += 1;
        }
    }

    /// Appends the picks that sample the sequence's next tokens, for a chunk that begins at `first_row` of the batch.
    pub(crate) fn add_draws(&self, chunk: &Chunk, first_row: usize, picks: &mut Vec<Pick>) {
        let state = &self.state;
        let row_of = |position: usize| first_row + position - chunk.positions.start;
        if chunk.positions.end < self.tokens.len() || state.max_tokens == 0 {
            return;
        }
        // Each row samples exactly as plain decoding would after generating the draft tokens before it.
        let mut sampler = Cow::Borrowed(&state.sampler);
        let mut guesses = chunk.draft.tokens.iter();
        for position in chunk.positions.end..=chunk.rows().end {
            let select = if position == chunk.rows().end && self.must_defer_draw(chunk) {
                // A placeholder for the deferred draw. If no draw replaces it, its result is dropped.
                Select::Given(0)
            } else {
                Select::Draw(state.draw(&sampler, position, position - self.prompt_len))
            };
            picks.push(Pick { row: row_of(position - 1), select, logprobs: state.logprobs });
            if let Some(&guess) = guesses.next() {
                sampler.to_mut().record(guess);
            }
        }
    }

    /// Takes the results of the picks that were added for this chunk. Gives how many draft tokens were right.
    pub(crate) fn take_results(&mut self, chunk: &Chunk, results: Vec<Option<Picked>>, time: StepTime) -> usize {
        self.was_preempted = false;
        if let Some(steps) = &mut self.state.steps {
            steps.push(time);
        }
        if self.state.reports_prompt_progress {
            let tokens = chunk.positions.end.min(self.prompt_len);
            self.state.publisher.send(Event::PromptProgress { tokens });
            self.state.reports_prompt_progress = tokens < self.prompt_len;
        }
        let mut tokens = results.into_iter().map(to_token);
        let accepted = self.take_prompt_scores(chunk, &mut tokens).and_then(|()| self.take_output(chunk, tokens));
        accepted.unwrap_or_else(|FailedPick| {
            let cause = "no token could be drawn: the model's logits are not finite, or every token is banned";
            self.state.finish_reason = Some(FinishReason::Error(cause.into()));
            0
        })
    }

    /// Collects the scores of the prompt's tokens, and sends them once the whole prompt has been computed.
    fn take_prompt_scores(
        &mut self,
        chunk: &Chunk,
        tokens: impl Iterator<Item = Result<Token, FailedPick>>,
    ) -> Result<(), FailedPick> {
        let Some(PromptScores { scores, .. }) = &mut self.state.prompt_scores else { return Ok(()) };
        let in_chunk = chunk.positions.end.min(self.prompt_len - 1).saturating_sub(scores.len());
        for token in tokens.take(in_chunk) {
            scores.extend(token?.logprobs);
        }
        if chunk.positions.end == self.tokens.len() {
            self.state.publisher.send(Event::PromptLogprobs(std::mem::take(scores)));
            self.state.prompt_scores = None;
        }
        Ok(())
    }

    /// Appends and sends the sampled tokens, up to the first that differs from the draft. Returns how many draft tokens
    /// were accepted.
    fn take_output(
        &mut self,
        chunk: &Chunk,
        tokens: impl Iterator<Item = Result<Token, FailedPick>>,
    ) -> Result<usize, FailedPick> {
        if chunk.positions.end < self.tokens.len() {
            return Ok(0);
        }
        let mut kept = Vec::new();
        for (index, token) in tokens.enumerate() {
            let id = kept.push_mut(token?).id;
            self.state.record_token(id);
            // The next row's input was this draft token, so that row's result is valid only if the draft token was
            // right.
            if self.state.is_finished() || chunk.draft.tokens.get(index) != Some(&id) {
                break;
            }
        }

        let accepted = kept.len().saturating_sub(1);
        self.state.drafts.record(chunk.draft.len(), accepted);
        self.tokens.extend(kept.iter().map(|token| token.id));
        if !kept.is_empty() {
            self.state.publisher.send(Event::Tokens(kept));
        }
        if self.generated() == self.state.max_tokens {
            self.state.finish_reason.get_or_insert(FinishReason::Length);
        }
        Ok(accepted)
    }

    /// Sends the prompt's KV, if the request asked for it and has just finished successfully. `read` copies the given
    /// number of blocks from the device.
    pub(crate) fn export_kv<E>(
        &self,
        read: impl FnOnce(&SequenceKv, usize) -> Result<Option<KvBlocks>, E>,
    ) -> Result<(), E> {
        let count = self.state.blocks_to_export;
        let ended_well = matches!(self.state.finish_reason, Some(FinishReason::Length | FinishReason::StopToken));
        // A sequence that was preempted while its last step ran has lost its blocks.
        if count == 0 || !ended_well || self.computed_blocks() < count || !self.has_prompts_kv() {
            return Ok(());
        }
        if let Some(blocks) = read(&self.kv, count)? {
            self.state.publisher.send(Event::Kv(blocks));
        }
        Ok(())
    }

    /// Whether it has finished or been cancelled.
    pub(crate) fn has_ended(&self) -> bool {
        self.state.is_finished() || self.state.publisher.is_cancelled()
    }

    /// Sends `Finished`, with the reason `otherwise` if the sequence has none of its own.
    pub(crate) fn finish(self, otherwise: FinishReason) {
        let RequestState { publisher, finish_reason, drafts, steps, .. } = self.state;
        let perf = steps.map(|steps| PerfMetrics { kv: self.kv.counts(), steps });
        let metrics = Metrics { cached_tokens: self.cached_tokens.min(self.prompt_len), drafts, perf };
        publisher.finish(finish_reason.unwrap_or(otherwise), metrics);
    }
}

impl Draws for Sequence<RequestState> {
    fn after(&self, guesses: &[u32]) -> Draw {
        let mut sampler = Cow::Borrowed(&self.state.sampler);
        for &guess in guesses.iter().filter(|&&guess| guess != UNKNOWN_TOKEN) {
            sampler.to_mut().record(guess);
        }
        self.state.draw(&sampler, self.tokens.len() + guesses.len(), self.generated() + guesses.len())
    }

    fn is_greedy(&self) -> bool {
        self.state.sampler.is_greedy()
    }

    fn is_stop(&self, token: u32) -> bool {
        self.state.is_stop(token)
    }
}

fn to_token(result: Option<Picked>) -> Result<Token, FailedPick> {
    let Picked { token, logprob, top } = result.ok_or(FailedPick)?;
    Ok(Token { id: token, logprobs: logprob.map(|logprob| Logprobs { logprob, top }) })
}
