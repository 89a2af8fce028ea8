//! What the server relies on in any [`Executor`].
//!
//! Call [`check`] from a test of your own. The executor must be idle, with a context of at least 256 tokens
//! and a vocabulary of at least 64. Nothing is assumed about what its model says.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use futures_util::future::try_join_all;
use hilt_executor::{
    Constraint, Event, Executor, FinishReason, Generation, Guide, Logprobs, Metrics, Refusal, Request, Sampling, Token,
    TokenMask,
};

use crate::{HANG, eventually, updated};

/// Everything that an executor reported for one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The scores of the prompt's tokens but the first, if they were sent.
    pub prompt_logprobs: Option<Vec<Logprobs>>,
    /// The generated tokens.
    pub tokens: Vec<Token>,
    /// The prompt's KV, if it was sent.
    pub kv: Option<hilt_executor::KvBlocks>,
    /// Why the request ended.
    pub reason: FinishReason,
    /// The request's measurements.
    pub metrics: Metrics,
}

impl Outcome {
    /// Reads a generation to its end, and fails if its events are out of order.
    pub async fn read(mut generation: Generation) -> anyhow::Result<Self> {
        let mut scheduled = false;
        let mut prompt_logprobs = None;
        let mut tokens = Vec::new();
        let mut kv = None;
        loop {
            let event = tokio::time::timeout(HANG, generation.next()).await.context("no event came")?;
            match event.expect("`Finished` comes before the end") {
                Event::Scheduled { .. } if !scheduled => scheduled = true,
                Event::PromptLogprobs(scores) if scheduled && tokens.is_empty() && prompt_logprobs.is_none() => {
                    prompt_logprobs = Some(scores);
                }
                Event::Tokens(new) if scheduled && !new.is_empty() => tokens.extend(new),
                Event::Kv(blocks) if scheduled && kv.is_none() => kv = Some(blocks),
                Event::Finished(reason, metrics) => {
                    return Ok(Self { prompt_logprobs, tokens, kv, reason, metrics });
                }
                event => bail!("{event:?} came out of order"),
            }
        }
    }

    /// Runs a request to its end.
    pub async fn of(executor: &dyn Executor, request: Request) -> anyhow::Result<Self> {
        Self::read(executor.generate(request).await?).await
    }

