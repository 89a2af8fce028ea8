//! One sequence's place in a compiled grammar. This is llguidance's parser, with bounds on its memory.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use llguidance::TokenParser;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::derivre::NextByte;
use llguidance::earley::ParserRecognizer;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};

use super::vocabulary::TokenVocabulary;

/// The memory limit for grammar matching, summed over a request's choices.
const MAX_REQUEST_BYTES: usize = 256 << 20;
/// The size of an Earley item and its parameter.
const BYTES_PER_ITEM: usize = 16;
/// A rough measure of the tables that llguidance builds for each byte of Lark.
const BYTES_PER_SOURCE_BYTE: usize = 16;
/// How far to look ahead for the end of forced text, in bytes and in Earley items.
const MAX_FORCED_BYTES: usize = 512;
const MAX_FORCED_ITEMS: usize = 20_000;

pub(super) struct Matcher {
    parser: TokenParser,
    vocabulary: Arc<TokenVocabulary>,
    source_bytes: usize,
    /// The memory used by all matchers that share a lexer. The parser keeps its Earley items for every position in the
    /// reply.
    request_bytes: Arc<AtomicUsize>,
    /// This matcher's share of `request_bytes`.
    own_bytes: usize,
    counted_captures: usize,
}

impl Matcher {
    /// Compiles a matcher. The first of `grammars` contains the start rule.
    pub(super) fn compile(vocabulary: &Arc<TokenVocabulary>, grammars: Vec<GrammarWithLexer>) -> Result<Self, String> {
        let source_bytes = grammars.iter().filter_map(|grammar| grammar.lark_grammar.as_ref()).map(String::len).sum();
        let mut parser =
            vocabulary.factory.create_parser(TopLevelGrammar { grammars, max_tokens: None }).map_err(explain)?;
        parser.start_without_prompt();
        let mut matcher = Self {
            parser,
            vocabulary: Arc::clone(vocabulary),
            source_bytes,
            request_bytes: Arc::default(),
            own_bytes: 0,
            counted_captures: 0,
        };
        // Some grammar errors appear only when a mask is computed, so compute the first one now, while a 400 is still
        // possible.
        matcher.mask()?;
        Ok(matcher)
    }

    /// About how much memory the compiled grammar takes. The lexer's expressions are held twice.
    pub(super) fn compiled_bytes(&self) -> usize {
        2 * self.parser.parser.lexer_stats().num_bytes + BYTES_PER_SOURCE_BYTE * self.source_bytes
    }

    /// A copy with a lexer of its own. The lexer grows as it is used, and has a lock and a size limit.
    pub(super) fn for_request(&self) -> Self {
        self.copy(self.parser.deep_clone(), Arc::default())
    }

    /// A copy that shares this one's lexer, and its memory limit.
    pub(super) fn for_choice(&self) -> Self {
        self.copy(self.parser.clone(), Arc::clone(&self.request_bytes))
    }

    fn copy(&self, parser: TokenParser, request_bytes: Arc<AtomicUsize>) -> Self {
        let vocabulary = Arc::clone(&self.vocabulary);
        Self { parser, vocabulary, request_bytes, own_bytes: 0, ..*self }
    }

    /// Moves past a token that the last mask allowed. After the grammar's end it does nothing.
    pub(super) fn consume(&mut self, token: u32) -> Result<(), String> {
        self.guarded(|parser, _| {
            if parser.stopped() {
                return Ok(((), 0));
            }
            let items_before = parser.parser_stats().all_items;
            anyhow::ensure!(parser.consume_token(token)? == 0, "it would take back text that has been sent");
            let items = parser.parser_stats().all_items - items_before;
            parser.check_stop()?;
            Ok(((), items))
        })
    }

