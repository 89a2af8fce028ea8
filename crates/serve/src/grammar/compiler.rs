//! Schedules grammar compilation and caches the results.
//!
//! llguidance cannot be interrupted while it compiles, and a pathological grammar keeps it busy for seconds. So
//! grammars wait in separate queues by size and kind, and a compilation that no request is waiting for is abandoned at
//! the next opportunity. Requests with the same grammar share one compilation.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use hilt_protocol::{ApiError, ErrorKind};
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use super::assemble::{Matchers, assemble};
use super::builder::{Grammar, Source};
use super::matcher::Matcher;
use super::schema::Strictness;
use super::vocabulary::TokenVocabulary;
use crate::text::Tokenizer;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The source sizes that separate the queues. Worst-case compile time grows with the size of the source.
const QUEUE_BYTES: [usize; 2] = [4 << 10, 64 << 10];
const THREADS_PER_QUEUE: usize = 4;
/// The largest grammars compile at a lower priority than the engine runs at.
const LARGE_GRAMMAR_NICENESS: i32 = 10;
const CACHED_GRAMMARS: usize = 128;
const CACHED_BYTES: usize = 128 << 20;
/// The memory limit for all compiled grammars together, including each request's own copy.
const MAX_LIVE_BYTES: usize = 1 << 30;
/// Grammars up to this size are exempt from `MAX_LIVE_BYTES`, so that a few large ones cannot block every ordinary
/// request.
const SMALL_BYTES: usize = 512 << 10;

type Digest = [u8; 32];
type Outcome = Result<Arc<Compiled>, ApiError>;

/// Compiles grammars for one vocabulary.
pub(crate) struct Compiler {
    tokenizer: Arc<Tokenizer>,
    eos_tokens: Vec<u32>,
    vocab_size: usize,
    max_source_bytes: usize,
    /// Made on first use, since it takes a second for a large vocabulary.
    vocabulary: OnceLock<Result<Arc<TokenVocabulary>, String>>,
    /// For each size, one queue for grammars that have only schemas without patterns, and one for the others.
    queues: [[Arc<Semaphore>; 2]; QUEUE_BYTES.len() + 1],
    state: Mutex<State>,
    live_bytes: Arc<AtomicUsize>,
}

#[derive(Default)]
struct State {
    /// Each request that waits for a compilation holds a receiver.
    pending: HashMap<Digest, watch::Sender<Option<Outcome>>>,
    /// Most recently used first. Rejected grammars are cached too, since rejecting one can be as slow as compiling it.
    cache: VecDeque<(Digest, Outcome)>,
}

/// A compiled grammar in its initial state, which each request copies.
pub(crate) struct Compiled {
    pub(super) matchers: Matchers,
    memory: Reservation,
}

impl Compiled {
    /// Makes room for one request's copy.
    pub(super) fn reserve_copy(&self) -> Result<Reservation, ApiError> {
        Reservation::new(self.memory.bytes, &self.memory.live_bytes)
    }
}

/// A reservation of part of the memory budget for grammars.
pub(super) struct Reservation {
    bytes: usize,
    live_bytes: Arc<AtomicUsize>,
}

