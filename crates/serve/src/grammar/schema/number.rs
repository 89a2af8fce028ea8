//! The numbers that a schema allows. llguidance writes the regex for a range.

use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use serde_json::{Map, Value, json};

use super::Strictness;
use super::resolve::Document;

/// The work steps charged for having llguidance build one range's regex.
const STEPS_PER_RANGE: usize = 300;
/// llguidance reads a bound's whole part as an `i64`.
const LARGEST_BOUND: f64 = 9.2e18;
/// A range's regex grows with the square of its digits.
const SMALLEST_BOUND: f64 = 1e-24;

pub(super) struct NumberRule {
    pub(super) is_integer: bool,
    /// A schema of just the bounds, if there are any.
    pub(super) bounds: Option<Value>,
    /// Whether the range allows every number of the form `2.5e-7`, all of which are between 0 and 1.
    pub(super) has_all_small_fractions: bool,
}

/// The numeric keywords of one schema.
#[derive(Default)]
struct Bounds {
    minimum: Option<f64>,
    maximum: Option<f64>,
    exclusive_minimum: Option<f64>,
    exclusive_maximum: Option<f64>,
    multiple_of: Option<f64>,
}

impl NumberRule {
    /// `None` if no number matches all of `parts`.
    pub(super) fn read<'a>(
        document: &Document<'a>,
        parts: &[&'a Value],
        is_integer: bool,
    ) -> Result<Option<Self>, String> {
        let has_all_small_fractions = !is_integer
            && parts.iter().all(|part| part["multipleOf"].is_null())
            && Self::allows(document, parts, 1e-99)?
            && Self::allows(document, parts, 1.0 - 1e-15)?;
        let rule = |bounds| Some(Self { is_integer, bounds, has_all_small_fractions });
        let mut bounded = Vec::new();
        for &part in parts {
            match Bounds::read(document, part)?.without_whole_ends(is_integer).to_keywords(document.strictness) {
                Some(keywords) if keywords.is_empty() => {}
                Some(keywords) => bounded.push((part, keywords)),
                None => document.cannot_enforce(part, "a bound has too many digits")?,
            }
        }
        let Some(&(first, _)) = bounded.first() else { return Ok(rule(None)) };

        document.work.spend(STEPS_PER_RANGE)?;
        let all_of: Vec<_> = bounded.into_iter().map(|(_, keywords)| keywords).collect();
        let schema = json!({"type": if is_integer { "integer" } else { "number" }, "allOf": all_of});
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema.clone()));
        let translate = AssertUnwindSafe(|| grammar.to_internal(None, ParserLimits::default()));
        match llguidance::panic_utils::catch_unwind(translate) {
            Ok(_) => Ok(rule(Some(schema))),
            Err(error) if error.to_string().starts_with("Unsatisfiable") => Ok(None),
            Err(_) => {
                document.cannot_enforce(first, "no grammar can enforce these bounds on a number")?;
                Ok(rule(None))
            }
        }
    }

    /// Whether `number` is within the bounds of all `parts`.
    pub(super) fn allows<'a>(document: &Document<'a>, parts: &[&'a Value], number: f64) -> Result<bool, String> {
        document.work.spend(parts.len())?;
        for part in parts {
            if !Bounds::read(document, part)?.allow(number) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Bounds {
    fn read<'a>(document: &Document<'a>, schema: &'a Value) -> Result<Self, String> {
        let number = |keyword| document.keyword(schema, keyword, "a number", Value::as_f64);
        // In draft 4 the exclusive keywords are booleans that qualify the inclusive ones.
        let exclusive = |keyword, inclusive: Option<f64>| match schema[keyword] {
            Value::Bool(is_exclusive) => Ok(inclusive.filter(|_| is_exclusive)),
            _ => number(keyword),
        };
        let minimum = number("minimum")?;
        let maximum = number("maximum")?;
        let positive = |given: &Value| given.as_f64().filter(|factor| *factor > 0.0);
        Ok(Self {
            minimum,
            maximum,
            exclusive_minimum: exclusive("exclusiveMinimum", minimum)?,
            exclusive_maximum: exclusive("exclusiveMaximum", maximum)?,
            multiple_of: document.keyword(schema, "multipleOf", "a number above 0", positive)?,
        })
    }

    /// Works around llguidance accepting an exclusive integer bound when the range contains no integer, as from 0 to
    /// 0.5. Adding an inclusive bound just inside it excludes that value.
    fn without_whole_ends(mut self, is_integer: bool) -> Self {
        const GAP: f64 = 1e-9;
        let lower = self.exclusive_minimum.or(self.minimum).unwrap_or(f64::MIN);
        let upper = self.exclusive_maximum.or(self.maximum).unwrap_or(f64::MAX);
        if is_integer || !(2.0 * GAP..1.0).contains(&(upper - lower)) {
            return self;
        }
        if let Some(end) = self.exclusive_minimum.filter(|end| end.fract() == 0.0) {
            self.minimum = Some(self.minimum.unwrap_or(f64::MIN).max(end + GAP));
        }
        if let Some(end) = self.exclusive_maximum.filter(|end| end.fract() == 0.0) {
            self.maximum = Some(self.maximum.unwrap_or(f64::MAX).min(end - GAP));
        }
        self
    }

    fn allow(&self, number: f64) -> bool {
        // Decimal fractions are inexact in binary: 0.3 / 0.1 is just under 3.
        let is_whole = |quotient: f64| (quotient - quotient.round()).abs() < 1e-9;
        self.minimum.is_none_or(|minimum| number >= minimum)
            && self.maximum.is_none_or(|maximum| number <= maximum)
            && self.exclusive_minimum.is_none_or(|minimum| number > minimum)
            && self.exclusive_maximum.is_none_or(|maximum| number < maximum)
            && self.multiple_of.is_none_or(|factor| is_whole(number / factor))
    }

    /// `None` if a bound has too many digits.
    fn to_keywords(&self, strictness: Strictness) -> Option<Map<String, Value>> {
        // Huge bounds, such as the float limits that Zod writes, are clamped in strict mode and dropped otherwise.
        let is_strict = strictness == Strictness::Strict;
        let lower = |bound: f64| (is_strict || bound >= -LARGEST_BOUND).then_some(bound.max(-LARGEST_BOUND));
        let upper = |bound: f64| (is_strict || bound <= LARGEST_BOUND).then_some(bound.min(LARGEST_BOUND));
        let bounds = [
            ("minimum", self.minimum.and_then(lower)),
            ("maximum", self.maximum.and_then(upper)),
            ("exclusiveMinimum", self.exclusive_minimum.and_then(lower)),
            ("exclusiveMaximum", self.exclusive_maximum.and_then(upper)),
            ("multipleOf", self.multiple_of),
        ];
        let given = bounds.into_iter().filter_map(|(keyword, bound)| Some((keyword, bound?)));
        let is_short = |bound: f64| bound == 0.0 || (SMALLEST_BOUND..=LARGEST_BOUND).contains(&bound.abs());
        given.map(|(keyword, bound)| is_short(bound).then(|| (keyword.to_owned(), bound.into()))).collect()
    }
}
