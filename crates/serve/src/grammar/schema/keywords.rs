//! Reads the keywords that apply to values of any type. `parts` are always schemas that must all hold.

use std::collections::HashSet;
use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::Strictness;
use super::constraining::DYNAMIC_REFERENCES;
use super::resolve::{Document, allows_anything};

/// A count that no reply can reach. Counts are capped because llguidance counts repetitions in 31 bits.
const UNREACHABLE_COUNT: u64 = 1 << 30;

/// A set of JSON's types.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Types(u8);

impl Types {
    pub(super) const NONE: Self = Self(0);
    pub(super) const NULL: Self = Self(1);
    pub(super) const BOOLEAN: Self = Self(2);
    pub(super) const INTEGER: Self = Self(4);
    /// The numbers that are not integers.
    pub(super) const FRACTION: Self = Self(8);
    pub(super) const STRING: Self = Self(16);
    pub(super) const ARRAY: Self = Self(32);
    pub(super) const OBJECT: Self = Self(64);
    pub(super) const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    pub(super) const ALL: Self = Self(127);

    pub(super) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Parses a type name. Handwritten and Gemini-style tool schemas also use Python's type names and upper case.
    fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str().filter(|name| name.len() < 10)?.to_ascii_lowercase().as_str() {
            "null" => Self::NULL,
            "boolean" | "bool" => Self::BOOLEAN,
            "integer" | "int" => Self::INTEGER,
            "number" | "float" => Self::NUMBER,
            "string" | "str" => Self::STRING,
            "array" | "list" => Self::ARRAY,
            "object" | "dict" => Self::OBJECT,
            _ => return None,
        })
    }

    pub(super) fn intersects(self, other: Self) -> bool {
        self & other != Self::NONE
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How many characters, items or properties there may be.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Count {
    pub(super) min: usize,
    pub(super) max: Option<usize>,
}

impl Count {
    pub(super) fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    pub(super) fn intersection(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    /// The bounds that remain after `taken` items.
    pub(super) fn after(self, taken: usize) -> Self {
        Self { min: self.min.saturating_sub(taken), max: self.max.map(|max| max.saturating_sub(taken)) }
    }

    /// The quantifier, in both Lark and regexes.
    pub(super) fn quantifier(self) -> String {
        match (self.min, self.max) {
            (0, None) => "*".into(),
            (min, None) => format!("{{{min},}}"),
            (min, Some(max)) => format!("{{{min},{max}}}"),
        }
    }
}

impl<'a> Document<'a> {
    pub(super) fn types(&self, parts: &[&'a Value]) -> Result<Types, String> {
        let read = |given: &Value| match given {
            Value::Array(names) if names.len() > 10 => None,
            Value::Array(names) => names.iter().try_fold(Types::NONE, |types, name| Some(types | Types::named(name)?)),
            name => Types::named(name),
        };
        let mut types = Types::ALL;
        for part in parts {
            let named = self.keyword(part, "type", "one of JSON's types, or a list of them", read)?;
            // This is OpenAPI's way to allow null, which a validator of JSON Schema would not accept.
            let is_nullable = self.is_nullable(part);
            types = types & (named.unwrap_or(Types::ALL) | if is_nullable { Types::NULL } else { Types::NONE });
        }
        Ok(types)
    }

    /// `nullable` is OpenAPI's keyword, and not JSON Schema's.
    fn is_nullable(&self, schema: &Value) -> bool {
        schema["nullable"] == true && self.strictness != Strictness::Strict
    }

    /// The values that `const` and `enum` leave, if there are any such keywords.
    pub(super) fn listed_values(&self, parts: &[&'a Value]) -> Result<Option<Vec<&'a Value>>, String> {
        let mut listed: Option<Vec<&Value>> = None;
        for &part in parts {
            for values in [part.get("const").map(std::slice::from_ref), self.list(part, "enum")?].into_iter().flatten()
            {
                for value in values {
                    self.work.spend_bytes(value.to_string().len())?;
                }
                let values = values.iter().chain(self.is_nullable(part).then_some(&Value::Null));
                match &mut listed {
                    None => listed = Some(values.collect()),
                    Some(listed) => {
                        self.work.spend(listed.len())?;
                        let values: HashSet<&Value> = values.collect();
                        listed.retain(|value| values.contains(value));
                    }
                }
            }
        }
        Ok(listed)
    }

    pub(super) fn count(&self, parts: &[&'a Value], min_keyword: &str, max_keyword: &str) -> Result<Count, String> {
        let read = |part, keyword| {
            self.keyword(part, keyword, "a whole number, 0 or more", |given| {
                let number = given.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0)?;
                Some((number as u64).min(UNREACHABLE_COUNT) as usize)
            })
        };
        let mut count = Count::default();
        for part in parts {
            let max = read(part, max_keyword)?.filter(|&max| (max as u64) < UNREACHABLE_COUNT);
            count = count.intersection(Count { min: read(part, min_keyword)?.unwrap_or(0), max });
        }
        Ok(count)
    }

    /// Reports the keywords that constrain values of these types in ways that no grammar can.
    pub(super) fn check_enforceable(&self, parts: &[&'a Value], types: Types) -> Result<(), String> {
        for &part in parts {
            let limits = |keyword: &str| part.get(keyword).is_some_and(|given| !allows_anything(given));
            let is_array = types.intersects(Types::ARRAY);
            let is_object = types.intersects(Types::OBJECT);
            let may_repeat = part["maxItems"].as_u64().is_none_or(|max| max > 1);
            let unenforceable = [
                ("not", part.get("not").is_some_and(|schema| *schema != false)),
                ("if", part.get("if").is_some() && (limits("then") || limits("else"))),
                (DYNAMIC_REFERENCES[0], limits(DYNAMIC_REFERENCES[0])),
                (DYNAMIC_REFERENCES[1], limits(DYNAMIC_REFERENCES[1])),
                ("uniqueItems", is_array && part["uniqueItems"] == true && may_repeat),
                ("contains", is_array && part.get("contains").is_some()),
                ("unevaluatedItems", is_array && limits("unevaluatedItems")),
                ("dependencies", is_object && limits("dependencies")),
                ("dependentRequired", is_object && limits("dependentRequired")),
                ("dependentSchemas", is_object && limits("dependentSchemas")),
                ("unevaluatedProperties", is_object && limits("unevaluatedProperties")),
            ];
            if let Some((keyword, _)) = unenforceable.iter().find(|(_, applies)| *applies) {
                self.cannot_enforce(part, &format!("no grammar can enforce `{keyword}`"))?;
            }
        }
        Ok(())
    }
}