impl Reservation {
    fn new(bytes: usize, live_bytes: &Arc<AtomicUsize>) -> Result<Self, ApiError> {
        let others = live_bytes.fetch_add(bytes, Ordering::Relaxed);
        let reservation = Self { bytes, live_bytes: Arc::clone(live_bytes) };
        if bytes > SMALL_BYTES && others > MAX_LIVE_BYTES {
            return Err(overloaded("other requests' grammars take all the memory that grammars may have"));
        }
        Ok(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.live_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Compiler {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        eos_tokens: Vec<u32>,
        vocab_size: usize,
        max_source_bytes: usize,
    ) -> Self {
        let queue = |_| Arc::new(Semaphore::new(THREADS_PER_QUEUE));
        Self {
            tokenizer,
            eos_tokens,
            vocab_size,
            max_source_bytes,
            vocabulary: OnceLock::new(),
            queues: std::array::from_fn(|_| std::array::from_fn(queue)),
            state: Mutex::default(),
            live_bytes: Arc::default(),
        }
    }

    pub(crate) async fn compile(self: &Arc<Self>, grammar: Arc<Grammar>) -> Outcome {
        let binding = grammar.parts.iter().filter(|part| part.strictness != Strictness::Advisory);
        if binding.map(|part| part.bytes).sum::<usize>() > self.max_source_bytes {
            let cause = format!("its grammar is above {} KiB", self.max_source_bytes >> 10);
            return Err(ApiError::invalid(grammar.param(), cause).past("max_schema_kib"));
        }

        let mut receiver = {
            let mut state = self.state();
            if let Some(outcome) = state.cached(&grammar.digest) {
                return outcome;
            }
            match state.pending.get(&grammar.digest) {
                Some(sender) => sender.subscribe(),
                None => {
                    let (sender, receiver) = watch::channel(None);
                    state.pending.insert(grammar.digest, sender.clone());
                    tokio::spawn(Arc::clone(self).run(grammar, sender));
                    receiver
                }
            }
        };
        match tokio::time::timeout(TIMEOUT, receiver.wait_for(Option::is_some)).await {
            Ok(Ok(outcome)) => outcome.clone().expect("it was waited for"),
            Ok(Err(_)) => Err(ApiError::internal("the task that compiles a grammar failed")),
            // A compilation that has started still finishes and is cached, so a retry can succeed.
            Err(_) => Err(overloaded(&format!("the request's grammar was not compiled within {TIMEOUT:?}"))),
        }
    }

    /// Waits for a place in the grammar's queue, compiles it, and tells those who wait.
    async fn run(self: Arc<Self>, grammar: Arc<Grammar>, sender: watch::Sender<Option<Outcome>>) {
        let digest = grammar.digest;
        let bytes: usize = grammar.parts.iter().map(|part| part.bytes).sum();
        let size = QUEUE_BYTES.partition_point(|&limit| limit < bytes);
        let is_plain = |source: &Source| matches!(source, Source::Schema(schema) if !has_pattern(schema));
        let has_own_syntax = !grammar.parts.iter().all(|part| is_plain(&part.source));
        let turn = Arc::clone(&self.queues[size][usize::from(has_own_syntax)]).acquire_owned();
        tokio::pin!(turn);
        let permit = loop {
            tokio::select! {
                permit = &mut turn => break permit,
                () = sender.closed() => if self.give_up(&digest, &sender) { return },
            }
        };

        let (finished, outcome) = tokio::sync::oneshot::channel();
        let compiler = Arc::clone(&self);
        let waiters = sender.clone();
        let was_given_up = Arc::new(AtomicBool::new(false));
        let given_up = Arc::clone(&was_given_up);
        let compile = move || {
            if size == QUEUE_BYTES.len() {
                // On Linux, `nice` affects only this thread and the threads that it spawns.
                let _ = rustix::process::nice(LARGE_GRAMMAR_NICENESS);
            }
            let is_abandoned = || {
                let is_abandoned = given_up.load(Ordering::Relaxed) || compiler.give_up(&digest, &waiters);
                given_up.store(is_abandoned, Ordering::Relaxed);
                is_abandoned
            };
            let _ = finished.send(compiler.compile_now(&grammar, &is_abandoned));
            drop(permit);
        };
        // A thread that cannot start, or that panics, drops `finished`.
        let _ = std::thread::Builder::new().name("hilt-grammar".into()).stack_size(8 << 20).spawn(compile);
        let outcome = outcome.await.unwrap_or_else(|_| Err(ApiError::internal("a grammar's thread failed")));

        // Do not cache an abandoned compilation, which may be missing some parts.
        if !was_given_up.load(Ordering::Relaxed) {
            let mut state = self.state();
            state.pending.remove(&digest);
            state.remember(digest, &outcome);
            sender.send_replace(Some(outcome));
        }
    }

    /// Forgets a pending compilation if nobody waits for it, and says whether it did.
    fn give_up(&self, digest: &Digest, sender: &watch::Sender<Option<Outcome>>) -> bool {
        if !sender.is_closed() {
            return false;
        }
        // Requests subscribe under this lock, so none can join once it has been forgotten.
        let mut state = self.state();
        sender.is_closed() && state.pending.remove(digest).is_some()
    }

    fn compile_now(&self, grammar: &Grammar, is_abandoned: &dyn Fn() -> bool) -> Outcome {
        let make = || TokenVocabulary::new(&self.tokenizer, &self.eos_tokens, self.vocab_size).map(Arc::new);
        let vocabulary = self.vocabulary.get_or_init(make);
        let vocabulary = vocabulary.as_ref().map_err(|cause| ApiError::invalid(grammar.param(), cause))?;
        let matchers = assemble(grammar, vocabulary, self.max_source_bytes, is_abandoned)?;

        let bytes = matchers.full.compiled_bytes() + matchers.fallback.as_ref().map_or(0, Matcher::compiled_bytes);
        Ok(Arc::new(Compiled { matchers, memory: Reservation::new(bytes, &self.live_bytes)? }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn cached(&mut self, digest: &Digest) -> Option<Outcome> {
        let index = self.cache.iter().position(|(cached, _)| cached == digest)?;
        let entry = self.cache.remove(index)?;
        let outcome = entry.1.clone();
        self.cache.push_front(entry);
        Some(outcome)
    }

    fn remember(&mut self, digest: Digest, outcome: &Outcome) {
        // Cache only errors that mean the grammar is invalid. Other errors are not caused by the grammar.
        if outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Invalid) {
            return;
        }
        self.cache.push_front((digest, outcome.clone()));
        self.cache.truncate(CACHED_GRAMMARS);
        let mut room = CACHED_BYTES;
        self.cache.retain(|(_, outcome)| {
            let bytes = outcome.as_ref().map_or(0, |compiled| compiled.memory.bytes);
            let fits = bytes <= room;
            if fits {
                room -= bytes;
            }
            fits
        });
    }
}

fn has_pattern(schema: &Value) -> bool {
    match schema {
        Value::Object(keys) => {
            keys.get("pattern").is_some_and(Value::is_string)
                || keys.contains_key("patternProperties")
                || keys.values().any(has_pattern)
        }
        Value::Array(items) => items.iter().any(has_pattern),
        _ => false,
    }
}

fn overloaded(cause: &str) -> ApiError {
    ApiError::new(ErrorKind::Overloaded, format!("{cause}; try again shortly"))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use futures_util::FutureExt;
    use hilt_protocol::conversation::ResponseFormat;

    use super::*;
    use crate::grammar::GrammarBuilder;
    use crate::text::fuzz::byte_tokenizer;

    static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| byte_tokenizer(&["<|end|>"], 1));

    fn compiler() -> Arc<Compiler> {
        Arc::new(Compiler::new(Arc::clone(&TOKENIZER), vec![256], 300, 1 << 20))
    }

    fn grammar(format: ResponseFormat) -> Arc<Grammar> {
        let mut builder = GrammarBuilder::new(&TOKENIZER);
        let start = builder.response_format(&format);
        Arc::new(builder.finish(&start))
    }

    #[tokio::test]
    async fn requests_that_come_together_share_one_compilation() {
        let compiler = compiler();
        let requests = (0..4).map(|_| compiler.compile(grammar(ResponseFormat::JsonObject)));
        let compiled: Vec<_> = futures_util::future::try_join_all(requests).await.unwrap();
        assert!(compiled.iter().all(|each| Arc::ptr_eq(each, &compiled[0])));
        assert_eq!(compiler.live_bytes.load(Ordering::Relaxed), compiled[0].memory.bytes);
    }

    #[tokio::test]
    async fn slow_grammars_hold_up_no_ordinary_one_and_those_abandoned_in_the_queue_never_start() {
        let compiler = compiler();
        // Every thread for large grammars, and for small ones in a syntax of their own, is taken.
        let [[_, own_syntax], larger @ ..] = &compiler.queues;
        for queue in larger.iter().flatten().chain([own_syntax]) {
            queue.forget_permits(THREADS_PER_QUEUE);
        }
        assert!(compiler.compile(grammar(ResponseFormat::Regex("a+".into()))).now_or_never().is_none());
        assert_eq!(compiler.state().pending.len(), 1);

        assert!(compiler.compile(grammar(ResponseFormat::JsonObject)).await.is_ok());
        let state = compiler.state();
        assert_eq!((state.pending.len(), state.cache.len()), (0, 1));
    }

    #[tokio::test]
    async fn each_requests_copy_counts_until_it_is_dropped() {
        let compiler = compiler();
        let compiled = compiler.compile(grammar(ResponseFormat::JsonObject)).await.unwrap();
        let constraint = crate::grammar::constraint(Arc::clone(&compiled), None).unwrap();
        assert_eq!(compiler.live_bytes.load(Ordering::Relaxed), 2 * compiled.memory.bytes);
        drop(constraint);
        assert_eq!(compiler.live_bytes.load(Ordering::Relaxed), compiled.memory.bytes);

        let _all = Reservation::new(MAX_LIVE_BYTES, &compiler.live_bytes).unwrap();
        assert!(Reservation::new(SMALL_BYTES + 1, &compiler.live_bytes).is_err());
        assert!(compiled.reserve_copy().is_ok());
    }

    #[test]
    fn a_translation_stops_when_its_client_leaves() {
        let checks = AtomicUsize::new(0);
        let leaves_soon = || checks.fetch_add(1, Ordering::Relaxed) >= 3;
        assert!(compiler().compile_now(&grammar(ResponseFormat::JsonObject), &leaves_soon).is_err());
        assert_eq!(checks.into_inner(), 4);
    }
}
