//! Follows `$ref`, `allOf`, `anyOf` and `oneOf`, which leaves lists of plain schemas.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::Strictness;
use super::constraining::constrains;
use crate::grammar::work::WorkLimit;

/// Identifies a value within a document, as a path would.
pub(super) type Address = usize;

pub(super) fn address(value: &Value) -> Address {
    std::ptr::from_ref(value).addr()
}

/// A whole schema, and how to read it.
pub(super) struct Document<'a> {
    root: &'a Value,
    pub(super) strictness: Strictness,
    pub(super) work: &'a WorkLimit<'a>,
    /// Built when the first reference is met.
    index: OnceCell<Index<'a>>,
}

/// One way to match a schema.
#[derive(Clone, Default)]
pub(super) struct Alternative<'a> {
    /// The value must match the plain keywords of all of these.
    pub(super) parts: Vec<&'a Value>,
    /// Each `oneOf` on the way, and the index of the option that was taken.
    pub(super) one_of: Vec<(Address, usize)>,
}

/// An alternative that is still being worked out.
#[derive(Clone, Default)]
struct Partial<'a> {
    alternative: Alternative<'a>,
    /// The schemas already visited. Visiting one again adds nothing, so this also breaks cycles.
    seen: HashSet<Address>,
    /// A stack of the schemas still to process.
    schemas: Vec<&'a Value>,
    /// The lists of options still to choose from, and whether each is a `oneOf`.
    choices: Vec<(&'a [Value], bool)>,
}

/// What references can name, besides paths from the root.
#[derive(Default)]
struct Index<'a> {
    /// The schemas that have an `$id`, by its last segment.
    resources: HashMap<&'a str, &'a Value>,
    /// Anchored schemas, keyed by their resource and anchor name.
    anchors: HashMap<(Address, &'a str), &'a Value>,
    /// For each schema with a `$ref`, the resource that it is in.
    bases: HashMap<Address, &'a Value>,
}

impl<'a> Document<'a> {
    pub(super) fn new(root: &'a Value, strictness: Strictness, work: &'a WorkLimit<'a>) -> Self {
        Self { root, strictness, work, index: OnceCell::new() }
    }

