//! The strings that a schema allows.

use std::rc::Rc;

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use serde_json::Value;

use super::formats;
use super::keywords::Count;
use super::pattern::{Pattern, Spelling};
use super::resolve::Document;
use crate::grammar::work::WorkLimit;

/// The fuel that derivre may spend on finding a string that matches a rule, and the amount of fuel that counts as one
/// work step.
const MAX_FUEL: u64 = 200_000;
const FUEL_PER_STEP: u64 = 4;
/// A character in a JSON string, in any of its spellings. A surrogate pair counts as one.
const ANY_JSON_CHARACTER: &str = concat!(
    r#"(?:[^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u(?:[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))",
);

#[derive(Clone, Default)]
pub(super) struct TextRule {
    /// Each pattern, with true if a string must match it and false if it must not.
    patterns: Vec<(Rc<Pattern>, bool)>,
    /// In characters.
    length: Count,
}

impl TextRule {
    pub(super) fn matching(pattern: Pattern) -> Self {
        Self { patterns: vec![(Rc::new(pattern), true)], length: Count::default() }
    }

    /// `None` if no string matches all of `parts`.
    pub(super) fn read<'a>(document: &Document<'a>, parts: &[&'a Value]) -> Result<Option<Self>, String> {
        let mut rule = Self { patterns: Vec::new(), length: document.count(parts, "minLength", "maxLength")? };
        for &part in parts {
            let Some(source) = document.keyword(part, "pattern", "a string", Value::as_str)? else { continue };
            let Some(pattern) = Self::of_pattern(document, part, source)? else { continue };
            let narrowed = rule.and(&pattern);
            match narrowed.automaton(document.work)?.map(|mut automaton| automaton.always_empty()) {
                Some(true) => return Ok(None),
                Some(false) => rule = narrowed,
                None => document.cannot_enforce(part, "the `pattern` is too intricate for these lengths")?,
            }
        }
        // A format is only an annotation if it is unknown, or if the schema's own pattern contradicts it. Zod's
        // pattern for a local time does.
        for regex in parts.iter().filter_map(|part| formats::regex(part["format"].as_str()?, document.strictness)) {
            let narrowed = rule.and(&Self::matching(Pattern::parse(&regex, document.work)??));
            if narrowed.automaton(document.work)?.is_some_and(|mut automaton| !automaton.always_empty()) {
                rule = narrowed;
            }
        }
        Ok((!rule.length.is_empty()).then_some(rule))
    }

    /// The rule for a regex in `schema`, or `None` if it has to be left out.
    pub(super) fn of_pattern(document: &Document<'_>, schema: &Value, source: &str) -> Result<Option<Self>, String> {
        match Pattern::parse(source, document.work)? {
            Ok(pattern) => Ok(Some(Self::matching(pattern))),
            Err(cause) => {
                document.cannot_enforce(schema, &format!("the pattern cannot be used: {cause}"))?;
                Ok(None)
            }
        }
    }

    /// Whether it allows any string.
    pub(super) fn is_free(&self) -> bool {
        self.patterns.is_empty() && self.length == Count::default()
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        let patterns = [self.patterns.as_slice(), &other.patterns].concat();
        Self { patterns, length: self.length.intersection(other.length) }
    }

    /// Returns this rule without the strings that match `other`, which must have exactly one pattern.
    pub(super) fn and_not(&self, other: &Self) -> Self {
        let mut rule = self.clone();
        rule.patterns.extend(other.patterns.iter().map(|(pattern, _)| (Rc::clone(pattern), false)));
        rule
    }

    /// Returns true only if it can prove that no string matches.
    pub(super) fn is_empty(&self, work: &WorkLimit<'_>) -> Result<bool, String> {
        Ok(self.automaton(work)?.is_some_and(|mut automaton| automaton.always_empty()))
    }

    /// Builds the rule's automaton, or returns `None` if it is too costly to determine whether any string matches.
    fn automaton(&self, work: &WorkLimit<'_>) -> Result<Option<Regex>, String> {
        let mut conditions = Vec::new();
        if self.length.is_empty() {
            conditions.push(RegexAst::NoMatch);
        } else if self.needs_length() {
            conditions.push(RegexAst::Regex(format!("(?s:.){}", self.length.quantifier())));
        }
        for (pattern, must_match) in &self.patterns {
            work.spend_bytes(pattern.bytes())?;
            conditions.push(if *must_match { pattern.ast() } else { RegexAst::Not(Box::new(pattern.ast())) });
        }
        let mut builder = RegexBuilder::new();
        let expression = builder.mk(&RegexAst::And(conditions));
        let automaton = expression.and_then(|expression| builder.into_regex_limited(expression, MAX_FUEL)).ok();
        work.spend((automaton.as_ref().map_or(MAX_FUEL, Regex::cost) / FUEL_PER_STEP) as usize + 16)?;
        Ok(automaton)
    }

    /// Whether the length regex is needed. A negated pattern matches arbitrary bytes, so a rule with only negated
    /// patterns needs it to restrict matches to valid characters.
    fn needs_length(&self) -> bool {
        self.length != Count::default() || !self.patterns.iter().any(|(_, must_match)| *must_match)
    }

    /// The body of a Lark terminal for these strings, without quotes around them.
    pub(super) fn terminal(&self, spelling: Spelling) -> String {
        let mut conditions = Vec::new();
        if self.needs_length() {
            // Patterns know only the usual spelling of each character, so another spelling would slip past them.
            let has_any_spelling = spelling == Spelling::Json && self.patterns.is_empty();
            let character = if has_any_spelling { ANY_JSON_CHARACTER.into() } else { spelling.any_character() };
            conditions.push(format!("/{character}{}/", self.length.quantifier()));
        }
        for (pattern, must_match) in &self.patterns {
            conditions.push(format!("{}({})", if *must_match { "" } else { "~" }, pattern.terminal(spelling)));
        }
        format!("({})", conditions.join(" & "))
    }
}

/// Tests strings against a rule.
pub(super) struct TextMatcher<'a> {
    /// `None` if the rule allows any string.
    automaton: Option<Regex>,
    work: &'a WorkLimit<'a>,
}

impl<'a> TextMatcher<'a> {
    pub(super) fn new(rule: &TextRule, work: &'a WorkLimit<'a>) -> Result<Self, String> {
        if rule.is_free() {
            return Ok(Self { automaton: None, work });
        }
        let automaton = rule.automaton(work)?.ok_or("a pattern is too intricate")?;
        Ok(Self { automaton: Some(automaton), work })
    }

    pub(super) fn matches(&mut self, text: &str) -> Result<bool, String> {
        let Some(automaton) = &mut self.automaton else { return Ok(true) };
        let mut state = automaton.initial_state();
        // The automaton is built as it runs, so any byte may be costly.
        for byte in text.bytes() {
            let cost_before = automaton.cost();
            state = automaton.transition(state, byte);
            self.work.spend(1 + ((automaton.cost() - cost_before) / FUEL_PER_STEP) as usize)?;
            if state.is_dead() {
                return Ok(false);
            }
        }
        Ok(automaton.is_accepting(state))
    }
}
