//! The workloads of `hilt bench`, and running one of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::{Event, Executor, FinishReason, Request, Sampling};

/// Requests of random tokens, which no cache can help with, decoded greedily to their full length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// What `--only` calls it.
    pub name: &'static str,
    pub(super) clients: usize,
    pub(super) requests: usize,
    /// The length of the prefix that all prompts share, in tokens.
    pub(super) shared: usize,
    /// The length of the rest of each prompt, in tokens.
    pub(super) own: usize,
    pub(super) output: usize,
    pub(super) counts: Counted,
}

/// Which tokens count towards a workload's throughput.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Counted {
    /// The output tokens after each reply's first, timed from that first token.
    Decoded,
    Prompt,
    Output,
    All,
}

/// What one run of a workload took.
pub(super) struct Run {
    /// The duration that throughput is computed over, in seconds.
    pub(super) seconds: f64,
    pub(super) first_tokens: Vec<Duration>,
    /// The times between a reply's tokens.
    pub(super) gaps: Vec<Duration>,
}

impl Workload {
    /// The workloads on which Hilt is compared with other servers.
    pub const ALL: [Self; 5] = [
        Self { name: "decode", clients: 1, requests: 2, shared: 0, own: 32, output: 128, counts: Counted::Decoded },
        Self { name: "prefill", clients: 1, requests: 2, shared: 0, own: 1024, output: 1, counts: Counted::Prompt },
        Self { name: "batch", clients: 16, requests: 16, shared: 0, own: 64, output: 64, counts: Counted::Output },
        Self { name: "long", clients: 1, requests: 1, shared: 0, own: 4096, output: 64, counts: Counted::All },
        Self { name: "agents", clients: 8, requests: 16, shared: 1024, own: 32, output: 32, counts: Counted::Output },
    ];

    /// The length of each sequence at its end.
    pub(super) fn seq_len(&self) -> usize {
        self.shared + self.own + self.output
    }

    pub(super) fn counted_tokens(&self) -> usize {
        let each = match self.counts {
            Counted::Decoded => self.output - 1,
            Counted::Prompt => self.own,
            Counted::Output => self.output,
            Counted::All => self.own + self.output,
        };
        self.requests * each
    }

    /// Fails with the reason if a request is refused or ends early.
    pub(super) async fn run(&self, executor: &Arc<dyn Executor>, rng: &mut Rng) -> Result<Run, String> {
        let vocab = executor.limits().vocab_size as u32;
        let mut tokens = |count: usize| -> Vec<u32> { (0..count).map(|_| rng.u32(..vocab)).collect() };
        let shared = tokens(self.shared);
        let clients = Arc::new(Semaphore::new(self.clients));
        let started = Instant::now();
        let mut replies = JoinSet::new();
        for _ in 0..self.requests {
            let prompt = [&shared[..], &tokens(self.own)].concat();
            let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
            let request = Request { max_tokens: self.output, sampling, ..Request::new(prompt) };
            let client = Arc::clone(&clients).acquire_owned().await;
            let executor = Arc::clone(executor);
            replies.spawn(async move {
                let _client = client;
                token_times(&*executor, request).await
            });
        }

        let mut run = Run { seconds: 0.0, first_tokens: Vec::new(), gaps: Vec::new() };
        for times in replies.join_all().await {
            let times = times?;
            run.first_tokens.extend(times.first());
            run.gaps.extend(times.windows(2).map(|pair| pair[1] - pair[0]));
        }
        let counted = if self.counts == Counted::Decoded { run.gaps.iter().sum() } else { started.elapsed() };
        Ok(Run { seconds: counted.as_secs_f64(), ..run })
    }
}

/// How long after the request each of its tokens came.
async fn token_times(executor: &dyn Executor, request: Request) -> Result<Vec<Duration>, String> {
    let started = Instant::now();
    let mut generation = executor.generate(request).await.map_err(|refusal| refusal.to_string())?;
    let mut times = Vec::new();
    while let Some(event) = generation.next().await {
        match event {
            Event::Tokens(tokens) => times.extend(std::iter::repeat_n(started.elapsed(), tokens.len())),
            Event::Finished(FinishReason::Length, _) => {}
            Event::Finished(reason, _) => return Err(format!("a request ended early: {reason:?}")),
            _ => {}
        }
    }
    Ok(times)
}
