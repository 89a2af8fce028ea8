//! Guided decoding: grammars are written here, and llguidance turns them into token masks.

mod builder;
mod ebnf;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod guide;
mod lark;
mod pattern;
mod vocabulary;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use hilt_protocol::ApiError;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::{Matcher, ParserFactory};
use tokio::sync::{Semaphore, oneshot};

pub(crate) use self::builder::{Grammar, GrammarBuilder, Origin, TEXT, literal};
pub(crate) use self::guide::{Budget, constraint};
use crate::text::Tokenizer;

/// llguidance recurses as deep as definitions refer to each other, and a stack overflow would end the process. So
/// it compiles on a stack that grows with the source, which is bounded. Only what is touched costs memory.
const STACK_PER_SOURCE_BYTE: usize = 4 << 10;
/// A contrived grammar can compile for minutes, and cannot be interrupted. Its request gives up after this long, and
/// only so many threads are ever busy with it and its kind.
const PATIENCE: Duration = Duration::from_secs(30);
const THREADS: usize = 4;
/// The cache's bounds. A compiled grammar takes some hundred times the bytes of its source.
const CACHED_GRAMMARS: usize = 128;
const CACHED_SOURCE_BYTES: usize = 1 << 20;

/// Compiles grammars for one vocabulary, on threads of their own, and keeps the latest.
pub(crate) struct Compiler {
    tokenizer: Arc<Tokenizer>,
    eos_tokens: Vec<u32>,
    vocab_size: usize,
    max_source_bytes: usize,
    /// Made on first use, since it takes a second for a large vocabulary.
    factory: OnceLock<Result<ParserFactory, String>>,
    threads: Arc<Semaphore>,
    /// Sources and what they compiled to, most recently used first.
    cache: Mutex<VecDeque<(Arc<str>, Compiled)>>,
}

/// A matcher at its start, to be copied for each sequence.
pub(crate) type Compiled = Arc<Mutex<Matcher>>;

impl Compiler {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        eos_tokens: Vec<u32>,
        vocab_size: usize,
        max_source_bytes: usize,
    ) -> Self {
        Self {
            tokenizer,
            eos_tokens,
            vocab_size,
            max_source_bytes,
            factory: OnceLock::new(),
            threads: Arc::new(Semaphore::new(THREADS)),
            cache: Mutex::default(),
        }
    }

    pub(crate) async fn compile(self: &Arc<Self>, grammar: Arc<Grammar>) -> Result<Compiled, ApiError> {
        let (source, param) = (Arc::clone(&grammar.source), grammar.param());
        if source.len() > self.max_source_bytes {
            let cause = format!("its grammar is above {} KiB", self.max_source_bytes >> 10);
            return Err(ApiError::invalid(param, cause).past("max_schema_kib"));
        }
        let cached = self.cache().iter().find(|entry| entry.0 == source).map(|entry| Arc::clone(&entry.1));
        let too_slow = |_| ApiError::invalid(param, format!("its grammar was not compiled within {PATIENCE:?}"));
        let compiled = match cached {
            Some(compiled) => compiled,
            None => tokio::time::timeout(PATIENCE, self.compile_on_thread(grammar)).await.map_err(too_slow)??,
        };

        let (mut cache, mut bytes) = (self.cache(), 0);
        cache.retain(|entry| entry.0 != source);
        cache.push_front((source, Arc::clone(&compiled)));
        cache.truncate(CACHED_GRAMMARS);
        cache.retain(|entry| {
            bytes += entry.0.len();
            bytes <= CACHED_SOURCE_BYTES
        });
        Ok(compiled)
    }

    async fn compile_on_thread(self: &Arc<Self>, grammar: Arc<Grammar>) -> Result<Compiled, ApiError> {
        let (compiler, (sender, outcome)) = (Arc::clone(self), oneshot::channel());
        let permit = Arc::clone(&self.threads).acquire_owned().await;
        let thread = std::thread::Builder::new().name("hilt-grammar".into());
        // A thread that cannot start, or that panics, drops the sender.
        let _ = thread.stack_size((8 << 20) + STACK_PER_SOURCE_BYTE * grammar.source.len()).spawn(move || {
            let _ = sender.send(compiler.compile_anew(&grammar).map(Mutex::new).map(Arc::new));
            drop(permit);
        });
        outcome.await.map_err(|_| ApiError::internal("the thread that compiles a grammar failed"))?
    }

    fn compile_anew(&self, grammar: &Grammar) -> Result<Matcher, ApiError> {
        let (param, rules, mut nested) = (grammar.param(), &grammar.rules, grammar.nested.clone());
        let factory =
            self.factory.get_or_init(|| vocabulary::factory(&self.tokenizer, &self.eos_tokens, self.vocab_size));
        let factory = factory.as_ref().map_err(|cause| ApiError::invalid(param, cause))?;
        let whole = |nested: &[(GrammarWithLexer, Origin)]| {
            start(factory, [rules].into_iter().chain(nested.iter().map(|(grammar, _)| grammar)).cloned().collect())
        };
        if let Ok(matcher) = whole(&nested) {
            return Ok(matcher);
        }

        let refuse = |param: &str, cause| ApiError::invalid(param, format!("it cannot be enforced: {cause}"));
        for (grammar, origin) in &mut nested {
            match (start(factory, vec![grammar.clone()]), &origin.fallback) {
                (Ok(_), _) => {}
                (Err(_), Some(fallback)) => grammar.json_schema = Some(fallback.clone()),
                (Err(cause), None) => return Err(refuse(&origin.param, cause)),
            }
        }
        whole(&nested).map_err(|cause| refuse(param, cause))
    }

    fn cache(&self) -> MutexGuard<'_, VecDeque<(Arc<str>, Compiled)>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Some faults show only in a mask, so the first is computed now, while a 400 is still possible.
fn start(factory: &ParserFactory, grammars: Vec<GrammarWithLexer>) -> Result<Matcher, String> {
    let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar { grammars, max_tokens: None }));
    matcher.compute_mask_or_eos().map(|_| matcher).map_err(|cause| summary(&cause))
}

/// llguidance's error, without the placeholder for the state that it was told not to print.
fn summary(error: &anyhow::Error) -> String {
    error.to_string().replace("<non-verbose/>", "").trim().into()
}
