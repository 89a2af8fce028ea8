//! The channel between an executor and the caller of one request.

use std::time::Instant;

use tokio::sync::{mpsc, watch};

use crate::{KvBlocks, Metrics, Timeline};

/// What happens to a request, in this order. One that ends early may skip to `Finished`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The request has left the queue.
    Scheduled {
        /// Prompt tokens found in the cache by then.
        cached_tokens: usize,
    },
    /// If asked for: a step has computed more of the prompt.
    PromptProgress {
        /// How many of the prompt's tokens are done so far, including those from the cache.
        tokens: usize,
    },
    /// If asked for: the score of each prompt token but the first.
    PromptLogprobs(Vec<Logprobs>),
    /// New tokens. A stop token is sent like any other.
    Tokens(Vec<Token>),
    /// A copy of the prompt's KV blocks. It is sent if requested, unless the executor has already had to release them.
    Kv(KvBlocks),
    /// The last event, sent exactly once.
    Finished(FinishReason, Metrics),
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its score, if asked for.
    pub logprobs: Option<Logprobs>,
}

/// A token's score under the model's own distribution, before penalties, temperature and truncation.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token's log-probability.
    pub logprob: f32,
    /// The likeliest tokens and their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
}

/// Why a request ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// Its last token is one of its stop tokens.
    StopToken,
    /// It reached `max_tokens` or the end of the context.
    Length,
    /// The caller called [`Generation::stop`].
    Stopped,
    /// Its guide failed, which is the fault of the request.
    Unguidable(String),
    /// The executor failed it.
    Error(String),
}

/// The caller's end of a request. Dropping it aborts the request.
#[derive(Debug)]
pub struct Generation {
    events: mpsc::UnboundedReceiver<(Instant, Event)>,
    stop: watch::Sender<bool>,
    finished: bool,
    timeline: Timeline,
}

/// The executor's end of a request. Sending never blocks, so a slow caller cannot hold up a step.
#[derive(Debug)]
pub struct Publisher {
    events: mpsc::UnboundedSender<(Instant, Event)>,
    stop: watch::Receiver<bool>,
}

impl Generation {
    /// Makes both ends. The queue between them holds at most one request's tokens.
    pub fn channel() -> (Publisher, Self) {
        let (sender, events) = mpsc::unbounded_channel();
        let (stop, stopped) = watch::channel(false);
        let timeline = Timeline::new(Instant::now());
        (Publisher { events: sender, stop: stopped }, Self { events, stop, finished: false, timeline })
    }

    /// The next event, or `None` after `Finished`. If the executor dies, `Finished` still comes, as an error.
    pub async fn next(&mut self) -> Option<Event> {
        if self.finished {
            return None;
        }
        let (sent, event) = self.events.recv().await.unwrap_or_else(|| {
            let reason = FinishReason::Error("the engine stopped before the request ended".into());
            (Instant::now(), Event::Finished(reason, Metrics::default()))
        });
        match event {
            Event::Scheduled { .. } => self.timeline.first_scheduled = Some(sent),
            Event::PromptProgress { .. } | Event::PromptLogprobs(_) | Event::Kv(_) => {}
            Event::Tokens(_) => {
                self.timeline.first_token.get_or_insert(sent);
                self.timeline.last_token = Some(sent);
            }
            Event::Finished(..) => self.finished = true,
        }
        Some(event)
    }

    /// When the events read so far were sent. Reading them late does not change it.
    pub fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// Whether an event is waiting.
    pub fn has_event(&self) -> bool {
        !self.finished && !self.events.is_empty()
    }

    /// Asks for the request to end soon. More tokens may come, and then `Finished`.
    pub fn stop(&self) {
        self.stop.send_replace(true);
    }
}

impl Publisher {
    /// Sends any event but the last. If the caller has gone, the event is dropped.
    pub fn send(&self, event: Event) {
        let _ = self.events.send((Instant::now(), event));
    }

    /// Ends the request.
    pub fn finish(self, reason: FinishReason, metrics: Metrics) {
        self.send(Event::Finished(reason, metrics));
    }

    /// Whether the caller has stopped or dropped the request.
    pub fn is_cancelled(&self) -> bool {
        *self.stop.borrow() || self.events.is_closed()
    }

    /// Waits until the caller stops or drops the request.
    pub async fn cancelled(&mut self) {
        // An error means that the caller has gone, which is a cancellation too.
        let _ = self.stop.wait_for(|stop| *stop).await;
    }
}
