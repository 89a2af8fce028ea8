//! Tracks one sequence's position in a compiled grammar, and enforces its thinking budget.

use std::sync::{Arc, OnceLock};

use hilt_executor::{Constraint, Guide, TokenMask};
use hilt_protocol::ApiError;

use super::compiler::{Compiled, Reservation};
use super::matcher::Matcher;

/// A limit on reasoning tokens. The grammar must allow at most one reasoning block.
#[derive(Clone)]
pub(crate) struct ThinkingBudget {
    pub(crate) tokens: usize,
    /// The tokens that are forced, to end the reasoning, once the budget is spent.
    pub(crate) closing: Arc<[u32]>,
    /// Makes a tracker for each sequence.
    pub(crate) new_tracker: Arc<dyn Fn() -> Box<dyn ReasoningTracker> + Send + Sync>,
}

/// Follows one reply's tokens, and knows which of them are reasoning.
pub(crate) trait ReasoningTracker: Send {
    fn push(&mut self, token: u32);

    /// Whether the next token would be reasoning.
    fn is_reasoning(&self) -> bool;
}

/// Builds a request's constraint. Its sequences share one lexer, so that a request's memory does not grow with its
/// number of choices.
pub(crate) fn constraint(compiled: Arc<Compiled>, budget: Option<ThinkingBudget>) -> Result<Constraint, ApiError> {
    let memory = compiled.reserve_copy()?;
    let grammar =
        Arc::new(RequestGrammar { compiled, _memory: memory, full: OnceLock::new(), fallback: OnceLock::new() });
    Ok(Constraint::new(move || GrammarGuide {
        matcher: grammar.full.get_or_init(|| grammar.compiled.matchers.full.for_request()).for_choice(),
        history: grammar.compiled.matchers.fallback.as_ref().map(|_| Vec::new()),
        grammar: Arc::clone(&grammar),
        thinking: budget.as_ref().map(|budget| ThinkingCounter {
            tracker: (budget.new_tracker)(),
            left: budget.tokens,
            closing: budget.closing.iter().rev().copied().collect(),
        }),
    }))
}

/// A request's own copies of a grammar. They are made on first use, so a request in the queue has none.
struct RequestGrammar {
    compiled: Arc<Compiled>,
    _memory: Reservation,
    full: OnceLock<Matcher>,
    fallback: OnceLock<Matcher>,
}

struct GrammarGuide {
    grammar: Arc<RequestGrammar>,
    matcher: Matcher,
    /// The tokens so far, kept as long as there is a fallback grammar to replay them on.
    history: Option<Vec<u32>>,
    thinking: Option<ThinkingCounter>,
}

struct ThinkingCounter {
    tracker: Box<dyn ReasoningTracker>,
    left: usize,
    /// The closing tokens that have yet to be forced, last first.
    closing: Vec<u32>,
}

impl ThinkingCounter {
    fn forced_token(&self) -> Option<u32> {
        self.closing.last().copied().filter(|_| self.left == 0 && self.tracker.is_reasoning())
    }

    fn count(&mut self, token: u32) {
        if self.forced_token() == Some(token) {
            self.closing.pop();
        }
        self.left = self.left.saturating_sub(self.tracker.is_reasoning().into());
        self.tracker.push(token);
    }
}

impl GrammarGuide {
    fn advance(&mut self, tokens: &[u32]) -> Result<TokenMask, String> {
        for &token in tokens {
            self.matcher.consume(token)?;
        }
        Ok(TokenMask(self.matcher.mask()?.as_slice().into()))
    }

    /// Switches to the grammar without the schemas of non-strict tools, since such a tool must not fail the request.
    fn fall_back(&mut self, cause: String) -> Result<TokenMask, String> {
        let (Some(history), Some(fallback)) = (self.history.take(), &self.grammar.compiled.matchers.fallback) else {
            return Err(cause);
        };
        self.matcher = self.grammar.fallback.get_or_init(|| fallback.for_request()).for_choice();
        self.advance(&history)
    }
}

impl Guide for GrammarGuide {
    /// Once the grammar is complete only EOS is allowed, so even with `ignore_eos` the text stays valid.
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String> {
        if let Some(history) = &mut self.history {
            history.extend(token);
        }
        if let Some(thinking) = &mut self.thinking
            && let Some(token) = token
        {
            thinking.count(token);
        }
        let mask = self
            .advance(token.as_slice())
            .or_else(|cause| self.fall_back(cause))
            .map_err(|cause| format!("the response_format or a tool's schema cannot be followed: {cause}"))?;
        // The grammar does not allow the closing token in the middle of a character, so that character is finished
        // first.
        let forced = self.thinking.as_ref().and_then(ThinkingCounter::forced_token).filter(|&token| mask.allows(token));
        Ok(forced.map_or(mask, |token| TokenMask::from_iter([token])))
    }
}
