//! Computes token masks on threads of their own, so that a slow grammar holds up only its own sequence.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::{Constraint, Guide, TokenMask};

type Job = Box<dyn FnOnce() + Send>;
type Outcome = Result<(Box<dyn Guide>, TokenMask), String>;

/// The threads end when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct GuidePool {
    jobs: Sender<Job>,
    vocab_size: usize,
}

impl GuidePool {
    pub(crate) fn new(vocab_size: usize) -> std::io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let jobs = Arc::new(Mutex::new(jobs));
        for index in 0..std::thread::available_parallelism().map_or(1, usize::from).clamp(4, 16) {
            let jobs = Arc::clone(&jobs);
            std::thread::Builder::new().name(format!("hilt-guide-{index}")).stack_size(16 << 20).spawn(move || {
                while let Some(job) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
                    // The sequence learns of a panic from its dropped channel.
                    let _ = catch_unwind(AssertUnwindSafe(job));
                }
            })?;
        }
        Ok(Self { jobs: sender, vocab_size })
    }

    fn run(&self, guide: impl FnOnce() -> Box<dyn Guide> + Send + 'static, token: Option<u32>) -> State {
        let (sender, outcome) = mpsc::channel();
        let vocab_size = self.vocab_size;
        let _ = self.jobs.send(Box::new(move || {
            let mut guide = guide();
            let mask = guide.next_mask(token).and_then(|mask| within_vocabulary(mask, vocab_size));
            let _ = sender.send(mask.map(|mask| (guide, mask)));
        }));
        State::Computing { outcome, is_late: false }
    }
}

/// The mask without any tokens that the model lacks. It is an error if none is left.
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

/// One sequence's guide, wherever it is at the moment.
pub(crate) struct Guided {
    pool: GuidePool,
    state: State,
}

enum State {
    /// A guide takes memory, so a request in the queue has none yet.
    Queued(Constraint),
    Computing {
        outcome: Receiver<Outcome>,
        is_late: bool,
    },
    Ready(Box<dyn Guide>, TokenMask),
    Failed(String),
}

impl Guided {
    pub(crate) fn new(constraint: Constraint, pool: GuidePool) -> Self {
        Self { pool, state: State::Queued(constraint) }
    }

    /// Whether the next mask is there. It is waited for until `deadline`, but only once.
    pub(crate) fn poll(&mut self, deadline: Instant) -> Result<bool, String> {
        if let State::Queued(constraint) = &self.state {
            let constraint = constraint.clone();
            self.state = self.pool.run(move || constraint.start(), None);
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
        self.state = self.pool.run(|| guide, Some(token));
    }

    fn take_state(&mut self) -> State {
        std::mem::replace(&mut self.state, State::Failed(String::new()))
    }
}

impl Drop for Guided {
    /// A guide's destructor is the caller's code too, and may be slow or panic, so it runs on the pool.
    fn drop(&mut self) {
        let state = self.take_state();
        let _ = self.pool.jobs.send(Box::new(move || drop(state)));
    }
}
