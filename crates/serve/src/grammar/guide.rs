//! Follows one sequence through a compiled grammar, and ends its reasoning on time.

use std::sync::{Arc, PoisonError};

use hilt_executor::{Constraint, Guide, TokenMask};
use llguidance::Matcher;

use super::Compiled;
use crate::format::{MakeParser, ReplyParser};

/// A limit on reasoning. The grammar must allow one stretch of it at most.
#[derive(Clone)]
pub(crate) struct Budget {
    pub(crate) tokens: usize,
    /// What is forced when they are spent.
    pub(crate) closing: Arc<[u32]>,
    /// The reply's own parser says what is reasoning, so the two cannot disagree.
    pub(crate) parser: MakeParser,
}

pub(crate) fn constraint(grammar: Compiled, budget: Option<Budget>) -> Constraint {
    Constraint::new(move || GrammarGuide {
        // A plain clone would share its lexer, and that lexer's lock and size limit, with every other request.
        matcher: grammar.lock().unwrap_or_else(PoisonError::into_inner).deep_clone(),
        meter: budget.as_ref().map(|budget| Meter {
            parser: (budget.parser)(true),
            left: budget.tokens,
            closing: budget.closing.iter().rev().copied().collect(),
        }),
    })
}

struct GrammarGuide {
    matcher: Matcher,
    meter: Option<Meter>,
}

struct Meter {
    parser: Box<dyn ReplyParser>,
    left: usize,
    /// Last first.
    closing: Vec<u32>,
}

impl Meter {
    fn due(&self) -> Option<u32> {
        self.closing.last().copied().filter(|_| self.left == 0 && self.parser.is_reasoning())
    }

    fn count(&mut self, token: u32) {
        if self.due() == Some(token) {
            self.closing.pop();
        }
        self.left = self.left.saturating_sub(self.parser.is_reasoning().into());
        self.parser.push(token, &mut Vec::new());
    }
}

impl Guide for GrammarGuide {
    /// Once the grammar is complete only EOS is allowed, so even with `ignore_eos` the text stays valid.
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String> {
        let explain =
            |cause| format!("the response_format or a tool's schema cannot be followed: {}", super::summary(&cause));
        if let Some(token) = token.filter(|_| !self.matcher.is_stopped()) {
            self.matcher.consume_token(token).map_err(explain)?;
            self.meter.iter_mut().for_each(|meter| meter.count(token));
        }
        let mask = TokenMask(self.matcher.compute_mask_or_eos().map_err(explain)?.as_slice().into());
        // In the middle of a character the grammar allows no closing, so that character is finished first.
        let forced = self.meter.as_ref().and_then(Meter::due).filter(|&token| mask.allows(token));
        Ok(forced.map_or(mask, |token| TokenMask::from_iter([token])))
    }
}