    /// The ids of the generated tokens.
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

/// Runs every check. The error names the first that failed; one that would wait for ever panics.
pub async fn check(executor: Arc<dyn Executor>) -> anyhow::Result<()> {
    let executor = &*executor;
    lengths(executor).await.context("lengths")?;
    refusals(executor).await.context("refusals")?;
    stop_tokens(executor).await.context("stop tokens")?;
    scores(executor).await.context("scores")?;
    perf_metrics(executor).await.context("perf metrics")?;
    seeds(executor).await.context("seeds")?;
    constraints(executor).await.context("constraints")?;
    cancellation(executor).await.context("cancellation")?;
    concurrency(executor).await.context("concurrency")?;
    let status = executor.status();
    ensure!(status.steps > 0 && status.failure.is_none(), "after all that work, the status is {status:?}");
    Ok(())
}

fn greedy(prompt_len: usize, max_tokens: usize) -> Request {
    let prompt: Vec<u32> = (0..prompt_len as u32).map(|position| position * 7 % 61).collect();
    updated!(Request {
        max_tokens,
        sampling: updated!(Sampling { temperature: 0.0, ..Sampling::default() }),
        ..Request::new(prompt)
    })
}

async fn lengths(executor: &dyn Executor) -> anyhow::Result<()> {
    let context = executor.limits().max_seq_len;
    for (prompt_len, max_tokens, expected) in [(1, 1, 1), (9, 20, 20), (9, 0, 0), (context - 3, usize::MAX, 3)] {
        let outcome = Outcome::of(executor, greedy(prompt_len, max_tokens)).await?;
        ensure!(
            outcome.tokens.len() == expected && outcome.reason == FinishReason::Length,
            "a prompt of {prompt_len} with max_tokens {max_tokens} gave {outcome:?}"
        );
        ensure!(outcome.metrics.cached_tokens <= prompt_len, "more tokens were cached than the prompt has");
    }
    Ok(())
}

async fn refusals(executor: &dyn Executor) -> anyhow::Result<()> {
    let limits = executor.limits();
    let refusal = async |request| executor.generate(request).await.err();
    ensure!(refusal(greedy(0, 1)).await == Some(Refusal::EmptyPrompt), "an empty prompt");
    let too_long = refusal(greedy(limits.max_seq_len, 1)).await;
    ensure!(matches!(too_long, Some(Refusal::PromptTooLong { .. })), "a prompt that fills the context");
    let unknown = refusal(Request::new([limits.vocab_size as u32])).await;
    ensure!(matches!(unknown, Some(Refusal::UnknownToken { .. })), "a token outside the vocabulary");
    Ok(())
}

async fn stop_tokens(executor: &dyn Executor) -> anyhow::Result<()> {
    let free = Outcome::of(executor, greedy(5, 8)).await?.ids();
    let request = updated!(Request { stop_tokens: vec![free[3]], ..greedy(5, 8) });
    let stopped = Outcome::of(executor, request.clone()).await?;
    ensure!(stopped.reason == FinishReason::StopToken, "it ended with {:?}", stopped.reason);
    let expected = free.split_inclusive(|&token| token == free[3]).next();
    ensure!(Some(stopped.ids().as_slice()) == expected, "{:?} is not {free:?} cut at its stop", stopped.ids());

    let held = Outcome::of(executor, updated!(Request { min_tokens: 6, ..request })).await?.ids();
    ensure!(held.len() > 6 && !held[..6].contains(&free[3]), "{held:?} breaks a min_tokens of 6");
    Ok(())
}

async fn scores(executor: &dyn Executor) -> anyhow::Result<()> {
    let plain = Outcome::of(executor, greedy(70, 4)).await?;
    let unasked = plain.prompt_logprobs.is_some() || plain.tokens.iter().any(|token| token.logprobs.is_some());
    ensure!(!unasked, "scores were sent unasked");

    // The prompt may be cached by now, and must still get all its logprobs.
    let outcome =
        Outcome::of(executor, updated!(Request { logprobs: Some(3), prompt_logprobs: Some(3), ..greedy(70, 4) }))
            .await?;
    let prompt = outcome.prompt_logprobs.context("the prompt was not scored")?;
    ensure!(prompt.len() == 69, "a prompt of 70 tokens got {} scores", prompt.len());
    for token in &outcome.tokens {
        let scores = token.logprobs.as_ref().context("a token was not scored")?;
        ensure!(scores.top.first() == Some(&(token.id, scores.logprob)), "the greedy {token:?} is not the likeliest");
    }
    for scores in prompt.iter().chain(outcome.tokens.iter().flat_map(|token| &token.logprobs)) {
        let is_sound = scores.top.len() == 3 && scores.top.is_sorted_by(|a, b| a.1 >= b.1);
        ensure!(is_sound && scores.logprob.is_finite() && scores.logprob <= 0.0, "{scores:?} is not sound");
    }
    Ok(())
}

async fn perf_metrics(executor: &dyn Executor) -> anyhow::Result<()> {
    for return_perf_metrics in [false, true] {
        let metrics = Outcome::of(executor, updated!(Request { return_perf_metrics, ..greedy(5, 3) })).await?.metrics;
        ensure!(metrics.perf.is_some() == return_perf_metrics, "{return_perf_metrics} gave {metrics:?}");
    }
    Ok(())
}

async fn seeds(executor: &dyn Executor) -> anyhow::Result<()> {
    let request =
        updated!(Request { sampling: updated!(Sampling { seed: 11, ..Sampling::default() }), ..greedy(5, 12) });
    let first = Outcome::of(executor, request.clone()).await?;
    let second = Outcome::of(executor, request).await?;
    ensure!(first.ids() == second.ids(), "one seed gave {:?} and then {:?}", first.ids(), second.ids());
    Ok(())
}

/// Allows only every third token from 40, and fails past 50.
struct EveryThirdToken;

impl Guide for EveryThirdToken {
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String> {
        let next = token.map_or(40, |token| token + 3);
        if next > 50 { Err("past the last token".into()) } else { Ok(TokenMask::from_iter([next])) }
    }
}

async fn constraints(executor: &dyn Executor) -> anyhow::Result<()> {
    let request = updated!(Request { constraint: Some(Constraint::new(|| EveryThirdToken)), ..greedy(5, 9) });
    let outcome = Outcome::of(executor, request.clone()).await?;
    let has_failed =
        matches!(&outcome.reason, FinishReason::Unguidable(cause) if cause.contains("past the last token"));
    ensure!(outcome.ids() == [40, 43, 46, 49] && has_failed, "a guide that fails after four tokens gave {outcome:?}");

    let outcome = Outcome::of(executor, updated!(Request { stop_tokens: vec![43], min_tokens: 5, ..request })).await?;
    ensure!(outcome.ids() == [40, 43], "where only a stop token is allowed, min_tokens gave {outcome:?}");
    Ok(())
}

async fn cancellation(executor: &dyn Executor) -> anyhow::Result<()> {
    let generation = executor.generate(greedy(5, usize::MAX)).await?;
    generation.stop();
    let outcome = Outcome::read(generation).await?;
    // A fast executor may reach the end of a short context before it notices.
    ensure!(matches!(outcome.reason, FinishReason::Stopped | FinishReason::Length), "`stop` gave {:?}", outcome.reason);

    for events in 0..3 {
        let mut generation = executor.generate(greedy(40, usize::MAX)).await?;
        for _ in 0..events {
            generation.next().await;
        }
    }
    eventually("dropped requests gave up their slots and blocks", || {
        let status = executor.status();
        (status.running, status.waiting, status.kv_blocks_used) == (0, 0, 0)
    })
    .await;
    Ok(())
}

async fn concurrency(executor: &dyn Executor) -> anyhow::Result<()> {
    // This generation is never read, which must not block the others.
    let unread = executor.generate(greedy(3, 100)).await?;
    let outcomes = try_join_all((1..=40).map(|len| Outcome::of(executor, greedy(3 * len, len)))).await?;
    for (outcome, len) in outcomes.iter().zip(1..) {
        ensure!(outcome.tokens.len() == len, "a request for {len} tokens got {}", outcome.tokens.len());
    }
    ensure!(Outcome::read(unread).await?.tokens.len() == 100, "a request that was read late lost tokens");
    Ok(())
}
