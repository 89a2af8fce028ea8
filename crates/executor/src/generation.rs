//! The channel between an executor and the caller of one request.

use tokio::sync::{mpsc, watch};

/// What happens to a request, in this order. One that ends early may skip to `Finished`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue.
    Scheduled {
        /// Prompt tokens found in the cache by then.
        cached_tokens: usize,
    },
    /// If asked for: the score of each prompt token but the first.
    PromptLogprobs(Vec<Logprobs>),
    /// New tokens. A stop token is sent like any other.
    Tokens(Vec<Token>),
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
    /// The likeliest tokens and theirs, best first.
    pub top: Vec<(u32, f32)>,
}

/// Why a request ended.
#[derive(Clone, Debug, PartialEq, Eq)]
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

/// What a request cost.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    /// Prompt tokens that came from the cache, including those that others computed while this one ran.
    pub cached_tokens: usize,
}

/// The caller's end of a request. Dropping it aborts the request.
#[derive(Debug)]
pub struct Generation {
    events: mpsc::UnboundedReceiver<Event>,
    stop: watch::Sender<bool>,
    finished: bool,
}

/// The executor's end of a request. Sending never blocks, so a slow caller cannot hold up a step.
#[derive(Debug)]
pub struct Publisher {
    events: mpsc::UnboundedSender<Event>,
    stop: watch::Receiver<bool>,
}

impl Generation {
    /// Makes both ends. The queue between them holds at most one request's tokens.
    pub fn channel() -> (Publisher, Self) {
        let (sender, events) = mpsc::unbounded_channel();
        let (stop, stopped) = watch::channel(false);
        (Publisher { events: sender, stop: stopped }, Self { events, stop, finished: false })
    }

    /// The next event, or `None` after `Finished`. If the executor dies, `Finished` still comes, as an error.
    pub async fn next(&mut self) -> Option<Event> {
        if self.finished {
            return None;
        }
        let event = self.events.recv().await.unwrap_or_else(|| {
            Event::Finished(
                FinishReason::Error("the engine stopped before the request ended".into()),
                Metrics::default(),
            )
        });
        self.finished = matches!(event, Event::Finished(..));
        Some(event)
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
        let _ = self.events.send(event);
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
