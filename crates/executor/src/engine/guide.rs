//! Computes token masks on threads of their own, so that a slow grammar holds up only its own sequence.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use super::fair_pool::FairPool;
use crate::{Constraint, Guide, TokenMask};

type Outcome = Result<(Box<dyn Guide>, TokenMask), String>;

/// The threads end when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct GuidePool {
    threads: Arc<FairPool>,
    vocab_size: usize,
}

impl GuidePool {
    pub(crate) fn new(vocab_size: usize) -> std::io::Result<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).clamp(4, 16);
        Ok(Self { threads: Arc::new(FairPool::new("hilt-guide", threads)?), vocab_size })
    }
}

/// Removes the tokens outside the model's vocabulary from a mask. Fails if no token is left.
fn within_vocabulary(mut mask: TokenMask, vocab_size: usize) -> Result<TokenMask, String> {
    let bits = mask.0.len().saturating_mul(32);
    if (vocab_size..bits).any(|token| mask.0[token / 32] >> (token % 32) & 1 == 1) {
        mask = (0..vocab_size as u32).filter(|&token| mask.allows(token)).collect();
    }
    if mask.0.iter().all(|&word| word == 0) {
        return Err("its constraint allows no token of the vocabulary".into());
    }
    Ok(mask)
}

/// Runs one sequence's guide on the pool, one mask at a time.
pub(crate) struct GuideRunner {
    pool: GuidePool,
    /// The scheduling group in the pool. Sequences with the same constraint (the choices of one request) share a group.
    group: usize,
    /// A cancellation token: a queued mask is computed only if this still exists when its job starts.
    is_wanted: Arc<()>,
    state: State,
}

enum State {
    /// A queued request has no guide yet, since a guide takes memory.
    Queued(Constraint),
    Computing {
        outcome: Receiver<Outcome>,
        is_late: bool,
    },
    Ready(Box<dyn Guide>, TokenMask),
    Failed(String),
}

impl GuideRunner {
    pub(crate) fn new(constraint: Constraint, pool: GuidePool) -> Self {
        Self { pool, group: constraint.address(), is_wanted: Arc::new(()), state: State::Queued(constraint) }
    }

    fn compute(&self, guide: impl FnOnce() -> Box<dyn Guide> + Send + 'static, token: Option<u32>) -> State {
        let (sender, outcome) = mpsc::channel();
        let vocab_size = self.pool.vocab_size;
        let is_wanted = Arc::downgrade(&self.is_wanted);
        // If the job panics, its channel is dropped, which tells the sequence.
        self.pool.threads.run(self.group, move || {
            if is_wanted.strong_count() > 0 {
                let mut guide = guide();
                let mask = guide.next_mask(token).and_then(|mask| within_vocabulary(mask, vocab_size));
                let _ = sender.send(mask.map(|mask| (guide, mask)));
            }
        });
        State::Computing { outcome, is_late: false }
    }

    /// Whether the next mask is ready. Only the first call for each mask waits, until `deadline`.
    pub(crate) fn poll(&mut self, deadline: Instant) -> Result<bool, String> {
        if let State::Queued(constraint) = &self.state {
            let constraint = constraint.clone();
            self.state = self.compute(move || constraint.start(), None);
        }
        if let State::Computing { outcome, is_late } = &mut self.state {
            let patience =
                if *is_late { Default::default() } else { deadline.saturating_duration_since(Instant::now()) };
            *is_late = true;
            match outcome.recv_timeout(patience) {
                Ok(Ok((guide, mask))) => self.state = State::Ready(guide, mask),
                Ok(Err(cause)) => self.state = State::Failed(cause),
                Err(RecvTimeoutError::Disconnected) => self.state = State::Failed("its constraint panicked".into()),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        match &self.state {
            State::Failed(cause) => Err(cause.clone()),
            state => Ok(matches!(state, State::Ready(..))),
        }
    }

    pub(crate) fn mask(&self) -> Option<TokenMask> {
        if let State::Ready(_, mask) = &self.state { Some(mask.clone()) } else { None }
    }

    /// Starts on the mask that follows `token`.
    pub(crate) fn advance(&mut self, token: u32) {
        let State::Ready(guide, _) = self.take_state() else { unreachable!("a token is drawn only under a mask") };
        self.state = self.compute(|| guide, Some(token));
    }

    fn take_state(&mut self) -> State {
        std::mem::replace(&mut self.state, State::Failed(String::new()))
    }
}

impl Drop for GuideRunner {
    /// A guide's destructor is the caller's code too, and may be slow or panic, so it runs on the pool.
    fn drop(&mut self) {
        let state = self.take_state();
        self.pool.threads.run(self.group, move || drop(state));
    }
}