    /// The tokens that may come next. After the grammar's end that is only EOS.
    pub(super) fn mask(&mut self) -> Result<SimpleVob, String> {
        self.guarded(|parser, vocabulary| {
            if parser.stopped() {
                return Ok((vocabulary.plain.tok_trie().eos_token_set(), 0));
            }
            // llguidance scans forced text to its end, however long, and a pattern as short as `a{1000000000}` forces a
            // gigabyte.
            let forcing = vocabulary.forcing.as_ref().filter(|_| parser.parser.with_recognizer(forced_text_ends_soon));
            parser.token_env = Arc::clone(forcing.unwrap_or(&vocabulary.plain));

            let items_before = parser.parser_stats().all_items;
            let mask = parser.compute_mask()?;
            // The items of forced text are kept, and those that only explored the vocabulary are not.
            let items = parser.parser_stats().all_items - items_before;
            Ok((mask, items.saturating_sub(parser.last_step_stats().all_items)))
        })
    }

    /// Runs `step`, which gives a result and how many items it made the parser keep, and checks the memory limit.
    fn guarded<T>(
        &mut self,
        step: impl FnOnce(&mut TokenParser, &TokenVocabulary) -> anyhow::Result<(T, usize)>,
    ) -> Result<T, String> {
        let run = AssertUnwindSafe(|| {
            let (result, items) = step(&mut self.parser, &self.vocabulary)?;
            Ok((result, items, self.parser.parser.lexer_stats().num_bytes))
        });
        let (result, items, lexer_bytes) = llguidance::panic_utils::catch_unwind(run).map_err(explain)?;

        // A client's Lark rules can capture their text, which the parser keeps as well.
        let captures = &self.parser.captures()[self.counted_captures..];
        self.counted_captures += captures.len();
        let captured: usize =
            captures.iter().map(|capture| size_of_val(capture) + capture.0.len() + capture.1.len()).sum();
        let bytes = items * BYTES_PER_ITEM + captured;
        self.own_bytes += bytes;
        if self.request_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes + lexer_bytes > MAX_REQUEST_BYTES {
            return Err(format!("following it takes more than {} MiB", MAX_REQUEST_BYTES >> 20));
        }
        Ok(result)
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.request_bytes.fetch_sub(self.own_bytes, Ordering::Relaxed);
    }
}

/// Whether the grammar soon gives the model a choice again.
fn forced_text_ends_soon(recognizer: &mut ParserRecognizer<'_>) -> bool {
    recognizer.trie_started("forced text");
    let max_items = recognizer.stats_mut().all_items + MAX_FORCED_ITEMS;
    let mut ends = false;
    for _ in 0..MAX_FORCED_BYTES {
        let byte = only_next_byte(recognizer);
        // llguidance reads on past a forced control token, and this search cannot.
        if byte == Some(TokTrie::SPECIAL_TOKEN_MARKER) || recognizer.stats_mut().all_items > max_items {
            break;
        }
        ends = !byte.is_some_and(|byte| recognizer.try_push_byte(byte));
        if ends {
            break;
        }
    }
    recognizer.trie_finished();
    ends
}

fn only_next_byte(recognizer: &mut ParserRecognizer<'_>) -> Option<u8> {
    let state = recognizer.lexer_state();
    if let NextByte::ForcedByte(byte) = recognizer.lexer_mut().next_byte(state) {
        return Some(byte);
    }
    let mut allowed = (0..=u8::MAX).filter(|&byte| recognizer.byte_allowed(byte));
    allowed.next().filter(|_| allowed.next().is_none())
}

/// Rewords an llguidance error so that the grammar's author can understand it.
fn explain(error: anyhow::Error) -> String {
    let message = error.to_string();
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    if message.starts_with("panic:") {
        tracing::debug!("llguidance gave up on a grammar: {message}");
        "it is too large or too intricate for the grammar engine".into()
    } else if mentions(&["Too many items", "Current row has"]) {
        "at one point it has too many ways to go on; it is too ambiguous, or has too many alternatives".into()
    } else if mentions(&["lexer error", "fuel", "too many states"]) {
        "its patterns are too intricate to match against the vocabulary".into()
    } else if message == "NoExtensionBias" {
        "it reaches a point where no text can follow".into()
    } else {
        message.trim().into()
    }
}