    /// The ways to match all of `schemas` at once.
    pub(super) fn alternatives(&self, schemas: &[&'a Value]) -> Result<Vec<Alternative<'a>>, String> {
        let mut alternatives = Vec::new();
        let mut partials = vec![Partial { schemas: schemas.iter().rev().copied().collect(), ..Partial::default() }];
        while let Some(mut partial) = partials.pop() {
            if !self.gather(&mut partial)? {
                continue;
            }
            let Some((options, is_one_of)) = partial.choices.pop() else {
                alternatives.push(partial.alternative);
                continue;
            };
            for (index, option) in options.iter().enumerate().rev() {
                self.work.spend(1 + partial.seen.len() + partial.choices.len())?;
                let mut branch = partial.clone();
                branch.schemas.push(option);
                if is_one_of {
                    branch.alternative.one_of.push((address(&options[0]), index));
                }
                partials.push(branch);
            }
        }
        Ok(alternatives)
    }

    /// Merges the partial's pending schemas and everything they require. Returns false if one of them matches nothing.
    fn gather(&self, partial: &mut Partial<'a>) -> Result<bool, String> {
        while let Some(schema) = partial.schemas.pop() {
            self.work.spend(1 + schema.as_object().map_or(0, |keywords| keywords.len()))?;
            if *schema == false || schema.get("not").is_some_and(allows_anything) {
                return Ok(false);
            }
            if *schema == true || !partial.seen.insert(address(schema)) {
                continue;
            }
            if !schema.is_object() {
                self.malformed(schema, "a schema must be an object, true or false")?;
                continue;
            }
            if constrains(schema) {
                partial.alternative.parts.push(schema);
            }
            for (keyword, is_one_of) in [("anyOf", false), ("oneOf", true)] {
                partial.choices.extend(self.list(schema, keyword)?.map(|options| (options, is_one_of)));
            }
            let all_of = self.list(schema, "allOf")?.unwrap_or_default();
            self.work.spend(all_of.len())?;
            partial.schemas.extend(all_of.iter().rev());
            if let Some(reference) = self.keyword(schema, "$ref", "a string", Value::as_str)? {
                self.work.spend_bytes(reference.len())?;
                match self.target(schema, reference) {
                    Some(target) => partial.schemas.push(target),
                    None => self.malformed(schema, &format!("the `$ref` {reference:?} names nothing in the schema"))?,
                }
            }
        }
        Ok(true)
    }

    /// What the `reference` in `schema` names. Nothing is ever fetched.
    fn target(&self, schema: &Value, reference: &str) -> Option<&'a Value> {
        let index = self.index.get_or_init(|| {
            let mut index = Index::default();
            index.add(self.root, self.root);
            index
        });
        let (id, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource =
            if id.is_empty() { index.bases.get(&address(schema)) } else { index.resources.get(last_segment(id)) };
        let resource = *resource?;
        let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
        resource.pointer(&fragment).or_else(|| index.anchors.get(&(address(resource), &*fragment)).copied())
    }

    /// A keyword's value, if `read` accepts it. `expected` says what `read` wants. A null counts as absent.
    pub(super) fn keyword<T>(
        &self,
        schema: &'a Value,
        keyword: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(given) = schema.get(keyword).filter(|given| !given.is_null()) else { return Ok(None) };
        let value = read(given);
        if value.is_none() {
            self.malformed(schema, &format!("`{keyword}` must be {expected}"))?;
        }
        Ok(value)
    }

    pub(super) fn list(&self, schema: &'a Value, keyword: &str) -> Result<Option<&'a [Value]>, String> {
        self.keyword(schema, keyword, "a list", |given| given.as_array().map(Vec::as_slice))
    }

    /// Reports a malformed keyword in `schema`. If this returns `Ok`, the caller continues without that keyword.
    pub(super) fn malformed(&self, schema: &Value, cause: &str) -> Result<(), String> {
        if self.strictness == Strictness::Advisory { Ok(()) } else { Err(self.locate(schema, cause)) }
    }

    /// Like `malformed`, for a valid keyword that no grammar can enforce.
    pub(super) fn cannot_enforce(&self, schema: &Value, cause: &str) -> Result<(), String> {
        match self.strictness {
            Strictness::Strict => Err(self.locate(schema, cause) + "; remove it, or do not ask for `strict`"),
            Strictness::Lenient | Strictness::Advisory => Ok(()),
        }
    }

    fn locate(&self, schema: &Value, cause: &str) -> String {
        format!("at #{}, {cause}", path(self.root, schema).unwrap_or_default())
    }
}

impl<'a> Index<'a> {
    fn add(&mut self, value: &'a Value, mut resource: &'a Value) {
        if let Some(id) = value["$id"].as_str().filter(|id| !id.is_empty() && !id.starts_with('#')) {
            resource = value;
            self.resources.insert(last_segment(id.trim_end_matches('#')), value);
        }
        // Drafts before 2019 write an anchor as an `$id`.
        if let Some(anchor) = value["$anchor"].as_str().or_else(|| value["$id"].as_str()?.strip_prefix('#')) {
            self.anchors.insert((address(resource), anchor), value);
        }
        if value["$ref"].is_string() {
            self.bases.insert(address(value), resource);
        }
        let items = value.as_array().into_iter().flatten();
        let members = value.as_object().into_iter().flat_map(|members| members.values());
        for inner in items.chain(members) {
            self.add(inner, resource);
        }
    }
}

/// The last segment of an `$id`, which is the part that a relative reference to it shares.
fn last_segment(id: &str) -> &str {
    id.rsplit('/').next().unwrap_or(id)
}

/// Whether this is `true` or `{}`.
pub(super) fn allows_anything(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(|keywords| keywords.is_empty())
}

/// The path from `value` to `target`, if that is inside it.
fn path(value: &Value, target: &Value) -> Option<String> {
    match value {
        _ if std::ptr::eq(value, target) => Some(String::new()),
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(index, item)| Some(format!("/{index}{}", path(item, target)?)))
        }
        Value::Object(members) => members.iter().find_map(|(key, item)| Some(format!("/{key}{}", path(item, target)?))),
        _ => None,
    }
}
